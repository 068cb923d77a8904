"""The audit as users call it: the function, the command, and the files that it takes."""

import json
import math
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import Decay, Network
from torch import nn
from typer.testing import CliRunner

import odeadjoint as oa
from odeadjoint.auditing import trial
from odeadjoint.cli import app

ROOT = Path(__file__).parents[2]
SOUND = "import torch\nf = lambda t, y: -y\ny0 = torch.ones(2)\nt = [0, 0.05]\n"
WAITING = SOUND.replace("-y", "-y * (1 + t.item())")
LEAKY = SOUND.replace("ones(2)", "ones(2).double()")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trial, "_MOST_REPEATS", 1)


def audit(*arguments, code=None, columns=100):
    if code is not None:
        Path("problem.py").write_bytes(code if isinstance(code, bytes) else code.encode())
    return CliRunner().invoke(app, ["audit", *arguments], env={"COLUMNS": str(columns)}, catch_exceptions=False)


def test_the_function_reports_the_callers_lines():
    def f(t, y):
        return -y * torch.ones(2)

    report = oa.audit(f, torch.ones(2), [0, 0.05], rtol=1e-12)
    expected = [("cpu_tensor", f.__code__.co_firstlineno + 1), ("tolerance", f.__code__.co_firstlineno + 3)]
    assert [(x.kind, x.line) for x in report.findings] == expected
    assert not report.ok and {x.file for x in report.findings} == {__file__} and "cpu_tensor" in str(report)


@pytest.mark.parametrize("solver", ["odeadjoint", "torchsde"])
def test_a_file_may_hold_an_sde(solver, capfd):
    code = (
        "import torch, types\n"
        "functions = {'f': lambda t, y: -y, 'g': lambda t, y: y * torch.ones(2)}\n"
        "sde = types.SimpleNamespace(sde_type='ito', noise_type='diagonal', **functions)\n"
        "y0, ts, options = torch.ones(1, 2), [0, 1], {'method': 'euler', 'dt': 0.5}\n"
    )
    audit("problem.py", "--json", "--solver", solver, code=code)
    report = json.loads(capfd.readouterr().out)
    assert ("cpu_tensor", 2) in [(x["kind"], x["line"]) for x in report["findings"]]
    assert [x["adjoint"] for x in report["adjoints"]] == ["sdeint", "sdeint_adjoint"]


def test_the_gradient_error_is_that_against_the_true_gradient():
    report = oa.audit(Decay(), torch.ones(1), [0, 1], loss=lambda ys: ys[-1].sum(), method="euler", dt=0.25)
    by_y0, by_k = 0.75**4, -(0.75**3)  # of four Euler steps, where the solution has 1 / e and -1 / e
    expected = max(abs(by_y0 * math.e - 1), abs(by_k * math.e + 1))
    assert report.adjoints[0].gradient_error == pytest.approx(expected, rel=1e-5)
    assert [row.adjoint for row in report.adjoints] == ["checkpoint", "interpolate", "backsolve", "direct"]
    assert report.adjoints[0].f_evals >= 4 and report.adjoints[0].seconds > 0 and "tighten" in report.recommendation


def test_the_function_leaves_everything_as_it_was():
    net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(0.1))
    y0 = torch.randn(4, 2, requires_grad=True)

    def snapshot():
        tensors = [torch.get_rng_state(), *net.state_dict().values()]
        return [x.tolist() for x in tensors], random.getstate(), np.random.get_state()[1].tolist()

    before = snapshot()
    report = oa.audit(lambda t, y: net(y) + 0 * random.random() * np.random.rand(), y0, [0, 0.02])
    assert {x.kind for x in report.findings} == {"random", "side_effect"} and "from run to run" in report.recommendation
    assert snapshot() == before and all(x.grad is None for x in (y0, *net.parameters()))
    assert torch.get_default_dtype() == torch.float32 and torch.backends.mkldnn.enabled and sys.gettrace() is None


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"target": "tpu"}, ValueError, "target must be"),
        ({"solver": "torchdiffeg"}, ValueError, "torchdiffeq"),
        ({"rtoll": 1e-3}, ValueError, "rtol"),
        ({"loss": 3}, TypeError, "loss must be callable"),
        ({"solver": "torchdiffeq", "per_sample": True}, ValueError, "no counterpart"),
    ],
)
def test_the_function_refuses_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        oa.audit(Decay(), torch.ones(1), [0, 1], **options)


@pytest.mark.cuda
def test_a_problem_that_is_on_a_gpu_is_audited_there():
    f, y0, stray = Network().cuda(), torch.randn(4, 3, device="cuda"), torch.ones(3)
    report = oa.audit(f, y0, [0, 0.5])
    assert report.findings == [] and report.ran_on == "cuda" and all(x.gradient_error < 1e-4 for x in report.adjoints)
    engines = [oa.solve(f, y0, [0, 0.5]).stats.engine for _ in range(6)]
    assert oa.audit(f, y0, [0, 0.5], target="cuda").engine == engines[-1] == "fused"
    assert [x.kind for x in oa.audit(lambda t, y: y * stray, y0, [0, 1]).findings] == ["mixed_devices"]


@pytest.mark.parametrize(
    ("code", "flags", "status"),
    [
        (SOUND, ["--strict"], 0),
        (WAITING, [], 0),
        (WAITING, ["--strict"], 1),
        (LEAKY, [], 1),
        (LEAKY, ["--target", "cpu"], 0),
    ],
    ids=["sound", "warning", "strict", "error", "another target"],
)
def test_the_exit_status(code, flags, status):
    assert audit("problem.py", *flags, code=code).exit_code == status


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        (["absent.py"], None, "absent.py does not exist"),
        (["--run", "absent.py"], None, "absent.py does not exist"),
        (["."], None, "is a folder"),
        (["problem.py"], "def f(:", "cannot be imported: SyntaxError"),
        (["problem.py"], SOUND.encode("utf-16"), "UTF-8"),
        (["problem.py"], "\nimport absent", "No module named 'absent' (problem.py, line 2)"),
        (["--run", "problem.py"], "import absent", "No module named 'absent'"),
        (["problem.py"], "raise ValueError('two\\nlines')", "ValueError: two lines"),
        (["problem.py"], "raise SystemExit(0)", "cannot be imported: SystemExit"),
        (["problem.py"], "f = abs", "lacks y0, t"),
        (["problem.py"], "", "lacks f, y0, t"),
        (["problem.py"], "if __name__ == '__main__':\n    f = y0 = t = 1", "For a script, pass --run"),
        (["problem.py:make"], SOUND, "does not define make"),
        (["problem.py:make"], "def make(): pass", "lacks f, y0, t"),
        (["problem.py:make"], "def make(): 1 / 0", "make failed: ZeroDivisionError"),
        (["problem.py"], SOUND + "options = 3", "options must be a dict"),
        (["problem.py"], SOUND + "y0 = [1.0]", "must be a tensor"),
        (["problem.py", "--jsno"], SOUND, "unknown argument --jsno"),
    ],
)
def test_an_audit_that_cannot_start_says_why_in_one_line(arguments, code, message):
    result = audit(*arguments, code=code)
    assert (result.exit_code, result.stdout) == (2, "") and message in result.stderr and result.stderr.count("\n") == 1


@pytest.mark.parametrize(
    ("code", "texts"),
    [
        ("", ["No solve was seen before problem.py ended"]),
        (SOUND, ["No solve was seen", "leave out --run"]),
        ("import sys\nsys.exit(0)", ["no_solve at problem.py:2", "No solve was seen before problem.py exited"]),
        ("1 / 0", ["failure at problem.py:1", "ZeroDivisionError", "No solve was seen before problem.py failed"]),
    ],
    ids=["empty", "a problem file", "clean exit", "crash"],
)
def test_a_script_that_solves_nothing_exits_with_2(code, texts):
    result = audit("--run", "problem.py", code=code, columns=200)
    assert result.exit_code == 2 and all(text in result.stdout for text in texts) and "0 errors" not in result.stdout


def test_json_says_that_no_solve_was_seen(capfd):
    assert audit("--run", "problem.py", "--json", code="").exit_code == 2
    report = json.loads(capfd.readouterr().out)
    assert not report["ok"] and [x["kind"] for x in report["findings"]] == ["no_solve"]


@pytest.mark.parametrize("flags", [[], ["--run"]], ids=["as a problem", "as a script"])
def test_a_notebook_is_refused_with_a_remedy(flags):
    Path("train.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": [SOUND]}], "nbformat": 4}))
    result = audit(*flags, "train.ipynb")
    assert result.exit_code == 2 and all(x in result.stderr for x in ("notebook", "no solve was seen", "nbconvert"))


@pytest.mark.parametrize("result", ["f, y0, t", "dict(f=f, y0=y0, t=t)", "SimpleNamespace(f=f, y0=y0, t=t, loss=sum)"])
def test_a_name_picks_a_function(result):
    code = (
        f"from types import SimpleNamespace\n{SOUND}def make():\n    y0 = torch.ones(1).double()\n    return {result}"
    )
    assert "float64 at problem.py:7" in audit("problem.py:make", code=code).stdout


def test_a_users_text_stays_text():
    Path("[red]x").mkdir()
    Path("[red]x/p.py").write_text(SOUND + "def f(t, y):\n    raise ValueError('[/bold] :smile: \\x1b[2J')")
    output = audit("[red]x/p.py").stdout
    assert "[red]x/p.py:6" in output and r"[/bold] :smile: \x1b[2J" in output


def test_a_script_gets_its_arguments():
    code = "import sys\nif __name__ == '__main__':\n    print(sys.argv[1:])"
    result = audit("--run", "problem.py", "-n", "3", "--lr=2", "--target", "cuda", "--", "--json", code=code)
    assert "['-n', '3', '--lr=2', '--json']" in result.stdout and "Audit for cuda" in result.stdout


def test_the_help_says_that_the_file_is_executed():
    assert "FILE is executed" in audit("--help").stdout


@pytest.mark.slow
def test_json_alone_on_standard_output_from_an_awkward_file():
    folder = Path("my models é")
    folder.mkdir()
    (folder / "sibling.py").write_text("import os\nos.write(1, b'noise')\ndef f(t, y):\n    return -y.double().float()")
    code = "import atexit\natexit.register(print, 'late')\nprint('early')\n" + SOUND + "from sibling import f\n"
    (folder / "a b.py").write_bytes(code.replace("\n", "\r\n").encode("utf-8-sig"))
    command = [sys.executable, "-m", "odeadjoint", "audit", str(folder / "a b.py"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, env={**os.environ, "PYTHONPATH": str(ROOT)})
    report = json.loads(done.stdout)
    assert (done.returncode, report["version"], report["ok"]) == (1, 1, False) and "early" in done.stderr
    (finding,) = report["findings"]
    assert list(finding) == ["severity", "kind", "file", "line", "phase", "message", "fix", "count"]
    assert (Path(finding["file"]).name, finding["line"], finding["severity"]) == ("sibling.py", 4, "error")


@pytest.mark.slow
def test_the_readme_shows_the_real_report_of_the_leaky_example(monkeypatch):
    def without_figures(text):
        return re.sub(r" +\d+ +\d+ +\d+ ms.*|\d+ times|\n  backsolve: .*", "", text).split()

    monkeypatch.chdir(ROOT)
    shown = re.search(r"```text\n(Audit for.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert without_figures(audit("examples/leaky_problem.py").stdout) == without_figures(shown)


@pytest.mark.slow
def test_the_other_examples_have_no_findings():
    assert audit(str(ROOT / "examples/clean_problem.py"), "--strict").exit_code == 0
    result = audit("--strict", "--run", str(ROOT / "examples/lynx_hare.py"), "--steps", "1")
    assert result.exit_code == 0 and "Saved" in result.stdout, result.stdout


def test_a_buffer_that_f_rebinds_and_a_generator_of_its_own_are_put_back():
    class Averaging(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(2))

        def forward(self, t, y):
            self.mean = 0.9 * self.mean + 0.1 * y.detach()
            return -y + 0 * torch.rand((), generator=generator)

    f, generator = Averaging(), torch.Generator()
    mean, state = f.mean, generator.get_state()
    oa.audit(f, torch.ones(2), [0, 0.05])
    assert f.mean is mean and not mean.any() and torch.equal(generator.get_state(), state)
