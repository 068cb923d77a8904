"""The steps that an implicit method would need if the resting parts of the state were moving.

Long L-stable steps damp every fast mode of a gradient, also one that should oscillate or grow, and then no estimate
shows it. Step control can tell which modes need short steps, once a perturbation has excited them.
"""

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import Status
from odeadjoint.core.host import Array, fixed_noise, upload
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.memory import LONGEST_BLOCK
from odeadjoint.solvers.engine import Burst
from odeadjoint.solvers.hybrid_step import try_step
from odeadjoint.solvers.loop import StepLoop
from odeadjoint.solvers.segment import Forward
from odeadjoint.solvers.tape import Record, StepReport

_PERTURBATION, _IN_TOLERANCES = 1e-2, (30.0, 1e4)
_STILL = 0.1  # tolerances


def perturbation(tape: BatchedTape, failed: Array) -> Tensor | None:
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


def perturbed_pieces(tape: BatchedTape, change: Tensor, most_steps: int) -> Array | None:
    """For each step, how many the solve takes in its place after that `change`. None if they are too many."""
    problem, stepping = tape.problem, tape.problem.forward._replace(max_steps=most_steps)
    loop = StepLoop(
        problem.plan,
        try_step(stepping.scheme, Forward(False), gives_stages=False),
        stepping.limits(problem.timeline.span),
    )
    ends = np.stack([StepReport.of(report).end_high for report in tape.reports])
    counts, rows = np.zeros(ends.shape, dtype=int), np.arange(ends.shape[1])
    is_perturbed = (change != 0).any(dim=1).numpy(force=True)
    for number, segment in enumerate(problem.timeline.segments):
        end = np.where(is_perturbed, np.clip(problem.timeline.end, segment.start, segment.end), segment.start)
        loop.start(segment._replace(end=end), loop.y if number else problem.y0 + change, problem.tolerances)
        for block in loop.blocks(lambda: Burst(LONGEST_BLOCK, Record())):
            for report in (StepReport.of(x) for x in block.reports):
                counts[(ends < report.end_high).sum(axis=0).clip(max=len(ends) - 1), rows] += report.size > 0
    return None if (loop.status == Status.MAX_STEPS).any() else counts.max(axis=1).clip(min=1)
