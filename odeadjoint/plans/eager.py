"""The plan that runs bodies as they are written: any `f`, on any device."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import Tensor

from odeadjoint.core.field import EagerField
from odeadjoint.core.host import upload
from odeadjoint.core.vector_field import Mispredicted
from odeadjoint.plans.batched import BatchedPlan
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.discrete import ReverseStep
from odeadjoint.sensitivity.interfaces import Plan
from odeadjoint.solvers.engine import Body, Burst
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
        reports, columns = [], Record(*([] if is_stored else None for is_stored in burst.stored))
        outputs = burst.outputs if burst.outputs and burst.outputs.has_interior else None
        unfilled, attempts, goes_on = list[Tensor](), 0, True
        while goes_on:
            before, (state, report, record) = state, body(self._f, inputs, state)
            self.confirm()
            latest, attempts = report.numpy(force=True)[..., 0], attempts + 1
            if StepReport.of(latest).size.any():
                reports.append(latest)
                unfilled += [record.stages] if outputs else []
                for column, entry in zip(columns, record, strict=True):
                    if column is not None:
                        column.append(entry)
            elif (
                state.y.requires_grad
            ):  # under plain autograd a rejected step, which may hold NaN, must leave the graph
                state = state._replace(y=before.y, slope=before.slope)
            del before, record
            has_room = len(reports) < burst.steps and attempts < burst.attempts
            goes_on = has_room and (StepReport.of(latest).status == RUNNING).any()
            if outputs and unfilled and (len(unfilled) >= burst.window or not goes_on):
                outputs.fill(burst.values, reports[-len(unfilled) :], unfilled)
                unfilled.clear()
        return state, Block(inputs, columns, known=Progress(reports, latest, attempts))

    def seeds(self, tape: BatchedTape, outputs: Outputs, cotangent: Tensor) -> Iterator[Tensor | None]:
        return outputs.seeds(cotangent, tape.reports)

    def reverse(self, body: ReverseStep, sweep: Any, block: Block, seeds: Any) -> Any:
        states, _, residuals = block.columns
        for index in reversed(range(block.length)):
            if residuals is None:
                report = upload(block.reports[index][:, :, None], states[index])
                (sweep,) = body(self._f, sweep, next(seeds), None, block.inputs, report, states[index])
            else:
                (sweep,) = body(self._f, sweep, next(seeds), residuals[index])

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
