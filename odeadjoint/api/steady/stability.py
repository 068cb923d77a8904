"""The linear stability of an equilibrium, against the changes that keep its conserved totals."""

import numpy as np

from odeadjoint.api.steady.newton import System
from odeadjoint.core.host import Array

_RESOLVED = 1e-12  # the share of the largest eigenvalue below which another's sign is not trusted
_NEUTRAL = 16  # roundings of its modulus, within which an eigenvalue's real part is zero


def escape_rates(system: System, rows: Array) -> Array:
    """For these `rows`, the largest modulus of an eigenvalue whose mode does not decay, or zero if all modes do.

    The Jacobian resolves the fast modes, and its inverse the slow ones.
    """
    laws, rates = system.laws, np.zeros(len(rows))
    is_free = ~laws.replaces[rows]
    block = is_free[:, :, None] & is_free[:, None, :]
    jacobian = system.point.jacobian[rows]
    fast = _lasting_modes((jacobian - jacobian @ laws.weights[rows]) * block, system.eps)
    slow = _lasting_modes(system.inverse[rows] * block, system.eps)
    rates[rows] = np.maximum(fast, np.where(slow > 0, 1 / slow, 0.0)).max(axis=1)
    return rates


def _lasting_modes(matrices: Array, eps: float) -> Array:
    """The moduli of the eigenvalues, with zeros for those that are unresolved or have a negative real part."""
    values = np.linalg.eigvals(matrices)
    sizes = np.abs(values)
    is_resolved = sizes > _RESOLVED * sizes.max(axis=1, keepdims=True)
    return np.where(is_resolved & (values.real > -_NEUTRAL * eps * sizes), sizes, 0.0)
