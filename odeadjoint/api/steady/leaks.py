"""Finding a parameter whose change would break a conservation law, as a rate of decay that is exactly zero does.

The equilibrium jumps with such a parameter, and so has no derivative for it. For any other, the derivative of the
total's rate of change is zero at the equilibrium, even if the law's weights depend on the parameter.
"""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.steady.linearization import HostField, in_rows, spread, times
from odeadjoint.api.steady.search import Equilibria
from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.host import Array, as_real, largest_of, summable, upload
from odeadjoint.core.isolation import isolated


def warn_of_leaks(field: HostField, equilibria: Equilibria) -> None:
    (system, found), eager = equilibria, field.field
    if not (eager.parameters and system.laws.replaces[found].any()):
        return
    y, limit = system.point.y, 10 * field.eps**0.5
    law = in_rows(found, times(system.laws.weights.swapaxes(1, 2), np.ones_like(y) * spread(y, 3)), 0.0)
    # For comparison: weights of the same size that are no law, at a state that is no equilibrium.
    leaks, usual = _gradients(field, y, law), _gradients(field, y * spread(y, 4), law * spread(y, 5))
    for parameter, leak, size in zip(eager.parameters, leaks, usual, strict=False):
        if leak is None or size is None or not _exceeds(leak, size, limit):
            continue
        if parameter.is_leaf or _reaches_a_leaf(parameter, leak, size, limit):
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


def _exceeds(leak: Tensor, usual: Tensor, limit: float) -> bool:
    a, b = (largest_of(as_real(summable(x).to_dense())) for x in (leak, usual))
    return bool(a > limit * b)


def _reaches_a_leaf(parameter: Tensor, leak: Tensor, usual: Tensor, limit: float) -> bool:
    """A computed parameter may be unable to change that way, as a matrix of rates whose columns sum to zero is."""
    leaves = _leaves_of(parameter)

    def pulled(cotangent: Tensor) -> Sequence[Tensor]:
        # The second pass takes back what the first has added to any retained gradient on the way.
        passes = [torch.autograd.grad(parameter, leaves, x, True, allow_unused=True) for x in (cotangent, -cotangent)]
        return [x for x in passes[0] if x is not None]

    with suppress(RuntimeError), isolated(leaves):  # a graph that cannot be run has no gradient to doubt
        return any(_exceeds(a, b, limit) for a, b in zip(pulled(leak), pulled(usual), strict=True))
    return False


def _leaves_of(x: Tensor) -> list[Tensor]:
    seen, pending = {x.grad_fn: None}, [x.grad_fn]
    while pending:
        node = pending.pop()
        new = dict.fromkeys(n for n, _ in (node.next_functions if node else ()) if n not in seen)
        seen.update(new)
        pending.extend(new)
    return [node.variable for node in seen if node is not None and hasattr(node, "variable")]
