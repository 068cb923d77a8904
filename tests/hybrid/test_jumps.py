"""Jumps of the state at given times. Expected values are closed forms of exponential decay, in float64."""

import copy
import math

import numpy as np
import pytest
import torch
from hybrid.closed_forms import OUTPUTS, decay_with_jumps, wide
from support.helpers import as_vector, assert_near

import odeadjoint as oa

NAN = math.nan


def assert_same_gradients(ys, inputs, truth, true_inputs):
    assert_near(ys, truth)
    found, expected = (torch.autograd.grad(x.square().sum(), z) for x, z in ((ys, inputs), (truth, true_inputs)))
    for a, b in zip(found, expected, strict=True):
        assert_near(a, b)


def check_doses(rig, values, outputs=OUTPUTS, **options):
    (y0, k, doses, times), truth = [rig.leaf(x) for x in values], [wide(x) for x in values]
    solution = rig.solve(lambda t, y: -k * y, y0, outputs, jumps=oa.Jumps(times, add=doses), **options)
    expected = decay_with_jumps(truth[0], truth[1], truth[3], lambda i, t, y: y + truth[2][i], outputs)
    assert_same_gradients(solution.ys, [y0, k, doses, times], expected, truth)
    return solution


DOSES = ([1.0, 2.0], 0.8, [[0.5, 0.1], [-0.3, 1.0]], [0.6, 1.3])


def test_doses_with_every_adjoint(rig, adjoint):
    if adjoint == "direct" and rig.engine != "eager":
        pytest.skip("only the eager engine serves it")
    check_doses(rig, DOSES, adjoint=adjoint)


@pytest.mark.parametrize(
    "times",
    [[0.0, 2.0], [0.6, 0.6], [-1.0, 0.9], [NAN, 0.2], [1.0, 5.0]],
    ids=["at both ends", "together", "before the start", "missing", "after the end"],
)
def test_times_at_the_edges(rig, times):
    check_doses(rig, (*DOSES[:3], times))


def test_a_state_at_rest_until_its_first_dose(rig):
    check_doses(rig, ([0.0, 0.0], *DOSES[1:]))


def test_backward_in_time(rig):
    check_doses(rig, (*DOSES[:3], [1.3, 0.6]), outputs=[2, 1.3, 0.7, 0])


def test_an_empty_interval_takes_its_jump(rig):
    ys = rig.solve(lambda t, y: -y, rig.tensor([1.0]), [1, 1], jumps=oa.Jumps([1], add=[2.0])).ys
    assert ys.tolist() == [[3.0], [3.0]]


def test_outputs_at_late_jumps_are_the_states_after_them(rig):
    times = [1e6 + 0.1, 1e6 + 0.3, 1e6 + 0.7]
    ys = rig.solve(lambda t, y: 0 * y, rig.tensor([0.0]), times, jumps=oa.Jumps(times, add=[1.0, 2.0, 4.0])).ys
    assert ys.flatten().tolist() == [1, 3, 7]


@pytest.mark.parametrize(
    "options",
    [
        {"method": "rk4", "dt": 0.05},
        {"method": "dopri8"},
        {"stops": [0.6, 1.0]},
        {"method": "kvaerno5"},
    ],
    ids=lambda x: "-".join(map(str, x.values())),
)
def test_other_ways_to_step(rig, options):
    check_doses(rig, DOSES, **options)


@pytest.mark.parametrize("per_sample", [False, True])
def test_an_update_gets_the_number_the_time_and_args(rig, per_sample):
    values = [[1.0, 2.0], [0.5, 0.0], [3.0, -1.0]], 0.8, np.linspace(-1, 1, 12).reshape(2, 3, 2), [0.6, 1.3], 1.5
    (y0, k, table, times, gain), truth = inputs = [rig.leaf(x) for x in values], [wide(x) for x in values]

    def update(i, t, y, gain):
        return torch.tanh(gain * y) * k * (t[:, None] if per_sample else t) + table[i]

    jumps = oa.Jumps(times, update=update)
    ys = rig.solve(lambda t, y, gain: -k * y, y0, OUTPUTS, args=(gain,), jumps=jumps, per_sample=per_sample).ys
    expected = decay_with_jumps(
        *truth[:2], truth[3], lambda i, t, y: torch.tanh(truth[4] * y) * truth[1] * t + truth[2][i]
    )
    assert_same_gradients(ys, inputs[0], expected, truth)


def test_rows_have_their_own_times_and_numbers_of_jumps(rig):
    times = [[0.0, NAN, 0.3, NAN], [0.6, 0.1, NAN, NAN], [1.5, 2.0, 0.35, NAN]]
    doses = np.where(np.isnan(times), NAN, np.arange(1.0, 13.0).reshape(3, 4))
    values = [1.0, 2.0, 0.0, 1.0], [0.8, 2.0, 0.1, 1.0], doses, times
    (y0, k, doses, times), truth = inputs = [rig.leaf(x) for x in values], [wide(x) for x in values]
    ys = rig.solve(lambda t, y: -k * y, y0, OUTPUTS, jumps=oa.Jumps(times, add=doses), per_sample=True).ys
    rows = [
        decay_with_jumps(truth[0][b], truth[1][b], truth[3][:, b], lambda i, t, y, b=b: y + truth[2][i, b])
        for b in range(4)
    ]
    assert_same_gradients(ys, inputs[0], torch.stack(rows, dim=1), truth)


def test_a_nested_state_with_a_part_that_does_not_jump(rig):
    y0, dose = {"gut": rig.tensor([0.0, 0.0]), "blood": rig.tensor([0.0, 0.0])}, rig.leaf([2.0])

    def f(t, y):
        return {"gut": -y["gut"], "blood": y["gut"]}

    ys = rig.solve(f, y0, [0, 1, 3], jumps=oa.Jumps([1], add={"gut": dose, "blood": None})).ys
    assert ys["gut"][1].tolist() == [2, 2] and ys["blood"][1].tolist() == [0, 0]
    assert_near(torch.autograd.grad(ys["blood"][-1].sum(), dose)[0], [2 - 2 * math.exp(-2)])


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("kind", [torch.nn.GRUCell, torch.nn.LSTMCell])
def test_a_recurrent_cell_agrees_with_chained_steps(rig, kind, per_sample):
    def update(cell, x, y):
        return cell(x, y) if kind is torch.nn.GRUCell else torch.cat(cell(x, y.chunk(2, dim=1)), dim=1)

    rig.require_real_device("it has no cells")
    cell, data, times = kind(3, 4), torch.randn(5, 6, 3), [0.0, 0.3, 0.35, 1.0, 2.0]
    twin, y0 = copy.deepcopy(cell).double(), torch.zeros(6, 4 if kind is torch.nn.GRUCell else 8)
    expected = decay_with_jumps(y0.double(), wide(1.0), times, lambda i, t, y: update(twin, data[i].double(), y))
    cell, data = cell.to(rig.device), data.to(rig.device)
    jumps = oa.Jumps(times, update=lambda i, t, y: update(cell, data[i], y))
    ys = rig.solve(lambda t, y: -y, y0.to(rig.device), OUTPUTS, jumps=jumps, per_sample=per_sample).ys
    assert_same_gradients(ys, [*cell.parameters()], expected, [*twin.parameters()])


def test_a_dose_that_crosses_a_switch(rig):
    """Above one the state falls at the rate 2, and below at the rate 1."""
    time, dose = rig.leaf([0.25]), rig.leaf([1.5])
    jumps = oa.Jumps(time, add=dose)
    y = rig.solve(lambda t, y: torch.where(y > 1, -2.0, -1.0), rig.tensor(0.5), [0, 1], jumps=jumps).ys[-1]
    assert_near(y, 0.625)
    assert_near(as_vector(torch.autograd.grad(y, [time, dose])), [0.5, 0.5])


def test_second_derivatives(rig):
    inputs, truth = [rig.leaf(x) for x in DOSES], [wide(x) for x in DOSES]
    y0, k, doses, times = inputs
    ys = rig.solve(
        lambda t, y: -k * y, y0, OUTPUTS, jumps=oa.Jumps(times, update=lambda i, t, y: y * k * t + doses[i])
    ).ys
    true_ys = decay_with_jumps(truth[0], truth[1], truth[3], lambda i, t, y: y * truth[1] * t + truth[2][i])
    found, expected = (
        torch.autograd.grad(torch.autograd.grad(x.square().sum(), z[3], create_graph=True)[0].sum(), z)
        for x, z in ((ys, inputs), (true_ys, truth))
    )
    assert_near(as_vector(found), as_vector(expected), 1e-3)


def test_transforms(eager):
    eager.require_real_device("it has no transforms")

    def final(doses, times):
        return eager.solve(lambda t, y: -y, y0, [0, 2], jumps=oa.Jumps(times, add=doses)).ys[-1]

    y0, doses, times = eager.tensor(0.0), eager.tensor([[1.0, 2.0], [3.0, 0.0]]), eager.tensor([0.5, 1.0])
    decay = np.exp([-1.5, -1.0])
    assert_near(torch.func.vmap(final, (0, None))(doses, times), doses.cpu().numpy() @ decay)
    for derivative in (torch.func.jacfwd, torch.func.jacrev):
        assert_near(as_vector(derivative(final, (0, 1))(doses[0], times)), [*decay, *(decay * [1, 2])])


@pytest.mark.unfused
def test_dense_output_and_output_times(rig):
    t = rig.leaf([0.0, 1.0, 2.0])
    solution = rig.solve(lambda t, y: -y, rig.tensor(1.0), t, jumps=oa.Jumps([1.0], add=[1.0]), dense=True)
    after = 1 + math.exp(-1)
    assert_near(solution([1.0, 0.5, 1.5]), [after, math.exp(-0.5), after * math.exp(-0.5)])
    assert_near(torch.autograd.grad(solution.ys[1], t)[0], [math.exp(-1), -after, 0])


def test_each_solve_of_a_training_loop_reads_its_own_jumps(auto):
    k = auto.leaf(0.8)
    for step in range(8):
        times, doses = [0.125 * step, 1.3], auto.tensor([[step, 1.0], [2.0, 3.0]])
        solution = auto.solve(lambda t, y: -k * y, auto.tensor([1.0, 2.0]), OUTPUTS, jumps=oa.Jumps(times, add=doses))
        truth = wide(0.8)
        expected = decay_with_jumps(wide([1.0, 2.0]), truth, times, lambda i, t, y, doses=doses: y + doses[i].cpu())
        assert_same_gradients(solution.ys, [k], expected, [truth])
    assert solution.stats.engine == "fused"


def test_a_prepared_plan_reads_the_times_and_amounts_at_each_call(compiled):
    times, doses, y0 = compiled.leaf([0.5]), compiled.leaf([1.0]), compiled.tensor([0.0])
    plan = oa.prepare(lambda t, y: -y, y0, [0, 2], jumps=oa.Jumps(times, add=doses), engine=compiled.engine)
    for time, dose, end in [(0.5, 1.0, 2), (1.5, 3.0, 2), (1.5, 3.0, 4), (1.0, 2.0, 2)]:
        with torch.no_grad():
            times.fill_(time), doses.fill_(dose)
        y, decay = plan(y0, [0, end]).ys[-1, 0], math.exp(time - end)
        assert_near(as_vector([y, *torch.autograd.grad(y, [times, doses])]), [dose * decay, dose * decay, decay])


@pytest.mark.parametrize(
    ("jumps", "error", "message"),
    [
        (lambda: oa.Jumps([1.0, NAN, 0.5], add=[1.0] * 3), ValueError, r"sorted.*times\[2\] = 0.5 follows 1"),
        (lambda: oa.Jumps([0.5, 1.0], add=[1.0] * 3), ValueError, r"shape \(3,\).*each of the 2 jumps"),
        (lambda: oa.Jumps([0.5], add=[[1.0] * 3]), ValueError, r"broadcasts to the shape \(2,\)"),
        (lambda: oa.Jumps([[0.5, 1.0]], add=[1.0]), ValueError, "per_sample=True"),
        (lambda: oa.Jumps([0.5], update=lambda k, t, y: y[:1]), ValueError, r"update returned shape \(1,\)"),
        (lambda: oa.Jumps([0.5], add=[NAN]), oa.NotFinite, "after the jump or the reset at t=0.5"),
        (lambda: oa.Jumps([0.5]), TypeError, "either add"),
        (lambda: [0.5], TypeError, "must be a Jumps"),
    ],
)
def test_bad_jumps_are_named(rig, jumps, error, message):
    with pytest.raises(error, match=message):
        rig.solve(lambda t, y: -y, rig.tensor([1.0, 2.0]), [0, 2], jumps=jumps())


def test_amounts_for_each_row_do_not_broadcast_along_a_square_state():
    jumps = oa.Jumps([[0.5, 1.0]], add=[[1.0, 2.0]])
    with pytest.raises(ValueError, match="as the times do"):
        oa.solve(lambda t, y: -y, torch.ones(2, 2), [0, 2], jumps=jumps, per_sample=True)


def test_doses_are_not_taken_for_fast_transitions_whose_phase_can_shift(rig):
    rate, dose, times = rig.leaf(5.0), rig.leaf(1.0), [0.1, 0.3, 0.8]
    jumps = oa.Jumps(times, add=dose.expand(3, 1))
    end = rig.solve(lambda t, y: -rate * y, rig.tensor([0.0]), [0, 1], jumps=jumps, method="kvaerno5").ys[1, 0]
    elapsed = 1 - np.array(times)
    expected = [-(elapsed * np.exp(-5 * elapsed)).sum(), np.exp(-5 * elapsed).sum()]
    assert_near(as_vector(torch.autograd.grad(end, [rate, dose])), expected)
