"""The inverse of a dense stage matrix `I - scaled * J`, which later stages and steps use for as long as it is right."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.host import fixed_noise
from odeadjoint.solvers.steppers.implicit import linear, matrices

_ROUNDINGS = 4.0  # by which a product with an unchanged Jacobian may differ from autograd's


class Factors(NamedTuple):
    """The inverse for each row's `scaled` step size. The matrices have shape (rows, width, width)."""

    scaled: Tensor
    inverse: Tensor
    jacobian: Tensor | None

    @staticmethod
    def unknown(y: Tensor, jacobian: Tensor | None = None) -> "Factors":
        return Factors(y.new_full((len(y), 1), torch.nan), y.new_zeros(*y.shape, y.shape[1]), jacobian)

    @staticmethod
    def of(memory: Tensor) -> "Factors":
        """The inverse of `memory`."""
        width = memory.shape[2]
        jacobian = memory[:, width + 1 :] if memory.shape[1] > width + 1 else None
        return Factors(memory[:, width, :1], memory[:, :width], jacobian)

    def memory(self, with_jacobian: bool) -> Tensor:
        """Return one tensor, as a stepper hands on."""
        parts = [self.inverse, self.scaled[:, :, None].expand(-1, 1, self.inverse.shape[2])]
        return torch.cat([*parts, self.jacobian] if with_jacobian and self.jacobian is not None else parts, dim=1)

    def correct(self, residual: Tensor, allowed: Tensor) -> Tensor:
        """The `linear.Corrector`."""
        return matrices.times(self.inverse, residual)


def factorized(field: Any, jacobian: Tensor, scaled: Tensor, old: Factors | None) -> Factors:
    """Return the factors for this Jacobian. `old` are earlier ones for the same, if there are any."""
    matrix = linear.stage_matrix(jacobian, scaled)
    if old is None:
        return Factors(scaled, matrices.inverse(matrix), jacobian)
    if old.scaled is scaled or field.skips(is_same := old.scaled == scaled):
        return Factors(scaled, old.inverse, jacobian)
    # A compiled body takes no inverse that this choice would discard.
    return Factors(scaled, torch.where(is_same[:, :, None], old.inverse, matrices.inverse(matrix)), jacobian)


def factorized_at(field: Any, activations: Any, y: Tensor, scaled: Tensor, old: Factors | None, exact: bool) -> Factors:
    """Return the factors for the Jacobian at these activations. Unless `exact`, it serves only Newton's method.

    A trace shows whether the Jacobian is constant. The eager engine instead tests the old one with a single product.
    """
    if field.constant_jacobian is not None:
        return factorized(field, field.constant_jacobian, scaled, old)
    if old and old.jacobian is not None and field.skips(_is_jacobian(old.jacobian, field, activations, y)):
        return factorized(field, old.jacobian, scaled, old)
    jacobian = field.jacobian(activations, y) if exact else linear.newton_jacobian(field, activations, y)
    return factorized(field, jacobian, scaled, None)


def _is_jacobian(candidate: Tensor, field: Any, activations: Any, y: Tensor) -> Tensor:
    """Return for each entry whether a vector-Jacobian product agrees with `candidate` to rounding error."""
    noise = (2 + fixed_noise(y[:1])).expand_as(y).contiguous()
    terms = candidate * noise[:, :, None]
    difference = terms.sum(dim=1) - linear.state_vjp(field, activations, noise)
    return difference.abs() <= _ROUNDINGS * torch.finfo(y.dtype).eps * terms.abs().sum(dim=1)
