"""Exported solves in onnxruntime."""

import numpy as np
import pytest
import torch
from exported_models import Logistic, logistic, states
from support.helpers import assert_near
from torch.export import Dim

import odeadjoint as oa

pytest.importorskip("onnxscript")
onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow
BATCH = {0: Dim("batch")}


def in_onnxruntime(model, path, *inputs, **options):
    torch.onnx.export(model.eval(), inputs, path / "model.onnx", verbose=False, **options)
    session = onnxruntime.InferenceSession(path / "model.onnx")
    return lambda *given: session.run(
        None, {x.name: y.numpy() for x, y in zip(session.get_inputs(), given, strict=True)}
    )


def test_fixed_steps(tmp_path):
    model = Logistic(lambda self, y0: oa.odeint(self.f, y0, self.t, method="rk4", options={"step_size": 0.05}))
    run, y0 = in_onnxruntime(model, tmp_path, states(4), dynamic_shapes=((BATCH,),)), states(7)
    assert_near(run(y0)[0], logistic(y0, model.t), 1e-6)


def test_adaptive_steps_follow_their_inputs_and_fail_as_nan(tmp_path):
    def solve(self, y0, t):
        solution = oa.solve(self.f, y0, t, per_sample=True, max_steps=100)
        return solution.ys, solution.stats.steps

    run, y0 = in_onnxruntime(model := Logistic(solve), tmp_path, states(4), model.t.clone()), states(4)
    short, long = torch.tensor([0, 0.05, 0.1]), torch.tensor([4.0, 1, -4])
    assert_near(run(y0, short)[0], logistic(y0, short), 2e-5)
    assert_near(run(y0, long)[0], logistic(y0, long), 2e-5)
    assert (run(y0, long)[1] > 3 * run(y0, short)[1]).all()
    assert np.isnan(run(y0, torch.tensor([0, 1, 1e4]))[0]).all()
    y0[0, 0] = torch.nan
    assert np.isnan(run(y0, short)[0]).all(axis=(0, 2)).tolist() == [True, False, False, False]


def test_double_precision_warns(tmp_path):
    model = Logistic(lambda self, y0: oa.solve(self.f, y0, [0, 1], method="euler", dt=0.5).ys).double()
    with pytest.warns(oa.AccuracyWarning, match="float32"):
        in_onnxruntime(model, tmp_path, states(4, dtype=torch.float64))
