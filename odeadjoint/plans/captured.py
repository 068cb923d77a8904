"""One body as a graph, for one layout of its arguments. A graph reads and writes fixed addresses."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.batched.executable import Executable
from odeadjoint.compiler.batched.regrouping import run_regrouped
from odeadjoint.compiler.targets.target import Graphs
from odeadjoint.compiler.tracing.program import Program
from odeadjoint.compiler.tracing.recorder import Recorder, rerecorded
from odeadjoint.compiler.tracing.rewrites import folded
from odeadjoint.compiler.tracing.traced_field import TracedField
from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.core.vector_field import Usage
from odeadjoint.plans.packed import PackedTree, Schema, StaticBuffer
from odeadjoint.solvers.engine import Body


class CapturedBody:
    """Use it only under the lock of `graphs`.

    Args:
        arguments: Sound values, on which the body is run while it is recorded.
        constants: The static buffer from which `field` reads.
        carried: In a loop, the position of the argument that the first result replaces. Both get one layout.
    """

    def __init__(
        self,
        body: Body,
        arguments: Sequence[PackedTree],
        field: TracedField,
        constants: StaticBuffer,
        graphs: Graphs,
        carried: Any = None,
    ) -> None:
        self.buffers, self.carried = [StaticBuffer(x.schema, graphs.device) for x in arguments], carried
        self.argument_bytes = [x.buffer for x in self.buffers]
        self.load(arguments)
        self.usage = field.usage = Usage()
        trees = [x.schema.nest(buffer.tensors) for x, buffer in zip(arguments, self.buffers, strict=True)]
        inputs = [x for buffer in (constants, *self.buffers) for x in buffer.tensors]
        program, self.schemas, inputs = record_body(partial(body, field, *trees), inputs, graphs.device)
        if carried is not None:
            assert [x[:2] for x in self.schemas[0].slots] == [x[:2] for x in arguments[carried].schema.slots]
            self.schemas[0] = arguments[carried].schema
        self._sizes = [schema.nbytes for schema in self.schemas]
        self._results = torch.empty(sum(self._sizes), dtype=torch.uint8, device=graphs.device)
        self.parts = self._results.split(self._sizes)
        self.targets = [schema.separate_views(x) for schema, x in zip(self.schemas, self.parts, strict=True)]
        self._executable = Executable(program, inputs, list(itertools.chain(*self.targets)), graphs)
        self.graph = graphs.capture(self._executable.run)

    def load(self, arguments: Sequence[PackedTree]) -> None:
        for buffer, argument in zip(self.buffers, arguments, strict=True):
            buffer.load(argument)

    def call(self, arguments: Sequence[PackedTree]) -> tuple[Any, ...]:
        """Copy the arguments in, replay the graph, and copy the results out."""
        allow_interrupt()
        self.load(arguments)
        self.graph()
        results = self._results.clone()
        parts = results.split_with_sizes(self._sizes) if len(self._sizes) > 1 else [results]
        return tuple([schema.value_in(part) for schema, part in zip(self.schemas, parts, strict=True)])

    def set_carry(self, value: PackedTree) -> None:
        """Put the first value of a loop where its body leaves each later one."""
        value.copy_to(self.parts[0], self.targets[0])

    def carry(self) -> PackedTree:
        return PackedTree(self.schemas[0], self.parts[0].clone())


def record_body(call: Body, inputs: list[Tensor], device: torch.device) -> tuple[Program, list[Schema], list[Tensor]]:
    """The program, the schema of each result, and `inputs` followed by the tables that it reads."""
    with torch.no_grad(), Recorder(inputs, device) as recorder:
        trees = call()
    if recorder.fallback_reason or recorder.mutates:
        raise TypeError(f"a step cannot be compiled, because it {recorder.fallback_reason or 'works in place'}")
    results = [PackedTree.of(tree) for tree in trees]
    program = recorder.program([x for result in results for x in result.tensors()]).simplified()
    inputs = inputs + recorder.constants
    program, tables = folded(rerecorded(partial(run_regrouped, program), inputs) or program)
    return program, [x.schema for x in results], inputs + tables
