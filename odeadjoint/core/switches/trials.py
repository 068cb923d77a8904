"""What only trial calls of `f` can tell of its switches."""

from collections.abc import Callable

import torch
from torch import Tensor

from odeadjoint.core.host import fixed_noise, select
from odeadjoint.core.switches.table import Switches

# From times of shape (rows, 1), a state and levels to the slope, the margins and the levels that were used.
Reader = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, ...]]
_NUDGE = 1e-3
_SEAM = 1e-2  # of the difference between two pieces away from their edge, within which they meet on it


def rows_are_apart(read: Reader, table: Switches, t: Tensor, y: Tensor) -> bool:
    """Whether a change to the first row leaves the margins of all others. If not, `table` tries other dimensions."""
    free, first = y.new_full((len(y), table.count), torch.nan), (torch.arange(len(y), device=y.device) == 0)[:, None]
    nudged = [x + first * (x.abs() + 1) * _NUDGE * (2 + fixed_noise(x)) for x in (t, y)]
    before, after = (read(point[0], point[1], free)[1][1:].nan_to_num() for point in ([t, y], nudged))
    return table.confirm_axes((before != after).any(dim=0).tolist())


def pieces_meet(read: Reader, is_table: Tensor, times: Tensor, y: Tensor) -> bool:
    """Whether `f` is continuous where the slots that `is_table` marks cross, as it is if it interpolates data.

    They must be staircases in time alone. One edge near the second of `times` stands for all.
    """
    (start, t), free = times.unbind(), y.new_full((len(y), len(is_table)), torch.nan)
    _, margins, levels = read(t, y, free)
    own, step = select(is_table, levels, torch.nan), (start - t) * _NUDGE
    waits = -margins * step / (read(t + step, y, own)[1] - margins)
    waits = waits.where(is_table & (waits.abs() < 0.9 * (start - t).abs()), 0.0)
    wait = waits.gather(1, waits.abs().argmax(dim=1, keepdim=True))  # for the further edge of the present piece
    other = select(is_table, read(t + 1.1 * wait, y, free)[2], torch.nan)
    on, off = ((read(x, y, own)[0] - read(x, y, other)[0]).abs() for x in (t + wait, t))
    return bool(((on.amax(dim=1) <= _SEAM * off.amax(dim=1)) & (off.amax(dim=1) > 0)).all())
