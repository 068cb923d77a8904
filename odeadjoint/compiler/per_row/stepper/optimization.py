"""Dead code elimination and loop fusion. Staging gives each operator a loop and a block, which few of them need."""

from collections import Counter

import numpy as np

from odeadjoint.compiler.per_row.instructions import Instruction, Operand, strided
from odeadjoint.compiler.per_row.lowering.builder import as_strided


def optimized(instructions: list[Instruction], outputs: set[int]) -> list[Instruction]:
    """Return equivalent instructions for the blocks that are `outputs`."""
    return _fused(_live(instructions, outputs), outputs)


def _live(instructions: list[Instruction], outputs: set[int]) -> list[Instruction]:
    """Repeat until nothing is added, because an iteration reads what later instructions of the one before wrote."""
    live, count = set(outputs) | {x.target for x in instructions if x.kind == "repeat"}, 0
    while count < (count := len(live)):
        for instruction in reversed(instructions):
            if instruction.target in live:
                live.update(x.block for x in instruction.operands)
    return [x for x in instructions if x.target in live]


def _fused(instructions: list[Instruction], outputs: set[int]) -> list[Instruction]:
    """Compute each elementwise result that one loop alone reads inside that loop.

    Nothing moves past a call, which would keep its matrices alive, nor into or out of a `repeat`.
    """
    readers = Counter(x.block for instruction in instructions for x in set(instruction.operands))
    writers = Counter(x.target for x in instructions)
    result, movable = dict[int, Instruction](), dict[int, int]()  # by position, and that position by block
    for position, instruction in enumerate(instructions):
        for operand in dict.fromkeys(instruction.operands if instruction.kind == "loop" else ()):
            if operand.block in movable and (both := _inlined(result[movable[operand.block]], instruction, operand)):
                instruction = both
                del result[movable.pop(operand.block)]
        result[position], block = instruction, instruction.target
        if instruction.kind != "loop":
            movable.clear()
        elif writers[block] > 1:  # as a variable of a loop has, so what has read it must stay before this
            movable = {x: at for x, at in movable.items() if all(y.block != block for y in result[at].operands)}
        elif readers[block] == 1 and block not in outputs and not instruction.summed:
            movable[block] = position
    return list(result.values())


def _inlined(producer: Instruction, consumer: Instruction, operand: Operand) -> Instruction | None:
    """Return `consumer` with `producer` computed in place of its `operand`, unless that takes more work."""
    entries = np.broadcast_to(strided(operand.offset, consumer.shape, operand.strides), consumer.shape)
    views = [_seen_through(x, producer.shape, entries) for x in producer.operands]
    if consumer.work > producer.work or None in views:
        return None
    operands = list(dict.fromkeys(x for x in (*consumer.operands, *views) if x and x != operand))
    name = f"v{producer.target}"
    inner, outer = (
        [name if x == operand else f"{{{operands.index(x)}}}" for x in own if x] for own in (views, consumer.operands)
    )
    temporaries = [(v, _renamed(text, inner)) for v, text in (*producer.temporaries, (name, producer.expression))]
    temporaries += [(v, _renamed(text, outer)) for v, text in consumer.temporaries]
    expression = _renamed(consumer.expression, outer)
    both = consumer._replace(operands=tuple(operands), temporaries=tuple(temporaries), expression=expression)
    return both if both.reads_in_step(both.target) else None


def _seen_through(operand: Operand, shape: tuple[int, ...], entries: np.ndarray) -> Operand | None:
    """Return an `operand` of a loop over `shape` at some of that loop's `entries`, if it is then still strided."""
    offsets = np.broadcast_to(strided(operand.offset, shape, operand.strides), shape).ravel()
    view = as_strided(offsets[entries])
    return view and view._replace(block=operand.block)


def _renamed(template: str, names: list[str]) -> str:
    return template.format(*names, T="{T}", f="{f}")
