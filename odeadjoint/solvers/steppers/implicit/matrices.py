"""Batches of small matrices, of shape (count, size, size)."""

import torch
from torch import Tensor

from odeadjoint.core.host import constant
from odeadjoint.solvers.steppers.primitives import primitive

SMALLEST_FOR_A_LIBRARY = 17


def identity(like: Tensor) -> Tensor:
    size = like.shape[-1]
    return torch.eye(size, dtype=like.dtype, device=like.device)


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """Return each matrix times its vector. It avoids `matmul`, which TF32 would silently cut to three digits."""
    return (matrices * vectors[:, None]).sum(dim=2)


@primitive
def inverse(matrices: Tensor) -> Tensor:
    """Return the inverse of each matrix. A singular matrix gives entries that are not finite."""
    size = matrices.shape[1]
    if size >= SMALLEST_FOR_A_LIBRARY:
        return torch.linalg.inv_ex(matrices).inverse
    return _gauss_jordan(matrices) if size > 1 else matrices.reciprocal()


def _gauss_jordan(matrices: Tensor) -> Tensor:
    """Gauss-Jordan elimination with partial pivoting, in operators that a graph can capture and fuse."""
    size = matrices.shape[1]
    index = constant(tuple(range(size)), matrices)[:, None]
    work = torch.cat([matrices, identity(matrices).expand_as(matrices)], dim=2)
    for column in range(size):
        pivot, is_pivot = work[:, column : column + 1], index == column
        if column < size - 1:
            best = work[:, column:, :1].abs().argmax(dim=1, keepdim=True) + column
            chosen = work.gather(1, best.expand_as(pivot))
            work, pivot = torch.where(index == best, pivot.contiguous(), work), chosen
        scaled = pivot[:, :, 1:] / pivot[:, :, :1]
        work = torch.where(is_pivot, scaled, work[:, :, 1:] - work[:, :, :1] * scaled)
    return work
