"""`odeadjoint check` passes on a sound installation, and fails with the cause on any other."""

import dataclasses
import json
import sys
import warnings

import pytest
import torch
from support.helpers import run_python
from support.host_threads import COMPILER
from typer.testing import CliRunner

import odeadjoint as oa
from odeadjoint.checking import cases, machine, runner
from odeadjoint.cli import app

ADJOINTS = ("checkpoint", "interpolate", "backsolve", "direct")
NEEDS_COMPILER = pytest.mark.skipif(COMPILER is None, reason="needs a C++ compiler")


def check(*arguments):
    done = CliRunner().invoke(app, ["check", *arguments], catch_exceptions=False)
    return done.exit_code, done.output


def check_device(name):
    """The JSON of one device's engines, by name, after a check that must pass."""
    report = runner.check_machine(name, write=lambda text: None).to_dict()
    assert report["ok"], json.dumps(report, indent=2)
    return {engine["name"]: engine for engine in report["devices"][0]["engines"]}


def names(engine):
    return {case["name"] for case in engine["checks"]}


def both_kinds_of_steps(adjoints):
    return {f"{adjoint}, {steps}" for adjoint in adjoints for steps in ("shared steps", "per sample")}


@pytest.fixture
def no_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")


@pytest.fixture
def two_cases(monkeypatch):
    monkeypatch.setattr(cases, "CASES", cases.CASES[:2])


@NEEDS_COMPILER
def test_it_passes_on_the_cpu():
    engines = check_device("cpu")
    assert names(engines["eager"]) >= both_kinds_of_steps(ADJOINTS) | {"float64", "complex", "event", "stiff", "odeint"}
    assert names(engines["fused"]) >= both_kinds_of_steps(["checkpoint"])
    assert names(engines["graph"]) == {"checkpoint, shared steps"}
    assert engines["fused"]["checks"][0]["errors"].keys() == {"values", "y0", "rates", "t"}


@pytest.mark.slow
@pytest.mark.parametrize("graph", ["cpu-graph"], indirect=True)
def test_the_graph_engines_cases_pass_on_the_stand_in_for_cuda(graph, monkeypatch):
    monkeypatch.setattr(runner, "ENGINES", ["graph"])
    assert names(check_device("cpu")["graph"]) >= both_kinds_of_steps(ADJOINTS[:3])


@pytest.mark.cuda
def test_every_engine_passes_on_cuda():
    engines = check_device("cuda:0")
    assert [engine["unavailable"] for engine in engines.values()] == [None] * 3
    assert names(engines["graph"]) >= both_kinds_of_steps(ADJOINTS[:3]) and names(engines["fused"])


def test_every_case_passes_on_mps(mps):
    engines = check_device(mps.device)
    assert names(engines["eager"]) == {case.name for case in cases.CASES} - {"float64"}
    assert engines["graph"]["unavailable"] and names(engines["fused"]) >= both_kinds_of_steps(["checkpoint"])


UNDER_EMULATION = """
from support import emulated_mps
from odeadjoint import cli
from odeadjoint.checking import cases
emulated_mps.install()
cases.CASES = [case for case in cases.CASES if {chosen}]
cli.main()
"""


@pytest.mark.parametrize(
    "chosen",
    ["case.name in ('float64', 'complex', 'event')", pytest.param("True", marks=pytest.mark.slow)],
    ids=["some cases", "all cases"],
)
def test_the_command_finds_the_emulated_device_and_prints_only_json(chosen, no_compiler):
    if machine.accelerators():
        pytest.skip("PyTorch has one accelerator at a time")
    output = run_python(UNDER_EMULATION.format(chosen=chosen), "check", "--json")
    report = json.loads(output, parse_constant=pytest.fail)
    assert report["ok"] and report["version"] == 1 and report["versions"]["torch"] == torch.__version__
    assert [device["name"] for device in report["devices"]] == ["cpu", "emulated_mps:0"]
    on_cpu, on_mps = (names(device["engines"][0]) for device in report["devices"])
    assert on_cpu - on_mps == {"float64"} and on_mps >= {"complex", "event"}


def test_without_a_compiler_it_says_so_and_passes(no_compiler, two_cases):
    status, output = check("--device", "cpu")
    assert status == 0 and "All 2 checks passed." in output
    assert "fused engine: not available, because" in output
    assert all(x in output for x in (oa.__version__, torch.__version__, sys.version.split()[0], "numpy", "platform"))


@pytest.mark.skipif(sys.platform == "win32", reason="kernels are not built on Windows")
def test_a_compiler_that_rejects_the_kernels_is_a_failure(two_cases, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    status, output = check("--device", "cpu")
    assert status == 1 and "FAILED: 1 of 3 checks." in output and "C++ compiler" in output


@pytest.mark.parametrize("name", ["cdua", "cuda:99", "cpu:1", "meta", ""])
def test_an_absent_device_is_a_failure(name):
    status, output = check("--device", name)
    assert status == 1 and f"FAILED: there is no device {name!r}. PyTorch finds cpu" in output


def with_ys(change):
    return lambda solution, t: dataclasses.replace(solution, ys=change(solution.ys, t))


def with_gradient(change):
    def spoil(solution, t):
        t.register_hook(change)
        return solution

    return spoil


def on_another_engine(solution, t):
    return dataclasses.replace(solution, stats=dataclasses.replace(solution.stats, engine="graph"))


def crash(*args):
    raise RuntimeError("no such kernel")


def warning(category):
    def warn(solution, t):
        warnings.warn("doubtful", category, stacklevel=1)
        return solution

    return warn


def spoil_the_default_adjoint(spoil, monkeypatch):
    def solve(f, y0, t, real=oa.solve, **options):
        solution = real(f, y0, t, **options)
        return spoil(solution, t) if options["adjoint"] == "checkpoint" else solution

    monkeypatch.setattr(oa, "solve", solve)


FAULTS = {
    "values: relative error 1.0e-03": with_ys(lambda ys, t: ys + 1e-3 * ys.detach()),
    "values: not finite": with_ys(lambda ys, t: ys + torch.nan),
    "values: shape": with_ys(lambda ys, t: ys[None]),
    "gradient of rates: missing": with_ys(lambda ys, t: ys.detach()),
    "gradient of t: relative error 1.0e-02": with_gradient(lambda x: 1.01 * x),
    "gradient of t: not finite": with_gradient(lambda x: x * torch.nan),
    "it ran on the graph engine": on_another_engine,
    "AccuracyWarning: doubtful": warning(oa.AccuracyWarning),
    "RuntimeError: no such kernel (at checking/test_check_command.py:": crash,
    "RuntimeError: no such kernel": with_gradient(crash),
}


@pytest.mark.filterwarnings("ignore")  # as a user's PYTHONWARNINGS may
@pytest.mark.parametrize("cause", FAULTS)
def test_a_fault_fails_its_case_and_no_other(cause, no_compiler, two_cases, monkeypatch):
    spoil_the_default_adjoint(FAULTS[cause], monkeypatch)
    status, output = check("--device", "cpu")
    assert status == 1 and cause in output and "FAILED: 1 of 2 checks." in output


def test_nan_is_null_in_the_json(no_compiler, two_cases, monkeypatch):
    spoil_the_default_adjoint(FAULTS["values: not finite"], monkeypatch)
    report = json.loads(json.dumps(runner.check_machine("cpu", write=lambda text: None).to_dict(), allow_nan=False))
    assert not report["ok"] and report["devices"][0]["engines"][0]["checks"][0]["errors"]["values"] is None


def test_another_warning_is_shown_but_passes(no_compiler, two_cases, monkeypatch):
    spoil_the_default_adjoint(warning(UserWarning), monkeypatch)
    status, output = check("--device", "cpu")
    assert status == 0 and "UserWarning: doubtful" in output


@pytest.mark.parametrize("function", ["accelerators", "hardware", "why_unavailable"])
def test_a_crash_outside_the_cases_is_a_failure(function, no_compiler, two_cases, monkeypatch):
    monkeypatch.setattr(machine, function, crash)
    status, output = check("--device", "cpu")
    assert status == 1 and "raised RuntimeError: no such kernel" in output
