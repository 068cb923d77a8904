"""The checkpoint schedule, on a state that is just the step's number."""

import gc
import math
import weakref

import pytest
import torch

import odeadjoint as oa
from odeadjoint.sensitivity.checkpoints import Checkpoints


@pytest.mark.parametrize("count", [1, 2, 3, 5, 16, 1000])
@pytest.mark.parametrize("steps", [1, 2, 17, 300])
@pytest.mark.parametrize("span", [1, 2])
def test_every_step_is_visited_backward_in_bounded_memory(count, steps, span):
    checkpoints, alive, visited, work = Checkpoints(count), weakref.WeakValueDictionary(), [], []

    def advance(y, start, stop):
        assert y == start < stop
        work.append(stop - start)
        alive[len(work)] = result = torch.tensor(stop)
        return result

    for index in range(steps):
        checkpoints.offer(index, torch.tensor(index))
    for interval in checkpoints.intervals(steps):
        for start, stop, y in checkpoints.subdivide(*interval, span, advance):
            assert y == start and 0 < stop - start <= span
            assert len(checkpoints.states) + len(alive) <= max(count, 2)
            visited += reversed(range(start, stop))
    assert visited == list(reversed(range(steps)))
    if count >= 16:
        assert sum(work) <= (0 if count > 2 * steps else steps * math.log2(steps))


@pytest.mark.parametrize(
    "adjoint", [oa.Checkpoint(checkpoints=8), oa.Interpolate(checkpoints=8), oa.Backsolve(checkpoints=8)], ids=str
)
def test_a_bounded_adjoint_keeps_few_states_of_a_long_solve(adjoint):
    def states_alive():
        tensors = [x for x in gc.get_objects() if type(x) is torch.Tensor and x.shape[-1:] == (777,)]
        return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values()) / (4 * 777)

    gc.collect()
    y0 = torch.ones(777, requires_grad=True)
    solution = oa.solve(lambda t, y: -y, y0, [0, 1], dt=0.002, adjoint=adjoint, engine="eager")
    assert solution.stats.steps == 500
    assert states_alive() <= 8 + 8  # and the input, the outputs and the two evaluations that are repeated
