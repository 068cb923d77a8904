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
    If it `reuses` scratch memory, a block takes the place of dead ones. That costs a team of threads more barriers, so
    there it is left to a lowered stepper, which needs the room.
    """

    def __init__(self, program: RowProgram, reuses: bool = False) -> None:
        self._blocks = program.blocks
        self.places = {SLOPE: ("slope", 0), COTANGENT: ("cotangent", 0), STATE_VJP: ("state_vjp", 0)}
        self.sizes = dict.fromkeys([*_ARRAYS.values(), "frame", "scratch"], 0)
        instructions, of_map = program.instructions, [*program.map_forward, *program.map_backward]
        used = {block for x in instructions for block in (x.target, *(operand.block for operand in x.operands))}
        forward, backward = [program.forward, program.second_forward], [program.backward, program.second_backward]
        residuals = {x.target for f in forward for x in f} & {y.block for f in backward for x in f for y in x.operands}
        for block in (STATE, TIME, *sorted(used - {STATE, TIME, *self.places})):
            space, size, _ = program.blocks[block]
            if space not in (Space.LITERAL, Space.COUNTER, Space.ROW):
                array = _ARRAYS.get(space, "frame" if block in (STATE, TIME, *residuals) else "scratch")
                self.places[block] = array, self.sizes[array]
                self.sizes[array] += size
        if reuses or program.stepper:
            scratch = {block: program.blocks[block].size for block in self.blocks_in("scratch")}
            layouts = [packed(x, scratch) for x in (*forward, *backward, of_map)]
            self.places |= {block: ("scratch", start) for starts, _ in layouts for block, start in starts.items()}
            self.sizes["scratch"] = max(total for _, total in layouts)

    def overlap(self, first: int, second: int) -> bool:
        """Return whether two different blocks share memory."""
        if first == second or any(self.places.get(x, ("", 0))[0] != "scratch" for x in (first, second)):
            return False
        (low, size), (high, _) = sorted((self.places[x][1], self._blocks[x].size) for x in (first, second))
        return high < low + size

    def blocks_in(self, array: str) -> list[int]:
        return [block for block, place in self.places.items() if place[0] == array]


def packed(instructions: list[Instruction], sizes: dict[int, int]) -> tuple[dict[int, int], int]:
    """Give each block of `sizes` the first gap that it fits while it lives. Return their starts and total size."""
    starts, live, total, last_use = dict[int, int](), list[int](), 0, _last_uses(instructions)
    for index, instruction in enumerate(instructions):
        live = [block for block in live if last_use[block] >= index]
        for block in _blocks_of(instruction):
            if block in sizes and block not in starts:
                start = 0
                for other in sorted(live, key=starts.__getitem__):
                    start = start if start + sizes[block] <= starts[other] else max(start, starts[other] + sizes[other])
                starts[block], total = start, max(total, start + sizes[block])
                live.append(block)
    return starts, total


def _last_uses(instructions: list[Instruction]) -> dict[int, int]:
    """Return the last instruction that needs each block. A loop needs older blocks until its end."""
    first, last, loops = dict[int, int](), dict[int, int](), list[int]()
    for index, instruction in enumerate(instructions):
        for block in _blocks_of(instruction):
            first.setdefault(block, index)
            last[block] = index
        if instruction.kind == "repeat":
            loops.append(index)
        elif instruction.kind == "end":
            opening = loops.pop()
            last |= {block: index for block in last if first[block] < opening <= last[block]}
    return last


def _blocks_of(instruction: Instruction) -> list[int]:
    return [instruction.target, *(x.block for x in instruction.operands)]
