"""Finding a parameter whose change would break a conservation law, as a rate of decay that is exactly zero does.

The equilibrium jumps with such a parameter, and so has no derivative for it. For any other, the derivative of the
total's rate of change is zero at the equilibrium, even if the law's weights depend on the parameter.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.steady.linearization import HostField, in_rows, spread, times
from odeadjoint.api.steady.search import Equilibria
from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.host import Array, upload
from odeadjoint.core.isolation import isolated
from odeadjoint.core.leaves import can_change


def warn_of_leaks(field: HostField, equilibria: Equilibria) -> None:
    (system, found), eager = equilibria, field.field
    if not (eager.parameters and system.laws.replaces[found].any()):
        return
    y, limit = system.point.y, 10 * field.eps**0.5
    law = in_rows(found, times(system.laws.weights.swapaxes(1, 2), np.ones_like(y) * spread(y, 3)), 0.0)
    # For comparison: weights of the same size that are no law, at a state that is no equilibrium.
    leaks, usual = _gradients(field, y, law), _gradients(field, y * spread(y, 4), law * spread(y, 5))
    for parameter, leak, size in zip(eager.parameters, leaks, usual, strict=False):
        if leak is not None and size is not None and can_change(parameter, leak, size, limit):
            warn_accuracy(
                f"f conserves a total only at the present value of {eager.guard.name_of(parameter)}, as when a rate of "
                f"decay is zero or too slow for {field.like.dtype}. The equilibrium jumps if that changes, so its "
                "gradient is meaningless there. Detach it, or use a wider dtype."
            )


def _gradients(field: HostField, y: Array, cotangent: Array) -> Sequence[Tensor | None]:
    with torch.no_grad():
        activations = field.field.linearize(field.time, upload(y, field.like))[1]
        with isolated(field.field.parameters):
            return field.field.vjp(activations, upload(cotangent, field.like), True)[1]
