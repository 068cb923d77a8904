"""Whether the leaves behind a tensor can change it in a given direction."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from odeadjoint.core.host import as_real, largest_of, summable
from odeadjoint.core.isolation import isolated


def can_change(x: Tensor, direction: Tensor, usual: Tensor, limit: float) -> bool:
    """Return whether some leaf's gradient for the cotangent `direction` exceeds `limit` times that for a `usual` one.

    A computed tensor may be unable to change that way, as a matrix of rates whose columns sum to zero is.
    """
    if not (is_large := _exceeds(direction, usual, limit)) or x.is_leaf:
        return is_large
    leaves = _leaves_of(x)

    def pulled(cotangent: Tensor) -> Sequence[Tensor]:
        # The second pass takes back what the first has added to any retained gradient on the way.
        passes = [torch.autograd.grad(x, leaves, v, True, allow_unused=True) for v in (cotangent, -cotangent)]
        return [gradient for gradient in passes[0] if gradient is not None]

    with suppress(RuntimeError), isolated(leaves):  # a graph that cannot be run has no gradient to doubt
        return any(_exceeds(a, b, limit) for a, b in zip(pulled(direction), pulled(usual), strict=True))
    return False


def _exceeds(found: Tensor, usual: Tensor, limit: float) -> bool:
    a, b = (largest_of(as_real(summable(x).to_dense())) for x in (found, usual))
    return bool(a > limit * b)


def _leaves_of(x: Tensor) -> list[Tensor]:
    seen, pending = {x.grad_fn: None}, [x.grad_fn]
    while pending:
        node = pending.pop()
        new = dict.fromkeys(n for n, _ in (node.next_functions if node else ()) if n not in seen)
        seen.update(new)
        pending.extend(new)
    return [node.variable for node in seen if node is not None and hasattr(node, "variable")]
