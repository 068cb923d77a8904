"""A prepared solve takes new tensors, and reads its Python once."""

import copy
import math
import pickle
import time
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from support.helpers import CountingDecay, Decay, assert_near, check_decay, decay

import odeadjoint as oa

throws = pytest.mark.parametrize("throw", [True, False])


def prepare(rig, *args, **options):
    return oa.prepare(*args, engine=rig.engine, **options)


@throws
def test_a_plan_takes_new_states_times_and_weights(rig, throw):
    f = Decay().to(rig.device)
    plan = prepare(rig, f, rig.tensor([0.0, 0.0]), [0, 1], throw=throw)
    for t, k in [
        ([0, 1], 1.0),
        ([0, 0, 0.3, 0.31, 2, 2], 0.5),
        ([3, 2.5, 2], 0.7),
        ([1000, 1000.5, 1001], 2.0),
        ([4], 1.0),
    ]:
        with torch.no_grad():
            f.k.fill_(k)
        for times in (t, rig.tensor(t)):
            solution = plan(y0 := rig.leaf(torch.rand(2) + 0.5), times)
            check_decay(solution, y0, t, f.k)
            assert solution.success is True and solution.status is oa.Status.SUCCESS
            assert solution.stats.engine == rig.engine
            assert_near(solution.ts, t)


@throws
def test_many_calls_may_be_outstanding_each_with_its_own_arguments(rig, throw):
    example = rig.leaf(1.0)
    plan = prepare(
        rig,
        lambda t, y, k, extra: -k * extra["scale"] * y,
        rig.leaf([1.0]),
        [0, 1],
        throw=throw,
        args=(example, {"scale": 1.0}),
    )
    calls = [(rig.leaf([1.0 + i]), [0, 0.5, 1 + i], rig.leaf(0.2 + i / 3)) for i in range(4)]
    solutions = [plan(y0, t, k, {"scale": 1.0}) for y0, t, k in calls]
    for solution, call in zip(solutions, calls, strict=True):
        check_decay(solution, *call)
    assert_near(plan(rig.tensor([1.0]), [0, 1], example, {"scale": 2.0}).ys[-1], [math.exp(-2)])
    assert example.grad is None


@throws
def test_an_example_argument_is_not_confused_with_a_tensor_that_f_holds(rig, throw):
    k, y0 = rig.leaf(0.5), rig.tensor([1.0])
    plan = prepare(rig, lambda t, y, a, b: -(k + a + b) * y, y0, [0, 1], args=(k, k), throw=throw)
    assert_near(plan(y0, [0, 1], rig.leaf(0.25), rig.leaf(1.0)).ys[-1], [math.exp(-1.75)])
    (first,) = torch.autograd.grad(plan(y0, [0, 1], k, k).ys[-1], k, create_graph=throw)
    assert_near(first, -3 * math.exp(-1.5))
    if throw:
        assert_near(torch.autograd.grad(first, k)[0], 9 * math.exp(-1.5))


@throws
def test_other_shapes_and_other_needs_for_gradients_are_compiled_when_they_come(rig, throw):
    f = Decay().to(rig.device).requires_grad_(False)
    with torch.no_grad():
        plan = prepare(rig, f, rig.tensor([1.0]), [0, 1], throw=throw)
    assert not plan(rig.tensor([1.0]), [0, 1]).ys.requires_grad
    f.requires_grad_(True)
    for size in (1, 3, 1):
        check_decay(plan(y0 := rig.leaf([2.0] * size), [0, 1]), y0, [0, 1], f.k)
    with torch.inference_mode():
        assert_near(plan(rig.tensor([1.0]), [0, 1]).ys[-1], [1 / math.e])


@throws
def test_python_is_read_once_and_a_change_to_it_warns_once(rig, throw, recwarn):
    settings, y0 = {"rate": 1.0}, rig.leaf([1.0])
    plan = prepare(rig, lambda t, y: -settings["rate"] * y, y0, [0, 1], throw=throw)
    settings["rate"] = 5.0
    for state in (y0, y0, rig.leaf([1.0, 1.0])):
        (gradient,) = torch.autograd.grad(plan(state, [0, 1]).ys[-1, 0], state)
        assert_near(gradient[0], 1 / math.e)
    assert settings["rate"] == 5.0
    assert ["`settings.rate` has changed" in str(x.message) for x in recwarn] == [True]


@pytest.mark.parametrize(
    "given", [lambda w, k: (w[:, 0], 1.0 * k), lambda w, k: (w[0, :].expand(2), k)], ids=["slice", "held"]
)
def test_nested_gradients_reach_arguments_of_any_layout(rig, given):
    w, k, y0 = rig.leaf([[0.5, 0.5], [0.5, 0.5]]), rig.leaf(0.25), rig.tensor([1.0, 1.0])
    plan = prepare(rig, lambda t, y, a, b: -(a + b + k) * y, y0, [0, 1], args=given(w, k))
    of_w, of_k = torch.autograd.grad(plan(y0, [0, 1], *given(w, k)).ys[-1].sum(), [w, k], create_graph=True)
    assert_near(torch.stack([of_w.sum(), of_k]), [-2 / math.e, -4 / math.e])
    assert_near(torch.autograd.grad(of_k, k)[0], 8 / math.e)


@throws
def test_an_object_in_args_is_read_in_each_call(rig, throw):
    settings, y0 = types.SimpleNamespace(k=rig.leaf(1.0)), rig.leaf([1.0])
    plan = prepare(rig, lambda t, y, x: -x.k * y, y0, [0, 1], args=(settings,), throw=throw)
    for value in (2.0, 0.5):
        settings.k = rig.leaf(value)
        check_decay(solution := plan(y0, [0, 1], settings), y0, [0, 1], settings.k)
    assert rig.engine == "eager" or "args holds a SimpleNamespace" in solution.stats.engine_reason


def test_an_object_in_args_is_not_pinned_although_f_holds_it_too(rig):
    settings, y0 = types.SimpleNamespace(rate=1.0), rig.tensor([1.0])
    plan = prepare(rig, lambda t, y, x: -x.rate * y if settings else y, y0, [0, 1], args=(settings,))
    settings.rate = 2.0
    assert_near(plan(y0, [0, 1], settings).ys[-1], [math.exp(-2)])


def test_a_count_that_comes_to_matter_warns(fused):
    settings, y0 = {"step": 0}, fused.tensor([1.0])
    plan = prepare(fused, lambda t, y: -y * (1 if settings["step"] < 70 else 2), y0, [0, 1])
    with pytest.warns(UserWarning, match="settings.step"):
        for settings["step"] in range(70 + 16):
            plan(y0, [0, 1])


def test_only_changes_that_matter_warn_and_each_does(rig, recwarn):
    f, y0 = Decay().to(rig.device), rig.leaf([1.0])
    f.plan, f.latest, f.scale, f.shift, f.layers = None, None, 1.0, 0.0, torch.nn.Sequential()
    f.plan = prepare(rig, lambda t, y: f.scale * f.layers(f(t, y)) + f.shift, y0, [0, 1])
    for step in range(5):
        f.latest, f.scale = rig.tensor(step), float("1")
        f.train(step % 2 == 0)
        check_decay(f.plan(y0, [0, 1]), y0, [0, 1], f.k)
    assert not recwarn
    f.layers.append(torch.nn.Tanh())
    f.plan(y0, [0, 1])
    for name in ("scale", "shift"):
        setattr(f, name, 2.0)
        f.plan(y0, [0, 1])
    assert [str(x.message).split("`")[1] for x in recwarn] == ["f.layers.layers", "f.scale", "f.shift"]


@throws
def test_options_are_read_once(rig, throw):
    y0, atol, stops = rig.tensor([1.0]), torch.tensor(1e-7), [0.5]
    plan = prepare(rig, decay, y0, [0, 1], atol=atol, stops=stops, throw=throw)
    steps = plan(y0, [0, 1]).stats.steps
    atol.fill_(-1), stops.extend(np.linspace(0, 1, 50))
    assert plan(y0, [0, 1]).stats.steps == steps


def test_threads_see_the_pinned_values_and_leave_the_new_ones():
    settings, y0 = {"rate": 1.0}, torch.ones(1)
    plan = oa.prepare(lambda t, y: time.sleep(1e-4) or -settings["rate"] * y, y0, [0, 1])
    settings["rate"] = 2.0
    with pytest.warns(UserWarning, match="has changed"), ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda _: plan(y0, [0, 1]).ys[-1], range(30)))
    assert_near(torch.cat(found), [1 / math.e] * 30)
    assert settings["rate"] == 2.0


def test_a_copy_of_a_model_whose_plan_has_a_lambda_warns():
    f = Decay()
    f.plan = oa.prepare(lambda t, y: f(t, y), torch.ones(1), [0, 1])
    with pytest.warns(UserWarning, match="original model"):
        copy.deepcopy(f)


def test_an_eager_plan_says_why_and_leaves_f_its_own_variables(eager, recwarn):
    class Limited(CountingDecay):
        def forward(self, t, y):
            assert self.calls < 1000
            return super().forward(t, y)

    f = Limited().to(eager.device)
    plan = oa.prepare(f, eager.tensor([1.0]), [0, 1], per_sample=True)
    for _ in range(2):
        f.calls = 0
        solution = plan(y0 := eager.leaf([1.0]), [0, 1])
        assert f.calls == solution.stats.f_evals
        check_decay(solution, y0, [0, 1], f.k)
    assert solution.stats.engine == "eager" and "`calls`" in solution.stats.engine_reason
    assert not recwarn


@throws
@pytest.mark.parametrize("per_sample", [False, True])
def test_a_compiled_plan_does_not_call_f(compiled, throw, per_sample, monkeypatch):
    f, y0, t = Decay().to(compiled.device), compiled.leaf([1.0, 2.0]), compiled.leaf([0, 1])
    plan = prepare(compiled, f, y0, t.detach(), throw=throw, per_sample=per_sample)
    monkeypatch.setattr(oa.core.flat_function.FlatFunction, "on_leaves", pytest.fail)
    check_decay(plan(y0, [0, 1]), y0, [0, 1], f.k)
    assert_near(torch.autograd.grad(plan(y0, t).ys[-1].sum(), t)[0], [3 / math.e, -3 / math.e])
    with torch.no_grad():
        assert_near(plan(y0, [0, 1]).ys[-1], y0 / math.e)


def test_auto_compiles_at_once(fused):
    stats = oa.prepare(decay, fused.tensor([1.0]), [0, 1], per_sample=True)(fused.tensor([1.0]), [0, 1]).stats
    assert (stats.engine, stats.engine_reason) == ("fused", "the solve was prepared")


@pytest.mark.unfused
@throws
def test_every_adjoint_events_and_dense_output(rig, adjoint, throw):
    if adjoint == "direct" and rig.engine != "eager":
        pytest.skip("only the eager engine serves it")
    f, y0 = Decay().to(rig.device), rig.leaf([1.0])
    check_decay(prepare(rig, f, y0, [0, 1], adjoint=adjoint, throw=throw)(y0, [0, 0.7, 2]), y0, [0, 0.7, 2], f.k)
    solution = prepare(rig, f, y0, [0, 1], adjoint=adjoint, throw=throw, dense=True, event=lambda t, y: y - 0.5)(
        y0, [0, 3]
    )
    assert_near(solution([0.5, 0.1]), np.exp([[-0.5], [-0.1]]))
    assert_near(torch.autograd.grad(solution.event_t, f.k)[0], -math.log(2))


def test_a_tape_grows_for_a_solve_far_longer_than_the_example(rig):
    k, y0 = rig.leaf(1.0), rig.tensor([1.0, 0.0])
    plan = prepare(rig, lambda t, y: k * torch.stack([y[1], -y[0]]), y0, [0, 0.1])
    solution = plan(y0, [0, 40])
    assert solution.stats.steps > 64
    assert_near(torch.autograd.grad(solution.ys[-1, 0], k)[0], -40 * math.sin(40), 1e-3)


def test_a_copy_or_a_pickle_is_a_plan_for_the_copied_model(rig):
    f, y0 = Decay().to(rig.device), rig.leaf([1.0])
    f.plan = prepare(rig, f, y0, [0, 1])
    for twin in [copy.deepcopy(f), *([] if rig.is_mps else [pickle.loads(pickle.dumps(f))])]:
        twin.k.data.fill_(2.0)
        check_decay(twin.plan(y0, [0, 1]), y0, [0, 1], twin.k)


def test_a_plan_works_under_torch_func():
    plan = oa.prepare(decay, torch.ones(2), [0, 1], per_sample=True)
    assert_near(torch.func.grad(lambda y: plan(y, [0, 1]).ys[-1].sum())(torch.ones(2)), [1 / math.e] * 2)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((decay, torch.ones(1), [0, 1]), {"rtoll": 1}, "rtoll"),
        ((lambda y: y, torch.ones(1), [0, 1]), {}, r"f is called as f\(t, y\)"),
        ((lambda t, y: y[:1], torch.ones(2), [0, 1]), {}, "shape"),
        ((decay, torch.ones(1), [0, 2, 1]), {}, "sorted"),
        ((decay, torch.ones(1), [0, 1]), {"rtol": -1}, "rtol"),
    ],
)
def test_bad_input_fails_in_prepare(arguments, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        oa.prepare(*arguments, **options)
