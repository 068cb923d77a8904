"""C++ code generation for a batched schedule on a CPU: plain loops, which the compiler vectorises."""

import math
import re
from typing import NamedTuple

from odeadjoint.compiler.batched.codegen import KernelWriter
from odeadjoint.compiler.batched.formulas import Elementwise, Formula
from odeadjoint.compiler.batched.matmul import Matmul
from odeadjoint.compiler.batched.schedule import Kernel, Schedule
from odeadjoint.compiler.operators import BINARY_FUNCTIONS, FUNCTIONS
from odeadjoint.compiler.tracing.program import Ref

_SMALL = 1024  # elements, up to which a call of PyTorch costs more than any scalar loop
_BLOCK = 2**14  # elements that a thread takes at a time
_INDEX = re.compile(r"\(i / (\d+)u % (\d+)u\)")  # as `Access.indices_of` writes it

# The functions are declared by hand, because <cmath> would take longer to compile than the kernels.
PRELUDE = "typedef __SIZE_TYPE__ Offset;\nnamespace kernels {\n" + "".join(
    f"static inline {kind} {name}({', '.join(f'{kind} {x}' for x in names)}) "
    f"{{ return __builtin_{name}{suffix}({', '.join(names)}); }}\n"
    for name, names in [*((x, "x") for x in (*FUNCTIONS, "fabs")), *((x, "xy") for x in BINARY_FUNCTIONS)]
    for kind, suffix in (("float", "f"), ("double", ""))
)


class LoopSource(NamedTuple):
    """One kernel. Its argument is a counter of the blocks that threads have taken, and then the pointers."""

    text: str  # defines `KERNEL`
    arguments: list[Ref]
    elements: int


def suits_a_cpu(formula: Formula) -> bool:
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
    lines.append('extern "C" void KERNEL(long long* words) {')
    lines.append(f"for (Offset n; (n = __atomic_fetch_add(words, 1, __ATOMIC_RELAXED)) < {blocks};)")
    lines.append(f"KERNEL_block(n, {pointers});\n}}")
    return LoopSource("\n".join(lines), list(writer.pointers), sum(x.size for x in kernel.sections))


def _in_runs(body: str, size: int) -> tuple[str, int]:
    """Return the body for element `j` of a `run`, and the length of runs within which no index wraps or steps."""
    indices = [(int(stride), int(count)) for stride, count in _INDEX.findall(body)]
    run = math.gcd(*(stride if stride > 1 else count for stride, count in indices)) or min(size, _BLOCK)

    def split(match: re.Match[str]) -> str:
        return f"(start % {match[2]} + j)" if match[1] == "1" else f"(start / {match[1]} % {match[2]})"

    return _INDEX.sub(split, body), run
