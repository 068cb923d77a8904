"""The forward sensitivity equations of `f`, as a field on the pair of a state and its sensitivities.

The sensitivities of each tensor of the state have one more dimension, the last, with an entry for each direction.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core import torch_private as private
from odeadjoint.core.discovery import walk_graph
from odeadjoint.core.flat_function import FlatFunction, HoldsItself
from odeadjoint.core.host import select
from odeadjoint.core.isolation import isolated
from odeadjoint.core.switches.holding import HeldCall, Levels
from odeadjoint.core.switches.roles import Action, Role
from odeadjoint.core.switches.table import Switches
from odeadjoint.core.tangents import ComputedTensors, Directions, has_transpose, linearized

Leaves = list[Tensor]
_MOST_COMPILED = 16  # slots of switches. The map calls `f` for each, or else reads which have crossed.


class SensitivityField(HoldsItself):
    """`function` is the user's `f`, which holds the jumps and the event."""

    def __init__(self, function: FlatFunction, f: Callable[..., Any], directions: Directions) -> None:
        self.inner, self._f, self._directions, self._layout = function, f, directions, function.layout

    def __call__(self, t: Tensor, state: tuple[Any, Any], *args: Any) -> tuple[Any, Any]:
        y, sensitivities = (self._layout.split(x, "y") for x in state)
        with (call := _Call(y)).running():
            slopes = self.inner.checked(self._f(t, self._layout.assemble(call.y), *args))
            if self.is_checked:
                self.inner.show_other_parts(t, self._layout.assemble(call.y))
        if self.is_checked:  # the products follow from these calls, and from the tangents of what they used
            for x in self._directions.of(self._others(call)):
                x.detach()
            return self._layout.assemble(slopes), state[1]
        rates = self._pushed(call, slopes, sensitivities)
        return self._layout.assemble(call.results(slopes)), self._layout.assemble(rates)

    def held(self, switches: Switches, levels: Levels, t: Tensor, state: Any) -> HeldCall:
        y, sensitivities = (self._layout.split(x, "y") for x in state)
        crosses = levels.shared is not None and switches.holds_switches
        with (call := _Call(y)).running():
            time = t.detach().requires_grad_() if crosses else t
            found = self.inner.held(switches, levels, time, self._layout.assemble(call.y))
        slopes = [*call.results(found.slopes), *self._pushed(call, found.slopes, sensitivities)]
        if not found.mapped:
            return HeldCall(slopes, found.readings.detach(), found.unknown)
        *after, new_levels = found.mapped
        pushed = self._pushed(call, after, sensitivities)
        if crosses:
            shifts = self._shifts(call, time, found, sensitivities)
            pushed = self._crossed(switches, found, t, call.y, shifts, pushed)
        mapped = [*call.results(after), *pushed, new_levels.detach()]
        return HeldCall(slopes, found.readings.detach(), found.unknown, mapped)

    def _pushed(self, call: "_Call", outputs: Sequence[Tensor], sensitivities: Leaves) -> Leaves:
        """Return the sensitivities of `outputs`."""
        others = self._others(call)
        tangents = [x.unbind() for x in self._directions.of(others)]
        inputs, tangents = [*call.y, *others], [*(x.unbind(-1) for x in sensitivities), *tangents]
        with _differentiating(others):
            self._require_transpose(call, outputs, inputs)
            product = linearized(outputs, inputs, call.is_tracked)
            found = [product(direction) for direction in zip(*tangents, strict=True)]
        return [torch.stack(parts, dim=-1) for parts in zip(*found, strict=True)]

    def _others(self, call: "_Call") -> Leaves:
        """Return the tensors beside the state through which a call may depend on the directions."""
        return list({id(x): x for x in (*self._directions.wrt, *call.computed())}.values())

    def _require_transpose(self, call: "_Call", outputs: Sequence[Tensor], inputs: Leaves) -> None:
        with private.modes_set_aside():
            nodes = walk_graph(outputs, call.nodes, set())[0]
            names = sorted({x.name().removesuffix("Backward") for x in nodes if private.is_custom_node(x)})
            if names and not has_transpose(outputs, inputs):
                raise NotImplementedError(
                    f"jacobian differentiates the backward pass of f, which {', '.join(names)} does not allow. "
                    "Write that with PyTorch's operators, and without once_differentiable."
                )

    def _shifts(self, call: "_Call", t: Tensor, found: HeldCall, sensitivities: Leaves) -> Tensor:
        """Return the sensitivities of the time at which each margin is zero, of shape (rows, slots, directions)."""
        with torch.enable_grad():
            margins = found.readings[:, : found.readings.shape[1] // 2]
        (changes,) = self._pushed(call, [margins], sensitivities)
        with _differentiating([]):
            (rates,) = linearized([margins], [t, *call.y])([torch.ones_like(t), *(x.detach() for x in found.slopes)])
        shifts = -changes / rates[:, :, None]
        return select(shifts - shifts == 0, shifts, 0.0)

    def _crossed(
        self, switches: Switches, found: HeldCall, t: Tensor, y: Leaves, shifts: Tensor, sensitivities: Leaves
    ) -> Leaves:
        """Add the term of each switch that has crossed. Those that cross together are let go one after another."""
        roles, (margins, levels) = switches.roles, found.readings.detach().chunk(2, dim=1)
        is_switch, before = roles.mask(Role.SWITCH, levels), [x.detach() for x in found.slopes]
        crossed = is_switch & (margins < 0) & (roles.get(levels, Role.ACTION) == Action.CROSSING)
        slots = [k for k in range(levels.shape[1]) if k >= len(roles) or roles[k] == Role.SWITCH]
        if len(slots) > _MOST_COMPILED:
            slots = crossed.any(dim=0).nonzero().flatten().tolist()
        numbers = torch.arange(levels.shape[1], device=levels.device)
        for slot in slots:
            held = levels.masked_fill(is_switch & ~(crossed & (numbers > slot)), torch.nan)
            with torch.enable_grad():
                after = [
                    x.detach() for x in self.inner.held(switches, Levels(held), t, self._layout.assemble(y)).slopes
                ]
            counts, shift = crossed[:, slot, None], shifts[:, slot]
            sensitivities = [
                self._with_term(x, a - b, counts, shift) for x, a, b in zip(sensitivities, before, after, strict=True)
            ]
            before = [select(self._layout.by_row(counts, a), b, a) for a, b in zip(before, after, strict=True)]
        return sensitivities

    def _with_term(self, sensitivities: Tensor, jump: Tensor, counts: Tensor, shifts: Tensor) -> Tensor:
        shape = (*self._layout.by_row(counts, jump).shape, shifts.shape[1])
        term = select(self._layout.by_row(counts, jump), jump, 0.0)[..., None] * shifts.reshape(shape)
        return sensitivities + term.to(sensitivities.dtype)


class _Call:
    """One call of the user's code. Its state `y` requires grad, whether or not the solver's does."""

    nodes: range  # the numbers of its autograd nodes

    def __init__(self, y: Leaves) -> None:
        self.is_tracked = torch.is_grad_enabled() and y[0].requires_grad  # as it is for an implicit method
        self._mode = ComputedTensors()
        with torch.enable_grad():
            self.y = [x.view_as(x) if self.is_tracked else x.detach().requires_grad_() for x in y]

    @contextmanager
    def running(self) -> Iterator[None]:
        with _differentiating([]), self._mode:
            yield
        self.nodes = range(self._mode.first_node, private.next_node_number())

    def computed(self) -> Leaves:
        """Return the tensors that it used, and that were computed before the solve."""
        return list(self._mode.found.values())

    def results(self, tensors: Sequence[Tensor]) -> Leaves:
        return [x if self.is_tracked else x.detach() for x in tensors]


@contextmanager
def _differentiating(isolate: Leaves) -> Iterator[None]:
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False), isolated(isolate):
        yield
