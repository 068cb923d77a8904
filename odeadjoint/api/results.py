"""From a finished forward pass to the differentiable `Solution`."""

from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.ends import read_ends
from odeadjoint.api.run import ForwardResult
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.api.transforms import Lowering
from odeadjoint.core.api_boundary import api_boundary
from odeadjoint.core.errors import Status, warn_accuracy
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.frame import Frame
from odeadjoint.core.host import Array, read_grid, read_numbers, requires_grad, select, upload
from odeadjoint.core.switches.roles import Role
from odeadjoint.core.timeline import read_times
from odeadjoint.core.torch_private import transform_is_active, transforms_suspended, version
from odeadjoint.sensitivity import time_gradients
from odeadjoint.sensitivity.interfaces import Verdict
from odeadjoint.sensitivity.readout import PlainReadout, Readout, SweptReadout
from odeadjoint.sensitivity.slopes import dense_steps, field_times, slopes_at, watch_start_time
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.events import Crossing


class _Stop(NamedTuple):
    """Where each row stopped: at its event, or else at the end."""

    crossing: Crossing
    y: Tensor
    shift: Tensor | None  # zeros that carry the gradient of the time


class Results:
    """Attaches the autograd history to the states of a forward pass, at its outputs, its event and any later times."""

    def __init__(self, result: ForwardResult, inputs: AutogradInputs, lowering: Lowering | None) -> None:
        self._inputs, self._lowering, self._status, tape = inputs, lowering, result.status, result.steps
        self._problem = problem = tape.problem
        self._constraints = result.constraints
        self._frame = lowering.frame(problem.field) if lowering else Frame(problem.field.under_autograd)
        counts = [self._per_row(x) for x in (result.tape.outcomes.steps, result.tape.outcomes.rejected)]
        verdict = Verdict(lowering.note if lowering else "").then(result.verdict)
        self._stats = Stats(counts[0], counts[1], 0, 0, problem.plan.name, result.engine_reason, *verdict)
        self._plain = self._readout = self._choose_readout(tape, result.verdict.note)
        if problem.dense and isinstance(self._readout, SweptReadout):
            self._plain = PlainReadout(tape.batched(), self._frame, replay=False)
        self._dense_steps, self._crossing, self._outputs = dense_steps(tape), tape.crossing, tape.outputs
        self._ends = read_ends(result.tape)  # if the event is part of the field
        # The tape must let go of the values, whose autograd node is going to hold the tape.
        self._values: Tensor | None = result.tape.values
        result.tape.values = result.tape.values.detach()
        result.tape.values_version = version(result.tape.values)
        self._stop: _Stop | None = None

    def solution(self) -> Solution:
        inputs, problem, field = self._inputs, self._problem, self._problem.field
        ys, status = self._states(), self._per_row(self._status)
        events = self._event_fields(self._stop) if self._stop else {}
        if self._ends or self._stop:
            counts = self._ends.counts if self._ends else self._stop.crossing.fired.any(axis=1)  # type: ignore[union-attr]
            events["event_count"] = self._per_row(counts.astype(int))
        if self._ends and (requires_grad(ys) or Role.SENSITIVITY in problem.forward.scheme.roles):
            self._ends.warn_of_doubts()
        field.advance_counters()
        self._stats.f_evals = field.usage.slopes + field.usage.linearizations
        return Solution(
            ts=self._output_times(),
            ys=inputs.layout.unflatten(ys),
            success=status == 0,
            status=Status(status) if isinstance(status, int) else status,
            stats=self._stats,
            _interpolate=self._interpolate if problem.dense else None,
            _parameters=inputs.as_given(field.parameters),
            **events,
        )

    def _choose_readout(self, tape: Tape, note: str) -> Readout:
        problem = self._problem
        if not problem.adjoint.uses_autograd or problem.plan.name == "fused":
            problem.field.close()
            return SweptReadout(tape, self._status != 0, partial(note_backward, self._stats, note))
        is_needed = (problem.field.collecting and problem.field.differentiable) or problem.dense
        return PlainReadout(tape.batched(), self._frame, replay=is_needed and not problem.adjoint.is_one_pass)

    def _states(self) -> Tensor:
        y0, shifts, times = self._inputs.y0, self._inputs.shifts(self._inputs.t), self._problem.timeline.outputs
        adjoint = self._problem.adjoint
        if adjoint.uses_autograd and not adjoint.is_one_pass and self._problem.field.parameters and not self._lowering:
            y0 = y0 if y0.requires_grad else y0.detach().requires_grad_()  # `f` may differentiate with respect to `y`
        if self._lowering and self._status.any():
            y0 = y0.where(self._lifted(self._status[:, None] == 0), self._frame.lift(self._problem.y0))  # not NaN
        if shifts is not None and self._constraints:
            y0 = self._constraints.moved(times[0], y0, shifts[0], is_start=True)
        elif shifts is not None and not adjoint.is_one_pass:  # which has started from there
            y0 = self._readout.mover(times[:1], y0[None], is_start=True)(shifts[:1])[0]
            if self._problem.is_stiff and y0.requires_grad and not self._lowering:
                watch_start_time(self._problem, y0)
        self._readout.start(y0)
        states, self._values = self._readout.states(self._outputs, self._values), None
        if crossing := self._crossing:
            self._stop, states, times = self._stopped(crossing, states[-1]), states[:-1], times[:-1]
        elif self._ends and (crossing := self._ends.crossing):
            self._stop, times = self._stopped(crossing, states[-1]), np.minimum(times, crossing.time)
        return self._finished(times, states, shifts, self._readout)

    def _finished(self, times: Array, states: Tensor, shifts: Tensor | None, readout: Readout) -> Tensor:
        """`states` with the gradients of their times, held from the event on, and NaN in rows that failed."""
        moved = readout.mover(times, states)(shifts) if shifts is not None and len(times) else states
        if self._constraints:
            moved = self._constraints.at_the_ends(self._problem.timeline, times, states, shifts, moved)
        states = moved
        if self._stop:
            rounded, crossing = self._problem.timeline.rounded, self._stop.crossing
            held = (rounded(times) >= rounded(crossing.time)) & crossing.fired.any(axis=1)
            # The copies are contiguous also under vmap, which `where` needs on MPS.
            states = torch.where(self._lifted(held[:, :, None]), self._stop.y.clone(), states.clone())
        return self._only_in(self._status == 0, states)

    def _stopped(self, crossing: Crossing, y: Tensor) -> _Stop:
        event, times = self._inputs.event, crossing.time[None]
        assert event is not None and self._problem.event is not None
        # The search's own state lies on the zero more exactly than one that is interpolated again.
        y = self._frame.lift(crossing.y.detach()) + (y - y.detach())
        t = field_times(self._problem, times)[0]
        value = event(self._frame.lift(t), y)
        by_jump = self._jump_shift()
        if not (crossing.fired.any() and requires_grad([y, value, by_jump])):
            return _Stop(crossing, y, None)
        located = crossing.fired & (self._ends.jumps < 0)[:, None] if self._ends else crossing.fired
        with self._lowering.outside() if self._lowering else autocast_off(y.device):
            levels = None if crossing.levels is None else upload(crossing.levels, crossing.y)
            rate = slopes_at(self._problem, times, crossing.y[None], self._dense_steps, levels)[0]
            delays = time_gradients.event_delays(self._problem.event, t, crossing.y, rate, located)
        move = self._readout.mover(times, y[None], levels=levels)
        found = self._lifted(np.asarray(crossing.fired.any(axis=1, keepdims=True)))

        def where_found(t: Tensor, y: Tensor) -> Tensor:
            # In another row the function may have an infinite slope, and zero times that is NaN.
            return event(t.where(found, t.detach()), y.where(found, y.detach()))

        shift = time_gradients.event_shift(
            where_found, self._frame.lift(t), y, self._frame.lift(delays), lambda shift: move(shift[None])[0]
        )
        shift = shift if by_jump is None else shift + by_jump
        return _Stop(crossing, move(shift[None])[0], shift)

    def _jump_shift(self) -> Tensor | None:
        """Zeros that carry the gradient of the time, in each row that a jump has brought to its event."""
        jumps = self._inputs.jumps
        if not (self._ends and jumps and jumps.times is not None):
            return None
        numbers = self._lifted(self._ends.jumps[:, None])
        times = jumps.time_matrix().expand(-1, len(numbers)).T.gather(1, numbers.clamp(min=0))
        return select(numbers >= 0, times - times.detach(), 0.0)

    def _event_fields(self, stop: _Stop) -> dict[str, Any]:
        layout, event = self._inputs.layout, self._inputs.event
        assert event is not None
        fired = stop.crossing.fired & (self._status == 0)[:, None]
        time = self._event_time(stop.crossing.time, fired.any(axis=1))
        time = self._only_in(fired.any(axis=1), time if stop.shift is None else time + stop.shift.to(time.dtype))
        return {
            "event_t": time.reshape((layout.rows,) if layout.per_sample else ()),
            "event_y": layout.unflatten(self._only_in(fired.any(axis=1), stop.y.clone())),
            "event_fired": self._lifted(fired).reshape(event.shape),
        }

    def _event_time(self, local: Array, found: Array) -> Tensor:
        """In the solver's dtype, unless the caller's own times are wider."""
        problem, t, like = self._problem, self._inputs.t, self._problem.y0
        if isinstance(t, Tensor) and t.dtype == torch.float64 and t.device == like.device:
            like = like.new_empty(0, dtype=t.dtype)
        times = problem.timeline.absolute(local)
        rounding = torch.finfo(like.dtype).eps * np.abs(times)
        if (found & (rounding > max(1e-3, 10 * problem.rtol) * problem.timeline.whole_span)).any():
            warn_accuracy(
                f"{like.dtype} is too coarse for event_t at such late times. Shift time so that it stays near zero, "
                "or pass t as a float64 tensor on the device of y0.",
                "time",
            )
        return self._frame.lift(upload(times[:, None], like))

    def _output_times(self) -> Tensor:
        t = self._inputs.t
        if isinstance(t, Tensor):
            return t
        if self._lowering and self._lowering.maps(t):
            return self._lowering.lift_times(t, self._problem.y0)
        return upload(read_numbers(t, "t").astype(float), self._problem.y0)

    @api_boundary
    def _interpolate(self, times: Any) -> Any:
        problem, layout = self._problem, self._problem.field.function.layout
        numbers, is_scalar = self._read_times(times)
        local = problem.timeline.locate(read_times(numbers, "times", layout))
        local = np.minimum(local, self._stop.crossing.time) if self._stop else local
        # Under a transform that began after the solve, only the times can belong to it.
        is_late = transform_is_active() and not self._lowering
        with autocast_off(layout.device):
            with transforms_suspended() if is_late else nullcontext():
                states = self._readout.states(problem.outputs(local), None)
            calls_f = is_late or (self._constraints and isinstance(self._readout, SweptReadout))
            with problem.field.guard.restored() if calls_f else nullcontext():
                readout, shifts = self._plain if is_late else self._readout, self._inputs.shifts(times)
                if readout is not self._readout and self._dense_steps and states.requires_grad and shifts is not None:
                    raise NotImplementedError(  # the rates of its dense output have no history
                        'with an implicit method, a transform of the dense output in time needs adjoint="direct", '
                        "or a solve under torch.no_grad()."
                    )
                states = self._finished(local, states, shifts, readout)
        return self._inputs.layout.unflatten(states[0] if is_scalar else states)

    def _read_times(self, times: Any) -> tuple[Array, bool]:
        if self._lowering:
            return self._lowering.times(times, "times")
        numbers = read_grid(times, "times")
        return np.atleast_1d(numbers), numbers.ndim == 0

    def _only_in(self, rows: Array, x: Tensor) -> Tensor:
        """NaN in the other rows."""
        return x if rows.all() else x.contiguous().where(self._lifted(rows[:, None]), torch.nan)

    def _lifted(self, array: Array) -> Tensor:
        return self._frame.lift(upload(array, self._problem.y0))

    def _per_row(self, counts: Array | Tensor) -> int | Tensor:
        if not self._problem.field.function.layout.per_sample:
            return int(counts[0])
        if isinstance(counts, Tensor):
            return counts
        if not (self._lowering or counts.any()):  # nothing to upload
            return self._problem.y0.new_zeros(len(self._problem.y0), dtype=torch.int64)
        return self._lifted(counts[:, None]).reshape((-1,) if self._inputs.layout.per_sample else ())


def note_backward(stats: Stats, standing: str, evaluations: int, verdict: Verdict | None) -> None:
    stats.backward_f_evals += evaluations
    if verdict is not None:
        stats.gradient_note, stats.gradient_error = Verdict(standing).then(verdict)
