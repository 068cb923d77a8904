"""BiCGStab (van der Vorst 1992) for one linear system in each row. It stores a few vectors however long it runs."""

from collections.abc import Callable

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]

_LEAST_COSINE = 0.7  # Sleijpen and van der Vorst (1995): without it, the method stalls on oscillatory problems
_PASSES = 2


def solve(operator: Operator, rhs: Tensor, target: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The solution, and the rows whose residual's norm came down to `target` within `limit` iterations.

    The residual of a long recurrence drifts from the true one, so a second pass starts from that.
    """
    x, residual = torch.zeros_like(rhs), rhs
    for remaining in reversed(range(_PASSES)):
        # At unit size, no inner product underflows.
        size = _norm(residual).clamp(min=torch.finfo(rhs.dtype).tiny)
        change, converged, used = _iterate(operator, residual / size, target / size, limit)
        x, limit = torch.addcmul(x, size, change), limit - used
        if not remaining or not limit or (used <= 2 and converged.all()):
            break
        residual = rhs - operator(x)
    return x, converged


def _iterate(operator: Operator, residual: Tensor, target: Tensor, limit: int) -> tuple[Tensor, Tensor, int]:
    x, shadow, direction, rho = torch.zeros_like(residual), residual, residual, _dot(residual, residual)
    used, active = 0, _norm(residual) > target
    while used < limit and active.any():
        used += 1
        image = operator(direction)
        alpha = _ratio(rho, _dot(shadow, image), active)
        x, residual = torch.addcmul(x, alpha, direction), torch.addcmul(residual, alpha, image, value=-1)
        if not (active := active & (_norm(residual) > target)).any():
            break
        bent = operator(residual)
        omega = _stabilizer(residual, bent, active)
        x, residual = torch.addcmul(x, omega, residual), torch.addcmul(residual, omega, bent, value=-1)
        last_rho, rho = rho, _dot(shadow, residual)
        beta = _ratio(rho * alpha, last_rho * omega, active)
        direction = torch.addcmul(residual, beta, torch.addcmul(direction, omega, image, value=-1))
        active = active & (_norm(residual) > target)
    return x, _norm(residual) <= target, used


def _stabilizer(residual: Tensor, image: Tensor, active: Tensor) -> Tensor:
    product, lengths = _dot(image, residual), _norm(image) * _norm(residual)
    least = _LEAST_COSINE * lengths
    return _ratio(torch.where(product < 0, product.minimum(-least), product.maximum(least)), _dot(image, image), active)


def _ratio(top: Tensor, bottom: Tensor, active: Tensor) -> Tensor:
    """Zero in a row that has finished, or whose recurrence breaks down."""
    return (top / bottom).where(active & (bottom != 0), 0.0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=1, keepdim=True)


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True)
