"""Linear solves with `I - step * J` for each row's Jacobian `J`: by the inverse if small, or else matrix-free."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.host import fixed_noise
from odeadjoint.core.vector_field import StiffField
from odeadjoint.solvers.steppers.implicit import banded, krylov, matrices
from odeadjoint.solvers.steppers.implicit.krylov import Operator

LARGEST_DENSE = 256  # numbers in a row of the state
_NEWTON_ITERATIONS, _EXACT_ITERATIONS = 500, 20_000  # of a Krylov solve
_NEWTON_RESIDUAL = 0.2  # as a fraction of the error that Newton's iteration may leave

# Maps a residual and the error allowed in each entry to Newton's correction. The correction is NaN on failure.
Corrector = Callable[[Tensor, Tensor], Tensor]


def is_dense(y: Tensor) -> bool:
    return y.shape[1] <= LARGEST_DENSE


def finite_part(x: Tensor) -> Tensor:
    """Return `x` with zeros in place of NaN and infinity."""
    return x.where(x - x == 0, 0.0)


def newton_jacobian(field: StiffField, activations: Any, y: Tensor) -> Tensor:
    """Return the Jacobian with zeros for non-finite entries, as of `sqrt` at 0. Newton's method can do without them."""
    return finite_part(field.jacobian(activations, y))


def stage_matrix(jacobian: Tensor, step: Tensor) -> Tensor:
    """Return `I - step * jacobian`, with shape (rows, width, width)."""
    return torch.addcmul(matrices.identity(jacobian), step[:, :, None], jacobian, value=-1)


def dense_corrector(jacobian: Tensor, step: Tensor) -> Corrector:
    inverse = matrices.inverse(stage_matrix(jacobian, step))
    return lambda residual, allowed: matrices.times(inverse, residual)


def krylov_corrector(field: StiffField, t: Tensor, y: Tensor, step: Tensor) -> Corrector:
    """Return a matrix-free Newton corrector. Its system is scaled by the error allowed in each entry."""
    system = KrylovSystem(jacobian_product(field, t, y), y, step)

    def correct(residual: Tensor, allowed: Tensor) -> Tensor:
        target = torch.full_like(step, _NEWTON_RESIDUAL)
        x, converged = krylov.solve(
            lambda v: system.times(v * allowed) / allowed, system.rhs(residual) / allowed, target, _NEWTON_ITERATIONS
        )
        return (x * allowed).where(converged, torch.nan)

    return correct


def transposed_system(
    field: StiffField, activations: Any, step: Tensor, like: Tensor
) -> "TransposedDenseSystem | KrylovSystem":
    """Return the adjoint system `(I - step * J)^T` of a stage, with the exact Jacobian."""
    if not is_dense(like):
        return KrylovSystem(partial(state_vjp, field, activations), like, step)
    return TransposedDenseSystem(stage_matrix(field.jacobian(activations, like), step))


def state_vjp(field: StiffField, activations: Any, cotangent: Tensor) -> Tensor:
    return field.vjp(activations, cotangent, False)[0]


class TransposedDenseSystem:
    """The transpose of a (rows, width, width) stage matrix, solved by its inverse."""

    def __init__(self, matrix: Tensor, inverse: Tensor | None = None) -> None:
        self._matrix, self._inverse = matrix, (matrices.inverse(matrix) if inverse is None else inverse).transpose(1, 2)

    def solve(self, rhs: Tensor) -> Tensor:
        return matrices.times(self._inverse, rhs)

    def cancellation(self) -> Tensor:
        """Return a scale-invariant condition number: the most by which a solve magnifies the matrix's rounding."""
        return finite_part((self._inverse * self._matrix).abs().sum(dim=2)).amax()


class KrylovSystem:
    """`I - step * product`, preconditioned from the left, so that a residual is about the solution's error."""

    def __init__(self, product: Operator, like: Tensor, step: Tensor) -> None:
        self._product, self._like, self._step = product, like, step

    @cached_property
    def rhs(self) -> Operator:
        return banded.preconditioner(self._product, self._like, self._step) or (lambda x: x)

    def times(self, x: Tensor) -> Tensor:
        return self.rhs(torch.addcmul(x, self._step, self._product(x), value=-1))

    def solve(self, rhs: Tensor) -> Tensor:
        """Solve to near rounding error or warn, because a gradient has no smaller step to fall back on."""
        rhs = self.rhs(rhs)
        size = torch.linalg.vector_norm(rhs, dim=1, keepdim=True)
        x, converged = krylov.solve(self.times, rhs, size * torch.finfo(rhs.dtype).eps ** 0.75, _EXACT_ITERATIONS)
        if (~converged & torch.isfinite(size)).any():
            warn_accuracy(
                "the gradient is inaccurate, because a Krylov solve for it did not converge. "
                "Shorten the steps with `stops` or `dt`, or give independent rows their own with per_sample=True."
            )
        return x.where(torch.isfinite(size), torch.nan)


def jacobian_product(field: StiffField, t: Any, y: Tensor) -> Operator:
    """Return the JVP of `f`: by autograd, or by finite differences if its backward pass is not differentiable."""
    slope, activations = field.linearize(t, y)
    if (exact := field.jvp(activations, y)) and _are_transposes(exact, field, activations, y):
        return exact
    perturbation = torch.finfo(y.dtype).eps ** 0.5 * y.abs().amax(dim=1, keepdim=True).clamp(min=1e-6)

    def difference(v: Tensor) -> Tensor:
        epsilon = perturbation / v.abs().amax(dim=1, keepdim=True).clamp(min=1e-18)
        return (field(t, torch.addcmul(y, epsilon, v)) - slope) / epsilon

    return difference


def _are_transposes(jvp: Operator, field: StiffField, activations: Any, like: Tensor) -> bool:
    """Return whether `jvp` passes the dot-product test. A backward pass outside PyTorch silently gives a zero JVP."""
    u = fixed_noise(like)
    vjp = state_vjp(field, activations, u)
    forward, backward = u * jvp(vjp), vjp * vjp
    return bool((forward.sum() - backward.sum()).abs() <= 0.01 * backward.sum())
