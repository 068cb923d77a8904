"""The user's `f` as a function of the state matrix, with validation of its result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.call_site import site_of
from odeadjoint.core.counters import EvaluationCounters
from odeadjoint.core.effects import Draws
from odeadjoint.core.errors import a_type
from odeadjoint.core.interrupts import interruptible
from odeadjoint.core.layout import Layout, Leaf
from odeadjoint.core.switches.holding import HeldCall, Holding, Levels
from odeadjoint.core.switches.hybrid import HybridCall
from odeadjoint.core.switches.roles import Role
from odeadjoint.core.switches.sites import Site
from odeadjoint.core.switches.table import Switches
from odeadjoint.core.switches.watch import SwitchOptions, SwitchWatch
from odeadjoint.core.torch_private import version
from odeadjoint.core.value_reads import Path, on_every_path


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of the autocast region that is active for `device`, if there is one."""
    kind = _autocast_kind(device)
    return torch.get_autocast_dtype(kind) if kind and torch.is_autocast_enabled(kind) else None


@cache
def _autocast_kind(device: torch.device) -> str | None:
    return device.type if torch.amp.is_autocast_available(device.type) else None


@cache
def _coarsest(*dtypes: torch.dtype | None) -> tuple[float, bool]:
    """Return the largest `eps` of these dtypes, and whether float16 is one of them."""
    reals = {x.to_real() for x in dtypes if x}
    return max(torch.finfo(x).eps for x in reals), torch.float16 in reals


def autocast_off(device: torch.device) -> Any:
    """Return a context that disables autocast, for the solver's own arithmetic."""
    return nullcontext() if autocast_dtype(device) is None else torch.autocast(device.type, enabled=False)


# Wraps `f` for calling, while `f` itself stays the subject of every inspection.
Adapter = Callable[[Callable[..., Any]], Callable[..., Any]]
# Makes a context for `f` alone, from the time and the leaves that it is about to get.
Mode = Callable[[list[Tensor]], AbstractContextManager[Any]]


class Tracing(NamedTuple):
    """How `f` is called when the call must show all that any call can do."""

    takes_every_path: bool = False  # as in `on_every_path`
    observe: Callable[[list[Tensor]], None] = lambda results: None  # told the results of each path
    is_check: bool = False  # whether only the calls matter, and not their results


class HoldsItself(ABC):
    """An adapted `f` that holds the switches on its own, because it calls the user's code in another frame."""

    inner: "FlatFunction"  # the user's code in that frame
    is_checked = False  # whether the present call serves only to check the user's code

    @abstractmethod
    def held(self, switches: Switches, levels: Levels, t: Tensor, y: Any) -> HeldCall:
        """As `FlatFunction.held`."""


class FlatFunction:
    """`f` from (rows, 1) times and a (rows, width) state to a (rows, width) slope, under plain autograd.

    If switches have slots, the times may go on with their levels. The slope then goes on with their readings.
    If the times have one more row, with levels that all rows share, the result also goes on with the state and the
    levels after the map.

    A `second` function has the signature of `f`. Within `calling_second` it takes the place of `f`, with its switches
    held in the same slots, and its result is only of the state's shape.
    """

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        layout: Layout,
        adapt: Adapter | None,
        switches: SwitchOptions,
        second: Callable[..., Any] | None = None,
    ) -> None:
        self.watch = SwitchWatch(switches)
        self._f, self._args, self.layout = adapt(f) if adapt else f, args, layout
        self.site, self._given = site_of(f) if second is None else (site_of(f), site_of(second)), f
        self.second, self._adapted_second = second, adapt(second) if adapt and second is not None else second
        self.is_second = False  # whether the second function is being called
        self.autocast = autocast_dtype(layout.device)
        self.set_inner_dtype(None)
        self.draws: Draws | None = None  # set if `f` is random, to make it deterministic
        self.inference: Callable[[], Any] = nullcontext  # replaced if tensors from inference mode get in the way
        self.last_time: Tensor | None = None
        self.calls = 0  # of `f` itself
        self.counters = EvaluationCounters()
        self.tracing: Tracing | None = None  # while calls stand for those of compiled code
        self.paths: list[Path] = []  # of the latest call that took every path

    def definition(self) -> Site | None:
        """Return where `f` is defined, if it is Python code."""
        code = getattr(getattr(self._given, "forward", self._given), "__code__", None)
        return code and Site(code, 0, code.co_firstlineno)

    def set_inner_dtype(self, dtype: torch.dtype | None) -> None:
        """Record the 16-bit dtype, if any, to which `f` itself rounds the state and the time, and update `eps`."""
        self.inner_dtype = dtype
        self.eps, self.uses_float16 = _coarsest(self.autocast, dtype, *{leaf.dtype for leaf in self.layout.leaves})

    @contextmanager
    def traced(self, tracing: Tracing) -> Iterator[None]:
        self._set_tracing(tracing)
        try:
            yield
        finally:
            self._set_tracing(None)

    @contextmanager
    def calling_second(self) -> Iterator[None]:
        assert self._adapted_second is not None
        first, was_second, self._f, self.is_second = self._f, self.is_second, self._adapted_second, True
        try:
            with first.inner.calling_second() if isinstance(first, HoldsItself) else nullcontext():
                yield
        finally:
            self._f, self.is_second = first, was_second

    def _set_tracing(self, tracing: Tracing | None) -> None:
        self.tracing = tracing
        if isinstance(self._f, HoldsItself):
            self._f.is_checked = bool(tracing and tracing.is_check)

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self.flatten(self.on_leaves(t, self.layout.leaves_of(y)))

    def flatten(self, results: list[Tensor]) -> Tensor:
        """A result of `on_leaves` as one matrix."""
        if len(results) == 1:
            return self.layout.flatten(results)
        count = len(self.layout.leaves)
        if len(results) > count + 1:
            return torch.cat([self.flatten(results[: count + 1]), self.flatten(results[count + 1 :])], dim=1)
        slope = self.layout.flatten(results[:count])
        return torch.cat([slope, *results[count:]], dim=1) if len(results) > count else slope

    def paired(self, results: list[Tensor], cotangent: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each result of `on_leaves` with its cotangent. That may leave out the readings, or all before a map."""
        count, width = len(self.layout.leaves), self.layout.width
        if len(results) > count + 1:
            flow, mapped, tail = results[: count + 1], results[count + 1 :], width + results[-1].shape[1]
            if cotangent.shape[1] == tail:
                return self.paired(mapped, cotangent)
            of_flow, of_map = cotangent.split([cotangent.shape[1] - tail, tail], dim=1)
            return [*self.paired(flow, of_flow), *self.paired(mapped, of_map)[:count]]
        if not self.watch.slots or cotangent.shape[1] == width:
            return list(zip(results, self.layout.leaves_of(cotangent), strict=False))
        slope, readings = cotangent.split([width, cotangent.shape[1] - width], dim=1)
        return list(zip(results, [*self.layout.leaves_of(slope), readings], strict=False))

    def on_leaves(self, t: Tensor, leaves: list[Tensor], mode: Mode = nullcontext) -> list[Tensor]:
        """Call `f` on the leaves of a state. Returns the slope of each leaf, and then any further parts."""
        shared = None
        if t.ndim == 2 and t.shape[0] > self.layout.rows and self.watch.roles.has_map:
            t, shared = t.split([self.layout.rows, 1])
        shared = None if self.is_second else shared
        if self.tracing and self.tracing.takes_every_path:
            call = partial(self._on_forced_path, mode, shared)
            results, self.paths = on_every_path(call, t, leaves, self.watch.is_surveying)
            return results
        return self._on_one_path(mode, shared, t, leaves)

    def _on_forced_path(
        self, mode: Mode, shared: Tensor | None, forcing: Callable[[], Any], t: Tensor, leaves: list[Tensor]
    ) -> list[Tensor]:
        @contextmanager
        def both(inputs: list[Tensor]) -> Iterator[None]:
            with forcing(), mode(inputs):
                yield

        return self._on_one_path(both, shared, t, leaves)

    def _on_one_path(self, mode: Mode, shared: Tensor | None, t: Tensor, leaves: list[Tensor]) -> list[Tensor]:
        is_held = self.watch.is_surveying or (self.watch.slots and t.shape[1] > 1)
        self.last_time = time = self.layout.time_of(t[:, :1] if is_held else t)
        is_held = is_held and not (self.tracing and self.tracing.is_check)  # the same calls are held in the same way
        writes = sum(map(version, (t, *leaves)))
        if is_held:
            call = partial(self._call, mode, [time, *leaves], levels=Levels.of(t, shared))
            slopes, readings, _, mapped = self.watch.held(call, time, leaves)
            results = [*slopes, readings, *mapped] if t.shape[1] > 1 and not self.is_second else slopes
        else:
            results = self._call(mode, [time, *leaves])
        if sum(map(version, (t, *leaves))) != writes:
            raise ValueError("f must not change t or y in place. Work on a clone.")
        if self.tracing:
            self.tracing.observe(results)
        return results

    def _call(self, mode: Mode, inputs: list[Tensor], switches: Switches | None = None, levels: Any = None) -> Any:
        self.calls += 1
        is_plain = self.inference is nullcontext and not (switches or self.tracing or self.draws or self.autocast)
        if is_plain and mode is nullcontext:  # as nearly all calls are, and five idle contexts take as long as a layer
            return self.checked(interruptible(self._f, inputs[0], self.layout.assemble(inputs[1:]), *self._args))
        same_draws = self.draws.repeated() if self.draws else nullcontext()
        counting = self.counters.watched() if self.tracing and self.counters else nullcontext()
        with self._precision(), same_draws, self.inference(), counting:
            t, state = inputs[0], self.layout.assemble(inputs[1:])
            if switches:
                with mode([*inputs, *(x for x in levels if x is not None)]):
                    return self.held(switches, levels, t, state)
            with mode(inputs):
                result = interruptible(self._f, t, state, *self._args)
                if self.tracing and self.tracing.is_check and not isinstance(self._f, HoldsItself):
                    self.show_other_parts(t, state)
        return self.checked(result)

    def show_other_parts(self, t: Tensor, y: Any) -> None:
        """Call the user's other functions, and pass all tensors that a held call adds to a function mode."""
        _, _, stops, hybrid, _ = self.watch.options
        for x in [*([stops.times] if stops else []), *(hybrid.parts(t, y, self._args) if hybrid else [])]:
            x.detach()
        if self.second is not None:
            for x in self.checked(interruptible(self.second, t, y, *self._args)):
                x.detach()

    def held(self, switches: Switches, levels: Levels, t: Tensor, y: Any) -> HeldCall:
        """Call `f` on the user's time and state, with its switches at `levels`."""
        if isinstance(self._f, HoldsItself):
            return self._f.held(switches, levels, t, y)
        layout, hybrid, holding = self.layout, self.watch.options.hybrid, Holding(switches, levels.own, self.layout)
        call = hybrid and HybridCall(hybrid, holding, layout, self._args, t, layout.split(y, "y"))
        slopes = self._held_slopes(holding, t, y)
        found = HeldCall(slopes, holding.readings(), holding.unknown)
        if call is None or levels.shared is None:
            return found

        def slope_after(leaves: list[Tensor]) -> list[Tensor]:
            free = Holding(switches, switches.roles.put(levels.own, Role.SWITCH, torch.nan), layout)
            return self._held_slopes(free, t, layout.assemble(leaves))

        return found._replace(mapped=call.mapped(levels, slopes, slope_after, self.checked))

    def _held_slopes(self, holding: Holding, t: Tensor, y: Any) -> list[Tensor]:
        return self.checked(
            holding.call(lambda t: interruptible(self._f, t, y, *self._args), t, self.watch.options.stops)
        )

    def checked(self, result: Any, name: str = "f") -> list[Tensor]:
        """Return the leaves of a result of `f` or a map, after validating their types, shapes, devices and dtypes."""
        slopes = self.layout.split(result, "f(t, y)" if name == "f" else f"the result of {name}")
        for leaf, slope in zip(self.layout.leaves, slopes, strict=True):
            self._check(leaf, slope, name)
        return slopes

    def _precision(self) -> Any:
        """Return a context with the caller's autocast state, which the solver and the backward pass do not share."""
        if self.autocast is None:
            return nullcontext()
        # A cached cast would be one call's activation and the next call's parameter.
        return torch.autocast(self.layout.device.type, self.autocast, cache_enabled=False)

    def _check(self, leaf: Leaf, slope: Any, name: str) -> None:
        if not isinstance(slope, Tensor):
            found = "None" if slope is None else a_type(slope)
            raise TypeError(
                f"{name} returned {found} for y0{leaf.path}, but must return a tensor of shape {tuple(leaf.shape)}"
            )
        if slope.shape != leaf.shape:
            raise ValueError(
                f"{name} returned shape {tuple(slope.shape)}, but y0{leaf.path} has shape {tuple(leaf.shape)}"
            )
        if slope.device != self.layout.device:
            raise ValueError(
                f"{name} returned a tensor on {slope.device}, but y0{leaf.path} is on {self.layout.device}"
            )
        if slope.dtype != leaf.dtype and not self._is_harmless_cast(slope.dtype, leaf.dtype):
            raise TypeError(
                f"{name} returned {slope.dtype}, but y0{leaf.path} is {leaf.dtype}. "
                f"Give y0 and every tensor that {name} uses the same dtype."
            )

    def _is_harmless_cast(self, found: torch.dtype, expected: torch.dtype) -> bool:
        if self.autocast is not None and expected.is_floating_point and expected != torch.float64:
            return found in (self.autocast, torch.float32)
        return found == expected.to_real()
