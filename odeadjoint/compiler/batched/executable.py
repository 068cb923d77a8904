"""A scheduled program with its kernels compiled."""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from odeadjoint.compiler.batched.access import resolve_views
from odeadjoint.compiler.batched.codegen import ALIGNMENT, generate
from odeadjoint.compiler.batched.formulas import formula_for
from odeadjoint.compiler.batched.inverse import InverseKernel, generate_inverse, lazy_inverse, with_lazy_inverses
from odeadjoint.compiler.batched.matmul import THREADS, Matmul
from odeadjoint.compiler.batched.schedule import Kernel, LibraryCall, Schedule
from odeadjoint.compiler.batched.split_k import with_split_products
from odeadjoint.compiler.targets.target import Graphs, Streams
from odeadjoint.compiler.tracing.program import Meta, Op, Program, Ref


class Executable:
    """Reads `inputs` and writes the program's outputs to `targets`, whose addresses never change."""

    def __init__(self, program: Program, inputs: Sequence[Tensor], targets: Sequence[Tensor], graphs: Graphs) -> None:
        self._device = graphs.device
        program, self._targets = _aim_outputs(with_lazy_inverses(with_split_products(program)), targets)
        self._schedule = schedule = Schedule(program)
        self._fixed = dict(zip(program.inputs, inputs, strict=True))
        self._fixed.update({ref: x for ref, x in self._targets.items() if ref in schedule.formulas})
        factors = {x.root for y in schedule.formulas.values() if isinstance(y, Matmul) for x in y.operands}
        assert not any(self._fixed[ref].data_ptr() % ALIGNMENT for ref in factors.intersection(self._fixed))
        self._sources = {
            i: generate(task, schedule) for i, task in enumerate(schedule.tasks) if isinstance(task, Kernel)
        }
        self._inverses = {
            i: generate_inverse(task.op, schedule.accesses, schedule.metas)
            for i, task in enumerate(schedule.tasks)
            if isinstance(task, LibraryCall) and task.op.operator is lazy_inverse
        }
        texts = list(dict.fromkeys(x.text for group in (self._sources, self._inverses) for x in group.values()))
        self._launches = dict(zip(texts, graphs.compile(texts), strict=True))
        # A task set aside may still be running when later ones start, so what it reads lives until the join.
        self._last_read: dict[Ref, int] = {}
        for index, task in enumerate(schedule.tasks):
            until = schedule.join_at if isinstance(task, LibraryCall) and task.aside else index
            self._last_read.update({ref: max(until, self._last_read.get(ref, 0)) for ref in task.reads})

    def run(self, streams: Streams) -> None:
        try:
            self._run_tasks(streams)
        finally:
            streams.join()  # also after an error: a capture that ends with a side stream still out is ruined

    def _run_tasks(self, streams: Streams) -> None:
        values = dict(self._fixed)
        for index, task in enumerate(self._schedule.tasks):
            if index == self._schedule.join_at:
                streams.join()
            if isinstance(task, Kernel):
                self._run_kernel(index, task, values)
            elif index in self._inverses:
                self._run_inverse(self._inverses[index], values)
            else:
                with streams.aside() if task.aside else nullcontext():
                    self._run_call(task.op, values)
            values = {ref: x for ref, x in values.items() if ref in self._fixed or self._last_read.get(ref, 0) > index}

    def _run_kernel(self, index: int, kernel: Kernel, values: dict[Ref, Tensor]) -> None:
        values.update({ref: allocate(self._schedule, ref, self._device) for ref in kernel.writes if ref not in values})
        source = self._sources[index]
        self._launches[source.text](source.blocks, THREADS, [values[x] for x in source.arguments])

    def _run_inverse(self, kernel: InverseKernel, values: dict[Ref, Tensor]) -> None:
        values[kernel.arguments[0]] = allocate(self._schedule, kernel.arguments[0], self._device)
        self._launches[kernel.text](kernel.blocks, kernel.threads, [values[x] for x in kernel.arguments])

    def _run_call(self, op: Op, values: dict[Ref, Tensor]) -> None:
        for ref, result in op.call(partial(view_of, self._schedule, values)):
            if ref in self._targets:
                self._targets[ref].copy_(result)
            values[ref] = as_planned(self._schedule, ref, result)


def view_of(schedule: Schedule, values: dict[Ref, Tensor], ref: Ref) -> Tensor:
    """Return a tensor of the program, given the `values` of the roots."""
    access = schedule.accesses[ref]
    root = values[access.root]
    return root.as_strided(access.shape, access.stride, root.storage_offset() + access.offset)


def as_planned(schedule: Schedule, ref: Ref, result: Tensor) -> Tensor:
    """Return a library's `result` in the layout that it had in the trace, for which all that reads it was planned."""
    planned = schedule.accesses[ref]
    fits = planned._replace(stride=result.stride()).in_step_with(planned) and not result.data_ptr() % ALIGNMENT
    return result if fits else allocate(schedule, ref, result.device).copy_(result)


def allocate(schedule: Schedule, ref: Ref, device: torch.device) -> Tensor:
    meta = schedule.metas[ref]
    return torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=device)


def _aim_outputs(program: Program, targets: Sequence[Tensor]) -> tuple[Program, dict[Ref, Tensor]]:
    """Give each target a tensor of its own: the output itself if a kernel can write that in place, or else a copy."""
    accesses, ops, metas = resolve_views(program), list(program.ops), list(program.metas)
    generated = {op.results[0] for op in ops if not op.is_view and formula_for(op, accesses, metas)}
    aimed: dict[Ref, Tensor] = {}
    for ref, target in zip(program.outputs, targets, strict=True):
        assert ref is not None
        access = accesses[ref]
        whole = access.numel == accesses[access.root].numel and access.in_step_with(
            access._replace(stride=target.stride(), offset=0)
        )
        if whole and access.root in generated and access.root not in aimed:
            aimed[access.root] = target
        else:
            copy = Ref(len(metas))
            metas.append(Meta.of(target))
            ops.append(Op(torch.ops.aten.clone.default, (ref,), {}, (copy,)))
            aimed[copy] = target
    return Program(program.inputs, ops, list(aimed), metas), aimed
