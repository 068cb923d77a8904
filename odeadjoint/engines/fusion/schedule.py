"""Deciding which results are written to memory, and which kernel writes each.

A result with a formula is recomputed inside whatever reads it, unless it is *stored*: because one of
PyTorch's operators reads it, because it is an output, or because recomputing it would cost too much.
"""

from collections import Counter
from dataclasses import dataclass, field

from odeadjoint.engines.fusion.access import Access, resolve_views
from odeadjoint.engines.fusion.formulas import Elementwise, Formula, formula_for
from odeadjoint.engines.tracing.program import Op, Program, Ref

_CHEAP_TO_REPEAT, _LARGEST_INLINE = 16, 200  # in arithmetic operations per element
_MOST_POINTERS = 200  # a launch takes 4 kB of arguments


@dataclass
class Kernel:
    """One launch. Results of equal size share their threads, and so can pass values in registers."""

    writes: list[Ref] = field(default_factory=list)
    reads: set[Ref] = field(default_factory=set)


@dataclass
class Call:
    """One of PyTorch's own operators."""

    op: Op
    reads: set[Ref]
    aside: bool = False  # nothing waits for it until the end, so it may run beside the main sequence


class Schedule:
    """The tasks that compute the outputs of a simplified program, each of which must be its own dense tensor."""

    def __init__(self, program: Program) -> None:
        self.metas = program.metas
        self.accesses = resolve_views(program)
        self.formulas: dict[Ref, Formula] = {}
        self.tasks: list[Kernel | Call] = []
        self._reads: dict[Ref, dict[Ref, bool]] = {}  # what is loaded, and whether only at the result's own offset
        self._task_of: dict[Ref, int] = {}
        self._last_kernel = -1
        ops = [op for op in program.ops if not op.is_view]
        for op in ops:
            if formula := formula_for(op, self.accesses, program.metas):
                self.formulas[formula.result.root] = formula
        uses, called = self._count_uses(ops)
        self.stored = self._choose_stored(uses, called | {ref for ref in program.outputs if ref is not None})
        # What no operator of PyTorch's waits for is left to the last kernels, which also collect the tasks set aside.
        awaited = self._sources_of(called)
        final = [ref for ref in self.formulas if ref in self.stored and ref not in awaited]
        for op in ops:
            ref = op.results[0]
            if ref is None or ref not in self.formulas:
                self._add_call(op)
            elif ref in self.stored and ref not in final:
                self._add_to_kernel(ref, earliest=0)
        end = len(self.tasks) - 1
        for ref in final:
            self._add_to_kernel(ref, earliest=end)
        self.join_at = self._set_aside()

    def _count_uses(self, ops: list[Op]) -> tuple[Counter[Ref], set[Ref]]:
        """How often formulas read each root, and which roots PyTorch's operators read."""
        uses: Counter[Ref] = Counter()
        called: set[Ref] = set()
        for op in ops:
            if op.results[0] in self.formulas:
                uses.update(x.root for x in set(self.formulas[op.results[0]].operands))
            else:
                called.update(self.accesses[ref].root for ref in op.operands())
        return uses, called

    def _sources_of(self, roots: set[Ref]) -> set[Ref]:
        """`roots`, and all that their formulas read."""
        found = set(roots)
        for ref, formula in reversed(self.formulas.items()):
            if ref in found:
                found.update(x.root for x in formula.operands)
        return found

    def _choose_stored(self, uses: Counter[Ref], required: set[Ref]) -> set[Ref]:
        stored, cost = set(), {}
        for ref, formula in self.formulas.items():
            self._reads[ref], cost[ref] = {}, formula.cost
            for operand in set(formula.operands):
                inlined = operand.root in self.formulas and operand.root not in stored
                cost[ref] += formula.reads_per_operand * (cost[operand.root] if inlined else 0)
                aligned = self._is_aligned(formula, operand)
                for root, same_offset in (self._reads[operand.root] if inlined else {operand.root: True}).items():
                    self._reads[ref][root] = self._reads[ref].get(root, True) and same_offset and aligned
            cost[ref] += formula.reads_per_operand - 1
            if ref in required or cost[ref] > (_CHEAP_TO_REPEAT if uses[ref] > 1 else _LARGEST_INLINE):
                stored.add(ref)
        return stored

    def _is_aligned(self, formula: Formula, operand: Access) -> bool:
        same_size = self.accesses[operand.root].numel == formula.result.numel
        return isinstance(formula, Elementwise) and same_size and operand.in_step_with(formula.result)

    def _add_call(self, op: Op) -> None:
        self._task_of.update({ref: len(self.tasks) for ref in op.results if ref is not None})
        self.tasks.append(Call(op, {self.accesses[ref].root for ref in op.operands()}))

    def _add_to_kernel(self, ref: Ref, earliest: int) -> None:
        reads = self._reads[ref]
        for root, aligned in reads.items():
            if root in self._task_of:
                earliest = max(earliest, self._task_of[root] + (not (aligned and root in self.formulas)))
        kernel = self.tasks[self._last_kernel] if self._last_kernel >= max(earliest, 0) else None
        if not isinstance(kernel, Kernel) or len(kernel.reads.union(reads)) + len(kernel.writes) >= _MOST_POINTERS:
            kernel, self._last_kernel = Kernel(), len(self.tasks)
            self.tasks.append(kernel)
        kernel.reads.update(root for root in reads if root not in kernel.writes)
        kernel.writes.append(ref)
        self._task_of[ref] = self._last_kernel

    def _set_aside(self) -> int:
        """Mark the calls that only the closing kernels read, such as weight gradients. Returns where those begin."""
        calls = [index for index, task in enumerate(self.tasks) if isinstance(task, Call)]
        join_at = calls[-1] + 1 if calls else 0
        awaited = {root for task in self.tasks[:join_at] for root in task.reads}
        for task in self.tasks[: max(join_at - 1, 0)]:
            if isinstance(task, Call):
                task.aside = not awaited.intersection(task.op.results)
        return join_at
