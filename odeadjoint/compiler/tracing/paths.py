"""The trace of an `f` that reads values in Python: whether all of its paths can be merged, and their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.operators import FILLS, UNINITIALIZED
from odeadjoint.compiler.tracing.program import Program, Ref
from odeadjoint.core.discovery import OperatorCall
from odeadjoint.core.host import select
from odeadjoint.core.switches.operators import SCALAR_READS, plain_name
from odeadjoint.core.torch_private import storage_id


def may_avoid_reads(calls: Sequence[OperatorCall], state: Tensor) -> bool:
    """Return whether Python reads only integers, as `u[k]` does, and conditions that do not depend on the `state`."""
    moving = {storage_id(state)}
    for call in calls:
        name, is_moving = plain_name(call.operator), any(storage_id(x) in moving for x in call.operands)
        if name in SCALAR_READS and call.operands[0].dtype not in (torch.int32, torch.int64):
            if is_moving or call.operands[0].dtype != torch.bool:
                return False
        elif is_moving and name not in (*FILLS, *UNINITIALIZED):
            moving.update(map(storage_id, call.results))
    return True


def run_with_paths_masked(program: Program, paths: list[tuple[Any, ...]], inputs: Sequence[Tensor]) -> list[Any]:
    """Run `program`, with ones for the activations of each path that is not taken.

    Such a path gets a cotangent of zero, but may have left its domain, and zero times NaN is NaN. Each of `paths`
    holds the `Ref` that says whether it is taken, and then those of its inputs.
    """
    values: dict[Ref, Tensor] = dict(zip(program.inputs, inputs, strict=True))
    linear, conditions = {program.inputs[2]}, {ref: path[0] for path in paths for ref in path[1:]}

    def factor(ref: Ref) -> Tensor:
        x = values[ref]
        return select(values[conditions[ref]], x, 1.0) if ref in conditions and x.is_floating_point() else x

    for op in program.ops:
        is_linear = bool(linear.intersection(op.operands()))
        values.update(op.call(factor if is_linear else values.__getitem__))
        if is_linear:
            linear.update(op.outputs())
        elif op.name not in (*FILLS, *UNINITIALIZED):
            conditions.update({ref: conditions[x] for x in op.operands() if x in conditions for ref in op.outputs()})
    return [None if ref is None else values[ref] for ref in program.outputs]
