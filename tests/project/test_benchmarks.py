"""What the benchmarks count, compare and draw. Nothing here depends on how long anything takes."""

from argparse import Namespace
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import contestants, everyday, floor, memory, plot, speed, switches, tolerances, workloads


def four_rows(name):
    work = workloads.build(name)
    return replace(work, y0=work.y0[:4], probe=None if work.probe is None else work.probe[:4])


@pytest.fixture(scope="module")
def sample():
    work = four_rows("sample")
    return work, contestants.reference(work, "cpu")


@pytest.mark.parametrize("label", ["odeadjoint eager", "odeadjoint odeint", "torchdiffeq odeint"])
def test_sampling_gives_the_final_state_and_no_graph(sample, label):
    work, truth = sample
    (state,) = contestants.contestants_for(work)[label](work, "cpu")()
    assert state.shape == work.y0.shape and not state.requires_grad
    assert contestants.relative_error([state], truth) < work.error_bound


def test_sampling_has_the_field_of_cnf_with_its_trace():
    t, y = torch.tensor(0.3), torch.randn(4, 9)
    trained, sampled = (workloads.Field(four_rows(name), "cpu", torch.float32) for name in ("cnf", "sample"))
    with torch.no_grad():
        slope = sampled(t, y)
    assert torch.equal(slope, trained(t, y)) and slope[:, -1].all()


def test_the_warm_up_is_set_against_the_shortest_compile_of_diffrax():
    results = {"odeadjoint": speed.Result(1, 0, 0, 0.5, 1.5), "torchode": speed.Result(1, 0, 0, 0.1, 0.1)}
    assert speed.warm_up_clause("odeadjoint", results) == ""
    results |= {"diffrax checkpoint": speed.Result(1, 0, 0, 20, 0), "diffrax backsolve": speed.Result(1, 0, 0, 8, 0)}
    assert speed.warm_up_clause("odeadjoint", results).endswith("25% of the first call of diffrax backsolve")


def test_each_point_of_a_curve_has_its_own_tolerance():
    work = replace(four_rows("small"), ts=np.array([0.0, 1.0]))
    truth = contestants.reference(work, "cpu")
    steps = tolerances.steps_at([1e-2, 1e-5], "odeadjoint", work, "cpu")
    loose, tight = (contestants.relative_error(step(), truth) for step in steps)
    assert tight < loose / 10


def test_a_missing_library_is_a_row_and_an_empty_curve(monkeypatch, capsys):
    monkeypatch.setitem(contestants.CONTESTANTS, "diffrax backsolve", lambda *_: __import__("no_such_library"))
    assert tolerances.measure("diffrax backsolve", None, None, Namespace(tolerances=[1e-2], device="cpu")) == []
    assert "failed: ModuleNotFoundError" in capsys.readouterr().out


def test_memory_is_measured_at_each_number_of_steps():
    few, many = memory.peak_mebibytes(workloads.build("small"), "cpu", "direct", [1, 4])
    assert many > 2 * few


MLP, FLOW = 2 * 256 * (2 * 64 + 64 * 64 + 64 * 2), 2 * 4096 * (9 * 128 + 128 * 128 + 128 * 8)
CONV = 2 * 2 * 128 * 16 * 16 * 64 * 64 * 9


@pytest.mark.parametrize(
    ("name", "expected"), [("small", (MLP, 2 * MLP)), ("conv", (CONV, 2 * CONV)), ("sample", (2 * FLOW, 0))]
)
def test_the_operations_are_those_of_the_layers(name, expected):
    assert floor.flops_per_call(workloads.build(name)) == expected


def test_a_counted_step_sees_its_backward_pass():
    step = floor.CountedStep(replace(four_rows("small"), tol=1e-2), "cpu")
    step()
    assert step.stats.f_evals > 0 and step.stats.backward_f_evals > 0


def test_the_relays_are_right_only_with_switches_located():
    _, error, _, unchecked_error, _ = switches.compare(switches.Relays, "cpu", steps=1)
    assert float(error) < 1e-4 and float(unchecked_error) > 0.5


def test_a_plot_is_a_small_file_800_pixels_wide(tmp_path):
    curves = {f"curve {k}": [(k * 3**n, 0.1**n / k) for n in range(5)] for k in range(1, 7)}
    plot.save_log_log(path := tmp_path / "new" / "plot.png", {**curves, "failed": []}, "title", "x", "y")
    with Image.open(path) as image:
        assert image.width == 800 and path.stat().st_size < 60_000


@pytest.mark.slow
@pytest.mark.parametrize("name", everyday.MODELS)
def test_each_everyday_model_compiles_and_agrees_with_torchdiffeq(auto, name, monkeypatch):
    monkeypatch.setattr(everyday, "WARM_UP", 3)
    solvers = everyday.WithSolve(), everyday.with_odeint(everyday.torchdiffeq.odeint)
    ours, theirs = (everyday.Contestant(name, auto.device, solve).result for solve in solvers)
    assert solvers[0].engine != "eager" and (ours - theirs).norm() < 2e-3 * theirs.norm()
