"""A scheduled program on a CPU: generated loops between PyTorch's own products, convolutions and reductions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.batched.cpu_codegen import PRELUDE, LoopSource, generate_loops, suits_a_cpu
from odeadjoint.compiler.batched.executable import allocate, as_planned, view_of
from odeadjoint.compiler.batched.inverse import with_lazy_inverses
from odeadjoint.compiler.batched.schedule import Kernel, Schedule
from odeadjoint.compiler.targets.cpu import build_loops, run_in_threads, words
from odeadjoint.compiler.tracing.program import Op, Program, Ref, flatten, substitute
from odeadjoint.core.cpu_kernels import fastest_form

_ELEMENTS_PER_THREAD = 2**15
_CPU = torch.device("cpu")

Values = dict[Ref, Tensor]


class CpuExecutable:
    """A function from the program's inputs, laid out as in its trace, to new tensors. Threads may share it."""

    def __init__(self, program: Program) -> None:
        program = with_lazy_inverses(program)
        self._program, self._schedule = program, Schedule(program, suits_a_cpu)
        schedule, tasks = self._schedule, self._schedule.tasks
        sources = {i: generate_loops(task, schedule) for i, task in enumerate(tasks) if isinstance(task, Kernel)}
        names = {text: f"kernel{n}" for n, text in enumerate(dict.fromkeys(x.text for x in sources.values()))}
        texts = [text.replace("KERNEL", name) for text, name in names.items()]
        library = build_loops("\n".join([PRELUDE, *texts, "}"]), "kernel0") if texts else None
        self._steps: list[Callable[[Values], None]] = [
            partial(self._run_kernel, task, sources[i], getattr(library, names[sources[i].text]))
            if isinstance(task, Kernel)
            else self._call_of(task.op)
            for i, task in enumerate(tasks)
        ]
        self._outputs = [self._reader(ref) for ref in program.outputs if ref is not None]
        last_read = {ref: index for index, task in enumerate(tasks) for ref in task.reads}
        kept = {schedule.accesses[ref].root for ref in program.outputs if ref is not None}
        self._freed = [[x for x in task.reads - kept if last_read[x] == i] for i, task in enumerate(tasks)]

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(self._program.inputs, inputs, strict=True))
        for step, freed in zip(self._steps, self._freed, strict=True):
            step(values)
            for ref in freed:
                del values[ref]
        return [read(values) for read in self._outputs]

    def _run_kernel(self, kernel: Kernel, source: LoopSource, function: Callable[..., None], values: Values) -> None:
        values.update({ref: allocate(self._schedule, ref, _CPU) for ref in kernel.writes})
        pointers = words(1 + len(source.arguments))(0, *[values[x].data_ptr() for x in source.arguments])
        run_in_threads(function, pointers, min(torch.get_num_threads(), 1 + source.elements // _ELEMENTS_PER_THREAD))

    def _reader(self, argument: Any) -> Callable[[Values], Any]:
        """Return the function that makes an argument from the values of the roots."""
        if not isinstance(argument, Ref):
            return lambda values: substitute(argument, partial(view_of, self._schedule, values))
        is_root = (
            self._schedule.accesses[argument] == self._schedule.accesses[root := self._schedule.accesses[argument].root]
        )
        return itemgetter(root) if is_root else lambda values: view_of(self._schedule, values, argument)

    def _call_of(self, op: Op) -> Callable[[Values], None]:
        """Return a library call, with all that does not depend on the values worked out beforehand."""
        function, read_keywords = (
            fastest_form(
                op.operator, max((math.prod(self._schedule.metas[x].shape) for x in op.operands()), default=0)
            ),
            self._reader(op.kwargs),
        )
        readers = [(n, self._reader(x)) for n, x in enumerate(op.args) if any(isinstance(y, Ref) for y in flatten(x))]
        strides = [None if ref is None else self._schedule.metas[ref].stride for ref in op.results]

        def call(values: Values) -> None:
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
