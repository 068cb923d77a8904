"""CUDA C code generation for a batched schedule. Only numbers and fixed templates reach the source."""

import functools
import math
from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import NamedTuple

from odeadjoint.compiler.batched.access import Access
from odeadjoint.compiler.batched.formulas import C_TYPES
from odeadjoint.compiler.batched.matmul import THREADS, Matmul, Tiling
from odeadjoint.compiler.batched.schedule import Kernel, Schedule, Section
from odeadjoint.compiler.tracing.program import Ref

ALIGNMENT = 16  # bytes, required of the memory that holds a matmul's factor


class KernelSource(NamedTuple):
    """Source, pointer arguments and grid size of one kernel."""

    text: str  # defines `kernel`
    arguments: list[Ref]
    blocks: int


def generate(kernel: Kernel, schedule: Schedule) -> KernelSource:
    """Generate one kernel. Each section gets its own range of blocks, and the slowest blocks start first."""
    writer, blocks = KernelWriter(schedule, kernel.writes), 0
    for section in sorted(kernel.sections, key=_work_of_a_block, reverse=True):
        blocks += writer.section(section, blocks)
    lines = [
        f"constexpr int THREADS = {THREADS};\ntypedef unsigned Offset;",
        _matmul_header() if writer.tile_types else "",
    ]
    lines.append(f'extern "C" __global__ void __launch_bounds__(THREADS, 2) kernel({writer.parameters()}) {{')
    lines += [*_shared_memory(writer.tile_types), *writer.lines, "}"]
    return KernelSource("\n".join(lines), list(writer.pointers), blocks)


@functools.cache
def _matmul_header() -> str:
    return (files("odeadjoint.compiler.batched") / "matmul.h").read_text(encoding="utf-8")


def _work_of_a_block(section: Section) -> int:
    return section.matmul.split_size * math.prod(section.matmul.tiling[:2]) if section.matmul else 0


def _shared_memory(tile_types: list[str]) -> list[str]:
    names = [f"using Tile{index} = {kind};" for index, kind in enumerate(tile_types)]
    members = " ".join(f"char tile{index}[Tile{index}::BYTES];" for index in range(len(names)))
    return [*names, f"union alignas({ALIGNMENT}) Shared {{ {members} }};", "__shared__ Shared shared;"] if names else []


def _tile_type(matmul: Matmul, c_type: str) -> str:
    height, width, thread_rows, chunk = matmul.tiling
    left = _factor_type(matmul.lefts, c_type, height, thread_rows, matmul.tiling)
    right = _factor_type([x.transposed() for x in matmul.rights], c_type, width, 4, matmul.tiling)
    return f"Tile<{c_type}, {left}, {right}, {height}, {width}, {thread_rows}, {chunk}>"


def _factor_type(parts: Sequence[Access], c_type: str, tile: int, thread_rows: int, tiling: Tiling) -> str:
    (rows, depth), (row_stride, depth_stride) = parts[0].shape, parts[0].stride
    length, step, pitch = (depth, 1, row_stride) if depth_stride == 1 else (rows, row_stride, depth_stride)
    aligned = step == 1 and not any(x % 4 for x in (length, pitch, *(part.offset for part in parts)))
    sizes = f"{rows}, {tile}, {thread_rows}, {tiling.chunk}"
    return f"Factor<{c_type}, {sizes}, {row_stride}, {depth_stride}, {int(aligned)}>"


class KernelWriter:
    """Emitter of a kernel's body. Values and offsets that are already in scope are reused."""

    def __init__(self, schedule: Schedule, writes: list[Ref]) -> None:
        self._schedule, self._writes = schedule, writes
        self.tile_types: list[str] = []
        self.pointers = {ref: f"p{index}" for index, ref in enumerate(writes)}
        self.lines: list[str] = []
        self._in_scope: dict[tuple[Ref, str] | str, str] = {}

    def c_type(self, ref: Ref) -> str:
        return C_TYPES[self._schedule.metas[ref].dtype]

    def parameters(self) -> str:
        return ", ".join(
            f"{'' if ref in self._writes else 'const '}{self.c_type(ref)}* __restrict__ {name}"
            for ref, name in self.pointers.items()
        )

    def section(self, section: Section, first_block: int) -> int:
        """Emit a section, and return its number of blocks."""
        opening = len(self.lines)
        self.lines += ["", f"const unsigned block = blockIdx.x - {first_block}u;"]
        blocks = self._enter_tile(section.matmul) if section.matmul else self._enter_element(section.size)
        self.lines[opening] = f"if (blockIdx.x < {first_block + blocks}u) {{"
        self.element(section)
        self.lines.append("} return; }")
        return blocks

    def element(self, section: Section) -> None:
        """Emit element `i` of each of a section's results."""
        for ref in section.results:
            if not isinstance(formula := self._schedule.formulas[ref], Matmul):
                self._in_scope[ref, "i"] = self._declare(self.c_type(ref), formula.emit(self, "i"))
        self.lines += [
            f"{self.pointers[x]}[i] = {self._in_scope[x, 'i']};" for x in section.results if x in self._writes
        ]
        self._in_scope = {}

    def _enter_element(self, size: int) -> int:
        """Open a scope in which the thread computes element `i`, and return the number of blocks."""
        self.lines.append(f"const unsigned i = block * THREADS + threadIdx.x; if (i < {size}u) {{")
        return math.ceil(size / THREADS)

    def _enter_tile(self, matmul: Matmul) -> int:
        """Emit a tile's matmul, open a loop over the thread's elements `i`, and return the number of blocks."""
        (rows, columns), depth, split_size = matmul.result.shape[-2:], matmul.lefts[0].shape[1], matmul.split_size
        height, width, tile = *matmul.tiling[:2], f"Tile{len(self.tile_types)}"
        c_type, down, across = self.c_type(matmul.result.root), math.ceil(rows / height), math.ceil(columns / width)
        self.tile_types.append(_tile_type(matmul, c_type))
        matrices = len(matmul.lefts) * matmul.splits
        is_ragged = rows % height or columns % width or height * width % THREADS
        self.lines += [
            f"const unsigned matrix = {f'block / {down * across}u' if matrices > 1 else 0};",
            f"const unsigned term = matrix / {matmul.splits}u, start = matrix % {matmul.splits}u * {split_size}u;",
            f"const unsigned top = block / {across}u % {down}u * {height}u, side = block % {across}u * {width}u;",
            f"{tile}::multiply({self._by_term(matmul.lefts)}, {self._by_term(matmul.rights)}, top, side, start,",
            f"  start + {split_size}u < {depth}u ? start + {split_size}u : {depth}u, &shared);",
            "#pragma unroll 4",
            f"for (unsigned turn = 0; turn < {math.ceil(height * width / THREADS)}u; ++turn) {{",
            f"const unsigned at = turn * THREADS + threadIdx.x, row = at / {width}u, column = at % {width}u;",
            f"if (row >= {height}u || top + row >= {rows}u || side + column >= {columns}u) continue;" * bool(is_ragged),
            f"const unsigned i = (matrix * {rows}u + top + row) * {columns}u + side + column;",
        ]
        self._in_scope[matmul.result.root, "i"] = self._declare(c_type, f"{tile}::element(&shared, row, column)")
        return matrices * down * across

    def _by_term(self, parts: Sequence[Access]) -> str:
        """Return a C expression for the address of `parts[term]`."""
        *others, last = [f"{self._pointer(x.root)} + {x.offset}u" for x in parts]
        return "".join(f"term == {index}u ? {x} : " for index, x in enumerate(others) if x != last) + last

    def _pointer(self, root: Ref) -> str:
        return self.pointers.setdefault(root, f"p{len(self.pointers)}")

    def address(self, access: Access, offset: str) -> str:
        return f"{self._pointer(access.root)} + ({offset})"

    def looped_sum(self, access: Access, offset: str) -> str:
        name, term = f"v{len(self.lines)}", f"{self._pointer(access.root)}[{offset} + n * {access.stride[0]}u]"
        self.lines += [f"{self.c_type(access.root)} {name} = 0;", "#pragma unroll 24"]
        self.lines.append(f"for (unsigned n = 0; n < {access.shape[0]}u; ++n) {name} += {term};")
        return name

    def read(self, access: Access, offset: str) -> str:
        root = access.root
        if not offset.isalnum():
            if offset not in self._in_scope:
                self._in_scope[offset] = self._declare("Offset", offset)
            offset = self._in_scope[offset]
        if (root, offset) not in self._in_scope:
            formula = self._schedule.formulas.get(root)
            if formula is None or isinstance(formula, Matmul) or root in self._schedule.stored:
                value = f"{self._pointer(root)}[{offset}]"
            else:
                value = formula.emit(self, offset)
            self._in_scope[root, offset] = self._declare(self.c_type(root), value)
        return self._in_scope[root, offset]

    def choose(self, c_type: str, cases: Sequence[tuple[str, Callable[[], str]]]) -> str:
        name, outer = f"v{len(self.lines)}", self._in_scope
        self.lines.append(f"{c_type} {name};")
        for condition, value in cases:
            self._in_scope = dict(outer)
            self.lines.append(f"if ({condition}) {{" if condition else "{")
            result = value()
            self.lines.append(f"{name} = {result}; }}" + (" else" if condition else ""))
        self._in_scope = outer
        return name

    def _declare(self, c_type: str, expression: str) -> str:
        name = f"v{len(self.lines)}"
        self.lines.append(f"const {c_type} {name} = {expression};")
        return name
