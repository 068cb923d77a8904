"""The piece of a `Signal` in which a time lies. A solve holds it during a step, and ends steps at the knots."""

import torch
from torch import Tensor

from odeadjoint.core.host import requires_grad, select
from odeadjoint.core.switches.holding import Holding, active_holding
from odeadjoint.core.switches.roles import Role
from odeadjoint.core.switches.sites import user_site


def piece_of(knots: Tensor, t: Tensor) -> Tensor:
    """Return how many knots lie at or before `t`, as int64 of shape `broadcast(t.shape, knots.shape[:-1])`.

    `knots` has shape (N,) or (B, N), is sorted along its last dimension, and has +inf where a row has ended.
    """
    if (holding := active_holding()) is None or (site := user_site()) is None:
        return _search(knots, t)
    # Steps can aim at a knot of the solver's own time, unless it moves. Any other is located as a switch is.
    is_timed = t is holding.time and not requires_grad(knots)
    if not holding.table.note_signal(site, is_timed):
        return _search(knots, t)
    with holding.suspended():
        return _held_piece(holding, holding.next_key(site), knots, _search(knots, t))


def _search(knots: Tensor, t: Tensor) -> Tensor:
    t = t.to(knots.dtype).to(knots.device)
    if knots.ndim == 1:
        return torch.searchsorted(knots, t.contiguous(), right=True)
    rows = len(knots)
    if t.ndim <= 1:
        return torch.searchsorted(knots, t.expand(rows)[:, None].contiguous(), right=True)[:, 0]
    t = t.expand(*t.shape[:-1], rows)
    return torch.searchsorted(knots, t.reshape(-1, rows).T.contiguous(), right=True).T.reshape(t.shape)


def _held_piece(holding: Holding, key: object, knots: Tensor, natural: Tensor) -> Tensor:
    """Return the held piece, and report the knot at which it ends."""
    direction = holding.direction()
    slots, given = holding.reserve(key, [Role.KNOT] * (natural.numel() // len(direction)))
    levels = select(given == given, given, natural.reshape(given.shape).to(given))
    piece = levels.long().reshape(natural.shape).to(knots.device)
    ahead = levels - (direction < 0).to(levels.dtype)
    index = ahead.clamp(0, knots.shape[-1] - 1)
    column = index.long().to(knots.device).reshape(-1 if knots.ndim == 1 else len(knots), 1)
    found = knots[column] if knots.ndim == 1 else knots.gather(1, column)
    holding.report(slots, select(index == ahead, found.reshape(given.shape).to(given), direction * torch.inf), levels)
    return piece
