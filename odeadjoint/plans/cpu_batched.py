"""The graph engine on a CPU. Each body is compiled for the whole batch, and the host runs the loops."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.batched.cpu_executable import CpuExecutable
from odeadjoint.compiler.targets import cxx
from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.compiler.tracing.traced_field import TracedField, TracedProgram
from odeadjoint.core.field import EagerField
from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.plans.budget import BUILDING_SECONDS, Budget
from odeadjoint.plans.captured import record_body
from odeadjoint.plans.eager import HostLoops, in_place_of_compiled
from odeadjoint.plans.graph import OneShape
from odeadjoint.plans.lru import LRU
from odeadjoint.plans.packed import PackedTree
from odeadjoint.sensitivity.interfaces import Plan
from odeadjoint.solvers.engine import Body

_MOST_BODIES = 48
_USUAL_BODIES = 3  # builds that a solve and its gradient are worth


class _CompiledBody:
    """One body, for one layout of its arguments."""

    def __init__(
        self, body: Body, make_field: Callable[..., TracedField], constants: list[Tensor], arguments: list[PackedTree]
    ) -> None:
        # Copies own their memory, as the tensors of a trace must seem to.
        constants, *copies = (
            [x.detach().clone() for x in part] for part in (constants, *(x.laid_out() for x in arguments))
        )
        trees, field = [x.schema.nest(part) for x, part in zip(arguments, copies, strict=True)], make_field(constants)
        given = [x for part in (constants, *copies) for x in part]
        program, self._schemas, inputs = record_body(partial(body, field, *trees), given, torch.device("cpu"))
        self._tables, self._executable, self.usage = inputs[len(given) :], CpuExecutable(program), field.usage

    def __call__(self, constants: list[Tensor], arguments: list[PackedTree]) -> tuple[Any, ...]:
        inputs = [*constants, *(x for argument in arguments for x in argument.laid_out()), *self._tables]
        results = iter(self._executable(inputs))
        return tuple([schema.nest([next(results) for _ in schema.slots]) for schema in self._schemas])


class CpuBatchedField(OneShape):
    """A traced `f`, with the bodies that its solves share."""

    graphs: Graphs | None = None
    can_be_recorded = False

    def __init__(self, trace: FieldTrace, other_time: Tensor) -> None:
        self.program = TracedProgram(trace, *trace.verified_program(other_time))
        self._bodies: LRU[_CompiledBody | str] = LRU(_MOST_BODIES)
        self._lock, example = threading.RLock(), self.program.field(self.program.constants(trace.constants))
        self.differentiable, self.activation_bytes = example.differentiable, example.activation_bytes

    def body(self, body: Body, constants: list[Tensor], arguments: list[PackedTree]) -> _CompiledBody | str:
        """The compiled `body`, or why there is none."""
        key: Hashable = body, *[x.schema for x in arguments]
        with self._lock:
            if (compiled := self._bodies.get(key)) is None:
                try:
                    compiled = _CompiledBody(body, self.program.field, constants, arguments)
                except CannotCompile as refusal:
                    compiled = str(refusal)
                self._bodies.put(key, compiled)
        return compiled

    def plan(self, constants: list[Tensor], field: EagerField, check: Callable[[], None] | None) -> "CpuBatchedPlan":
        return CpuBatchedPlan(self, constants, field, check)


class CpuBatchedPlan(HostLoops):
    """One solve's use of a `CpuBatchedField`, with a copy of the tensors that `f` reads."""

    name = "graph"

    def __init__(
        self, compiled: CpuBatchedField, constants: list[Tensor], field: EagerField, check: Callable[[], None] | None
    ) -> None:
        self._compiled, self._field, self._check = compiled, field, check
        self._constants = compiled.program.constants([x.detach().clone() for x in PackedTree.of(constants).laid_out()])
        self.differentiable, self.activation_bytes = compiled.differentiable, compiled.activation_bytes

    def bind(self, body: Body) -> Body:
        return partial(self._call, body)

    def _call(self, body: Body, *args: Any) -> tuple[Any, ...]:
        allow_interrupt()
        arguments = [PackedTree.of(x) for x in args]
        if isinstance(compiled := self._compiled.body(body, self._constants, arguments), str):
            self.fallback_reason, field = compiled, self._compiled.program.field(self._constants)
            field.usage = self._field.usage
            return body(field, *args)
        self._field.usage.add(compiled.usage)
        with torch.no_grad():
            return compiled(self._constants, arguments)

    def confirm(self) -> None:
        check, self._check = self._check, None
        if check:
            check()

    def reevaluating(self) -> AbstractContextManager[None]:
        """The trace already holds the Python state that `f` had."""
        return self._field.guard.restored(rebind=False)

    def eager(self) -> Plan | None:
        return in_place_of_compiled(self._field)


class CpuBatchedCompiler:
    """Raises `CannotCompile` if there is no C++ compiler."""

    name = "graph"
    chosen = "this problem repeats"

    def __init__(self) -> None:
        self.context: Any = cxx.find_compiler(), torch.backends.mkldnn.enabled

    def pays(self, trace: FieldTrace, budget: Budget, has_repeated: bool) -> bool:
        return has_repeated

    def compile(self, trace: FieldTrace, other_time: Tensor, budget: Budget | None) -> CpuBatchedField:
        compiled = CpuBatchedField(trace, other_time)
        cxx.require_working(cxx.find_compiler())
        if budget:
            budget.spend_on_building(_USUAL_BODIES * BUILDING_SECONDS)
        return compiled
