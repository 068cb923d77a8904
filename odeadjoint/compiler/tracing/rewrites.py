"""Rewrites of a traced program: the decompositions that both schedules use, and the per-row normal form."""

import math
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.operators import FILLS, UNINITIALIZED
from odeadjoint.compiler.tracing.program import Meta, Op, Program, Ref, needed_for, new_ref

_aten = torch.ops.aten
_LARGEST_FOLDED = 2**16  # elements
_WITHOUT_BIAS = {"addmm": _aten.mm.default, "addmv": _aten.mv.default, "baddbmm": _aten.bmm.default}


def decompose(op: Op, metas: list[Meta]) -> list[Op]:
    """Return the simpler operators that replace `op`, or `[op]`. Intermediate results are appended to `metas`."""
    if op.name in _WITHOUT_BIAS and op.arguments["beta"] == 1:  # the product may be constant although the bias is not
        product, alpha = new_ref(metas, metas[op.outputs()[0]]), op.arguments["alpha"]
        terms = (product, op.args[0]) if alpha == 1 else (op.args[0], product)  # a sum takes its first term's strides
        addition = Op(_aten.add.Tensor, terms, {"alpha": alpha}, op.results)
        return [Op(_WITHOUT_BIAS[op.name], op.args[1:3], {}, (product,)), addition]
    return [op]


def folded(program: Program) -> tuple[Program, list[Tensor]]:
    """Compute once what depends on no input, such as a row of frequencies. The results become the last inputs.

    Fills and integers stay as they are, because both schedules make use of their form.
    """
    known, is_fill = set[Ref](), set[Ref]()
    for op in program.ops:
        if known.issuperset(op.operands()):
            known.update(op.outputs())
            if op.name in (*FILLS, *UNINITIALIZED) or (op.is_view and op.args[0] in is_fill):
                is_fill.update(op.outputs())
    ops = [op for op in program.ops if not op.is_view and len(op.results) == 1 and op.results[0] in known - is_fill]
    metas = {ref: program.metas[ref] for op in ops for ref in op.outputs()}
    wanted = [ref for ref, x in metas.items() if x.dtype.is_floating_point and math.prod(x.shape) <= _LARGEST_FOLDED]
    rest = needed_for(program.ops, program.outputs, given=wanted)
    used = {*program.outputs, *(ref for op in rest for ref in op.operands())}
    refs: list[Any] = [ref for ref in wanted if ref in used]
    literals = Program([], needed_for(program.ops, refs), refs, program.metas).run([])
    return program._replace(inputs=[*program.inputs, *refs], ops=rest), literals


def with_strides(x: Tensor, meta: Meta) -> Tensor:
    """Return `x` with the strides that later views expect."""
    return x if x.stride() == meta.stride else _aten.copy(x.new_empty_strided(meta.shape, meta.stride), x)


def normal_form(program: Program, device: torch.device) -> Program:
    """Decompose every operator, and rewrite each view as `reshape` and each fill as `full`. Strides are not kept."""
    metas = list(program.metas)
    ops = [part for op in program.ops for part in decompose(op, metas)]
    return program._replace(ops=[_canonical(op, metas, device) for op in ops], metas=metas)


def _canonical(op: Op, metas: list[Meta], device: torch.device) -> Op:
    if op.name in ("view", "_unsafe_view") and "size" in op.arguments:
        return op._replace(operator=_aten.reshape.default)
    if (
        op.name in (*FILLS, *UNINITIALIZED, "_new_zeros_with_same_feature_meta") and op.outputs()
    ):  # `zeros_like(y)` does not depend on `y`
        meta, fill = metas[op.outputs()[0]], FILLS.get(op.name, 0)
        args = list(meta.shape), op.arguments[fill] if isinstance(fill, str) else fill
        return Op(_aten.full.default, args, {"dtype": meta.dtype, "device": device}, op.results)
    return op
