"""C++ code generation for a batched schedule on a CPU: plain loops, which the compiler vectorises."""

import math
import re
from typing import NamedTuple

import torch

from odeadjoint.compiler.batched.access import Access
from odeadjoint.compiler.batched.codegen import KernelWriter
from odeadjoint.compiler.batched.formulas import LONGEST_SUM, Dot, Elementwise, Formula, formula_for, is_plain
from odeadjoint.compiler.batched.matmul import Matmul
from odeadjoint.compiler.batched.schedule import Kernel, Schedule
from odeadjoint.compiler.operators import BINARY_FUNCTIONS, FUNCTIONS
from odeadjoint.compiler.tracing.program import Meta, Op, Program, Ref

_SMALL = 1024  # elements, up to which a call of PyTorch costs more than any scalar loop
_LONGEST_DOT, _MOST_STRIDED = 1024, 2**14  # terms in one sum, and in all sums that read across rows
_BLOCK = 2**14  # elements that a thread takes at a time
_INDEX = re.compile(r"\(i / (\d+)u % (\d+)u\)")  # as `Access.indices_of` writes it

# The functions are declared by hand, because <cmath> would take longer to compile than the kernels.
PRELUDE = "typedef __SIZE_TYPE__ Offset;\nnamespace kernels {\n" + "".join(
    f"static inline {kind} {name}({', '.join(f'{kind} {x}' for x in names)}) "
    f"{{ return __builtin_{name}{suffix}({', '.join(names)}); }}\n"
    for name, names in [*((x, "x") for x in (*FUNCTIONS, "fabs")), *((x, "xy") for x in BINARY_FUNCTIONS)]
    for kind, suffix in (("float", "f"), ("double", ""))
)
# Eight partial sums fill a vector, which the compiler may not arrange by itself because it changes the rounding.
PRELUDE += """
template <Offset N, class T, class Term> static inline T total(Term term) {
  T sums[8] = {};
  for (Offset n = 0; n < N / 8 * 8; n += 8)
    _Pragma("GCC unroll 8") for (Offset k = 0; k < 8; ++k) sums[k] += term(n + k);
  for (Offset n = N / 8 * 8; n < N; ++n) sums[n % 8] += term(n);
  return ((sums[0] + sums[4]) + (sums[1] + sums[5])) + ((sums[2] + sums[6]) + (sums[3] + sums[7]));
}
template <Offset N, Offset A, class T> __attribute__((noinline)) static T dot(const T* a) {
  return total<N, T>([=](Offset n) { return a[n * A]; });
}
template <Offset N, Offset A, Offset B, class T> __attribute__((noinline)) static T dot(const T* a, const T* b) {
  return total<N, T>([=](Offset n) { return a[n * A] * b[n * B]; });
}
"""


class LoopSource(NamedTuple):
    """One kernel. Its argument is a counter of the blocks that threads have taken, and then the pointers."""

    text: str  # defines `KERNEL`
    arguments: list[Ref]
    elements: int


class CpuFormulas:
    """The `FormulaFinder` for a program on a CPU."""

    def __init__(self, program: Program) -> None:
        self._products = {op.results[0]: op for op in program.ops if op.operator is torch.ops.aten.mul.Tensor}

    def __call__(self, op: Op, accesses: dict[Ref, Access], metas: list[Meta]) -> Formula | None:
        if (formula := formula_for(op, accesses, metas)) and _suits_a_cpu(formula):
            return formula
        return self._dot(op, accesses, metas) if op.operator is torch.ops.aten.sum.dim_IntList else None

    def _dot(self, op: Op, accesses: dict[Ref, Access], metas: list[Meta]) -> Dot | None:
        """Return a sum along one dimension. If it is of a product, that is never written to memory."""
        (ref,), source, dims = op.outputs(), op.args[0], op.arguments["dim"]
        shape, product = metas[source].shape, self._products.get(source)
        factors = list(product.args) if product and all(isinstance(x, Ref) for x in product.args) else [source]
        dtypes, result = {metas[x].dtype for x in (ref, *factors)}, accesses[ref]
        if len(dtypes) > 1 or torch.bool in dtypes or not all(is_plain(metas[x], accesses[x]) for x in (ref, *factors)):
            return None
        if not (shape and dims and len(dims) == 1 and LONGEST_SUM < shape[dim := dims[0] % len(shape)] <= _LONGEST_DOT):
            return None
        operands = tuple(accesses[x].broadcast(shape) for x in factors)
        if math.prod(shape) > _MOST_STRIDED and (len(factors) == 1 or any(x.stride[dim] > 1 for x in operands)):
            return None
        return Dot(result if op.arguments.get("keepdim") else result.unsqueeze(dim), operands, dim)


def _suits_a_cpu(formula: Formula) -> bool:
    """Return whether a loop beats PyTorch, which has vectorised math functions, copies and sums."""
    is_small = formula.result.numel * formula.reads_per_operand <= _SMALL
    return not isinstance(formula, Matmul) and (is_small or (isinstance(formula, Elementwise) and formula.cost == 1))


def generate_loops(kernel: Kernel, schedule: Schedule) -> LoopSource:
    writer, loops, blocks = KernelWriter(schedule, kernel.writes), list[str](), 0
    for section in kernel.sections:
        start = len(writer.lines)
        writer.element(section)
        body, run = _in_runs("\n".join(writer.lines[start:]), section.size)
        runs = max(1, _BLOCK // run)
        first, blocks = blocks, blocks + math.ceil(section.size / (runs * run))
        loops += [
            f"if (block >= {first} && block < {blocks})",
            f"for (Offset run = (block - {first}) * {runs}; run < (block - {first} + 1) * {runs}; ++run) {{",
            f"const Offset start = run * {run}, left = start < {section.size} ? {section.size} - start : 0;",
            f"for (Offset j = 0; j < (left < {run} ? left : {run}); ++j) {{ const Offset i = start + j;\n{body}\n}} }}",
        ]
    pointers = ", ".join(f"({writer.c_type(ref)}*)words[{n + 1}]" for n, ref in enumerate(writer.pointers))
    lines = [f"static void KERNEL_block(Offset block, {writer.parameters()}) {{", *loops, "}"]
    lines.append('extern "C" __attribute__((noinline)) void KERNEL(long long* words) {')
    lines.append(f"for (Offset n; (n = __atomic_fetch_add(words, 1, __ATOMIC_RELAXED)) < {blocks};)")
    lines.append(f"KERNEL_block(n, {pointers});\n}}")
    return LoopSource("\n".join(lines), list(writer.pointers), sum(x.size for x in kernel.sections))


def generate_sequence(calls: list[tuple[str, LoopSource]], given: list[Ref], offsets: dict[Ref, int]) -> str:
    """Return `KERNEL`, which runs the named kernels in turn on one thread.

    Its argument is the address of a workspace, in which tensors have these `offsets`, and then those of the `given`.
    """
    places = {ref: f"words[{n + 1}]" for n, ref in enumerate(given)} | {x: f"words[0] + {offsets[x]}" for x in offsets}
    lines = [
        f"{{ long long own[] = {{0, {', '.join(places[ref] for ref in source.arguments)}}}; {name}(own); }}"
        for name, source in calls
    ]
    return "\n".join(['extern "C" void KERNEL(long long* words) {', *lines, "}"])


def _in_runs(body: str, size: int) -> tuple[str, int]:
    """Return the body for element `j` of a `run`, and the length of runs within which no index wraps or steps."""
    indices = [(int(stride), int(count)) for stride, count in _INDEX.findall(body)]
    run = math.gcd(*(stride if stride > 1 else count for stride, count in indices)) or min(size, _BLOCK)

    def split(match: re.Match[str]) -> str:
        return f"(start % {match[2]} + j)" if match[1] == "1" else f"(start / {match[1]} % {match[2]})"

    return _INDEX.sub(split, body), run
