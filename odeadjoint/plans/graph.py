"""The plan that compiles each body for the whole batch, and runs both loops on the device as CUDA graphs."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import numpy as np
from torch import Tensor

from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import upload
from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.plans import no_wait
from odeadjoint.plans.batched import BatchedPlan
from odeadjoint.plans.budget import BUILDING_SECONDS, Budget
from odeadjoint.plans.device_loop import Control, DeviceLoop, Move, output_arguments
from odeadjoint.plans.eager import in_place_of_compiled
from odeadjoint.plans.graph_cache import GraphCache, library_settings
from odeadjoint.plans.packed import PackedRows, PackedTree
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.discrete import ReverseStep
from odeadjoint.sensitivity.interfaces import Gradients, OnStep, Plan
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.solvers.engine import Body, Burst
from odeadjoint.solvers.outputs import Outputs
from odeadjoint.solvers.tableau import Tableau
from odeadjoint.solvers.tape import LOG_HEAD, Block, Record


class GraphPlan(BatchedPlan):
    """One solve's use of a `GraphCache`, with a copy of the tensors that `f` reads.

    Args:
        check: Raises `Mispredicted` unless the cache and `constants` are what `f` does now.
    """

    name = "graph"
    is_asynchronous = True

    def __init__(
        self,
        cache: GraphCache,
        settings: Hashable,
        constants: list[Tensor],
        field: EagerField,
        check: Callable[[], None] | None,
    ) -> None:
        self._cache, self._field, self._check, self._locked = cache, field, check, cache.graphs.locked
        self._settings = settings
        with self._locked():
            self._constants = cache.snapshot(constants)
        self.differentiable, self.activation_bytes = cache.field.differentiable, cache.field.activation_bytes
        self.fallback_reason = ""

    def forward(self, problem: Problem, on_step: OnStep = None) -> BatchedTape:
        return no_wait.forward(problem) if problem.no_wait else super().forward(problem, on_step)

    def backward(self, *arguments: Any, **keywords: Any) -> Gradients:
        if is_capturing(self._cache.graphs.device):
            self._cache.forget_constants()  # this capture need not be that of the forward pass
        return super().backward(*arguments, **keywords)

    def bind(self, body: Body) -> Body:
        return partial(self._call, body)

    def _call(self, body: Body, *args: Any) -> tuple[Any, ...]:
        arguments = [PackedTree.of(x) for x in args]
        with self._locked():
            graph = self._cache.body(body, arguments, self._constants, self._settings)
            self._field.usage.add(graph.usage)
            return graph.call(arguments)

    def advance(self, body: Any, inputs: Any, state: Any, burst: Burst) -> tuple[Any, Block]:
        arguments, outputs = [PackedTree.of(inputs), PackedTree.of(state)], burst.outputs
        outputs = outputs if outputs and outputs.has_interior else None
        with self._locked():
            tableau = outputs.tableau if outputs else body.scheme.tableau
            loop = self._loop(_Unpacked(body), arguments, 1, tableau)
            loop.body.buffers[0].load(arguments[0])
            loop.body.set_carry(arguments[1])
            block = _run_forward(loop, inputs, burst._replace(outputs=outputs), body.scheme.report_entries)
            state = loop.body.carry()
        self.confirm()
        if burst.is_read:
            self._field.usage.add(loop.usage, block.progress.attempts)
            if 2 * block.length < burst.steps:  # a few steps must not hold the memory of many
                block.columns = Record(*(x if x is None else x[: block.length].clone() for x in block.columns))
        else:
            self._field.usage.per_attempt = loop.usage.slopes + loop.usage.linearizations
        return state, block

    def seeds(self, tape: BatchedTape, outputs: Outputs, cotangent: Tensor) -> tuple[Outputs, Tensor] | None:
        self._settings = library_settings()  # a backward pass need not have those of its solve
        return outputs.in_order(cotangent) if outputs.has_interior else None

    def reverse(self, body: ReverseStep, sweep: Any, block: Block, seeds: Any) -> Any:
        (states, _, residuals), outputs = block.columns, seeds and seeds[0]
        y, log = states[0], _log_of(block)
        stages = y.new_empty(len(y), 1 + len(body.scheme.tableau.b), y.shape[1]) if outputs else None
        # The last arguments are loaded from the tape. Here they, and the seeds, only give the layout.
        columns = [log[LOG_HEAD:, :, :, None], states] if residuals is None else [residuals]
        given = [sweep, stages, *([None, block.inputs] if residuals is None else []), *(x[0] for x in columns)]
        arguments = [PackedTree.of(x) for x in given]
        with self._locked():
            loop = self._loop(body, arguments, 0, outputs.tableau if outputs else body.scheme.tableau, y)
            buffers = loop.body.buffers
            loop.body.set_carry(arguments[0])
            if residuals is None:
                buffers[3].load(arguments[3])
            dense = output_arguments(outputs, seeds[1], buffers[1].buffer) if outputs else {}
            places = zip(buffers[-len(columns) :], map(_first_row, columns), strict=True)
            loads = [Move(buffer.buffer.data_ptr(), x.data_ptr(), x.nbytes, x.nbytes) for buffer, x in places]

            sizes = {"rows": len(y), "width": y.shape[1], "report_entries": log.shape[1]}
            loop.run(Control(is_backward=1, log=log.data_ptr(), **sizes, **dense), [], loads)
            sweep = loop.body.carry()
        if block.known:
            self._field.usage.add(loop.usage, block.length)
        else:
            self._field.usage.per_step = loop.usage.vjps
        return sweep

    def _loop(
        self, body: Body, arguments: list[PackedTree], carried: int, tableau: Tableau, y: Any = None
    ) -> DeviceLoop:
        allow_interrupt()
        loop = self._cache.loop(body, arguments, self._constants, self._settings, carried, tableau, y)
        self.fallback_reason = self.fallback_reason or loop.fallback_reason
        return loop

    def expected_steps(self, loop: Hashable, taken: int | None = None) -> int:
        with self._locked():
            if taken is not None:
                self._cache.step_counts.put(loop, taken)
            return taken or self._cache.step_counts.get(loop) or 0

    def confirm(self) -> None:
        check, self._check = self._check, None
        if check:
            check()

    def pack(self, tree: Any) -> PackedTree:
        return PackedTree.of(tree).in_one_piece()

    def pack_once(self, key: Hashable, make: Callable[[], Any]) -> PackedTree:
        with self._locked():
            if (packed := self._cache.packed.get(key)) is None:
                self._cache.packed.put(key, packed := self.pack(make()))
        return packed

    def unpack(self, packed: Any) -> Any:
        return packed.unpack() if isinstance(packed, PackedTree) else packed

    def first(self, packed: Any) -> Tensor:
        return packed.tensors(1)[0] if isinstance(packed, PackedTree) else packed[0]

    def reevaluating(self) -> AbstractContextManager[None]:
        """The trace already holds the Python state that `f` had."""
        return self._field.guard.restored(rebind=False)

    def eager(self) -> Plan | None:
        return in_place_of_compiled(self._field)


@dataclass(frozen=True)
class _Unpacked:
    """A `TryStep` whose record's columns are separate results, so that each can be stored or not."""

    body: Body

    def __call__(self, *args: Any) -> tuple[Any, ...]:
        state, report, (y, stages, residuals) = self.body(*args)
        return state, report, *(x if x is None else x.contiguous() for x in (y, stages)), residuals


def _run_forward(loop: DeviceLoop, inputs: Any, burst: Burst, entries: int) -> Block:
    """Allocate a block, and launch the loop that fills it."""
    body, state = loop.body, loop.carry_views
    (rows, width), is_logged = state.y.shape, burst.is_read or any(burst.stored)
    log = state.y.new_empty(LOG_HEAD + burst.steps * is_logged, entries, rows)
    size, report = log.nbytes // len(log), body.parts[1].data_ptr()
    stores = [Move(log.data_ptr() + size, report, size), Move(log.data_ptr() + LOG_HEAD * size, report, size, size)]
    del stores[1 + is_logged :]
    columns = []
    for is_stored, schema, part in zip(burst.stored, body.schemas[2:], body.parts[2:], strict=True):
        columns.append(schema.empty_rows(burst.steps, part.device) if is_stored else None)
        stores += [_store(columns[-1], part)] if is_stored else []
    control = Control(
        rows=rows,
        width=width,
        log=log.data_ptr(),
        capacity=burst.steps,
        most_attempts=burst.attempts,
        must_try=burst.is_read,
        earlier_log=burst.after.log.data_ptr() if burst.after and burst.after.log is not None else 0,
        report=report,
        status=state.status.data_ptr(),
        **(output_arguments(burst.outputs, burst.values, body.parts[3]) if burst.outputs else {}),
    )
    loop.run(control, stores)
    return Block(inputs, Record(*columns), log)


def _store(column: Any, result: Tensor) -> Move:
    rows = column.rows if isinstance(column, PackedRows) else column
    size = rows.nbytes // len(rows)
    return Move(rows.data_ptr(), result.data_ptr(), size, size)


def _first_row(column: Any) -> Tensor:
    """The memory of a column's first step. A column that the host made has only that."""
    first = column[0]
    return first.in_one_piece().contents if isinstance(first, PackedTree) else first


def _log_of(block: Block) -> Tensor:
    if block.log is not None:
        return block.log
    log = np.array([block.reports[0]] * (LOG_HEAD + 1))
    log[0] = 1
    return upload(log, block.columns.state[0])


class OneShape:
    """A compiled field that serves no other batch size."""

    def differs_only_in_rows(self, other: Any) -> bool:
        return False

    def for_rows(self, rows: int) -> NoReturn:
        raise CannotCompile("the graph engine compiles each shape anew")


class GraphField(OneShape):
    """A traced `f` that the graph engine can run."""

    can_be_recorded = True

    def __init__(self, cache: GraphCache, settings: Hashable) -> None:
        self._cache, self._settings = cache, settings
        self.graphs: Graphs | None = cache.graphs

    def plan(self, constants: list[Tensor], field: EagerField, check: Callable[[], None] | None) -> GraphPlan:
        return GraphPlan(self._cache, self._settings, constants, field, check)


class GraphCompiler:
    name = "graph"
    chosen = "this problem repeats"

    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs
        self.context: Any = (graphs, library_settings())

    def pays(self, trace: FieldTrace, budget: Budget, has_repeated: bool) -> bool:
        """Graphs serve one shape alone."""
        return has_repeated

    def compile(self, trace: FieldTrace, other_time: Tensor, budget: Budget | None) -> GraphField:
        program, literals = trace.verified_program(other_time)
        with self._graphs.locked():
            self._graphs.check_capture(lambda: program.run([*trace.inputs, *trace.constants, *literals]))
        if budget:
            budget.spend_on_building(BUILDING_SECONDS)
        return GraphField(GraphCache(trace, program, literals, self._graphs), self.context[1])
