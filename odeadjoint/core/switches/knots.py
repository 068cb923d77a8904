"""The piece of a `Signal` in which a time lies."""

import torch
from torch import Tensor


def piece_of(knots: Tensor, t: Tensor) -> Tensor:
    """Return how many knots lie at or before `t`, as int64 of shape `broadcast(t.shape, knots.shape[:-1])`.

    `knots` has shape (N,) or (B, N), is sorted along its last dimension, and has +inf where a row has ended.
    """
    knots, t = knots.detach(), t.detach()
    if t.dtype != knots.dtype or t.device != knots.device:
        t = t.to(knots.dtype).to(knots.device)
    if knots.ndim == 1:
        return torch.searchsorted(knots, t.contiguous(), right=True)
    rows = len(knots)
    if t.ndim <= 1:
        return torch.searchsorted(knots, t.expand(rows)[:, None].contiguous(), right=True)[:, 0]
    t = t.expand(*t.shape[:-1], rows)
    return torch.searchsorted(knots, t.reshape(-1, rows).T.contiguous(), right=True).T.reshape(t.shape)
