"""BiCGstab(2) (Sleijpen and Fokkema 1993) for one linear system in each row.

It stores a few vectors however long it runs, unlike GMRES, and does not stall on oscillations, unlike BiCGStab.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Operator = Callable[[Tensor], Tensor]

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


def _iterate(operator: Operator, shadow: Tensor, target: Tensor, limit: int) -> tuple[Tensor, Tensor, int]:
    """From the residual `shadow`. `r[i]` and `u[i]` are the operator's `i`-th power on the residual and direction."""
    x, r, u, rho = torch.zeros_like(shadow), [shadow], [torch.zeros_like(shadow)], torch.ones_like(target)
    used, active, alpha = 0, _norm(shadow) > target, torch.zeros_like(target)
    while used < limit and active.any():
        used += 1
        last_rho, rho = rho, _dot(r[-1], shadow)
        beta = _ratio(alpha * rho, last_rho, active)
        u = [_less(a, beta, b) for a, b in zip(r, u, strict=True)]
        u.append(operator(u[-1]))
        alpha = _ratio(rho, _dot(u[-1], shadow), active)
        x, r = _less(x, -alpha, u[0]), [_less(a, alpha, b) for a, b in zip(r, u[1:], strict=True)]
        if not (active := active & (_norm(r[0]) > target)).any():
            break
        r.append(operator(r[-1]))
        if len(r) == 3:
            first, second = _least_squares(*r, active)
            x, rho = _less(_less(x, -first, r[0]), -second, r[1]), -second * rho
            r, u = ([_less(_less(v[0], first, v[1]), second, v[2])] for v in (r, u))
    return x, _norm(r[0]) <= target, used


def _least_squares(goal: Tensor, a: Tensor, b: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
    """The weights of `a` and `b` that come nearest to `goal`."""
    length = _dot(a, a)
    overlap = _ratio(_dot(a, b), length, active)
    rest = _less(b, overlap, a)
    second = _ratio(_dot(goal, rest), _dot(rest, rest), active)
    return _ratio(_dot(goal, a), length, active) - overlap * second, second


def _less(a: Tensor, weight: Tensor, b: Tensor) -> Tensor:
    return torch.addcmul(a, weight, b, value=-1)


def _ratio(top: Tensor, bottom: Tensor, active: Tensor) -> Tensor:
    """Zero in a row that has finished, or whose recurrence breaks down."""
    return (top / bottom).where(active & (bottom != 0), 0.0)


def _dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(dim=1, keepdim=True)


def _norm(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=1, keepdim=True)
