"""A scheduled program on a CPU: generated loops between PyTorch's own products, convolutions and reductions."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.batched.cpu_codegen import PRELUDE, CpuFormulas, generate_loops, generate_sequence
from odeadjoint.compiler.batched.executable import as_planned, view_of
from odeadjoint.compiler.batched.inverse import with_lazy_inverses
from odeadjoint.compiler.batched.schedule import Kernel, LibraryCall, Schedule
from odeadjoint.compiler.targets.cpu import build_loops, run_in_threads, words
from odeadjoint.compiler.tracing.program import Meta, Op, Program, Ref, flatten, substitute
from odeadjoint.core.cpu_kernels import fastest_form

_ELEMENTS_PER_THREAD = 2**15
_ALIGNMENT = 64  # bytes, in a workspace
_CPU = torch.device("cpu")

Values = dict[Ref, Tensor]
Step = Callable[[Any, Values], None]  # given the library of generated functions


@dataclass(frozen=True)
class _Launch:
    """The call of a generated function. Its first word is a workspace's address, or else a counter at zero."""

    name: str
    arguments: list[Ref]
    results: list[tuple[Ref, Meta]]
    workspace_bytes: int
    elements: int

    def __call__(self, library: Any, values: Values) -> None:
        for ref, meta in self.results:
            values[ref] = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=_CPU)
        workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=_CPU) if self.workspace_bytes else None
        first = 0 if workspace is None else workspace.data_ptr()
        pointers = words(1 + len(self.arguments))(first, *[values[x].data_ptr() for x in self.arguments])
        threads = min(torch.get_num_threads(), 1 + self.elements // _ELEMENTS_PER_THREAD)
        run_in_threads(getattr(library, self.name), pointers, threads)


class CpuExecutable:
    """A function from the program's inputs, laid out as in its trace, to new tensors. Threads may share it."""

    def __init__(self, program: Program) -> None:
        self._program = program = with_lazy_inverses(program)
        self._schedule = schedule = Schedule(program, CpuFormulas(program))
        tasks, kept = schedule.tasks, {schedule.accesses[ref].root for ref in program.outputs if ref is not None}
        self._sources = {i: generate_loops(task, schedule) for i, task in enumerate(tasks) if isinstance(task, Kernel)}
        self._last_read = {ref: i for i, task in enumerate(tasks) for ref in task.reads} | dict.fromkeys(
            kept, len(tasks)
        )
        self._names: dict[str, str] = {}  # of the C functions, by their text
        self._steps = [self._step(group) for group in self._groups()]
        texts = [text.replace("KERNEL", name) for text, name in self._names.items()]
        self._library: Any = build_loops("\n".join([PRELUDE, *texts, "}"]), "kernel0") if texts else None
        self._outputs = [self._reader(ref) for ref in program.outputs if ref is not None]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self._program.inputs, inputs, strict=True))
        for step, freed in self._steps:
            step(self._library, values)
            for ref in freed:
                del values[ref]
        return [read(values) for read in self._outputs]

    def _groups(self) -> list[list[int]]:
        """Return the tasks' positions. Consecutive kernels that are too small for a second thread go together."""
        small = {i for i, source in self._sources.items() if source.elements < _ELEMENTS_PER_THREAD}
        runs = itertools.groupby(range(len(self._schedule.tasks)), lambda i: i in small or -1 - i)
        return [list(run) for _, run in runs]

    def _step(self, group: list[int]) -> tuple[Step, list[Ref]]:
        """Return the call of a group of tasks, and the values that nothing reads afterwards."""
        tasks = [self._schedule.tasks[i] for i in group]
        freed = {ref for task in tasks for ref in task.reads if self._last_read[ref] <= group[-1]}
        if isinstance(tasks[0], LibraryCall):
            return self._call_of(tasks[0].op), list(freed)
        calls = [(self._name(self._sources[i].text), self._sources[i]) for i in group]
        written = [ref for task in tasks if isinstance(task, Kernel) for ref in task.writes]
        metas, local = self._schedule.metas, [ref for ref in written if ref in freed]
        results = [(ref, metas[ref]) for ref in written if ref not in freed]
        if len(calls) == 1:
            ((name, source),) = calls
            return _Launch(name, source.arguments, results, 0, source.elements), list(freed)
        sizes = [math.prod(metas[ref].shape) * metas[ref].dtype.itemsize for ref in local]
        *starts, size = itertools.accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0)
        given = [ref for ref in dict.fromkeys(x for _, source in calls for x in source.arguments) if ref not in local]
        name = self._name(generate_sequence(calls, given, dict(zip(local, starts, strict=True))))
        return _Launch(name, given, results, size, 0), list(freed.difference(local))

    def _name(self, text: str) -> str:
        return self._names.setdefault(text, f"kernel{len(self._names)}")

    def _reader(self, argument: Any) -> Callable[[Values], Any]:
        """Return the function that makes an argument from the values of the roots."""
        if not isinstance(argument, Ref):
            return lambda values: substitute(argument, partial(view_of, self._schedule, values))
        is_root = (
            self._schedule.accesses[argument] == self._schedule.accesses[root := self._schedule.accesses[argument].root]
        )
        return itemgetter(root) if is_root else lambda values: view_of(self._schedule, values, argument)

    def _call_of(self, op: Op) -> Step:
        """Return a library call, with all that does not depend on the values worked out beforehand."""
        function, read_keywords = (
            fastest_form(
                op.operator, max((math.prod(self._schedule.metas[x].shape) for x in op.operands()), default=0)
            ),
            self._reader(op.kwargs),
        )
        readers = [(n, self._reader(x)) for n, x in enumerate(op.args) if any(isinstance(y, Ref) for y in flatten(x))]
        strides = [None if ref is None else self._schedule.metas[ref].stride for ref in op.results]

        def call(library: Any, values: Values) -> None:
            args = list(op.args)
            for place, read in readers:
                args[place] = read(values)
            found = function(*args, **read_keywords(values)) if op.kwargs else function(*args)
            for ref, stride, x in zip(
                op.results, strides, [found] if isinstance(found, Tensor) else flatten(found), strict=True
            ):
                if ref is not None:
                    values[ref] = x if x.stride() == stride else as_planned(self._schedule, ref, x)

        return call
