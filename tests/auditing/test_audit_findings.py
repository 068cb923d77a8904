"""Planted problems. A comment such as `# ! sync` marks each line at which the audit must report that kind."""

import re
import textwrap

import pytest

from odeadjoint.auditing import trial
from odeadjoint.auditing.file_audit import audit_problem_file, audit_script

HEAD = """\
import random
import numpy as np
import torch
from torch import nn
import odeadjoint as oa
k = torch.tensor(0.5, requires_grad=True)
y0 = torch.tensor([[1.0, 2.0], [0.5, -1.0]])
t = [0.0, 0.05]
def f(t, y):
    return -k * y
"""


def field(body, setup=""):
    return f"{textwrap.dedent(setup)}\ndef f(t, y):\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"


WIDE_BACKWARD = """
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return -x
    @staticmethod
    def backward(ctx, grad):
        return -grad.double().float()  # ! float64
"""
MODULE = """
class Field(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(2, 2)
        {}
    def forward(self, t, y):
        return {}
f = Field()
"""
PLACED = """
device = "mps" if torch.backends.mps.is_available() else "cpu"
y0, net = y0.to(device), nn.Linear(2, 2).to(device)
"""

PLANTED = {
    "float64 state": "y0 = torch.ones(2, dtype=torch.float64)  # ! float64\nk = 2",
    "complex128 state": "y0 = torch.from_numpy(np.array([1j]))  # ! float64\nk = 2",
    "float64 constant": field("return -c * y  # ! promotion", "c = torch.from_numpy(np.ones(2))  # ! float64"),
    "float64 argument": "args = (torch.ones((), dtype=torch.float64),)  # ! float64\nf = lambda t, y, c: -c * y",
    "float64 on the way": field("wide = y.double()  # ! float64\nreturn -wide.sin().float()"),
    "float64 made in f": field("return y * torch.ones(2, dtype=torch.float64, device=y.device).float()  # ! float64"),
    "float64 in backward only": field("return Scale.apply(y)", WIDE_BACKWARD),
    "float64 in the loss": "def loss(ys):\n    return ys.double().sum()  # ! float64",
    "widening on the way to the host": "def loss(ys):\n    return ys.to('cpu', torch.float64).sum()  # ! float64",
    "missing kernel": field("return -y * y.take(y.new_ones(1, dtype=int))  # ! missing_kernel"),
    "missing kernel in the loss": "def loss(ys):\n    return ys.take(ys.new_ones(1, dtype=int))  # ! missing_kernel",
    "tensor on the cpu": field("return -c * y  # ! mixed_devices", "c = torch.ones(2, device='cpu')"),
    "tensor on another device": field("return -c * y  # ! mixed_devices", "c = torch.ones(2, device='meta')"),
    "tensor left behind": field("return net(y) * c  # ! mixed_devices", PLACED + "c = torch.ones(2)"),
    "plain attribute": MODULE.format("self.c = torch.ones(2)", "self.layer(y) * self.c  # ! mixed_devices"),
    "element of a cpu table": field("return c[1] * y  # ! mixed_devices", "c = torch.ones(2).cpu()"),
    "factory in f": field("c = torch.ones(2)  # ! cpu_tensor\nreturn -c * y"),
    "literal in f": field("c = torch.tensor([1.0, 2.0])  # ! cpu_tensor\nreturn -c * y"),
    "array in f": field("c = torch.from_numpy(np.ones(2, np.float32))  # ! cpu_tensor\nreturn -c * y"),
    "result on the cpu": field("return torch.ones(2, 2)  # ! cpu_tensor"),
    "joined cpu scalar": field("return y * torch.stack([y[0, 0], torch.tensor(0.0)])  # ! cpu_tensor"),
    "legacy type": field("return y * c  # ! mixed_devices", "c = torch.ones(2).type(torch.FloatTensor)"),
    "numpy's generator": field("return -y * (1 + 1e-9 * rng.normal())  # ! random", "rng = np.random.default_rng(0)"),
    "exception": field("raise KeyError('no')  # ! failure"),
    "half promoted": field("return -y.half() * y  # ! promotion"),
    "item": field("return -y * (1 + t.item())  # ! sync"),
    "branch": field("if y.sum() > 0:  # ! sync\n    return -y\nreturn y"),
    "scalar index": field("return -y * c[t.long()]  # ! sync", "c = torch.ones(3)"),
    "numpy": field("return -y * float(np.cos(t.numpy()))  # ! sync"),
    "tolist": field("return -y * len(y.tolist())  # ! sync"),
    "mask": field("return -y * y[y > 0].sum()  # ! sync"),
    "download": field("c = y.cpu()  # ! transfer\nreturn -y"),
    "upload": field("return -y * c.to(y.device)  # ! transfer", "c = torch.ones(2)"),
    "literal on the device": field("return -y * torch.tensor([1.0, 2.0], device=y.device)  # ! transfer"),
    "tolerance": "options = dict(\n    atol=1e-6,\n    rtol=1e-12,  # ! tolerance\n)",
    "time that f reads": field("return -y * t.sin()", "t = [1e3, 1e3 + 0.05]  # ! time"),
    "time in a narrow dtype": "t = torch.linspace(1e6, 1e6 + 0.5, 3)  # ! time",
    "noise": field("return -y + torch.randn_like(y)  # ! random"),
    "dropout": MODULE.format("self.drop = nn.Dropout()", "self.drop(self.layer(y))  # ! random"),
    "python's generator": field("return -y * (1 + 1e-9 * random.random())  # ! random"),
    "counter": field("global calls\ncalls += 1  # ! side_effect\nreturn -y", "calls = 0"),
    "log": field("slope = -y\nlog.append(slope.shape)  # ! side_effect\nreturn slope", "log = []"),
    "print": field("print('hello')  # ! side_effect\nreturn -y"),
    "write": field("total.add_(1)  # ! side_effect\nreturn -y", "total = torch.zeros(())"),
    "batch norm": MODULE.format("self.norm = nn.BatchNorm1d(2)", "self.norm(y) + self.layer(y)  # ! side_effect"),
    "unused layer": MODULE.format("self.spare = nn.Linear(2, 2)  # ! no_gradient", "self.layer(y)"),
    "detached": field("rate = k.detach()  # ! no_gradient # ! accuracy\nreturn -rate * y"),
    "coarse steps": "t = [0, 2]\noptions = {'method': 'euler', 'dt': 1.0}  # ! accuracy",
}

SOUND = {
    "float64 converted on the host": "y0 = torch.from_numpy(np.ones(2) / 3).float()\nt = np.array([0, 0.05])",
    "float64 times": "t = torch.tensor([1e9, 1e9 + 0.05], dtype=torch.float64)",
    "data made with an operator that the target lacks": "y0 = torch.linalg.eigvals(y0).real",
    "factories on the device": field("return torch.zeros(2, device=y.device) + y.new_ones(2) - torch.ones_like(y) * y"),
    "a cpu scalar": field("return -y * torch.tensor(2.0) * torch.tensor(np.sqrt(2))"),
    "a function's own tensors": field("return nn.functional.scaled_dot_product_attention(y, y, y, is_causal=True)"),
    "a check of the device": field(
        "return net(y) * c", PLACED + "c = torch.ones(2)\nif c.device != y0.device:\n    c = c.to(y0.device)"
    ),
    "an exact trace": field(
        "return y * torch.vmap(torch.func.jacrev(net))(y).diagonal(dim1=1, dim2=2)",
        "net = nn.Sequential(nn.Linear(2, 2), nn.Tanh())",
    ),
    "a device variable": field("return net(y) * torch.ones(2, device=device)", PLACED),
    "an absent gpu": field(
        "return net(y) * torch.ones(2, device='mps')", "y0, net = y0.to('mps'), nn.Linear(2, 2).to('mps')"
    ),
    "cuda by name": field(
        "return net(y) * torch.ones(2, device='cuda')", "y0, net = y0.cuda(), nn.Linear(2, 2).cuda()"
    ),
    "a default device": "with torch.device('mps'):\n    y0, k = torch.ones(2), torch.ones(2, requires_grad=True)",
    "everything on the cpu": field("return net(y)", "y0, net = y0.to('cpu'), nn.Linear(2, 2, device='cpu')"),
    "a buffer": MODULE.format("self.register_buffer('c', torch.ones(2))", "self.layer(y) * self.c.to(y.device)"),
    "a frozen layer": MODULE.format("self.layer.requires_grad_(False)", "self.layer(y)"),
    "layers in evaluation mode": field(
        "return net(y)", "net = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout()).eval()"
    ),
    "one part of a model": field("return model[0](y)", "model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))"),
    "a lazy layer": field("return net(y)", "net = nn.LazyLinear(2)"),
    "in-place work": field("slope = y.clone()\nslope[:, 0] = -y[:, 1]\nreturn slope.mul_(k)"),
    "autograd in f": field("return -torch.autograd.grad((k * y * y).sum(), y, create_graph=True)[0]"),
    "a loss in float64 on the host": "def loss(ys):\n    return ys.cpu().double().square().sum()",
    "a structured state": "y0 = {'a': y0, 'b': y0 * 1j}\nf = lambda t, y: {'a': -k * y['a'], 'b': -y['b']}",
    "rows with their own steps": "options = {'per_sample': True, 'adjoint': oa.Backsolve(checkpoints=2)}",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setattr(trial, "_MOST_REPEATS", 1)

    def write(code):
        (tmp_path / "problem.py").write_text(HEAD + code)
        return str(tmp_path / "problem.py")

    return write


def marks(code):
    lines = enumerate((HEAD + code).splitlines(), start=1)
    return sorted((kind, number) for number, line in lines for kind in re.findall(r"# ! (\w+)", line))


def found(report):
    assert all(x.file.endswith("problem.py") and x.fix and x.count for x in report.findings)
    return sorted((x.kind, x.line) for x in report.findings)


@pytest.mark.parametrize("code", PLANTED.values(), ids=PLANTED)
def test_a_planted_problem_is_found_once_at_its_line(write, code):
    report = audit_problem_file(write(code), "mps", "odeadjoint")
    assert found(report) == marks(code)
    errors = {"float64", "missing_kernel", "mixed_devices", "cpu_tensor", "failure"}
    assert report.ok == (not errors & dict(marks(code)).keys())
    assert [row.works for row in report.adjoints] == [report.ok] * 4


@pytest.mark.slow
@pytest.mark.parametrize("code", SOUND.values(), ids=SOUND)
def test_a_sound_problem_has_no_findings_and_accurate_gradients(write, code):
    report = audit_problem_file(write(code), "mps", "odeadjoint")
    assert report.findings == []
    assert all(row.works and row.gradient_error < 1e-4 for row in report.adjoints)


@pytest.mark.parametrize(
    ("name", "phase"),
    [("float64 state", "setup"), ("float64 on the way", "forward"), ("float64 in backward only", "backward")],
)
def test_the_phase_is_the_one_that_met_it_first(write, name, phase):
    assert [x.phase for x in audit_problem_file(write(PLANTED[name]), "mps", "odeadjoint").findings] == [phase]


def test_a_derivative_formula_is_blamed_on_the_line_of_its_operator(write):
    """Only the backward pass widens the Python number: both factors have no dimensions there."""
    code = "y0 = torch.tensor(1j)\n" + field("rate = k * k\nreturn 1j * rate * y  # ! float64")
    report = audit_problem_file(write(code), "mps", "odeadjoint")
    assert (found(report), report.findings[0].phase) == (marks(code), "backward")


def test_the_count_is_that_of_one_pass(write):
    report = audit_problem_file(write(PLANTED["item"]), "mps", "odeadjoint")
    assert report.findings[0].count == report.adjoints[0].f_evals


@pytest.mark.parametrize(
    ("name", "on_cuda", "on_cpu"),
    [
        ("float64 state", [], []),
        ("missing kernel", [], []),
        ("factory in f", ["cpu_tensor"], []),
        ("item", ["sync"], []),
        ("float64 constant", ["failure", "promotion"], ["failure", "promotion"]),
    ],
)
def test_findings_depend_on_the_target(write, name, on_cuda, on_cpu):
    for target, kinds in (("cuda", on_cuda), ("cpu", on_cpu)):
        assert [x.kind for x in audit_problem_file(write(PLANTED[name]), target, "odeadjoint").findings] == kinds


@pytest.mark.parametrize(
    ("code", "engine", "reason"),
    [
        ("", "fused", "fuses"),
        (field("return -y.sort().values"), "graph", "replayed"),
        (PLANTED["branch"], "eager", "reads the value"),
        (PLANTED["counter"], "fused", "fuses"),
        (PLANTED["log"], "eager", "`log`"),
        (PLANTED["download"], "eager", "another device"),
        ("options = {'adjoint': 'direct'}", "eager", "direct"),
        pytest.param(
            field("return torch.func.jacfwd(lambda x: k * x.sum(0))(y)[0]"),
            "fused",
            "fuses",
            marks=pytest.mark.slow,
        ),
    ],
    ids=["plain", "no rule", "branch", "counter", "log", "download", "direct", "forward mode"],
)
def test_the_engine_for_cuda_is_forecast_without_one(write, code, engine, reason):
    report = audit_problem_file(write(code), "cuda", "odeadjoint")
    assert report.engine == engine and reason in report.engine_reason


@pytest.mark.slow
def test_torchdiffeq_leaks_float64_until_it_is_given_a_dtype(write):
    report = audit_problem_file(write(""), "mps", "torchdiffeq")
    (error,) = [x for x in report.findings if x.severity == "error"]
    assert error.kind == "float64" and "torchdiffeq" in error.file and "dtype" in error.fix
    assert [(row.adjoint, row.works) for row in report.adjoints] == [("odeint", False), ("odeint_adjoint", False)]
    assert audit_problem_file(write("options = {'options': {'dtype': torch.float32}}"), "mps", "torchdiffeq").ok


def test_torchdiffeq_loses_the_gradient_of_what_a_module_does_not_own(write):
    report = audit_problem_file(write(MODULE.format("", "k * self.layer(y)")), "cpu", "torchdiffeq")
    assert {"accuracy", "no_gradient"} <= {x.kind for x in report.findings} and "Use odeint:" in report.recommendation


TRAINING = """
net, y0 = nn.Linear(2, 2){move}, y0{move}
optimizer = torch.optim.Adam(net.parameters())
for step in range(2):
    loss = {solve}.square().mean()
    loss.backward()
    optimizer.step()
    print(loss.item())
"""
SCRIPTS = {
    "sound": TRAINING.format(move="", solve="oa.solve(lambda t, y: net(y), y0, t).ys"),
    "sound on a gpu": TRAINING.format(move=".to('mps')", solve="oa.solve(lambda t, y: net(y), y0, t).ys")
    + "exact = torch.linalg.eig(net.weight.detach().cpu().double())[1].real\n"
    + "oa.solve(lambda t, y: y @ exact, exact, t)",
    "torchdiffeq": "from torchdiffeq import odeint\ny0 = y0.to('mps')\n"
    + "odeint(f, y0, y0.new_tensor(t), rtol=1e-3)  # ! float64 # ! promotion # ! sync",
    "a waiting field": field("return -y * t.item()  # ! sync") + "oa.solve(f, y0, t)",
    "data prepared in float64": "x = torch.from_numpy(np.arange(3.0))\noa.solve(f, (x - x.mean()).float(), t)",
    "numpy without cpu": "oa.solve(lambda t, y: -y, y0.to('mps'), t).ys.numpy()  # ! mixed_devices",
    "exception": "oa.solve(f, y0, t)\n1 / 0  # ! failure",
    "late import": field("return -y * t.item()  # ! sync") + "oa.solve(f, y0, t)\nimport absent  # ! failure",
    "exit status": "oa.solve(f, y0, t)\nraise SystemExit(3)  # ! failure",
    "clean exit": "oa.solve(f, y0, t)\nraise SystemExit(0)",
    "under a main guard": "if __name__ == '__main__':\n    oa.solve(f, y0, t)",
    "a field without operators": "oa.solve(lambda t, y: y, y0, t)",
    "a layer": "oa.NeuralODE(f, t)(y0)",
    "the function": "oa.ODEFunction.apply(f, y0, t)",
    "the drop-in": "oa.odeint_adjoint(f, y0, torch.tensor(t), rtol=1e-3, adjoint_params=[k])",
    "an sde": "from types import SimpleNamespace\n"
    + "sde = SimpleNamespace(f=f, g=f, sde_type='ito', noise_type='diagonal')\n"
    + "oa.sdeint(sde, y0, t, method='euler', dt=0.05)",
}
WITHOUT_A_SOLVE = {
    "only definitions": "",
    "float64": "x = torch.ones(2).double()  # ! float64\nx.sin().float().sum().item()",
    "left behind": "x = torch.ones(2, device='mps')\nx + y0[0]  # ! mixed_devices",
    "loaded onto a gpu": "import io\nfile = io.BytesIO()\ntorch.save(y0, file)\nfile.seek(0)\n"
    + "torch.load(file, map_location='mps') + y0.to('mps')",
    "exception": "1 / 0  # ! failure\noa.solve(f, y0, t)",
    "import after a finding": "y0.double().sin()  # ! float64\nimport absent  # ! failure",
    "exit status": "raise SystemExit(3)  # ! failure",
    "clean exit": "raise SystemExit(0)\noa.solve(f, y0, t)",
    "a layer that is never called": "oa.NeuralODE(f, torch.tensor(t))",
    "another function of a solver's library": "import torchcde\ntorchcde.CubicSpline(torch.ones(1, 3, 8))",
    "a function of the script's own": "def solve():\n    return f(0, y0)\nsolve()",
}


@pytest.mark.parametrize("code", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_is_audited_as_it_is(write, code):
    assert found(audit_script(write(code), [], "mps")) == marks(code)


@pytest.mark.parametrize("code", WITHOUT_A_SOLVE.values(), ids=WITHOUT_A_SOLVE)
def test_a_script_without_a_solve_is_told_so_and_keeps_its_findings(write, code):
    report = audit_script(write(code), [], "mps")
    others = [(x.kind, x.line) for x in report.findings if x.kind != "no_solve"]
    assert sorted(others) == marks(code) and len(report.findings) == len(others) + 1
    assert not report.ok and "no solve" in report.recommendation
