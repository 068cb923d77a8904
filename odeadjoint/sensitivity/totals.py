"""Running sums of parameter gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor


def zero_totals(parameters: Sequence[Tensor]) -> list[Tensor]:
    """Half precision is summed in float32."""
    return [torch.zeros_like(x, dtype=torch.promote_types(x.dtype, torch.float32)) for x in parameters]


def accumulate(totals: list[Tensor], grads: Sequence[Tensor | None]) -> None:
    """Rebind the entries of `totals`. The tensors themselves are left alone, as a pure body must."""
    totals[:] = [total if grad is None else total + grad for total, grad in zip(totals, grads, strict=True)]
