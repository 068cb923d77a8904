"""The per-row schedule's kernels, compared with the eager engine, which calls the field itself."""

import math
import random
import re

import pytest
import torch
from support.helpers import assert_like_eager, slow, sources_built
from support.operators import SPECIAL, every_elementwise_operator
from support.random_fields import MAKERS, RandomField
from torch import nn

import odeadjoint as oa
from odeadjoint.compiler.per_row import source

SEEDS, QUICK_SEEDS = 60, 10


@pytest.mark.parametrize("seed", [*range(QUICK_SEEDS), *map(slow, range(QUICK_SEEDS, SEEDS))])
def test_a_random_field(any_target, seed, request):
    seed += 1000 * ("blocks" in request.node.name)
    # In float32, rounding changes which steps are taken, so there they are fixed.
    chance, dtype = random.Random(seed), torch.float32 if seed % 4 == 2 else torch.float64
    rows, is_adaptive = chance.choice([1, 3, 5, 11]), seed % 2 == 1
    widths = chance.choice([[1], [2], [3, 1], [rows], [2, 2]])
    # At a kink, rounding could decide a step's acceptance or a derivative.
    f = RandomField(seed, rows, widths, lambda x: any_target.leaf(x, dtype), kinks=not is_adaptive)
    y0 = tuple(any_target.leaf(torch.randn(rows, n), dtype) for n in widths)
    options = {"per_sample": chance.random() < 0.5, "stops": chance.choice([None, [0.3]])}
    if is_adaptive:
        options |= {"method": chance.choice(["tsit5", "dopri5", "bosh3"]), "rtol": 1e-6, "atol": 1e-6}
        options["adjoint"] = oa.Checkpoint(refine=False)  # or each engine might split other steps
    else:
        options |= {"method": chance.choice(["euler", "midpoint", "rk4", "heun", "tsit5"]), "dt": 0.26}
        options["switches"] = False
    t = chance.choice([[0, 0.4, 0.4, 0.9], [1.0, 0.1, -0.2]])
    if options["per_sample"] and chance.random() < 0.5:
        t = torch.tensor(t)[:, None] * torch.linspace(0.5, 1, rows)
    # Adaptive steps differ by rounding, and the results by a fraction of the tolerance.
    tolerance = 1e-4 if dtype == torch.float32 else 1e-7 if is_adaptive else 1e-11
    assert_like_eager(f, y0, t, f.parameters, tolerance, **options)


@pytest.mark.parametrize("per_sample", [False, True])
@pytest.mark.parametrize("makers", [MAKERS[n::8] for n in range(8)], ids=lambda x: "-".join(x).replace("make_", ""))
def test_every_kind_of_operator(fused, makers, per_sample):
    f = RandomField(0, 7, [4], lambda x: fused.leaf(x, torch.float64), kinks=True, including=makers)
    y0 = (fused.leaf(torch.randn(7, 4), torch.float64),)
    assert_like_eager(f, y0, [0, 1], f.parameters, method="midpoint", dt=0.26, per_sample=per_sample, switches=False)


@pytest.mark.parametrize("seed", [0, *map(slow, range(1, 6))])
def test_a_random_field_whose_shapes_change(fused, seed):
    """Only its batch size, outputs and stops change, so the kernels are built once."""
    chance, for_any_batch = (
        random.Random(seed),
        [x for x in MAKERS if not re.search("each_row|parameter|table|gather|extrema", x)],
    )
    f = RandomField(seed, 6, [3], lambda x: fused.leaf(x, torch.float64), False, chance.sample(for_any_batch, 3))
    options = {"per_sample": seed % 2 == 1, "rtol": 1e-6, "atol": 1e-6, "adjoint": oa.Checkpoint(refine=False)}
    with sources_built() as sources:
        for rows in [17, 19, 23, 41, 17, 2, 23, 23]:
            y0, t = (fused.leaf(torch.randn(rows, 3), torch.float64),), torch.rand(chance.randint(2, 9)).sort().values
            assert_like_eager(f, y0, t, f.parameters, 1e-7, stops=torch.rand(chance.randint(0, 3)), **options)
    assert len(sources) == 1


def slopes_of(rig, function, points):
    """Evaluate `function` on the columns of `points`, by one Euler step and directly. Seven stands for NaN."""

    def f(t, y):
        columns = y[0].where(y[0] != 7, math.nan).unbind(1)
        found = torch.stack([x.to(t.dtype) for x in function(*columns)], 1)
        return 0 * y[0], found.where(found == found, 7).clamp(-1e38, 1e38)

    zeros = torch.zeros_like(f(points[:, 0], (points,))[1])
    ys = rig.solve(f, (points, zeros), [0, 1], method="euler", dt=1, per_sample=True).ys
    return ys[1][1], f(points[:, 0], (points,))[1]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_every_elementwise_operator(fused, dtype, tolerance):
    special = fused.tensor(SPECIAL, dtype).nan_to_num(7)

    def function(x, y):
        return [v[:, 0] for v in every_elementwise_operator(x[:, None], y[:, None], x.new_ones(())) if v.ndim == 2]

    with torch.no_grad():
        found, expected = slopes_of(fused, function, torch.cartesian_prod(special, special))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.slow
def test_the_vectorised_functions_are_accurate_over_the_whole_range(fused, dtype):
    limits, names = torch.finfo(dtype), ["exp", "expm1", "log", "log1p", "tanh", "erf"]
    sizes = torch.logspace(math.log10(limits.tiny) - 3, 37, 2000, dtype=torch.float64)
    grid = torch.cat([sizes, -sizes, torch.linspace(-90, 90, 4000), torch.linspace(-1, 2, 4000)])
    points = fused.tensor(grid[grid != 7, None], dtype)
    with torch.no_grad():
        found, _ = slopes_of(fused, lambda x: [getattr(torch, name)(x) for name in names], points)
    exact = torch.cat([getattr(torch, name)(points.double()) for name in names], 1).nan_to_num(7).clamp(-1e38, 1e38)
    torch.testing.assert_close(found.double(), exact, rtol=4 * limits.eps, atol=limits.tiny)


def test_the_vectorised_sine_and_cosine_are_accurate(fused):
    points = fused.tensor(torch.cat([torch.linspace(-7.5, 7.5, 3000), torch.logspace(-30, 6, 3000)])[:, None])
    with torch.no_grad():
        found, _ = slopes_of(fused, lambda x: [x.sin(), x.cos()], points)
    exact, eps = torch.cat([points.double().sin(), points.double().cos()], 1), torch.finfo(torch.float32).eps
    assert ((found - exact).abs() <= 4 * eps * points.abs().clamp(max=1).where(exact < 0.5, 1)).all()


def test_operators_round_one_by_one(fused):
    """A fused multiply-add would leave the rounding error of one product, whose root is NaN half of the time."""
    points = fused.tensor(torch.rand(64, 1)).expand(64, 2)
    with torch.no_grad():
        assert not slopes_of(fused, lambda x, y: [(x * x - y * y).sqrt()], points)[0].any()


def test_a_flow_whose_field_takes_a_gradient(any_target):
    net = nn.Sequential(nn.Linear(3, 40), nn.Tanh(), nn.Linear(40, 2)).to(any_target.device, torch.float64)
    probe = any_target.tensor(torch.randn(5, 2), torch.float64)

    def f(t, y):
        with torch.enable_grad():
            z = y[0] if y[0].requires_grad else y[0].detach().requires_grad_()
            velocity = net(torch.cat([z, t * z.new_ones(5, 1)], 1))
            (pulled,) = torch.autograd.grad((velocity * probe).sum(), z, create_graph=True)
        return velocity, -(pulled * probe).sum(1)

    y0 = any_target.leaf(torch.randn(5, 2), torch.float64), any_target.leaf([0] * 5, torch.float64)
    assert_like_eager(f, y0, [0, 1], list(net.parameters()), method="rk4", dt=0.5)


def test_any_operator_may_act_on_parameters_alone(fused):
    rates, matrix = (fused.leaf(torch.randn(shape), torch.float64) for shape in [(2,), (3, 3)])
    groups, narrow = fused.tensor([0, 1, 1, 0], torch.int64), fused.leaf(0.5)

    def f(t, y):
        return narrow * y.sin() @ matrix.softmax(0).cumsum(1) - rates[groups, None].lgamma() * y / rates.sum()

    y0 = fused.leaf(torch.randn(4, 3), torch.float64)
    assert_like_eager(f, y0, [0, 1], [rates, matrix], dt=0.5, per_sample=True)


def test_weights_that_depend_on_a_time_that_rows_share(fused):
    """The layer is as wide as the batch is long."""
    first, change = (fused.leaf(torch.randn(3, 3), torch.float64) for _ in range(2))
    y0 = fused.leaf(torch.randn(3, 3), torch.float64)
    assert_like_eager(lambda t, y: (y @ (first + t.sin() * change)).tanh(), y0, [0, 1], [first, change], dt=0.5)


def test_rows_that_mix_are_one_trajectory_when_steps_are_fixed(fused):
    k, y0 = fused.leaf(0.7, torch.float64), fused.leaf(torch.randn(3, 2), torch.float64)
    assert_like_eager(lambda t, y: k * (y.mean(0) - y), y0, [0, 1], [k], dt=0.5, method="midpoint")


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: -0.5 * grad)


def test_updates_in_place_masks_and_a_linear_backward_of_the_users(fused):
    weight, y0 = (fused.leaf(torch.randn(shape), torch.float64) for shape in [(3, 3), (6, 3)])

    def f(t, y):
        slope = -y
        slope[:, 1:] += (y @ Reversed.apply(weight)).tanh()[:, :-1]
        slope[:, 0] -= y[:, 2] * ((y[:, 0] > 0) * (y[:, 1] < 0.5) + (t > 0.6))
        return slope

    assert_like_eager(f, y0, [0, 1], [weight], dt=0.5, per_sample=True, switches=False)


class Clipped(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.clamp(-1, 1))


@pytest.mark.parametrize(
    ("f", "reason"),
    [
        (lambda t, y: y - y.mean(0), "f mixes rows in mean"),
        (lambda t, y: y / y.norm(), "f mixes rows in sum"),
        (lambda t, y: y.T, "f mixes rows: those of its result"),
        (lambda t, y: y + y.T, "f mixes rows in add"),
        (lambda t, y: y.roll(1, 0), "f mixes rows in roll"),
        (lambda t, y: y.roll(1), "f mixes rows in roll"),
        (lambda t, y: y.flip(0), "f mixes rows in flip"),
        (lambda t, y: y * y[0], "f mixes rows in select"),
        (lambda t, y: torch.cat([y[1:], y[:1]]), "f mixes rows in slice"),
        (lambda t, y: y.reshape(2, 8).flip(1).reshape(4, 4), "f mixes rows in reshape"),
        (lambda t, y: torch.ones_like(y) @ y, "f mixes rows in mm"),
        (lambda t, y: y[[1, 0, 2, 3]], "f mixes rows in index"),
        (lambda t, y: y * t, "f mixes rows in mul"),
        (lambda t, y: y.as_strided((4, 4), (1, 1)), "f mixes rows in as_strided"),
        (lambda t, y: y.cumsum(0), "f mixes rows in cumsum"),
        (lambda t, y: y * y.amax(0), "f mixes rows in amax"),
        (lambda t, y: y.sort(1).values, "f uses sort and the kernels have no rule"),
        (lambda t, y: (y.long() & 1) * y, "f uses bitwise_and on integers"),
        (lambda t, y: y.to(torch.int8) * y, "f uses _to_copy with torch.int8"),
        (lambda t, y: y.double().float(), "f uses _to_copy with torch.float64"),
        (lambda t, y: y if y[0, 0] > 0 else -y, "f reads the value of a tensor"),
        (lambda t, y: Clipped.apply(y), "linear in the gradient: it applies clamp"),
        (lambda t, y: t[:, None] * Clipped.apply(y), "linear in the gradient: it applies clamp"),
        (lambda t, y: y.repeat(1, 4000).sin()[:, :4], "f is too large"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_fused_is_declined_by_name(fused, f, reason):
    with pytest.raises(ValueError, match=f'engine="fused" cannot run this solve: .*{reason}'):
        fused.solve(f, fused.leaf(torch.ones(4, 4)), [0, 1], per_sample=True, switches=False)


@pytest.mark.parametrize("headers", [("cpu.h", "cpu_math.h"), ("cuda.h",)])
def test_float32_source_has_no_double_and_nothing_of_the_users(monkeypatch, headers):
    class Written(Exception):
        pass

    def intercept(program, storage, scheme, dtype, shape, write=source.kernel_source):
        raise Written(write(program, storage, scheme, dtype, shape._replace(headers=headers)))

    class SecretModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.secret_layer = nn.Linear(2, 2)

        def forward(self, t, y):
            return {"secret": nn.functional.gelu(self.secret_layer(y["secret"]), approximate="tanh") * 0.1 + 1e-60}

    monkeypatch.setattr(source, "kernel_source", intercept)
    with pytest.raises(Written) as caught:
        oa.solve(SecretModel(), {"secret": torch.ones(3, 2)}, [0, 1], per_sample=True, engine="fused")
    text = str(caught.value)
    code = re.sub(r"//.*", "", text)
    assert "KERNEL(sweep" in code and "0.044715f" in code and "secret" not in text.lower()
    assert "double" not in text and not re.findall(r"(?<![\w.])(?:\d+\.\d*|\d+(?=e))(?:e[-+]?\d+)?(?![\d.ef])", code)
