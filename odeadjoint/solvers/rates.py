"""Time derivatives of the dense output. In a stiff solve, `f` would multiply its error by the stiffness."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.polynomial import polynomial
from torch import Tensor

from odeadjoint.core.host import Array, upload
from odeadjoint.core.timeline import Timeline
from odeadjoint.solvers.dense import power_coefficients
from odeadjoint.solvers.held_field import HOP
from odeadjoint.solvers.outputs import Steps
from odeadjoint.solvers.tableau import Tableau
from odeadjoint.solvers.tape import StepReport


def dense_rates(
    tableau: Tableau,
    timeline: Timeline,
    steps: Steps,
    times: Array,
    like: Tensor,
    order: int = 1,
    lift: Callable[[Tensor], Tensor] = lambda x: x,
) -> Tensor:
    """The derivative of this `order` at the local `times`, of shape (count, rows). `lift` is as in `Outputs.gather`."""
    report, rows, rates = StepReport.of(np.stack(steps.reports, axis=1)), np.arange(times.shape[1]), []
    coefficients = polynomial.polyder(power_coefficients(tableau), order)
    for time in times:
        reaches = np.greater if timeline.is_right_continuous else np.greater_equal
        index = ((report.size > HOP) & reaches(report.end_high, timeline.rounded(time))).argmax(axis=0)
        high, low, size = (x[index, rows].astype(float) for x in report[:3])
        size = np.where(size > 0, size, 1)
        fraction = np.clip((time - high - low) / size, 0, 1)
        weights = polynomial.polyval(fraction, coefficients) / (size * timeline.direction) ** (order - 1)
        used, slot = np.unique(index, return_inverse=True)
        slots = lift(upload(slot[:, None], like))[:, 0]
        sources = slots * len(slots) + torch.arange(len(slots), device=like.device)
        slopes = torch.cat([steps.stages[step] for step in used]).index_select(0, sources)[:, 1:]
        rates.append((slopes * lift(upload(weights.T, like))[:, :, None]).sum(dim=1))
    return torch.stack(rates)
