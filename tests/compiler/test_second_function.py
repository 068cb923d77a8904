"""A field's second function is the same eagerly, in a trace, with held switches and under plain autograd."""

import pytest
import torch

from odeadjoint.compiler.tracing.field_trace import FieldTrace
from odeadjoint.compiler.tracing.parts import first_and_second
from odeadjoint.compiler.tracing.traced_field import TracedField
from odeadjoint.core.field import EagerField
from odeadjoint.core.frame import Frame
from odeadjoint.core.layout import Layout
from odeadjoint.core.switches.watch import SwitchOptions
from odeadjoint.solvers.held_field import HeldField

T, Y, V = torch.zeros(2, 1), torch.tensor([[1.0, -2.0], [0.5, 3.0]]), torch.tensor([[1.0, 2.0], [3.0, 4.0]])


def make_field(has_switch):
    rate, matrix = torch.tensor(2.0, requires_grad=True), torch.tensor([[1.0, 2.0], [3.0, 5.0]], requires_grad=True)

    def f(t, y):
        return rate * y.sin() + (y > 0) if has_switch else rate * y.sin()

    layout = Layout(Y, per_sample=True)
    return EagerField(f, (), layout, True, None, True, None, SwitchOptions(), lambda t, y: y @ matrix.T), matrix


def traced(field):
    trace = FieldTrace(field, T, Y)
    program, literals = trace.verified_program(T + 1)
    return TracedField(program, [*trace.constants, *literals], trace.parameters, Y.device, trace.has_second)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("has_switch", [False, True])
def test_value_jacobian_and_gradients(is_traced, has_switch):
    eager, matrix = make_field(has_switch)
    with torch.no_grad():
        field = traced(eager) if is_traced else eager.probe_once(T, Y) or eager
        assert eager.watch.slots == 2 * has_switch
        second = (HeldField(field, torch.ones(2, 2)) if has_switch else field).second
        value, activations = second.linearize(T, 2 * Y)
        pulled, (of_rate, of_matrix) = second.vjp(activations, V, True)
        torch.testing.assert_close([value, second(T, Y)], [2 * Y @ matrix.T, Y @ matrix.T])
        torch.testing.assert_close([pulled, of_matrix], [V @ matrix, 2 * V.T @ Y])
        torch.testing.assert_close(second.jacobian(activations, Y), matrix.expand(2, 2, 2))
        torch.testing.assert_close(field(T, Y), 2 * Y.sin() + (Y > 0) * has_switch)
    assert of_rate is None and field.parameters[1] is matrix


def test_plain_autograd():
    field, matrix = make_field(has_switch=False)
    (gradient,) = torch.autograd.grad(Frame(field.under_autograd).second(T, Y), matrix, V)
    torch.testing.assert_close(gradient, V.T @ Y)


def test_neither_function_pays_for_the_other():
    field, _ = make_field(has_switch=False)
    with torch.no_grad():
        parts = first_and_second(FieldTrace(field, T, Y).verified_program(T + 1)[0])
    assert [{op.name for op in x.ops} & {"sin", "mm"} for x in parts] == [{"sin"}, {"mm"}]
