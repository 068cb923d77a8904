"""The trace of an `f` that reads values in Python: whether all of its paths can be merged, and their derivative."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.operators import FILLS, UNINITIALIZED
from odeadjoint.compiler.tracing.program import Op, Program, Ref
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
    varying = set(program.inputs[:3])

    def factor(ref: Ref) -> Tensor:
        x = values[ref]
        return select(values[conditions[ref]], x, 1.0) if ref in conditions and x.is_floating_point() else x

    for op in program.ops:
        is_linear = bool(linear.intersection(op.operands()))
        if is_linear and (constant := _constant_factor(op, varying, program)) is not None:
            values[op.outputs()[0]] = _keeping_zeros(op, values, constant)
        else:
            values.update(op.call(factor if is_linear else values.__getitem__))
        if varying.intersection(op.operands()):
            varying.update(op.outputs())
        if is_linear:
            linear.update(op.outputs())
        elif op.name not in (*FILLS, *UNINITIALIZED):
            conditions.update({ref: conditions[x] for x in op.operands() if x in conditions for ref in op.outputs()})
    return [None if ref is None else values[ref] for ref in program.outputs]


def _constant_factor(op: Op, varying: set[Ref], program: Program) -> Ref | None:
    """Return the constant that `op` divides by, or the one computed from constants that it multiplies by."""
    found = [x for x in op.operands() if x not in varying and program.metas[x].dtype.is_floating_point]
    return found[0] if found and (op.name == "div" or (op.name == "mul" and found[0] not in program.inputs)) else None


def _keeping_zeros(op: Op, values: dict[Ref, Tensor], constant: Ref) -> Tensor:
    """Run a product or quotient whose factor may not be finite. A zero cotangent stays zero, and any other overflows.

    A mask by the path would make the constant depend on time, and a parameter's gradient could not be summed first.
    """
    x = values[constant]
    is_finite = (x.reciprocal() if op.name == "div" else x).abs() < torch.inf
    ((_, result),) = op.call(lambda ref: select(is_finite, x, 1.0) if ref == constant else values[ref])
    gain = torch.ones_like(x).masked_fill(~is_finite, torch.finfo(x.dtype).max)
    return result * gain * gain * gain
