"""The algebraic equations of `M y' = f`, and the projection of a state onto them.

`M` is `field.second`, in Hermite's normal form: a projector whose rows are zero for the algebraic equations. So those
read `f_i = 0`, `M y` is the part of the state that cannot jump, and `y - M y` is the algebraic part.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.frame import Frame
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.core.vector_field import StiffField
from odeadjoint.solvers.steppers.implicit import linear, matrices
from odeadjoint.solvers.steppers.implicit.newton import GOOD_ENOUGH, SHARE
from odeadjoint.solvers.steppers.implicit.replay import with_derivatives
from odeadjoint.solvers.steppers.primitives import repeat

_ITERATIONS = 400  # far up an exponential, as a diode's, each gains only a factor of e
_LEAST_DAMPING = 1e-30


class Mass(NamedTuple):
    """A singular mass matrix in normal form."""

    matrix: Tensor  # (rows, width, width)
    is_algebraic: Tensor  # (rows, width)

    @staticmethod
    def of(field: Any, activations: Any, like: Tensor) -> "Mass":
        """`activations` are those of any call of `field.second`."""
        matrix = field.second.jacobian(activations, like)
        return Mass(matrix, matrix.abs().sum(dim=2) == 0)

    @staticmethod
    def at(field: Any, t: Tensor, y: Tensor) -> "Mass":
        return Mass.of(field, field.second.linearize(t, y)[1], y)

    def algebraic_part(self, y: Tensor) -> Tensor:
        return y - matrices.times(self.matrix, y)

    def weights(self, scaled: Tensor) -> Tensor:
        """The factor on each entry of `f` in a stage. An algebraic equation must not vanish with the step size."""
        return torch.where(self.is_algebraic, 1.0, scaled)

    def system(self, jacobian: Tensor, scaled: Tensor) -> tuple[Tensor, Tensor]:
        """Return `M - weights * J` with each row scaled to unit size, for the sake of pivoting, and those scales."""
        matrix = self.matrix - self.weights(scaled)[:, :, None] * jacobian
        scales = matrix.abs().sum(dim=2).reciprocal()
        return matrix * scales[:, :, None], scales

    def inverse(self, jacobian: Tensor, scaled: Tensor | None = None) -> Tensor:
        """The inverse of `M - weights * J`. Without a step size, it exists if and only if the index is one."""
        matrix, scales = self.system(jacobian, torch.zeros_like(jacobian[:, 0, :1]) if scaled is None else scaled)
        return matrices.inverse(matrix) * scales[:, None]

    def rounding(self, jacobian: Tensor, inverse: Tensor, y: Tensor, drift: Tensor | None = None) -> Tensor:
        """How far rounding in the algebraic equations moves each entry of `y`. No tolerance can be met below it.

        `drift` is the time, which is rounded too, times the slope of the algebraic part.
        """
        eps, size = torch.finfo(y.dtype).eps, y.abs()
        terms = matrices.times(jacobian.abs(), size).where(self.is_algebraic, 0.0)
        noise = matrices.times(inverse.abs(), terms) + (0.0 if drift is None else drift.abs())
        return (linear.finite_part(noise) * eps).minimum(size.sum(dim=1, keepdim=True) * eps**0.5)


class Projection(NamedTuple):
    """A state with the same `M y` as a given one, which meets the algebraic equations unless it has `failed`."""

    y: Tensor
    jacobian: Tensor
    failed: Tensor


class _Iterate(NamedTuple):
    done: Tensor
    y: Tensor
    jacobian: Tensor
    inverse: Tensor
    correction: Tensor
    size: Tensor  # of the correction, in units of the allowed error
    damping: Tensor


def project(field: StiffField, mass: Mass, t: Tensor, y: Tensor, tolerances: Tolerances, idle: Tensor) -> Projection:
    """Solve the algebraic equations by Newton's method from the guess `y`, in all rows but the `idle` ones.

    A step is halved twice until the next correction is smaller (Deuflhard's natural monotonicity test). The next
    one may then be twice as long, however much the correction has shrunk.
    """
    (rtol, atol), tiny = tolerances, torch.finfo(y.dtype).tiny

    def correction(inverse: Tensor, slope: Tensor) -> Tensor:
        return mass.algebraic_part(matrices.times(inverse, slope.where(mass.is_algebraic, 0.0)))

    def evaluate(y: Tensor) -> tuple[_Iterate, Tensor]:
        slope, activations = field.linearize(t, y)
        inverse = mass.inverse(jacobian := linear.newton_jacobian(field, activations, y))
        change, rounding = correction(inverse, slope), mass.rounding(jacobian, inverse, y)
        change = change.masked_fill(_norm(change, rounding + tiny) <= 1, 0.0)  # so a consistent state stays as it is
        size = _norm(change, torch.addcmul(atol, rtol, y.abs()) * SHARE + rounding + tiny)
        return _Iterate(~(size > 1), y, jacobian, inverse, change, size, torch.ones_like(size)), slope

    def iterate(now: _Iterate) -> _Iterate:
        new, slope = evaluate(torch.addcmul(now.y, now.damping, now.correction))
        scale = torch.addcmul(atol, rtol, torch.maximum(now.y.abs(), new.y.abs())) + tiny
        before, after = _norm(now.correction, scale), _norm(correction(now.inverse, slope), scale)
        # Rounding can hide a gain, as at the foot of an exponential. The new Jacobian then shows it.
        gains = ((after < before) & (new.size == new.size)) | ((after <= before) & (new.size < now.size))
        shrinkage = (before / (_norm(new.correction, scale) + tiny)).clamp(min=1.0)
        new = new._replace(damping=(now.damping * 2 * shrinkage).clamp(max=1.0))
        gives_up = (now.size <= GOOD_ENOUGH) | (now.damping < _LEAST_DAMPING)
        old, takes = now._replace(done=now.done | gives_up, damping=now.damping / 4), gains & ~now.done
        return _Iterate(
            *(a.where(takes if a.ndim == 2 else takes[:, :, None], b) for a, b in zip(new, old, strict=True))
        )

    first = evaluate(y)[0]
    last = repeat(iterate, first._replace(done=first.done | idle), _ITERATIONS, field.skips)
    converged = (last.size <= GOOD_ENOUGH) & ~idle
    return Projection((last.y + last.correction).where(converged, y), last.jacobian, ~(converged | idle))


def _norm(x: Tensor, scale: Tensor) -> Tensor:
    return (x / scale).abs().sum(dim=1, keepdim=True)


def differentiable_projection(
    frame: Frame, field: StiffField, mass: Mass, t: Tensor, root: Tensor, is_kept: Tensor
) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the projection as a function of `(t, y)` under plain autograd, for values at which it gives `root`.

    The rows that are not `is_kept` have no derivative.
    """
    with torch.no_grad():
        jacobian = field.jacobian(field.linearize(t, root)[1], root)
        inverse = mass.inverse(jacobian).where(is_kept[:, :, None], 0.0)

    def projected(t: Tensor, y: Tensor) -> Tensor:
        def residual(value: Tensor) -> Tensor:
            return frame.second(t, y - value) + frame.f(t, value).where(mass.is_algebraic, 0.0)

        return with_derivatives(root, residual, lambda rhs: matrices.times(inverse, rhs))

    return projected
