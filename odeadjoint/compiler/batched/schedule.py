"""Kernel fusion: which results are written to memory, and which kernel writes each.

A result with a formula is inlined into each reader, unless the result is *stored*: because a matmul or a PyTorch
operator reads it, because it is an output, or because recomputing it would cost too much.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from odeadjoint.compiler.batched.access import Access, resolve_views
from odeadjoint.compiler.batched.formulas import Dot, Elementwise, Formula, LoopedSum, formula_for
from odeadjoint.compiler.batched.matmul import Matmul
from odeadjoint.compiler.tracing.program import Meta, Op, Program, Ref

_CHEAP_TO_REPEAT, _LARGEST_INLINE = 16, 200  # in arithmetic operations per element
_MOST_MATMULS = 2  # in one kernel, which takes longer to compile with each
_MOST_POINTERS = 200  # a launch takes 4 kB of arguments

FormulaFinder = Callable[[Op, dict[Ref, Access], list[Meta]], Formula | None]


@dataclass(eq=False)
class Section:
    """Results of equal size that share their threads, and so can pass values in registers."""

    size: int
    matmul: Matmul | None  # the first result, if a matmul. Its tiles then assign elements to threads.
    results: list[Ref] = field(default_factory=list)


@dataclass
class Kernel:
    """One kernel launch, whose sections run side by side."""

    sections: list[Section] = field(default_factory=list)
    reads: set[Ref] = field(default_factory=set)
    writes: list[Ref] = field(default_factory=list)  # the results that are needed after the launch


@dataclass
class LibraryCall:
    """A call of one of PyTorch's own operators."""

    op: Op
    reads: set[Ref]
    aside: bool = False  # whether the call may run on a side stream, because only the final kernels wait for it


class Schedule:
    """Kernels and library calls that compute a simplified program."""

    def __init__(self, program: Program, find: FormulaFinder = formula_for) -> None:
        """`find` gives an operator's formula, if one is worth generating on the target."""
        self.metas = program.metas
        self.accesses = resolve_views(program)
        self.formulas: dict[Ref, Formula] = {}
        self.tasks: list[Kernel | LibraryCall] = []
        self._reads: dict[Ref, dict[Ref, bool]] = {}  # the roots loaded, and whether only at the result's offset
        self._task_of: dict[Ref, int] = {}
        self._section_of: dict[Ref, Section] = {}
        ops = [op for op in program.ops if not op.is_view]
        for op in ops:
            if formula := find(op, self.accesses, program.metas):
                self.formulas[formula.result.root] = formula
        uses, called = self._count_uses(ops)
        outputs = {self.accesses[ref].root for ref in program.outputs if ref is not None}
        self.stored = self._choose_stored(uses, called | outputs)
        # Results that no matmul or library call needs go in the final kernels, which also join the side streams.
        awaited = self._sources_of(called)
        final = [ref for ref in self.formulas if ref in self.stored and ref not in awaited]
        for op in ops:
            ref = op.results[0]
            if ref is None or ref not in self.formulas:
                self._add_call(op)
            elif ref in self.stored and ref not in final:
                self._add_to_kernel(ref, earliest=0)
        end = len(self.tasks) - 1
        for ref in sorted(final, key=lambda ref: not isinstance(self.formulas[ref], Matmul)):
            self._add_to_kernel(ref, earliest=end)
        self._drop_needless_writes(outputs)
        self.join_at = self._set_aside()

    def _count_uses(self, ops: list[Op]) -> tuple[Counter[Ref], set[Ref]]:
        """Return how often formulas read each root, and the roots that matmuls and library calls read."""
        uses: Counter[Ref] = Counter()
        called: set[Ref] = set()
        for op in ops:
            if op.results[0] in self.formulas and not isinstance(self.formulas[op.results[0]], Matmul):
                uses.update(x.root for x in set(self.formulas[op.results[0]].operands))
            else:
                called.update(self.accesses[ref].root for ref in op.operands())
        return uses, called

    def _sources_of(self, roots: set[Ref]) -> set[Ref]:
        """Return `roots` and every root that their formulas read, directly or not."""
        found = set(roots)
        for ref, formula in reversed(self.formulas.items()):
            if ref in found:
                found.update(x.root for x in formula.operands)
        return found

    def _choose_stored(self, uses: Counter[Ref], required: set[Ref]) -> set[Ref]:
        """Return the results to store rather than inline, and record the loads of each formula."""
        stored, cost = set(), {}
        sums = [x for x in self.formulas.values() if isinstance(x, LoopedSum | Dot)]
        required = required | {operand.root for x in sums for operand in x.operands}
        for ref, formula in self.formulas.items():
            self._reads[ref], cost[ref] = {}, formula.cost
            for operand in set(formula.operands):
                inlined = operand.root in self.formulas and operand.root not in stored
                cost[ref] += formula.reads_per_operand * (cost[operand.root] if inlined else 0)
                aligned = self._is_aligned(formula, operand)
                for root, same_offset in (self._reads[operand.root] if inlined else {operand.root: True}).items():
                    self._reads[ref][root] = self._reads[ref].get(root, True) and same_offset and aligned
            cost[ref] += formula.reads_per_operand - 1
            limit = _CHEAP_TO_REPEAT if uses[ref] > 1 else _LARGEST_INLINE
            if ref in required or isinstance(formula, Matmul) or cost[ref] > limit:
                stored.add(ref)
        return stored

    def _is_aligned(self, formula: Formula, operand: Access) -> bool:
        """Return whether each element of the result reads `operand` only at its own offset."""
        same_size = self.accesses[operand.root].numel == formula.result.numel
        return isinstance(formula, Elementwise) and same_size and operand.in_step_with(formula.result)

    def _add_call(self, op: Op) -> None:
        self._task_of.update(dict.fromkeys(op.outputs(), len(self.tasks)))
        self.tasks.append(LibraryCall(op, {self.accesses[ref].root for ref in op.operands()}))

    def _add_to_kernel(self, ref: Ref, earliest: int) -> None:
        """Add a result to the first kernel that can take it, which is often the kernel that computes its operands."""
        reads = self._reads[ref]
        for root, aligned in reads.items():
            if root in self._task_of:
                earliest = max(earliest, self._task_of[root] + (not (aligned and root in self.formulas)))
        index = next((i for i in range(max(earliest, 0), len(self.tasks)) if self._can_take(i, ref)), len(self.tasks))
        if index == len(self.tasks):
            self.tasks.append(Kernel())
        kernel, sources = self.tasks[index], self._sections_read(index, ref)
        assert isinstance(kernel, Kernel)
        section = sources.pop() if sources else self._section_for(self.formulas[ref], kernel)
        section.results.append(ref)
        kernel.reads.update(root for root in reads if root not in kernel.writes)
        kernel.writes.append(ref)
        self._task_of[ref], self._section_of[ref] = index, section

    def _can_take(self, index: int, ref: Ref) -> bool:
        kernel = self.tasks[index]
        if not isinstance(kernel, Kernel) or len(self._sections_read(index, ref)) > 1:
            return False
        is_matmul = isinstance(self.formulas[ref], Matmul)
        if is_matmul and sum(x.matmul is not None for x in kernel.sections) >= _MOST_MATMULS:
            return False
        return len(kernel.reads.union(self._reads[ref])) + len(kernel.writes) < _MOST_POINTERS

    def _sections_read(self, index: int, ref: Ref) -> set[Section]:
        return {self._section_of[root] for root in self._reads[ref] if self._task_of.get(root) == index}

    def _section_for(self, formula: Formula, kernel: Kernel) -> Section:
        size, matmul = formula.result.numel, formula if isinstance(formula, Matmul) else None
        for section in () if matmul else kernel.sections:
            if section.size == size and section.matmul is None:
                return section
        kernel.sections.append(Section(size, matmul))
        return kernel.sections[-1]

    def _drop_needless_writes(self, outputs: set[Ref]) -> None:
        needed = outputs.union(*(task.reads for task in self.tasks))
        for task in self.tasks:
            if isinstance(task, Kernel):
                task.writes = [ref for ref in task.writes if ref in needed]

    def _set_aside(self) -> int:
        """Mark calls that only the final kernels read, such as weight gradients. Return where these kernels start."""
        is_long = [isinstance(task, LibraryCall) or any(x.matmul for x in task.sections) for task in self.tasks]
        join_at = max((i + 1 for i, long in enumerate(is_long) if long), default=0)
        awaited = {root for task in self.tasks[:join_at] for root in task.reads}
        for task in self.tasks[: max(join_at - 1, 0)]:
            if isinstance(task, LibraryCall):
                task.aside = not awaited.intersection(task.op.results)
        return join_at
