"""One loop body as a graph, for one layout of its arguments.

A graph reads and writes fixed addresses. Arguments are copied in and results are copied out, so what
a solve keeps is ordinary memory of its own, and any number of solves can share the graphs.
"""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.engine import Body, Usage
from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.engines.backend import Backend, Streams
from odeadjoint.engines.bundles import Bundle, Dock, Schema
from odeadjoint.engines.fusion.executable import Executable
from odeadjoint.engines.fusion.regrouping import run_regrouped
from odeadjoint.engines.tracing.program import Program
from odeadjoint.engines.tracing.recorder import Recorder, rerecorded
from odeadjoint.engines.tracing.traced_dynamics import TracedDynamics


class CapturedBody:
    """Use it only under the backend's lock."""

    def __init__(
        self, body: Body, arguments: Sequence[Bundle], dynamics: TracedDynamics, constants: Dock, backend: Backend
    ) -> None:
        self._docks = [Dock(x.schema, backend.device) for x in arguments]
        self._load(arguments)
        inputs = [x for dock in (constants, *self._docks) for x in dock.tensors]
        self.usage = dynamics.usage = Usage()
        trees = [x.schema.nest(dock.tensors) for x, dock in zip(arguments, self._docks, strict=True)]
        program, self._schemas, inputs = _record(partial(body, dynamics, *trees), inputs, backend.device)
        program = rerecorded(partial(run_regrouped, program), inputs) or program
        self._sizes = [schema.nbytes for schema in self._schemas]
        self._results = torch.empty(sum(self._sizes), dtype=torch.uint8, device=backend.device)
        self._parts = self._results.split(self._sizes)
        targets = [
            x for schema, part in zip(self._schemas, self._parts, strict=True) for x in schema.separate_views(part)
        ]
        self._executable = Executable(program, inputs, targets, backend)
        # In a loop, the first result is an argument of the next call, so the graph loads it itself.
        carried = [dock for dock, x in zip(self._docks, arguments, strict=True) if x.schema is self._schemas[0]]
        self._carry = carried[0] if carried and not self._schemas[0].is_tensor else None
        self._replay = backend.capture(partial(_run, self._executable, self._parts[0], self._carry))
        self._loan: weakref.ref[Bundle] | None = None
        for dock in self._docks:
            dock.loaded = -1  # capturing ran the work once

    def call(self, arguments: Sequence[Bundle], consumes: bool) -> tuple[Any, ...]:
        """The result of a body that consumes is not copied, because the next call will most likely consume it."""
        self._load(arguments)
        self._recall_loan(arguments[0] if consumes else None)
        self._run_once()
        if consumes and self._carry and len(self._parts) == 1:
            result = self._carried(Bundle(self._schemas[0], self._results, is_lent=True))
            self._loan = weakref.ref(result)
            return (result,)
        results = list(map(Bundle, self._schemas, self._results.clone().split_with_sizes(self._sizes)))
        self._carried(results[0])
        return tuple([x.tensors()[0] if x.schema.is_tensor else x for x in results])

    def feeds_itself(self) -> bool:
        """Whether its first result is its last argument."""
        return self._carry is self._docks[-1]

    def repeat(self, arguments: Sequence[Bundle], count: int) -> tuple[Any, ...]:
        """As `Engine.repeat`. More than one call needs a body that feeds itself."""
        self._load(arguments)
        self._recall_loan(None)
        others = self._results[self._sizes[0] :]
        tape = others.new_empty(count, len(others))
        for row in tape.unbind():
            self._run_once()
            row.copy_(others)
        state = self._carried(Bundle(self._schemas[0], self._parts[0].clone()))
        return state, *map(_column, self._schemas[1:], tape.split_with_sizes(self._sizes[1:], 1))

    def _run_once(self) -> None:
        allow_interrupt()
        if self._carry:
            self._carry.loaded = -1
        self._replay()

    def _carried(self, result: Bundle) -> Bundle:
        if self._carry:
            self._carry.loaded = result.serial
        return result

    def _recall_loan(self, consumed: Bundle | None) -> None:
        if self._loan and (result := self._loan()) and result is not consumed:
            result.take_copy()
        self._loan = None

    def _load(self, arguments: Sequence[Bundle]) -> None:
        for dock, argument in zip(self._docks, arguments, strict=True):
            dock.load(argument)


def _record(call: Body, inputs: list[Tensor], device: torch.device) -> tuple[Program, list[Schema], list[Tensor]]:
    """The program, the schema of each result, and `inputs` followed by the tables that it reads."""
    with torch.no_grad(), Recorder(inputs, device) as recorder:
        trees = call()
    assert recorder.obstacle is None and not recorder.mutates, f"{call} is not pure: it {recorder.obstacle}"
    results = [Bundle.of(tree) for tree in trees]
    program = recorder.program([x for result in results for x in result.tensors()]).simplified()
    return program, [result.schema for result in results], inputs + recorder.constants


def _run(executable: Executable, first_result: Tensor, carry: Dock | None, streams: Streams) -> None:
    executable.run(streams)
    if carry:
        carry.buffer.copy_(first_result)


def _column(schema: Schema, rows: Tensor) -> Any:
    return schema.views(rows)[0] if schema.is_tensor else [Bundle(schema, row) for row in rows.unbind()]
