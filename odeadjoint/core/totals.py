"""Running sums of parameter gradients.

A sparse parameter's total is in COO layout until a dense gradient makes it dense.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from odeadjoint.core.host import summable


def zero_totals(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Return a zero total for each parameter. Half precision is summed in float32."""
    return [torch.zeros_like(summable(x), dtype=torch.promote_types(x.dtype, torch.float32)) for x in parameters]


def accumulate(totals: list[Tensor], grads: Sequence[Tensor | None]) -> None:
    """Add `grads` to `totals` by rebinding its entries. No tensor is written to, because a body must be pure."""
    totals[:] = [x if grad is None else _added(x, summable(grad)) for x, grad in zip(totals, grads, strict=True)]


def _added(a: Tensor, b: Tensor) -> Tensor:
    """Return `a + b` with the dense term first, the only order in which PyTorch adds dense and sparse."""
    return b + a if a.is_sparse else a + b


def as_gradient_of(parameter: Tensor, total: Tensor) -> Tensor:
    """`total` in the dtype of `parameter`, and in its layout if both are sparse."""
    if total.is_sparse and not parameter.is_sparse:
        is_blocked = parameter.layout in (torch.sparse_bsr, torch.sparse_bsc)
        blocksize = parameter.values().shape[1:3] if is_blocked else None
        total = total.coalesce().to_sparse(layout=parameter.layout, blocksize=blocksize)
    return total if total.dtype == parameter.dtype else total.to(parameter.dtype)
