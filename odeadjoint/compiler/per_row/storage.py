"""The memory plan of a `RowProgram`."""

from odeadjoint.compiler.per_row.instructions import (
    COTANGENT,
    SLOPE,
    STATE,
    STATE_VJP,
    TIME,
    Instruction,
    RowProgram,
    Space,
)

_ARRAYS = {
    Space.OWN: "own",
    Space.SHARED: "shared",
    Space.OWN_TOTAL: "own_totals",
    Space.SHARED_TOTAL: "shared_totals",
    Space.OUTER_TOTAL: "products",
}


class Storage:
    """Memory plan: the array and offset of each block. A stage's frame holds only the residuals that the vjp reads.

    A map's vjp runs right after the map, so its residuals can stay in scratch memory.
    If it `reuses` scratch memory, a block takes the place of dead ones. Threads that share the memory could not.
    """

    def __init__(self, program: RowProgram, reuses: bool = False) -> None:
        self.places = {SLOPE: ("slope", 0), COTANGENT: ("cotangent", 0), STATE_VJP: ("state_vjp", 0)}
        self.sizes = dict.fromkeys([*_ARRAYS.values(), "frame", "scratch"], 0)
        instructions, of_map = program.instructions, [*program.map_forward, *program.map_backward]
        used = {block for x in instructions for block in (x.target, *(operand.block for operand in x.operands))}
        residuals = {x.target for x in program.forward} & {y.block for x in program.backward for y in x.operands}
        for block in (STATE, TIME, *sorted(used - {STATE, TIME, *self.places})):
            space, size, _ = program.blocks[block]
            if space not in (Space.LITERAL, Space.COUNTER, Space.ROW):
                array = _ARRAYS.get(space, "frame" if block in (STATE, TIME, *residuals) else "scratch")
                self.places[block] = array, self.sizes[array]
                self.sizes[array] += size
        if reuses:
            self.sizes["scratch"] = max(
                self._reuse_scratch(program, x) for x in (program.forward, program.backward, of_map)
            )

    def _reuse_scratch(self, program: RowProgram, instructions: list[Instruction]) -> int:
        """Give each scratch block of one function the first gap that it fits, and return the size of all."""
        last_read = {x.block: index for index, instruction in enumerate(instructions) for x in instruction.operands}
        live, total = dict[int, tuple[int, int]](), 0  # the start and the stop of each block
        for index, instruction in enumerate(instructions):
            live = {block: span for block, span in live.items() if last_read.get(block, index) >= index}
            if (block := instruction.target) not in live and self.places[block][0] == "scratch":
                start, size = 0, program.blocks[block].size
                for taken, stop in sorted(live.values()):
                    start = start if start + size <= taken else max(start, stop)
                self.places[block], live[block] = ("scratch", start), (start, start + size)
                total = max(total, start + size)
        return total

    def blocks_in(self, array: str) -> list[int]:
        return [block for block, place in self.places.items() if place[0] == array]
