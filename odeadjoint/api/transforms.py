"""A solve under `torch.func` or forward-mode differentiation.

Steps are chosen by values, which a transform hides. So they are chosen outside all transforms, on plain tensors,
with one row for each member of a `vmap`. Then they are taken again inside, by operators that every transform knows.
"""

import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.request import Request
from odeadjoint.core import torch_private as private
from odeadjoint.core.closure import ClosureSnapshot
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.field import EagerField, other_functions
from odeadjoint.core.field_views import UnderAutograd
from odeadjoint.core.flat_function import FlatFunction, HoldsItself
from odeadjoint.core.frame import Frame
from odeadjoint.core.host import Array, read_numbers, requires_grad, upload
from odeadjoint.core.switches.holding import HeldCall, Levels
from odeadjoint.core.switches.sites import Site
from odeadjoint.core.switches.table import Switches
from odeadjoint.core.timeline import make_timeline, read_times
from odeadjoint.sensitivity.direct import DirectAdjoint

_REASON = "torch.func and forward mode need to see every step"

_flagging = threading.RLock()  # two threads may differentiate with respect to the same plain tensor


class Lowering:
    """Translates between the caller's wrapped tensors and the solver's plain ones."""

    note = f'the steps are differentiated as by adjoint="direct", because {_REASON}'

    def __init__(self, request: Request, inputs: AutogradInputs) -> None:
        self._request, self._inputs, self._layout = request, inputs, inputs.layout
        self._transforms = private.active_transforms()
        if any(x.kind == "Functionalize" for x in self._transforms):
            raise NotImplementedError("solve does not support torch.func.functionalize")
        if any(x.kind == "Vmap" and not x.size for x in self._transforms):
            raise ValueError("solve cannot run under a vmap over an empty batch")

        options = request.switch_options(inputs.layout, replace(request, searches_event=True).hybrid(inputs))
        second = request.second(inputs.layout)
        self._function = FlatFunction(request.f, request.args, inputs.layout, request.adapt, options, second)
        closure = ClosureSnapshot(request.f, request.args, other_functions(options, second))
        results, jumps = self._first_results(), inputs.jumps.tensors() if inputs.jumps else []
        levels = _levels_of([inputs.y0, request.t, request.stops, results])
        self._mapped = [x for x in self._transforms if x.level in levels]
        self._sizes = [x.size for x in self._mapped]
        self._members = math.prod(self._sizes)
        self._tracked = [x for x in tensors_in([closure.values(), jumps]) if requires_grad(x)]
        self._tracks_times = request.times_need_gradients
        # A later branch of `f` may use what is being differentiated, so no look at the start can rule that out.
        only_maps = all(x.kind == "Vmap" for x in self._transforms) and not private.tangents_exist()
        self._differentiates = not only_maps or requires_grad(
            [inputs.y0, request.t, request.stops, results, self._tracked]
        )
        if self._mapped and any(x.observer for x in (request.forward, request.backward)):
            raise NotImplementedError("callbacks do not work under vmap")

    def request(self) -> Request:
        """The same solve for plain tensors. Call it `outside`."""
        request, layout = self._request, self._layout
        y0 = self._lowered(self._inputs.y0).detach().requires_grad_(self._differentiates)
        leaves = layout.leaves_of(y0)
        if self._mapped:
            leaves = [self._joined(x, leaf.shape) for x, leaf in zip(leaves, layout.leaves, strict=True)]
        return replace(
            request,
            y0=layout.assemble(leaves),
            t=self._lowered_times(request.t, "t"),
            stops=None if request.stops is None else self._lowered_times(request.stops, "stops"),
            per_sample=request.per_sample or bool(self._mapped),
            adjoint=DirectAdjoint(refine=request.adjoint.refine, gradient_rtol=request.adjoint.gradient_rtol),
            adapt=self._lowered_field,
            event=request.event and replace(request.event, function=self._lowered_event, direction=self._direction()),
            fallback_reason=_REASON,
            tracks_times=self._tracks_times,
            outer_stops=self._function.watch.options.stops,
            outer_hybrid=self._function.watch.options.hybrid,
            outer_second=self._function.second,
            jumps=None,
        )

    @contextmanager
    def outside(self) -> Iterator[None]:
        """What a transform differentiates requires grad here, so that the steps are checked for its gradient."""
        with _flagging, private.transforms_suspended(), private.tangents_off():
            plain = [x for x in map(private.innermost, self._tracked) if not (x.requires_grad or x.is_inference())]
            try:
                for x in plain:
                    x.requires_grad_()
                with torch.set_grad_enabled(self._differentiates or torch.is_grad_enabled()):
                    yield
            finally:
                for x in plain:
                    x.requires_grad_(False)

    def frame(self, field: EagerField) -> Frame:
        self._function.draws, self._function.watch.table = field.function.draws, field.watch.table
        if field.watch.table:
            field.watch.table.is_frozen = True
        return Frame(UnderAutograd(field, self._function), self._lift, self.outside)

    def maps(self, value: Any) -> bool:
        return bool(_levels_of([value]))

    def times(self, times: Any, name: str) -> tuple[Array, bool]:
        """The caller's times for the solver's rows, and whether that was a single number."""
        if not self._mapped:
            numbers = read_numbers(times, name)
            return np.atleast_1d(numbers), numbers.ndim == 0
        numbers = self._numbers(times, name)
        grids = numbers[:, None] if numbers.ndim == 1 else numbers
        if self._layout.per_sample or grids.ndim != 2:
            return np.concatenate([read_times(grid, name, self._layout) for grid in grids], axis=1), numbers.ndim == 1
        return grids.T, numbers.ndim == 1

    def lift_times(self, times: Any, like: Tensor) -> Tensor:
        lifted = self._lift(upload(self.times(times, "t")[0].astype(float)[:, :, None], like))
        return lifted[:, :, 0] if self._layout.per_sample else lifted[:, 0, 0]

    def _first_results(self) -> list[Tensor]:
        """They show which transforms reach `f`. Whatever it caches in a first call then belongs to the caller."""
        request, y0 = self._request, self._inputs.y0
        t0, event = make_timeline(_first_member(request.t), None, self._layout).probe_times(y0)[0], self._inputs.event
        results = [self._function(t0, y0), *([event(t0, y0)] if event else [])]
        if self._function.second is not None:
            with self._function.calling_second():
                results.append(self._function(t0, y0))
        if hybrid := self._function.watch.options.hybrid:
            results += hybrid.parts(self._layout.time_of(t0), self._layout.unflatten(y0), request.args)
        return results

    def _lowered(self, x: Tensor) -> Tensor:
        """With one leading dimension for each vmap that takes part."""
        plain, levels = private.unwrapped(x)
        if not {*levels} <= {transform.level for transform in self._mapped}:
            raise NotImplementedError("vmap cannot map over the times of a dense solution that it did not map over")
        for dim, transform in enumerate(self._mapped):
            plain = plain if transform.level in levels else plain.unsqueeze(dim)
        return plain.expand(*self._sizes, *x.shape)

    def _lift(self, x: Tensor) -> Tensor:
        if not self._mapped:
            return x
        with private.transforms_suspended():
            # Members come first, or vmap would hand views that are not contiguous to every operator.
            x = private.unwrapped(x)[0].unflatten(-2, (self._members, self._layout.rows)).movedim(-3, 0)
            x = x.contiguous().unflatten(0, self._sizes)
            for transform in self._mapped:
                x = private.batched(x, 0, transform.level)
        return x

    def _joined(self, x: Tensor, shape: torch.Size) -> Tensor:
        """The members, each of `shape`, as the rows of one batch."""
        return x.reshape(self._members * self._layout.rows, *shape[self._layout.per_sample :])

    def _numbers(self, value: Any, name: str) -> Array:
        """With one leading dimension for all members."""
        if isinstance(value, list | tuple) and self.maps(value):
            return np.stack([self._numbers(item, name) for item in value], axis=1)
        if isinstance(value, Tensor):
            with private.transforms_suspended():
                return read_numbers(self._lowered(value), name).reshape(self._members, *value.shape)
        numbers = read_numbers(value, name)
        return np.broadcast_to(numbers, (self._members, *numbers.shape))

    def _lowered_times(self, times: Any, name: str) -> Any:
        numbers = self.times(times, name)[0]
        # The dtype of stops says how closely `f` can tell them.
        return torch.tensor(numbers.tolist(), dtype=times.dtype) if isinstance(times, Tensor) else numbers

    def _direction(self) -> Any:
        event = self._inputs.event
        assert event is not None
        return (
            np.tile(event.directions(), (self._members, 1)) if self._mapped else event.directions().reshape(event.shape)
        )

    def _lowered_field(self, f: Callable[..., Any]) -> Callable[..., Any]:
        f = self._request.adapt(f) if self._request.adapt else f

        def lowered(t: Tensor, y: Any, *args: Any) -> Any:
            slopes = self._inside(lambda t, y: self._function.checked(f(t, y, *args)), t, y)
            return self._layout.assemble(slopes)

        return _LoweredField(self._function, lowered, self._held)

    def _held(self, switches: Switches, levels: Levels, t: Tensor, y: Any) -> HeldCall:
        """Switches are held inside the transforms, where `f` has its tensors."""
        unknown: set[Site] = set()

        def call(t: Tensor, y: Any, own: Tensor) -> list[Tensor]:
            found = self._function.held(switches, levels._replace(own=own), t, y)
            unknown.update(found.unknown)
            return [*found.slopes, found.readings, *found.mapped]

        results, count, rows = self._inside(call, t, y, levels.own), len(self._layout.leaves), len(levels.own)
        mapped = [*results[count + 1 : -1], results[-1].reshape(rows, -1)] if levels.shared is not None else []
        return HeldCall(results[:count], results[count].reshape(rows, -1), unknown, mapped)

    def _lowered_event(self, t: Tensor, y: Any, *args: Any) -> Tensor:
        event, given = self._inputs.event, self._request.event
        assert event is not None and given is not None
        (value,) = self._inside(lambda t, y: [event.checked(given.function(t, y, *args))], t, y)
        return value.reshape(len(value), -1) if self._mapped else value

    def _inside(self, call: Callable[..., list[Tensor]], t: Tensor, y: Any, *by_row: Tensor) -> list[Tensor]:
        """Call the user's code under transforms of the same levels as the caller's, which its tensors need."""
        layout = self._layout

        def innermost(t: Tensor, *leaves: Tensor) -> list[Tensor]:
            return call(t, layout.assemble(leaves[: len(layout.leaves)]), *leaves[len(layout.leaves) :])

        function: Callable[..., list[Tensor]] = innermost
        for transform in reversed(self._transforms):
            function = _under(transform, transform in self._mapped, function)
        inputs = [t, *layout.split(y, "y"), *by_row]
        if not self._mapped:
            return function(*inputs)
        shapes = [(layout.rows,) * layout.per_sample, *(leaf.shape for leaf in layout.leaves)]
        shapes += [(layout.rows, x.shape[1]) for x in by_row]
        wanted = [(*self._sizes, *shape) for shape in shapes]
        results = function(
            *(x if x.shape == shape else x.reshape(shape) for x, shape in zip(inputs, wanted, strict=True))
        )
        return [self._joined(x, x.shape[len(self._sizes) :]) for x in results]


class _LoweredField(HoldsItself):
    def __init__(self, inner: FlatFunction, call: Callable[..., Any], held: Callable[..., HeldCall]) -> None:
        self.inner, self._call, self._held = inner, call, held

    def __call__(self, *arguments: Any) -> Any:
        return self._call(*arguments)

    def held(self, switches: Switches, levels: Levels, t: Tensor, y: Any) -> HeldCall:
        return self._held(switches, levels, t, y)


def _under(transform: private.Transform, is_mapped: bool, function: Callable[..., Any]) -> Callable[..., Any]:
    if transform.kind != "Vmap":
        return lambda t, *leaves: torch.func.vjp(partial(function, t), *leaves)[0]
    vmap = partial(torch.func.vmap, randomness=transform.randomness)
    if is_mapped:
        return vmap(function)

    def unmapped(*inputs: Tensor) -> list[Tensor]:
        results: list[Tensor] = []

        def collect(placeholder: Tensor) -> Tensor:
            results.extend(function(*inputs))  # `out_dims=None` would refuse what an outer vmap maps over
            return placeholder

        vmap(collect)(inputs[0].new_empty(transform.size))
        if transform.level in _levels_of(results):
            raise NotImplementedError("f uses what vmap maps over, but did not at the start. Map over y0 as well.")
        return results

    return unmapped


def _levels_of(values: list[Any]) -> set[int]:
    """Those of the vmaps that map over any tensor in `values`."""
    with private.transforms_suspended():
        return {level for x in tensors_in(values) for level in private.unwrapped(x)[1]}


def _first_member(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_first_member(item) for item in value]
    if not isinstance(value, Tensor):
        return value
    with private.transforms_suspended():
        plain, levels = private.unwrapped(value)
        return read_numbers(plain[(0,) * len(levels)], "t")
