"""Long training runs."""

import gc
import itertools
import sys

import pytest
import torch
from support.helpers import Decay, assert_near

import odeadjoint as oa


def held():
    """Python's objects, its other allocations, and the bytes of tensors on a GPU."""
    gc.collect()
    sys._clear_type_cache()  # it holds up to 4,096 attribute names, and takes thousands of steps to fill
    return len(gc.get_objects()), sys.getallocatedblocks(), torch.cuda.memory_allocated()


@pytest.mark.slow
def test_a_thousand_training_steps_leak_nothing(rig):
    f, y0 = Decay().to(rig.device), rig.tensor([1.0, 2.0])
    optimizer = torch.optim.SGD(f.parameters(), lr=0.5)
    adjoints = ["checkpoint"] * 16 + ["interpolate", "backsolve", oa.Checkpoint(checkpoints=1)]
    adjoints = itertools.cycle({"eager": [*adjoints, "direct"], "graph": adjoints, "fused": adjoints[::18]}[rig.engine])

    def train(steps):
        for step in steps:
            optimizer.zero_grad()
            end = 0.5 + step * 1e-5  # a new grid in each step, which no cache may keep for good
            ys = rig.solve(f, y0, [0, end], adjoint=next(adjoints), method="midpoint", dt=1).ys
            (ys[-1] - 0.625 * y0).square().mean().backward()
            optimizer.step()

    train(range(100))
    before = held()
    train(range(100, 1100))
    objects, blocks, gpu_bytes = (now - then for now, then in zip(held(), before, strict=True))
    assert objects < 100 and blocks < 900 and gpu_bytes <= 0  # one leak a step would be a thousand
    assert_near(f.k, 0.5 / 0.51099, 1e-3)  # the midpoint rule gives 0.625 when k t = 0.5
