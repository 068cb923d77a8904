"""Rewrites of a traced program: the decompositions that both schedules use, and the per-row normal form."""

import torch
from torch import Tensor

from odeadjoint.compiler.operators import FILLS, UNINITIALIZED
from odeadjoint.compiler.tracing.program import Meta, Op, Program, new_ref

_aten = torch.ops.aten
_WITHOUT_BIAS = {"addmm": _aten.mm.default, "addmv": _aten.mv.default, "baddbmm": _aten.bmm.default}


def decompose(op: Op, metas: list[Meta]) -> list[Op]:
    """Return the simpler operators that replace `op`, or `[op]`. Intermediate results are appended to `metas`."""
    if op.name in _WITHOUT_BIAS and op.arguments["beta"] == 1:  # the product may be constant although the bias is not
        product, alpha = new_ref(metas, metas[op.outputs()[0]]), op.arguments["alpha"]
        terms = (product, op.args[0]) if alpha == 1 else (op.args[0], product)  # a sum takes its first term's strides
        addition = Op(_aten.add.Tensor, terms, {"alpha": alpha}, op.results)
        return [Op(_WITHOUT_BIAS[op.name], op.args[1:3], {}, (product,)), addition]
    return [op]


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
