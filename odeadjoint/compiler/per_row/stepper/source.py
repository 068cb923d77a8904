"""C++ code generation for a `StepperProgram`."""

from collections.abc import Iterator

import torch

from odeadjoint.compiler.per_row.field_source import Statements, literal
from odeadjoint.compiler.per_row.instructions import Instruction, Space, StepperProgram
from odeadjoint.compiler.per_row.storage import packed

_PARAMETERS = {
    "init": "const SegmentBounds& bounds",
    "step": "const SegmentBounds& bounds, Clock clock, real size, real row_share",
    "init_backward": "Products&",
    "step_vjp": "Products& products, real dt, mask active",
}
_ARRAYS = ("memory", "residuals", "own_start", "error_floor", "work", "sweep_memory", "sweep_work")
_SWEEP = ("init_backward", "step_vjp")


class StepperSource:
    """Generator of a function `stepper_<name>` for each of a stepper's methods. `sizes` are those of its arrays."""

    def __init__(self, program: StepperProgram) -> None:
        self._program, self._places = program, {block: (array, 0) for block, array in program.ports.items()}
        self._places |= {block: (f"CONSTANTS_{block}", 0) for block in program.tables}
        self.sizes = dict.fromkeys(_ARRAYS, 0) | program.sizes
        own = {n: x.size for n, x in enumerate(program.blocks) if x.space == Space.WORK and n not in program.ports}
        for name, instructions in program.functions.items():
            (starts, total), size = packed(instructions, own), "sweep_work" if name in _SWEEP else "work"
            self._places |= {block: ("m.work", start) for block, start in starts.items()}
            self.sizes[size] = max(self.sizes[size], total)

    def lines(self, dtype: torch.dtype, team: int) -> Iterator[str]:
        for block, values in self._program.tables.items():
            yield f"TABLE scalar CONSTANTS_{block}[] = {{{', '.join(literal(x, dtype) for x in values)}}};"
        statements = Statements(self._program.blocks, self._places, dtype)
        for name, instructions in self._program.functions.items():
            yield "template <class Memory>"
            yield f"INLINE void stepper_{name}(Memory& m, const Arguments& a, {_PARAMETERS[name]}) {{"
            yield "  barrier();"
            # Blocks share memory, so each statement waits for the whole team.
            yield from (f"  {_statement(statements, x)}{' barrier();' * (team > 1)}" for x in instructions)
            yield "}"


def _statement(statements: Statements, instruction: Instruction) -> str:
    if instruction.kind == "loop":
        return statements.statement(instruction)
    pointers = statements.pointers(instruction)
    if instruction.kind == "repeat":
        return f"REPEAT({instruction.shape[0]}, {pointers[0]}) {{"
    return "}" if instruction.kind == "end" else instruction.expression.format(*pointers)
