"""How each row has ended, if its event is part of the field. The last levels of a solve tell."""

from typing import NamedTuple

import numpy as np

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.host import Array, read_numbers
from odeadjoint.core.switches.roles import Action, Role
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.events import Crossing


class Ends(NamedTuple):
    """Each array has one entry for each row."""

    counts: Array  # of events
    crossing: Crossing | None  # unless the event has a reset
    has_doubts: bool  # whether the time of any reset may lack a derivative
    jumps: Array  # the number of the jump that stopped the row, or -1

    def warn_of_doubts(self) -> None:
        if self.has_doubts:
            warn_accuracy(
                "the time of a reset has no single derivative, so gradients through it may be wrong. Either the event "
                "function jumped across zero, or several of its entries reached zero together. Make the function "
                "continuous, give independent rows per_sample=True, or break the symmetry between entries."
            )


def read_ends(tape: Tape) -> Ends | None:
    """Return None unless the field has an event."""
    problem, roles = tape.problem, tape.problem.forward.scheme.roles
    if Role.EVENT not in roles or tape.last_levels is None:
        return None
    levels = read_numbers(tape.last_levels, "levels")[: len(problem.y0)]
    named = dict(zip(roles, levels.T, strict=False))
    has_stopped = np.isin(named[Role.ACTION], (Action.STOPPED, Action.STOPPED_BY_JUMP))
    fired = (levels[:, np.flatnonzero(np.array(roles) == Role.EVENT)] > 0) & has_stopped[:, None]
    time = np.where(has_stopped, named[Role.EVENT_TIME], problem.timeline.outputs[-1])
    crossing = Crossing(time, tape.final_state, fired, np.zeros_like(has_stopped), levels) if roles.may_stop else None
    jumps = np.where(named[Role.ACTION] == Action.STOPPED_BY_JUMP, named.get(Role.NEXT_JUMP, -1), -1)
    has_doubts = bool(np.any((named.get(Role.DOUBTS, 0) > 0) & (tape.outcomes.status == 0)))
    return Ends(np.nan_to_num(named[Role.EVENT_COUNT]), crossing, has_doubts, jumps.astype(int))
