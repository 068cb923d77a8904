import copy
import io
import math
import pickle
import subprocess
import sys

import pytest
import torch
from support.helpers import Decay, Network, assert_near, decay
from torch import nn

import odeadjoint as oa


def test_gradient_returns_everything_and_touches_nothing(eager, adjoint):
    class Forced(Decay):
        def forward(self, t, y, force, label):
            return {"x": super().forward(t, y["x"]) + force}

    f, y0, force = Forced().to(eager.device), {"x": eager.leaf(1.0)}, eager.tensor(0.0)
    f.unused = nn.Parameter(eager.tensor([1.0]))
    with torch.no_grad():
        g = oa.gradient(lambda ys: ys["x"][-1], f, y0, eager.leaf([0, 1]), args=(force, "a"), adjoint=adjoint)
    assert_near(g.loss, 1 / math.e)
    assert_near(g.y0["x"], 1 / math.e)
    assert_near(g.params["k"], -1 / math.e)
    assert_near(g.params["unused"], [0.0])
    assert_near(g.args[0], 1 - 1 / math.e)
    assert_near(g.t, [1 / math.e, -1 / math.e])
    assert (set(g.params), g.args[1], g.solution.success) == ({"k", "unused"}, None, True)
    assert (f.k.grad, y0["x"].grad, force.requires_grad) == (None, None, False)


def test_gradient_names_what_a_closure_uses():
    model, scale = Network(), torch.ones((), requires_grad=True)
    g = oa.gradient(torch.sum, lambda t, y: scale * model(t, y), torch.ones(1, 3), [0, 0.1])
    assert set(g.params) == {"scale", *(f"model.{name}" for name, _ in model.named_parameters())}
    assert "net.0.weight" in oa.gradient(torch.sum, model, torch.ones(1, 3), [0, 0.1]).params


@pytest.mark.parametrize(
    ("loss", "error", "message"),
    [
        (lambda ys: ys, TypeError, r"shape \(2, 1\)"),
        (lambda ys: 1.0, TypeError, "float"),
        (lambda ys: ys.detach().sum(), ValueError, "detach"),
    ],
)
def test_gradient_refuses_a_bad_loss(loss, error, message):
    with pytest.raises(error, match=message):
        oa.gradient(loss, decay, torch.ones(1), [0, 1])


def test_the_function(rig):
    k, c, y0 = rig.leaf(1.0), rig.leaf(0.5), rig.leaf(1.0)
    ys = oa.ODEFunction.apply(lambda t, y, k: -k * c * y, y0, [0, 2], {"rtol": 1e-6, "engine": rig.engine}, k)
    ys[-1].backward()
    assert issubclass(oa.ODEFunction, torch.autograd.Function)
    assert_near(torch.stack([y0.grad, k.grad, c.grad]), [1 / math.e, -1 / math.e, -2 / math.e], 1e-5)
    with pytest.raises(TypeError, match="options must be a dict"):
        oa.ODEFunction.apply(decay, y0, [0, 1], k)


def test_the_layer_learns(rig):
    layer = oa.NeuralODE(Decay(), engine=rig.engine).to(rig.device)
    optimizer = torch.optim.SGD(layer.parameters(), lr=1.0)
    for _ in range(25):
        optimizer.zero_grad()
        (layer(rig.tensor(1.0)) - 0.5).square().backward()
        optimizer.step()
    assert_near(layer.f.k, math.log(2), 1e-4)


def forced(t, y, force, scale=1.0):
    return (scale * force + 0 * y[0],)


def test_the_layer_owns_its_times_and_arguments():
    layer = oa.NeuralODE(forced, t=nn.Parameter(torch.tensor([0.0, 1.0, 2.0])), args=(nn.Parameter(torch.tensor(3.0)),))
    (final,) = layer.double()((torch.zeros((), dtype=torch.float64),), 2.0)
    final.backward()
    assert list(layer.state_dict()) == ["t", "args_0"]
    assert_near(torch.stack([final, layer.args_0.grad, layer.t.grad[-1]]), [12.0, 4.0, 6.0])


def test_the_layer_can_be_saved_and_copied():
    layer, y0, file = (
        oa.NeuralODE(Network(), adjoint=oa.Backsolve(checkpoints=4), engine="eager"),
        torch.ones(2, 3),
        io.BytesIO(),
    )
    expected = layer(y0)
    assert list(layer.state_dict()) == [f"f.net.{index}.{kind}" for index in (0, 2) for kind in ("weight", "bias")]
    torch.save(layer.state_dict(), file)
    loaded = oa.NeuralODE(Network(), engine="eager")
    loaded.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for other in (loaded, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(other(y0), expected)


def test_the_layer_refuses_a_misspelt_option_at_once():
    with pytest.raises(TypeError, match="rtoll"):
        oa.NeuralODE(decay, rtoll=1e-3)


def test_the_progress_bar(capsys):
    oa.solve(decay, torch.ones(2), [3, 1], per_sample=True, progress=True)
    assert "100%" in capsys.readouterr().err
    oa.solve(decay, torch.ones(2), [3, 1])
    assert capsys.readouterr() == ("", "")


def test_import_loads_nothing_but_torch_and_numpy():
    script = """
import sys, numpy, torch
before = set(sys.modules)
import odeadjoint
print(*sorted({name.split(".")[0] for name in set(sys.modules) - before} - sys.stdlib_module_names - {"numpy"}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["odeadjoint"]
