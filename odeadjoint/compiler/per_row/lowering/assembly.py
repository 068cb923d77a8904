"""Joining lowered functions, and the work around the kernels that they need, into a `RowProgram`."""

from typing import NamedTuple

import torch

from odeadjoint.compiler.per_row.instructions import NUMBERS, Geometry, Instruction, RowProgram, Total
from odeadjoint.compiler.per_row.lowering.builder import Builder
from odeadjoint.compiler.per_row.lowering.constants import Constants
from odeadjoint.compiler.tracing.program import Op, Program, Ref, needed_for, new_ref


class Function(NamedTuple):
    """The flow, the map or the second function, lowered."""

    forward: list[Instruction]
    backward: list[Instruction]
    totals: dict[Ref, Total]
    postponed: list[Op]  # from the totals to the gradients
    gradients: list[Ref | None]
    varying: set[Ref]


def slot_count(program: Program, geometry: Geometry) -> int:
    return 0 if geometry.is_driven else program.metas[program.inputs[0]].shape[1] - 1


def assembled(
    named: dict[str, Function],
    program: Program,
    geometry: Geometry,
    builder: Builder,
    constants: Constants,
    constant_ops: list[Op],
) -> RowProgram:
    """Return the program for the "flow" and any "map" or "second" function. `program` is the flow's."""
    functions, absent = list(named.values()), Function([], [], {}, [], [], set())
    used = {y.block for f in functions for x in (*f.forward, *f.backward) for y in x.operands}
    sources = {block: x for block, x in constants.sources.items() if block in used}
    tensors = [Ref(x.tensor) for x in sources.values() if x.tensor != NUMBERS]
    bases = list(dict.fromkeys([*tensors, *constants.tables]))
    places = {NUMBERS: NUMBERS} | {int(ref): place for place, ref in enumerate(bases)}
    operands = [
        (ref, f) for f in functions for ref in (*(x for op in f.postponed for x in op.operands()), *f.gradients)
    ]
    kept = list(dict.fromkeys(ref for ref, f in operands if ref is not None and ref not in f.varying))
    flow, of_map, second = (named.get(name, absent) for name in ("flow", "map", "second"))
    return RowProgram(
        geometry=geometry,
        slots=slot_count(program, geometry),
        blocks=builder.blocks,
        forward=flow.forward,
        backward=flow.backward,
        map_forward=of_map.forward,
        map_backward=of_map.backward,
        second_forward=second.forward,
        second_backward=second.backward,
        sources={block: x._replace(tensor=places[x.tensor]) for block, x in sources.items()},
        numbers=constants.numbers,
        tables=[places[ref] for ref in constants.tables],
        totals=[total for f in functions for total in f.totals.values()],
        prologue=Program(program.inputs[3:], needed_for(constant_ops, [*bases, *kept]), [*bases, *kept], program.metas),
        source_count=len(bases),
        epilogue=_epilogue(functions, kept, program),
    )


def _epilogue(functions: list[Function], kept: list[Ref], program: Program) -> Program:
    """Return the program from all totals to the sum of the functions' gradients."""
    ops, gradients = [op for f in functions for op in f.postponed], list[Ref | None]()
    for terms in zip(*(f.gradients for f in functions), strict=True):
        first, *others = [ref for ref in terms if ref is not None] or [None]
        for other in others:
            assert first is not None
            total = new_ref(program.metas, program.metas[first])
            ops.append(Op(torch.ops.aten.add.Tensor, (first, other), {}, (total,)))
            first = total
        gradients.append(first)
    return Program([*(ref for f in functions for ref in f.totals), *kept], ops, gradients, program.metas)
