"""Differentiable states at chosen times, from a finished forward pass: by an adjoint's sweep, or by plain autograd."""

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.frame import RIGHT_DERIVATIVES, Frame
from odeadjoint.core.host import Array
from odeadjoint.core.isolation import isolated
from odeadjoint.core.torch_private import transforms_suspended
from odeadjoint.core.totals import as_gradient_of
from odeadjoint.sensitivity import direct, time_gradients
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.function import AdjointFunction, Derivative
from odeadjoint.sensitivity.interfaces import Verdict
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.slopes import by_f_at_start, dense_steps, field_times, slopes_at
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.outputs import Outputs
from odeadjoint.solvers.rates import dense_rates

Mover = Callable[[Tensor], Tensor]  # from shifts of shape (count, rows, 1) to the states after them


class Readout(Protocol):
    def start(self, y0: Tensor) -> None:
        """Give it the state matrix with its autograd history, before `states` is called."""

    def states(self, outputs: Outputs, values: Tensor | None) -> Tensor:
        """Those at the times of `outputs`. `values` are the same from the forward pass, if it has them."""

    def mover(self, times: Array, states: Tensor, is_start: bool = False, levels: Tensor | None = None) -> Mover:
        """What makes `states` depend on their local `times`. `levels` hold the switches of `f` meanwhile."""


class PlainReadout:
    """Every operation is in the caller's autograd graph. With `replay`, the steps are taken again to put them there."""

    def __init__(self, tape: BatchedTape, frame: Frame, replay: bool) -> None:
        self._tape, self._frame, self._replay = tape, frame, replay
        self._steps = tape.steps

    def start(self, y0: Tensor) -> None:
        if self._replay:
            self._steps = direct.replay_under_autograd(self._tape, self._frame, y0)

    def states(self, outputs: Outputs, values: Tensor | None) -> Tensor:
        if values is not None and not self._replay:
            return self._frame.lift(values)
        values = outputs.gather(self._steps, self._frame.lift)
        direct.watch_half_precision(self._tape, values)
        direct.watch_second_derivatives(self._tape.problem, values)
        return values

    def mover(self, times: Array, states: Tensor, is_start: bool = False, levels: Tensor | None = None) -> Mover:
        problem, (f, lift, _) = self._tape.problem, self._frame

        def move(shifts: Tensor, part: slice = slice(None)) -> Tensor:
            with problem.field.guard.writes_undone():
                t = lift(field_times(problem, times[part]))
                return time_gradients.move(
                    time_gradients.held(f, None if levels is None else lift(levels)),
                    t,
                    states[part],
                    shifts[part],
                    is_start,
                )

        if is_start or not (self._steps.stages and problem.is_stiff):
            return move
        rate = partial(dense_rates, problem.tableau, problem.timeline, self._steps, times, problem.y0, lift=lift)
        along = partial(time_gradients.move_along, states, [rate(x + 1) for x in range(RIGHT_DERIVATIVES)])
        return lambda shifts: by_f_at_start(problem, times, along(shifts), partial(move, shifts), lift)


class SweptReadout:
    """One autograd node stands for the solve. A gradient that must itself be differentiated replays the steps.

    Args:
        failed: The rows that have no gradient.
        on_backward: Told how many evaluations each backward pass took, and what it had to check or redo.
    """

    def __init__(self, tape: Tape, failed: Array, on_backward: Callable[[int, Verdict | None], None]) -> None:
        self._tape, self._problem, self._field = tape, tape.problem, tape.problem.field
        self._failed, self._on_backward = failed, on_backward
        self._differentiable = torch.is_grad_enabled() and self._field.differentiable
        self._resolved: tuple[BatchedTape, Verdict] | None = None

    def start(self, y0: Tensor) -> None:
        self._y0 = y0

    def states(self, outputs: Outputs, values: Tensor | None) -> Tensor:
        known = outputs.gather(self._tape.batched().steps) if values is None else values
        if not self._differentiable:
            return known
        return AdjointFunction.apply(lambda: known, self.derivative(outputs), self._y0, *self._problem.field.parameters)

    def derivative(self, outputs: Outputs) -> Derivative:
        return Derivative(partial(self._sweep, outputs), partial(self._replay_states, outputs))

    def mover(self, times: Array, states: Tensor, is_start: bool = False, levels: Tensor | None = None) -> Mover:
        # Nothing below may refer to `self`, which holds the tape and the moved initial state.
        problem, report = self._problem, self._on_backward
        field, steps = problem.field, None if is_start else dense_steps(self._tape)

        @functools.cache
        def rates() -> Tensor:
            before = field.usage.evaluations
            found = slopes_at(problem, times, states, steps, levels)
            report(field.usage.evaluations - before, None)
            return -found if is_start else found

        def by_slopes(cotangent: Tensor, last: bool) -> list[Tensor | None]:
            return [cotangent, (cotangent * rates()).sum(dim=2, keepdim=True), *[None] * len(problem.field.parameters)]

        def replay(states: Tensor, shifts: Tensor) -> Tensor:
            f = time_gradients.held(field.under_autograd, levels)
            return time_gradients.move(f, field_times(problem, times), states, shifts, is_start)

        def move(shifts: Tensor) -> Tensor:
            nested = partial(_differentiate, problem, replay, [states, shifts])
            derivative = Derivative(by_slopes, partial(_first_order_only, by_slopes) if steps else nested)
            return AdjointFunction.apply(states.clone, derivative, states, shifts, *problem.field.parameters)

        return move

    def _sweep(self, outputs: Outputs, cotangent: Tensor, last: bool) -> list[Tensor]:
        field = self._field
        before = field.usage.evaluations
        field.retain_activations = not last or self._problem.dense
        with field.differentiating():
            gradients, verdict = self._problem.adjoint.backward(
                self._tape, outputs, cotangent.contiguous(), self._failed
            )
        self._on_backward(field.usage.evaluations - before, verdict)
        field.advance_counters()
        pairs = zip(gradients.parameters, self._problem.field.parameters, strict=True)
        return [gradients.y0, *(as_gradient_of(x, total) for total, x in pairs)]

    def _replay_states(self, outputs: Outputs, cotangent: Tensor) -> Sequence[Tensor | None]:
        adjoint = self._problem.adjoint
        if torch.is_grad_enabled() and adjoint.is_continuous and not adjoint.is_lenient:
            raise NotImplementedError(
                f'adjoint="{adjoint.name}" gives first derivatives only. For create_graph=True, '
                'solve with adjoint="checkpoint", which is the default, or adjoint="direct".'
            )

        def replay(y0: Tensor) -> Tensor:
            failed = np.broadcast_to(self._failed, len(y0))
            self._resolved = self._resolved or direct.resolve_steps(self._tape.batched(), failed)
            readout = PlainReadout(self._resolved[0], Frame(self._field.under_autograd), replay=True)
            readout.start(y0)
            return readout.states(outputs, None)

        before = self._field.usage.evaluations
        gradients = _differentiate(self._problem, replay, [self._y0], cotangent)
        replayed = Verdict("the steps were replayed under plain autograd, because the gradient is nested or batched")
        self._on_backward(self._field.usage.evaluations - before, replayed.then(self._resolved and self._resolved[1]))
        return gradients


def _first_order_only(sweep: Callable[[Tensor, bool], list[Tensor | None]], cotangent: Tensor) -> list[Tensor | None]:
    if torch.is_grad_enabled():
        raise NotImplementedError(
            'with an implicit method, create_graph=True through output times or an event needs solve(adjoint="direct").'
        )
    return sweep(cotangent, False)


def _differentiate(
    problem: Problem, replay: Callable[..., Tensor], inputs: list[Tensor], cotangent: Tensor
) -> Sequence[Tensor | None]:
    """The gradients of `inputs` and of the parameters, with a history if grad mode is on."""
    field, create_graph = problem.field, torch.is_grad_enabled()
    with autocast_off(cotangent.device):
        with transforms_suspended(), field.guard.same_function(field), torch.enable_grad():
            # An input may depend on a parameter, or be one. A node of its own tells their gradients apart.
            own = [x.view_as(x) if x.requires_grad else x.detach().requires_grad_() for x in inputs]
            values, wanted = replay(*own), [*own, *problem.field.parameters]
        with field.guard.restored(), isolated(wanted):
            return torch.autograd.grad(values, wanted, cotangent, True, create_graph, materialize_grads=True)
