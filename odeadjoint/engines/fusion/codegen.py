"""CUDA C for the kernels of a schedule. Only numbers and fixed templates reach the source."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from odeadjoint.engines.fusion.access import Access
from odeadjoint.engines.fusion.formulas import C_TYPES
from odeadjoint.engines.fusion.schedule import Kernel, Schedule
from odeadjoint.engines.tracing.program import Ref

THREADS = 256


class Source(NamedTuple):
    text: str  # the parameter list and the body
    arguments: list[Ref]
    blocks: int


def generate(kernel: Kernel, schedule: Schedule) -> Source:
    """Each size of result gets its own range of blocks, with one thread per element."""
    writer = _Writer(schedule, kernel.writes)
    sections: dict[int, list[Ref]] = {}
    for ref in kernel.writes:
        sections.setdefault(schedule.accesses[ref].numel, []).append(ref)
    blocks = 0
    for size, refs in sections.items():
        first, blocks = blocks, blocks + (size + THREADS - 1) // THREADS
        writer.section(refs, size, first, blocks)
    parameters = ", ".join(
        f"{'' if ref in kernel.writes else 'const '}{writer.c_type(ref)}* __restrict__ {name}"
        for ref, name in writer.pointers.items()
    )
    return Source(f"({parameters}) {{\n" + "\n".join(writer.lines) + "\n}\n", list(writer.pointers), blocks)


def module_source(texts: Sequence[str]) -> str:
    """The kernels, named `kernel0`, `kernel1` and so on."""
    return "\n".join(f'extern "C" __global__ void kernel{index}{text}' for index, text in enumerate(texts))


class _Writer:
    def __init__(self, schedule: Schedule, writes: list[Ref]) -> None:
        self._schedule = schedule
        self.pointers = {ref: f"p{index}" for index, ref in enumerate(writes)}
        self.lines: list[str] = []
        self._in_scope: dict[tuple[Ref, str] | str, str] = {}

    def c_type(self, ref: Ref) -> str:
        return C_TYPES[self._schedule.metas[ref].dtype]

    def section(self, refs: list[Ref], size: int, first_block: int, end_block: int) -> None:
        self._in_scope = {}
        self.lines.append(f"if (blockIdx.x < {end_block}u) {{")
        self.lines.append(f"const unsigned i = (blockIdx.x - {first_block}u) * {THREADS}u + threadIdx.x;")
        self.lines.append(f"if (i >= {size}u) return;")
        for ref in refs:
            self._in_scope[ref, "i"] = self._declare(self.c_type(ref), self._schedule.formulas[ref].emit(self, "i"))
        self.lines += [f"{self.pointers[ref]}[i] = {self._in_scope[ref, 'i']};" for ref in refs]
        self.lines.append("return; }")

    def read(self, access: Access, offset: str) -> str:
        root = access.root
        if not offset.isalnum():
            if offset not in self._in_scope:
                self._in_scope[offset] = self._declare("unsigned", offset)
            offset = self._in_scope[offset]
        if (root, offset) not in self._in_scope:
            if root in self._schedule.formulas and root not in self._schedule.stored:
                value = self._schedule.formulas[root].emit(self, offset)
            else:
                value = f"{self.pointers.setdefault(root, f'p{len(self.pointers)}')}[{offset}]"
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
