"""Runs the tests marked mps on the emulated device, and shows that it refuses what MPS would."""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchdiffeq
from support.helpers import assert_near, decay, slow

import odeadjoint as oa
from odeadjoint.auditing.kernels import lacks_kernel
from odeadjoint.sensitivity import memory

ROOT = Path(__file__).parents[2]
aten = torch.ops.aten

FEWEST_BY_FOLDER = {"api": 20, "compat": 5, "core": 40, "hybrid": 30, "plans": 2, "sensitivity": 30, "solvers": 20}


@pytest.mark.parametrize(
    ("tests", "fewest"), [("project/test_mps.py", 15), *(slow(*x) for x in FEWEST_BY_FOLDER.items())]
)
def test_under_emulation(tests, fewest):
    """The count shows that the selection has not run dry."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--emulate-mps"]
    command += ["-m", "mps and not slow", f"tests/{tests}"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-5000:] + done.stderr[-2000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) >= fewest


def test_the_table_of_kernels_is_read():
    assert lacks_kernel(aten.take.default, "mps") and lacks_kernel(aten.linalg_eig.default, "mps")
    assert lacks_kernel(aten.linalg_lu_solve.default, "mps", on_complex=True)
    common = (aten.add.Tensor, aten.addmm.default, aten.tanh.default, aten.index_add_.default, aten.view.default)
    assert not any(lacks_kernel(operator, target) for operator in common for target in ("mps", "cuda", "cpu"))


@pytest.mark.parametrize("method", ["tsit5", "dopri5", "dopri8", "bosh3", "heun", "euler", "midpoint", "rk4"])
@pytest.mark.parametrize("adjoint", ["checkpoint", "interpolate", "backsolve", "direct"])
def test_every_method_with_every_adjoint(mps, method, adjoint):
    """Each is exact for this field, so two steps will do."""
    k, y0 = mps.leaf(3.0), mps.leaf([1.0, 2.0])
    options = {"dt": 0.5} if method in ("euler", "midpoint", "rk4") else {"rtol": 1e-2}
    ys = mps.solve(
        lambda t, y: torch.stack([k * y[1], 0 * k]), y0, [0, 0.3, 1], method=method, adjoint=adjoint, **options
    ).ys
    ys[1:, 0].sum().backward()
    assert_near(ys[:, 0], [1, 2.8, 7])
    assert_near(torch.cat([y0.grad, k.grad[None]]), [2, 3.9, 2.6])


def test_torchdiffeq_is_refused_with_its_defaults_and_runs_without_them(mps):
    y0, t = mps.tensor([1.0]), mps.tensor([0, 0.1])
    with pytest.raises(TypeError, match="float64"):
        torchdiffeq.odeint(decay, y0, t)
    assert_near(torchdiffeq.odeint(decay, y0, t, rtol=1e-4, options={"dtype": torch.float32})[-1], [0.904837])


@pytest.mark.parametrize(
    ("work", "error"),
    [
        (lambda x: x.double(), TypeError),
        (lambda x: x + torch.ones(2), RuntimeError),
        (lambda x: torch.linalg.eigvals(x.diag()), NotImplementedError),
    ],
    ids=["float64", "mixed devices", "missing kernel"],
)
def test_the_device_refuses(mps, work, error):
    with pytest.raises(error):
        work(mps.tensor([1.0, 2.0]))


def test_a_complex_parameter(mps, adjoint):
    """y' = Re(c) y, with a `c` that the search for symptoms and the error estimate both measure."""
    c, y0 = mps.leaf([1e-4 + 2j], torch.complex64), mps.leaf([1.0])
    mps.solve(lambda t, y: c.real * y, y0, [0, 2], adjoint=adjoint).ys[-1].sum().backward()
    assert_near(c.grad, [2 * math.exp(2e-4)])


def test_a_gradient_that_is_partly_nan_keeps_its_warning(eager):
    k = eager.leaf([1.0, 4.0])
    ys = eager.solve(lambda t, y: -(k - 1).square().sqrt().sum() * y / 4, eager.tensor([1.0]), [0, 1]).ys
    with pytest.warns(oa.AccuracyWarning, match="finite"):
        ys[-1].sum().backward()


def test_perturbed_steps_through_trainable_times_start_after_zero(eager):
    t = eager.leaf([0.0, 0.5, 1.0])
    ys = oa.odeint(lambda t, y: (t > 0) + 0 * y, eager.tensor([0.0]), t, method="euler", options={"perturb": True})
    assert_near(ys[:, 0], [0, 0.5, 1])


def test_the_budget_of_a_tape_follows_the_memory_of_the_device(mps, monkeypatch):
    module = torch.get_device_module(mps.device)
    monkeypatch.setattr(module, "recommended_max_memory", lambda: 5 * 2**30)
    monkeypatch.setattr(module, "current_allocated_memory", lambda: 4 * 2**30)
    assert memory.tape_budget(torch.device(mps.device)) == 2**28
