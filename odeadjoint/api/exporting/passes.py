"""An exported solve that repeats itself with smaller tolerances, if components prove far smaller than thought."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from odeadjoint.api.exporting.graphs import while_loop
from odeadjoint.api.exporting.loop import Outcome
from odeadjoint.api.exporting.tolerances import ExportedTolerances
from odeadjoint.core.tolerances import Tolerances

_MOST_PASSES = 3


class _Pass(NamedTuple):
    outcome: Outcome  # of the passes so far
    units: Tensor  # for the next
    number: Tensor
    is_needed: Tensor


def solve_in_scale(
    solve: Callable[[Tolerances], Outcome], blank: Outcome, tolerances: ExportedTolerances, known: Sequence[Tensor]
) -> Outcome:
    """`blank` has the shapes of an outcome. A row that fails only in a later pass keeps its earlier result."""
    if not tolerances.has_units:
        return solve(tolerances.in_units())

    def next_pass(last: _Pass) -> _Pass:
        new = solve(tolerances.in_units(last.units))
        is_kept = (new.status == 0) | (last.number == 0)
        kept = (torch.where(is_kept, a, b) for a, b in zip(new[:-1], last.outcome[:-1], strict=True))
        outcome = Outcome._make([*kept, last.outcome.evaluations + new.evaluations])
        units = tolerances.smaller_units(last.units, new.values).where(new.status == 0, last.units)
        return _Pass(outcome, units, last.number + 1, (units < last.units).any())

    zero = torch.zeros_like(blank.evaluations)
    first = _Pass(blank, tolerances.first_units(), zero, zero == 0)
    return while_loop(lambda x: x.is_needed & (x.number < _MOST_PASSES), next_pass, first, known).outcome
