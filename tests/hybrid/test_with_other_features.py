"""Jumps and signals in `gradient`, layers, the audit, plans and PyTorch's compilers."""

import math

import pytest
import torch
from support.helpers import as_vector, assert_near

import odeadjoint as oa

DECAY = math.exp(-1.5)


def dosed():
    """Twice the state and a dose at t=0.5, from `y0` = 1 until t=2."""
    times, dose = torch.tensor([0.5], requires_grad=True), torch.tensor(3.0, requires_grad=True)
    return times, dose, oa.Jumps(times, update=lambda k, t, y: 2 * y + dose)


def test_gradient_names_what_the_jumps_use():
    found = oa.gradient(lambda ys: ys[-1], lambda t, y: -y, torch.tensor(1.0), [0, 2], jumps=dosed()[2]).params
    assert found.keys() == {"dose", "jumps.times"}
    assert_near(as_vector([found["dose"], found["jumps.times"]]), [DECAY, 3 * DECAY])


def test_a_layer_registers_the_parameters_of_its_jumps():
    jumps = oa.Jumps([0.5], add=torch.nn.Parameter(torch.tensor([3.0])))
    layer = oa.NeuralODE(lambda t, y: -y, (0, 2), jumps=jumps).double()
    layer(torch.zeros((), dtype=torch.float64)).backward()
    assert_near(dict(layer.named_parameters())["jump_add"].grad, [DECAY])


def test_the_audit_solves_with_the_jumps():
    report = oa.audit(lambda t, y: -y, torch.ones(2), [0, 2], jumps=dosed()[2])
    assert not report.findings and all(x.gradient_error < 1e-4 for x in report.adjoints)


def test_a_plan_refuses_a_signal_whose_data_were_written_to():
    u, y0 = oa.Signal([0, 1], values := torch.ones(2)), torch.zeros(1)
    plan = oa.prepare(lambda t, y: u(t) + 0 * y, y0, [0, 1])
    values.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        plan(y0, [0, 1])


def test_a_plan_warns_if_a_number_that_its_update_reads_changes():
    size, y0 = [1.0], torch.zeros(1)
    plan = oa.prepare(lambda t, y: -y, y0, [0, 2], jumps=oa.Jumps([0.5], update=lambda k, t, y: y + size[0]))
    size[0] = 2.0
    with pytest.warns(UserWarning, match="`size.0` has changed"):
        plan(y0, [0, 2])


@pytest.mark.slow
def test_a_plan_with_jumps_compiles_as_one_graph():
    (times, dose, jumps), y0 = dosed(), torch.ones(1)
    plan = oa.prepare(lambda t, y: -y, y0, [0, 2], jumps=jumps)
    y = torch.compile(lambda y0: plan(y0, [0, 2]).ys[-1, 0], fullgraph=True, backend="aot_eager")(y0)
    assert_near(as_vector(torch.autograd.grad(y, [dose, times])), [DECAY, 3 * DECAY])


class Model(torch.nn.Module):
    def __init__(self, f, **options):
        super().__init__()
        self.f, self.options = f, options

    def forward(self, y0):
        return oa.solve(self.f, y0, [0, 2], **self.options).ys[-1]


@pytest.mark.slow
def test_an_export_refuses_jumps():
    with pytest.raises(NotImplementedError, match="it has jumps"):
        torch.export.export(Model(lambda t, y: -y, jumps=oa.Jumps([0.5], add=[1.0])), (torch.ones(2),))


@pytest.mark.slow
def test_an_export_reads_a_signal_once_its_knots_are_given_as_stops():
    u = oa.Signal([0, 0.5, 2], torch.tensor([1.0, 3.0, 0.0]), "previous")
    with pytest.raises(NotImplementedError, match="switches=False"):
        torch.export.export(Model(lambda t, y: u(t) + 0 * y), (torch.ones(2),))
    program = torch.export.export(Model(lambda t, y: u(t) + 0 * y, switches=False, stops=[0.5]), (torch.ones(2),))
    assert_near(program.module()(torch.zeros(2)), [5, 5])
