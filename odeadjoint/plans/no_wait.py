"""The graph plan's forward pass when the host may never read from the device.

Nothing can grow then. So the tape has residuals for the steps that are expected, and states for many more.
"""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.sensitivity import memory
from odeadjoint.sensitivity.batched_tape import BatchedTape, motion
from odeadjoint.sensitivity.problem import STILL, Problem
from odeadjoint.solvers.bodies import InitSegment, State, final_status, replace_lost_rows
from odeadjoint.solvers.engine import Burst
from odeadjoint.solvers.hybrid_step import try_step
from odeadjoint.solvers.segment import Forward, SegmentBounds, SegmentInputs
from odeadjoint.solvers.tape import Counters, Opening, Record

_MOST_ATTEMPTS = 2**24  # which float32 can count


def forward(problem: Problem) -> BatchedTape:
    assert problem.no_wait is not None
    plan, stepping, (segments, _, spans) = problem.plan, problem.forward, problem.no_wait.tables
    spans = spans if problem.step_share == 1 else spans * problem.step_share
    tape, y, healthy = BatchedTape(problem, problem.storage()), problem.y0, None
    tape.values, bursts = tape.outputs.blank(), _bursts(tape, len(segments))
    system, max_steps = Forward(bool(bursts[0].stored.residuals)), min(stepping.max_steps, _MOST_ATTEMPTS)
    start = plan.bind(_StartSegment(InitSegment(stepping.scheme, system), stepping.longest_step))
    body = try_step(stepping.scheme, system, tape.outputs.has_interior)
    if len(y) > 1:
        y, healthy = plan.bind(_healthy_start)(segments[0], y)
    state, block = None, None
    for segment in segments.unbind():
        y = y if state is None else plan.first(state)
        inputs, state, activations = start(segment, spans, *problem.tolerances, y, state)
        for burst in bursts:
            burst = burst._replace(outputs=tape.outputs, values=tape.values, attempts=max_steps, after=block)
            state, block = plan.advance(body, inputs, state, burst)
            tape.blocks.append(block)
        tape.blocks[-len(bursts)].opening = Opening(y, activations)
    assert block is not None and block.log is not None
    finish = plan.bind(_Finish(max_steps))
    tape.final_state, tape.counters = finish(state, problem.y0, *problem.tolerances, block.log[0], healthy)
    tape.outputs.finish(tape.values, tape.final_state)
    return tape


def _bursts(tape: BatchedTape, segments: int) -> list[Burst]:
    """The blocks of each segment."""
    problem = tape.problem
    assert problem.no_wait is not None
    if not problem.needs_tape:
        return [Burst(_MOST_ATTEMPTS, Record(False, False, False), is_read=False)]
    expected, most = problem.no_wait[1:]
    residuals = Burst(memory.with_headroom(expected), Record(True, False, True), is_read=False)
    if most is None:
        return [residuals]
    spare = memory.spare_steps(most, segments * (problem.state_bytes + 64 * len(problem.y0)))
    states = Burst(max(spare, problem.adjoint.checkpoints or 0), Record(True, False, False), is_read=False)
    # One row's rejected step may leave NaN in the activations, and only the host could notice that.
    if tape.storage.keep != "activations" or len(problem.y0) > 1 or segments > 1:
        return [states]
    fitting = max(1, memory.no_wait_budget(problem.y0.device) // tape.step_bytes)
    return [residuals._replace(steps=min(residuals.steps, fitting)), states]


@dataclass(frozen=True)
class _StartSegment:
    """Makes a segment's inputs from one entry of `TimeTables.segments`, and starts it."""

    init: InitSegment
    longest_step: float

    def __call__(
        self, field: Any, segment: Tensor, spans: Tensor, rtol: Tensor, atol: Tensor, y: Tensor, previous: State | None
    ) -> tuple[Any, ...]:
        longest = spans.where(spans > 0, 1.0) * (1 if self.init.scheme.control else 2)
        longest = longest.clamp(max=self.longest_step) if self.longest_step < math.inf else longest
        bounds = SegmentBounds(*(_by_row(x, y) for x in (*segment.unbind(), longest)))
        inputs = SegmentInputs(bounds, Tolerances(rtol, atol), None)
        return inputs, *self.init(field, inputs, y, previous, None)


def _healthy_start(field: Any, segment: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    bounds = SegmentBounds(*(_by_row(x, y) for x in (*segment.unbind(), segment[0])))  # the longest step is not used
    return replace_lost_rows(field, bounds.field_time(bounds.start, torch.zeros_like(bounds.start)), y)


def _by_row(columns: Tensor, y: Tensor) -> Tensor:
    return columns[:, None].expand(len(y), 1).contiguous()


@dataclass(frozen=True)
class _Finish:
    """The final state and the table of `Counters`. `head` is the first row of the last block's log."""

    max_steps: int

    def __call__(
        self, field: Any, state: State, y0: Tensor, rtol: Tensor, atol: Tensor, head: Tensor, healthy: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        status, is_spent = final_status(state), head.flatten()[1] >= self.max_steps
        status = status.masked_fill((status == int(Status.TAPE_FULL)) & is_spent, int(Status.MAX_STEPS))
        status = status if healthy is None else status.where(healthy, int(Status.NOT_FINITE))
        recorded = state.steps.where(status == 0, 0.0)
        at_rest = recorded.sign().where(motion((rtol, atol), y0, state.y)[:, None] <= STILL, 0.0)
        rejected = state.attempts - state.steps
        counters = Counters(
            status, state.steps, rejected, state.attempts, recorded, at_rest, torch.zeros_like(recorded)
        )
        return state.y, torch.stack(counters)[:, :, 0].long()
