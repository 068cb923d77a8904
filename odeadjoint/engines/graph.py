"""The engine that traces each loop body once, fuses it, and replays it as a CUDA graph.

A graph reads and writes fixed addresses. Arguments are copied in and results are copied out, so what
a solve keeps is ordinary memory of its own, and any number of solves can share the graphs.
"""

import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch

from odeadjoint.core.engine import Body, Usage
from odeadjoint.core.field import Field
from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.engines.backend import Backend, Streams
from odeadjoint.engines.bundles import Bundle, Dock, Schema
from odeadjoint.engines.fusion.executable import Executable
from odeadjoint.engines.fusion.products import run_regrouped
from odeadjoint.engines.lru import LRU
from odeadjoint.engines.tracing.field_trace import FieldTrace
from odeadjoint.engines.tracing.program import Program
from odeadjoint.engines.tracing.recorder import Recorder, rerecorded
from odeadjoint.engines.tracing.traced_dynamics import TracedDynamics

_MAX_GRAPHS = 48  # per field. A solve and its gradient use from four to a dozen.


class CompiledField:
    def __init__(self, program: Program, schema: Schema, literals: list[torch.Tensor], backend: Backend) -> None:
        self.backend, self.schema = backend, schema
        self.constants = Dock(schema, backend.device)
        self.dynamics = TracedDynamics(program, [*self.constants.tensors, *literals])
        self.graphs: LRU[_Graph] = LRU(_MAX_GRAPHS)
        self.loop_lengths: LRU[int] = LRU(4096)
        self._tenant: weakref.ref[Bundle] | None = None

    def load(self, constants: Bundle) -> None:
        """A solve that is displaced while its backward pass is pending takes along the values that it used.

        Version counts miss some writes, such as those through `.data` or by fused optimizers.
        """
        if self.constants.loaded != constants.serial:
            tenant = self._tenant() if self._tenant else None
            if tenant and tenant.serial == self.constants.loaded and isinstance(tenant.contents, list):
                tenant.contents = self.constants.buffer.clone()
            self.constants.load(constants)
            self._tenant = weakref.ref(constants)

    def accepts(self, constants: list[torch.Tensor]) -> bool:
        return Bundle.of(constants).schema is self.schema and all(x.device == self.backend.device for x in constants)

    def engine(self, constants: list[torch.Tensor], field: Field, check: Callable[[], None] | None) -> "GraphEngine":
        return GraphEngine(self, constants, field, check)


class GraphCompiler:
    name = "graph"
    chosen = "this problem repeats"

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.context: Any = (backend, _library_settings())

    def is_urgent(self, trace: FieldTrace) -> bool:
        return False

    def compile(self, trace: FieldTrace, other_time: torch.Tensor) -> CompiledField:
        program, literals = trace.verified_program(other_time)
        with self._backend.lock:
            self._backend.check_capture(lambda: program.run([*trace.inputs, *trace.constants, *literals]))
        return CompiledField(program, Bundle.of(trace.constants).schema, literals, self._backend)


def _library_settings() -> Hashable:
    """The global switches that decide which kernel an operator runs."""
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    precisions = matmul.fp32_precision, cudnn.conv.fp32_precision  # type: ignore[attr-defined]
    return *precisions, cudnn.enabled, cudnn.deterministic, torch.are_deterministic_algorithms_enabled()


class _Graph:
    """One body, captured for one layout of its arguments."""

    def __init__(self, body: Body, arguments: Sequence[Bundle], compiled: CompiledField) -> None:
        device = compiled.backend.device
        self._docks = [Dock(x.schema, device) for x in arguments]
        self._load(arguments)
        inputs = [x for dock in (compiled.constants, *self._docks) for x in dock.tensors]
        self.usage = compiled.dynamics.usage = Usage()
        with torch.no_grad(), Recorder(inputs, device) as recorder:
            trees = body(
                compiled.dynamics, *(x.schema.nest(d.tensors) for x, d in zip(arguments, self._docks, strict=True))
            )
        assert recorder.obstacle is None and not recorder.mutates, f"{body} is not pure: it {recorder.obstacle}"
        results = [Bundle.of(tree) for tree in trees]
        program = recorder.program([x for result in results for x in result.tensors()]).simplified()
        inputs += recorder.constants
        ends = list(itertools.accumulate((result.schema.nbytes for result in results), initial=0))
        self._parts = [
            (result.schema, slice(*span)) for result, span in zip(results, itertools.pairwise(ends), strict=True)
        ]
        del recorder, trees, results
        program = rerecorded(partial(run_regrouped, program), inputs) or program
        self._results = torch.empty(ends[-1], dtype=torch.uint8, device=device)
        targets = [x for schema, span in self._parts for x in schema.separate_views(self._results[span])]
        self._executable = Executable(program, inputs, targets, compiled.backend)
        # In a loop, the first result is an argument of the next call, so the graph loads it itself.
        carried = [dock for dock, x in zip(self._docks, arguments, strict=True) if x.schema is self._parts[0][0]]
        self._carry = carried[0] if carried and not self._parts[0][0].is_tensor else None
        self._replay = compiled.backend.capture(partial(_run, self._executable, self._results, self._carry))
        for dock in self._docks:
            dock.loaded = -1  # capturing ran the work once

    def __call__(self, arguments: Sequence[Bundle]) -> tuple[Any, ...]:
        self._load(arguments)
        if self._carry:
            self._carry.loaded = -1
        self._replay()
        buffer = self._results.clone()
        results = [Bundle(schema, buffer, span.start) for schema, span in self._parts]
        if self._carry:
            self._carry.loaded = results[0].serial
        return tuple([x.tensors()[0] if x.schema.is_tensor else x for x in results])

    def _load(self, arguments: Sequence[Bundle]) -> None:
        for dock, argument in zip(self._docks, arguments, strict=True):
            dock.load(argument)


def _run(executable: Executable, results: torch.Tensor, carry: Dock | None, streams: Streams) -> None:
    executable.run(streams)
    if carry:
        carry.buffer.copy_(results[: len(carry.buffer)])


class GraphEngine:
    name = "graph"

    def __init__(
        self, compiled: CompiledField, constants: list[torch.Tensor], field: Field, check: Callable[[], None] | None
    ) -> None:
        self._compiled, self._field, self._check = compiled, field, check
        self._constants = Bundle.of([x.detach() for x in constants])
        self.differentiable = compiled.dynamics.differentiable
        self.activation_bytes = compiled.dynamics.activation_bytes

    def bind(self, body: Body) -> Body:
        compiled = self._compiled
        graphs: dict[Hashable, _Graph] = {}  # hashing a body is too slow to do at every step

        def run(*args: Any) -> tuple[Any, ...]:
            allow_interrupt()
            arguments = [Bundle.of(x) for x in args]
            layout = tuple([x.schema for x in arguments])
            with compiled.backend.lock:
                compiled.load(self._constants)
                if layout not in graphs:
                    graphs[layout] = compiled.graphs.get((body, layout)) or _Graph(body, arguments, compiled)
                    compiled.graphs.put((body, layout), graphs[layout])
                self._field.usage.add(graphs[layout].usage)
                return graphs[layout](arguments)

        return run

    def confirm(self) -> None:
        check, self._check = self._check, None
        if check:
            check()

    def pack(self, tree: Any) -> Bundle:
        return Bundle.of(tree)

    def unpack(self, packed: Any) -> Any:
        return packed.unpack() if isinstance(packed, Bundle) else packed

    def reevaluating(self) -> AbstractContextManager[None]:
        """The trace already holds the Python state that `f` had."""
        return self._field.sameness.restored()

    def lookahead(self, loop: Hashable, done: int) -> int:
        with self._compiled.backend.lock:
            return (self._compiled.loop_lengths.get(loop) or 0) - done

    def remember(self, loop: Hashable, calls: int) -> None:
        with self._compiled.backend.lock:
            self._compiled.loop_lengths.put(loop, calls)
