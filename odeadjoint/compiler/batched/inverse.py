"""Inverses of small matrices in a compiled body. On a GPU a generated kernel takes them, which any graph can hold.

`where(is_known, known, inverse)` becomes one operator, which does no work for the matrices whose inverse is known.
"""

import math
from importlib.resources import files
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from odeadjoint.compiler.batched.access import Access
from odeadjoint.compiler.tracing.program import Meta, Op, Program, Ref, needed_for

_aten = torch.ops.aten
_C_TYPES = {torch.float32: "float", torch.float64: "double"}
_SIZES = range(16, 257)  # the kernel seeks a pivot with 16 threads, and a block's memory holds no larger matrix
_MOST_THREADS, _ENTRIES_PER_THREAD = 1024, 8


class InverseKernel(NamedTuple):
    """Source, pointer arguments and launch size of the kernel for one `lazy_inverse`."""

    text: str  # defines `kernel`
    arguments: list[Ref]
    blocks: int
    threads: int


def lazy_inverse(matrices: Tensor, is_known: Tensor | None = None, known: Tensor | None = None) -> Tensor:
    """Return the inverses of (count, size, size) `matrices`, or `known` where the (count, 1, 1) `is_known` is set."""
    if is_known is None or known is None:
        return torch.linalg.inv_ex(matrices).inverse
    count = int(is_known.count_nonzero())
    if count == len(known):
        return known
    return torch.where(is_known, known, lazy_inverse(matrices)) if count else lazy_inverse(matrices)


def with_lazy_inverses(program: Program) -> Program:
    """Rewrite each suitable inverse as `lazy_inverse`, together with a choice between it and a known one."""
    read = {*program.outputs, *(ref for op in program.ops for ref in op.operands())}
    inverted: dict[Ref | None, Ref] = {}
    ops, lazy = [], cast(Any, lazy_inverse)
    for op in program.ops:
        if (
            op.operator is _aten.linalg_inv_ex.default
            and op.results[1] not in read
            and _fits(program.metas[op.args[0]])
        ):
            inverted[op.results[0]] = op.args[0]
            op = Op(lazy, op.args[:1], {}, op.results[:1])
        elif op.operator is _aten.where.self and op.args[2] in inverted:
            mask, known, inverse = (program.metas[ref] for ref in op.args)
            if known[:2] == inverse[:2] and mask.shape == (inverse.shape[0], 1, 1):
                op = Op(lazy, (inverted[op.args[2]], *op.args[:2]), {}, op.results)
        ops.append(op)
    return program._replace(ops=needed_for(ops, program.outputs)) if inverted else program


def _fits(meta: Meta) -> bool:
    is_plain = meta.dtype in _C_TYPES and not any(meta.lazy_signs)
    return is_plain and len(meta.shape) == 3 and meta.shape[0] > 0 and meta.shape[1] in _SIZES


def generate_inverse(op: Op, accesses: dict[Ref, Access], metas: list[Meta]) -> InverseKernel:
    result, matrix, *choice = (accesses[ref] for ref in (*op.outputs(), *op.args))
    (mask, known), (count, size, _) = choice or (matrix, matrix), result.shape
    groups = min(math.ceil(size / _ENTRIES_PER_THREAD), _MOST_THREADS // size)
    offsets = {"RESULT": result, "MATRIX": matrix, "KNOWN": known}
    lines = [
        f"typedef {_C_TYPES[metas[result.root].dtype]} scalar;\nconstexpr int SIZE = {size}, GROUPS = {groups};",
        *(f"#define {name}(m, i, j) ({x.offset_of(['(m)', '(i)', '(j)'])})" for name, x in offsets.items()),
        f"#define IS_KNOWN(m) is_known[{mask.offset_of(['(m)', '0u', '0u'])}]" if choice else "#define IS_KNOWN(m) 0",
        (files("odeadjoint.compiler.batched") / "inverse.h").read_text(encoding="utf-8"),
    ]
    return InverseKernel("\n".join(lines), [x.root for x in (result, matrix, mask, known)], count, size * groups)
