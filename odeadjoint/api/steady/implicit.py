"""The derivatives of an equilibrium, by the implicit function theorem.

Chord iterations, which are Newton's with a fixed inverse, run under plain autograd on residuals that are zero in value.
Each gets one more derivative right, for every tensor that `f` uses.

With conservation laws, `y - y0` lies in the range of the Jacobian `J`. That range is all that the laws allow, and turns
with any parameter on which they depend. So the iterations also solve `y - y0 = J c` for `c`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from odeadjoint.api.steady.linearization import HostField, in_rows
from odeadjoint.api.steady.search import Equilibria
from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.frame import RIGHT_DERIVATIVES
from odeadjoint.core.host import Array, select, upload
from odeadjoint.solvers.steppers.implicit import matrices

_MOST_ROUNDING = 1e-3  # the relative error of the inverse, beyond which a warning is due


def differentiable_states(field: HostField, equilibria: Equilibria, y0: Tensor) -> Tensor:
    """The equilibria with their autograd history, and NaN in the rows that have none."""
    system, found = equilibria
    if (rounding := system.rounding(found)[found].max(initial=0.0)) > _MOST_ROUNDING:
        warn_accuracy(
            f"the Jacobian at the equilibrium is ill-conditioned, so rounding in {y0.dtype} may change the result and "
            f"its gradient by {rounding:.0e} of their size. Use a wider dtype, or eliminate the fastest rates."
        )
    y, is_found = upload(system.point.y, y0), upload(found[:, None], y0)
    if torch.is_grad_enabled() and field.field.differentiable:
        y = _iterated(field, equilibria, upload(_harmless_states(field, equilibria), y0), y0)
    return select(is_found, y, torch.nan)


def _harmless_states(field: HostField, equilibria: Equilibria) -> Array:
    """The equilibria, and for the other rows states at which `f` is finite, so that their gradients are zero."""
    point, found = equilibria.system.point, equilibria.found
    if point.is_finite.all() or not found.any():
        return point.y
    y = in_rows(point.is_finite, point.y, point.y[found.argmax()])
    if field.field.parameters and not (is_finite := field.at(y).is_finite).all():
        warn_accuracy(
            f"f is not finite in row {is_finite.argmin()} whatever its state, so gradients that rows share may be NaN. "
            "Drop that row, or make the data that f reads for it finite."
        )
    return y


def _iterated(field: HostField, equilibria: Equilibria, root: Tensor, y0: Tensor) -> Tensor:
    (system, found), laws = equilibria, equilibria.system.laws
    inverse, weights = (upload(in_rows(found, x, 0.0), y0) for x in (system.inverse, laws.weights))
    is_found, is_law = upload(found[:, None], y0), upload(laws.replaces, y0)
    y0 = select(is_found, y0, root)
    if not field.field.parameters:
        return root + matrices.times(inverse, matrices.times(weights, y0 - y0.detach()))

    def variation(x: Tensor) -> Tensor:
        return select(is_found, x - x.detach(), 0.0)

    y = root.requires_grad_()  # `f` may differentiate with respect to it
    jvp = _jvp(field, root) if laws.replaces[found].any() else torch.zeros_like
    c = matrices.times(inverse, select(is_law, 0.0, (y - y0).detach()))
    for _ in range(RIGHT_DERIVATIVES):
        gap, slope = variation(y - y0 - jvp(c)), variation(field.field.under_autograd(field.time, y))
        step = select(is_found, matrices.times(inverse, select(is_law, matrices.times(weights, gap), slope)), 0.0)
        y, c = y - step, c + matrices.times(inverse, select(is_law, 0.0, gap - step))
    return y


def _jvp(field: HostField, root: Tensor) -> Callable[[Tensor], Tensor]:
    """The product with the Jacobian at `root`, differentiable for the parameters. It is the transpose of the VJP."""
    y, cotangent = root.detach().requires_grad_(), torch.zeros_like(root, requires_grad=True)
    slope = field.field.under_autograd(field.time, y)
    (pulled,) = torch.autograd.grad(slope, y, cotangent, create_graph=True, allow_unused=True)
    if pulled is None:
        return torch.zeros_like

    def jvp(tangent: Tensor) -> Tensor:
        try:
            return torch.autograd.grad(pulled, cotangent, tangent, create_graph=True)[0]
        except RuntimeError as error:
            raise NotImplementedError(
                "f conserves totals, whose gradient needs the backward pass of f to be differentiable. "
                "Write f with plain PyTorch operators, or call steady_state under torch.no_grad()."
            ) from error

    return jvp
