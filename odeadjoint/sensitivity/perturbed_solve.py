"""The steps that an implicit method would need if the resting parts of the state were moving.

Long L-stable steps damp every fast mode of a gradient, also one that should oscillate or grow, and then no estimate
shows it. Step control can tell which modes need short steps, once a perturbation has excited them.
"""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.host import Array, fixed_noise, upload
from odeadjoint.sensitivity.finer_steps import solve_again
from odeadjoint.sensitivity.interfaces import Storage
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.tape import StepReport

_PERTURBATION, _IN_TOLERANCES = 1e-2, (30.0, 1e4)
_STILL = 0.1  # tolerances


def perturbation(tape: Tape, failed: Array) -> Tensor | None:
    """What to add to the entries of `y0` that end where they began, if there are any."""
    problem = tape.problem
    (rtol, atol), y0 = problem.tolerances, problem.y0
    scale = torch.addcmul(atol, rtol, y0.abs()) * y0.shape[1] ** -0.5
    idle = failed | (problem.timeline.span == 0)
    rests = ((tape.final_state - y0).abs() <= _STILL * scale) & upload(~idle[:, None], y0)
    if not rests.any():
        return None
    size = float(np.clip(_PERTURBATION / problem.rtol, *_IN_TOLERANCES))
    change = (scale.where(rests, 0.0) * size).minimum(y0.abs().clamp(min=1)) * (1 + fixed_noise(y0) / 2)
    # A concentration of zero must not fall below that, nor a fraction of one rise above it.
    return change.where(y0.abs() <= change, -y0.sign() * change)


def perturbed_pieces(tape: Tape, change: Tensor, most_steps: int) -> Array | None:
    """For each step, how many the solve takes in its place after that `change`. None if they are too many."""
    problem, is_idle = tape.problem, (change == 0).all(dim=1).numpy(force=True)
    start = problem.timeline.probe_times(change)[0]
    y0 = problem.forward.scheme.stepper.consistent(problem.field, start, problem.y0 + change, problem.tolerances)
    perturbed = solve_again(replace(problem, y0=y0), is_idle, most_steps, Storage("states", checkpoints=2))
    if (perturbed.outcomes.status == Status.MAX_STEPS).any():
        return None
    ends = np.stack([StepReport.of(report).end_high for report in tape.batched().reports])
    counts, rows = np.zeros(ends.shape, dtype=int), np.arange(ends.shape[1])
    for report in map(StepReport.of, perturbed.batched().reports):
        counts[(ends < report.end_high).sum(axis=0).clip(max=len(ends) - 1), rows] += report.size > 0
    return counts.max(axis=1).clip(min=1)
