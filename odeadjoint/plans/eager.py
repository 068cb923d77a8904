"""The plan that runs bodies as they are written: any `f`, on any device."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from odeadjoint.core.field import EagerField
from odeadjoint.core.host import Array, upload
from odeadjoint.core.vector_field import Mispredicted
from odeadjoint.plans.batched import BatchedPlan
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.discrete import ReverseStep
from odeadjoint.sensitivity.interfaces import Plan
from odeadjoint.solvers.engine import Body, Burst
from odeadjoint.solvers.host_steps import HostSteps, can_step_on_host
from odeadjoint.solvers.outputs import Outputs
from odeadjoint.solvers.tape import RUNNING, Block, Progress, Record, StepReport


class HostLoops(BatchedPlan):
    """Both loops in Python, on the vector field `f`. The host reads each attempt before it makes the next."""

    name = "eager"
    is_asynchronous = False
    fallback_reason = ""

    def __init__(self, f: Any, field: EagerField) -> None:
        self._f, self._field = f, field
        self.differentiable, self.activation_bytes = field.differentiable, field.activation_bytes

    def bind(self, body: Body) -> Body:
        return partial(body, self._f)

    def advance(self, body: Body, inputs: Any, state: Any, burst: Burst) -> tuple[Any, Block]:
        block, try_step = _GrowingBlock(inputs, burst), self.bind(body)
        if self.name == "eager" and can_step_on_host(body, state):
            steps = HostSteps(body, self._f, inputs, state, min(burst.steps, burst.attempts))  # type: ignore[arg-type]
            for report, record in steps:
                self.confirm()
                block.add(report, record)
                del record
                if not block.has_room:
                    break
            state = steps.state()
        while block.goes_on:
            before, (state, report, record) = state, try_step(inputs, state)
            self.confirm()
            latest = report.numpy(force=True)[..., 0]
            is_accepted = StepReport.of(latest).size.any()
            block.add(latest, record if is_accepted else None)
            # Under plain autograd a rejected step, which may hold NaN, must leave the graph.
            if not is_accepted and state.y.requires_grad:
                state = state._replace(y=before.y, slope=before.slope)
            del before, record
        return state, block.finished()

    def seeds(self, tape: BatchedTape, outputs: Outputs, cotangent: Tensor) -> Iterator[Tensor | None]:
        return outputs.seeds(cotangent, tape.reports)

    def reverse(self, body: ReverseStep, sweep: Any, block: Block, seeds: Any) -> Any:
        (states, _, residuals), undo_step = block.columns, self.bind(body)
        for index in reversed(range(block.length)):
            if residuals is None:
                report = upload(block.reports[index][:, :, None], states[index])
                (sweep,) = undo_step(sweep, next(seeds), None, block.inputs, report, states[index])
            else:
                (sweep,) = undo_step(sweep, next(seeds), residuals[index])

        return sweep

    def expected_steps(self, loop: Hashable, taken: int | None = None) -> None:
        """Lists grow as they must."""

    def confirm(self) -> None:
        pass

    def pack(self, tree: Any) -> Any:
        return tree

    def pack_once(self, key: Hashable, make: Callable[[], Any]) -> Any:
        return make()

    def unpack(self, packed: Any) -> Any:
        return packed

    def first(self, packed: Any) -> Tensor:
        return packed[0]

    def reevaluating(self) -> AbstractContextManager[None]:
        return self._field.guard.same_function(self._f)

    def eager(self) -> Plan | None:
        return self


class _GrowingBlock:
    """The attempts of one burst so far. It writes the outputs that their steps pass."""

    def __init__(self, inputs: Any, burst: Burst) -> None:
        self._inputs, self._burst = inputs, burst
        self._reports, self._columns = list[Array](), Record(*([] if is_stored else None for is_stored in burst.stored))
        self._outputs = burst.outputs if burst.outputs and burst.outputs.has_interior else None
        self._unfilled, self._attempts = list[Tensor](), 0

    def add(self, latest: Array, record: Record | None) -> None:
        """Add an attempt, which has a `record` if any row has moved."""
        self._latest, self._attempts = latest, self._attempts + 1
        if record is None:
            return
        self._reports.append(latest)
        for column, entry in zip(self._columns, record, strict=True):
            if column is not None:
                column.append(entry)
        if self._outputs:
            self._unfilled.append(record.stages)
            if len(self._unfilled) >= self._burst.window:
                self._fill()

    @property
    def has_room(self) -> bool:
        return len(self._reports) < self._burst.steps and self._attempts < self._burst.attempts

    @property
    def goes_on(self) -> bool:
        return not self._attempts or (self.has_room and RUNNING in StepReport.of(self._latest).status)

    def finished(self) -> Block:
        self._fill()
        return Block(self._inputs, self._columns, known=Progress(self._reports, self._latest, self._attempts))

    def _fill(self) -> None:
        if self._outputs and self._unfilled:
            self._outputs.fill(self._burst.values, self._reports[-len(self._unfilled) :], self._unfilled)
            self._unfilled = []


class EagerPlan(HostLoops):
    """Calls `f` itself, and watches it for parameters and random draws."""

    def __init__(self, field: EagerField) -> None:
        super().__init__(field, field)
        field.randomness.start_looking()

    def confirm(self) -> None:
        if self._field.found_late_draws():
            raise Mispredicted


class AutogradPlan(HostLoops):
    """Leaves `f` to the caller's autograd, and so needs to know nothing about it."""

    def __init__(self, field: EagerField) -> None:
        super().__init__(field.under_autograd, field)

    def reevaluating(self) -> AbstractContextManager[None]:
        return nullcontext()


def in_place_of_compiled(field: EagerField) -> Plan | None:
    """Only a solve that has called `f` has spot checks. A prepared one has not, and must not."""
    return EagerPlan(field) if field.guard.spot_checks else None
