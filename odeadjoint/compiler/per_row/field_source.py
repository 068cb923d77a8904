"""C++ code generation for a `RowProgram`. Only numbers and fixed templates reach the source."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from odeadjoint.compiler.per_row.instructions import (
    REDUCERS,
    STATE_VJP,
    Block,
    Instruction,
    Operand,
    RowProgram,
    Space,
    needed_for,
    strided,
)
from odeadjoint.compiler.per_row.storage import Storage
from odeadjoint.core.host import Array, numpy_dtype

_INPUTS = "const real* own, real* scratch, const scalar* __restrict__ shared, Tables tables"
_VJP_INPUTS = "const real* frame, const real* cotangent, real* state_vjp"


def literal(number: float, dtype: torch.dtype) -> str:
    """Return a C++ literal for `number` in the working precision."""
    with np.errstate(over="ignore"):
        number = float(numpy_dtype(dtype)(number))
    if math.isfinite(number):
        return repr(number) + _suffix(dtype)
    return "infinite()" if number > 0 else "-infinite()" if number < 0 else "0 * infinite()"


def _suffix(dtype: torch.dtype) -> str:
    return "" if dtype == torch.float64 else "f"


class FieldSource:
    """Generator of the C++ functions `evaluate` and `vjp`, and those of the map, for `team` threads per trajectory."""

    def __init__(self, program: RowProgram, storage: Storage, dtype: torch.dtype, team: int) -> None:
        self._program, self._storage, self._dtype, self._team = program, storage, dtype, team
        self._statements = Statements(program.blocks, storage.places, dtype)

    def text(self) -> str:
        program = self._program
        lines = [*self._place(), *self._products()]
        lines += self._functions("evaluate", "vjp", program.forward, program.backward)
        lines += self._functions("evaluate_map", "map_vjp", program.map_forward, program.map_backward)
        if program.stepper:
            lines += self._functions("evaluate_second", "second_vjp", program.second_forward, program.second_backward)
            lines += [
                *self._state_vjp("vjp", program.backward),
                *self._state_vjp("second_vjp", program.second_backward),
            ]
        return "\n".join(lines)

    def _state_vjp(self, vjp: str, backward: list[Instruction]) -> Iterator[str]:
        """Emit a vjp without the parameters' gradients, of which a lowered stepper makes Jacobians."""
        yield f"FIELD void {vjp}_of_state({_VJP_INPUTS}, {_INPUTS}) {{"
        yield from self._body(needed_for(backward, {STATE_VJP}))
        yield "}"

    def _functions(self, name: str, vjp: str, forward: list[Instruction], backward: list[Instruction]) -> Iterator[str]:
        totals = "real* own_totals, real* shared_totals, Products& products, mask active"
        yield f"FIELD void {name}(real* frame, real* slope, {_INPUTS}) {{"
        yield from self._body(forward)
        yield f"}}\nFIELD void {vjp}({_VJP_INPUTS}, {_INPUTS}, {totals}) {{"
        yield from self._body(backward)
        yield "}"

    def _place(self) -> Iterator[str]:
        """Emit `place`, which gives the offset of a row's entry in the state matrix."""
        yield "INLINE long long place(long long rows, long long row, int i) {\n  return"
        start = 0
        for width in self._program.geometry.widths:
            yield f"    i < {start + width} ? {start} * rows + row * {width} + (i - {start}) :"
            start += width
        yield "    0;\n}"

    def _products(self) -> Iterator[str]:
        """Emit `Products`, which holds the outer-product accumulator of each weight gradient."""
        outers = [x for x in self._program.instructions if x.kind == "outer"]
        yield "struct Products {"
        yield from (f"  Outer<{_listed(x.shape)}> p{x.target};" for x in outers)
        yield f"  METHOD void clear() {{ {' '.join(f'p{x.target}.clear();' for x in outers)} }}"
        yield "  METHOD void store(scalar* sums, bool is_first) {"
        yield from (f"    p{x.target}.store(sums + {self._storage.places[x.target][1]}, is_first);" for x in outers)
        yield "  }\n};"

    def _body(self, instructions: list[Instruction]) -> Iterator[str]:
        """Emit the instructions, with a barrier wherever a thread reads another's result or reuses memory."""
        writers: dict[int, Array] = {}  # the thread that wrote each entry since the last barrier, or -1
        used: set[int] = set()  # the blocks that were read or written since then
        for instruction in instructions:
            if self._team > 1:
                reuses = any(self._storage.overlap(instruction.target, x) for x in used)
                if reuses or self._needs_barrier(instruction, writers):
                    writers, used = {}, set()
                    yield "  barrier();"
                used.update([instruction.target, *(x.block for x in instruction.operands)])
                size, count = self._program.blocks[instruction.target].size, instruction.results
                written = writers.setdefault(instruction.target, np.full(size, -1))
                written[instruction.start : instruction.start + count] = np.arange(count) % self._team
            yield f"  {self._statements.statement(instruction)}"

    def _needs_barrier(self, instruction: Instruction, writers: dict[int, Array]) -> bool:
        recent = [x for x in instruction.operands if x.block in writers]
        if instruction.kind != "loop":
            return bool(recent)
        readers = np.arange(instruction.results)[:, None] % self._team
        for block, offset, strides in recent:
            found = writers[block][strided(offset, instruction.shape, strides).reshape(len(readers), -1)]
            if ((found >= 0) & (found != readers)).any():
                return True
        return False


class Statements:
    """Generator of the C++ statement for an instruction. `places` has the array and the offset of each block."""

    def __init__(self, blocks: list[Block], places: dict[int, tuple[str, int]], dtype: torch.dtype) -> None:
        self._blocks, self._places, self._dtype = blocks, places, dtype

    def pointers(self, instruction: Instruction) -> list[str]:
        return [f"&{self._entry(x.block, str(x.offset))}" for x in instruction.operands]

    def statement(self, instruction: Instruction) -> str:
        kind, target, start, shape, operands, template, summed, reduction, temporaries = instruction
        if kind != "loop":
            pointers = ", ".join(self.pointers(instruction))
            if kind == "outer":
                return f"products.p{target}.add({pointers}, active);"
            return f"linear<{_listed(shape)}>(&{self._entry(target, '0')}, {pointers});"
        loads = "".join(f"const real x{n} = {self._load(instruction, x)}; " for n, x in enumerate(operands))
        names, options = [f"x{n}" for n in range(len(operands))], {"T": "number", "f": _suffix(self._dtype)}
        loads += "".join(f"const real {name} = number({x.format(*names, **options)}); " for name, x in temporaries)
        value, entry = f"rounded(number({template.format(*names, **options)}))", self._entry(target, f"{start} + i")
        if summed:
            terms = instruction.work // instruction.results
            first, update = (x.format(total="sum", term=value) for x in REDUCERS[reduction])
            body = f"real sum = {first}; EACH_TERM(j, {terms}) {{ {loads}sum = {update}; }} {entry} = sum;"
        elif self._blocks[target].space == Space.WORK:
            body = f"{loads}{entry} = {value};"
        else:
            body = f"{loads}{entry} += active ? {value} : number(0);"
        return f"EACH(i, {instruction.results}) {{ {body} }}"

    def _load(self, instruction: Instruction, operand: Operand) -> str:
        (space, _, number), shape = self._blocks[operand.block], instruction.shape
        if space == Space.LITERAL:
            return f"number({literal(number, self._dtype)})"
        if space == Space.ROW:
            return "own[OWN_USED]"
        cut = len(shape) - instruction.summed
        terms = [*_index("i", shape[:cut], operand.strides[:cut]), *_index("j", shape[cut:], operand.strides[cut:])]
        index = " + ".join([str(operand.offset), *terms])
        return f"number({index if space == Space.COUNTER else self._entry(operand.block, index)})"

    def _entry(self, block: int, index: str) -> str:
        array, offset = self._places[block]
        return f"{array}[{offset} + {index}]"


def _index(variable: str, shape: Sequence[int], strides: Sequence[int]) -> Iterator[str]:
    """Yield the terms of the offset of entry number `variable`. Dimensions contiguous with each other are merged."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if merged and merged[-1][1] == size * stride:
            merged[-1] = merged[-1][0] * size, stride
        elif size > 1:
            merged.append((size, stride))
    for dim, (size, stride) in enumerate(merged):
        inner = math.prod(n for n, _ in merged[dim + 1 :])
        if stride:
            yield variable + (f" / {inner}" if inner > 1 else "") + (f" % {size}" if dim else "") + f" * {stride}"


def _listed(numbers: Sequence[int]) -> str:
    return ", ".join(map(str, numbers))
