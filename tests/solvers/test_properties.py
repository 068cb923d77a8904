"""Random systems against SciPy in float64. Gradients are checked by central differences of its solutions."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from scipy.integrate import solve_ivp

import odeadjoint as oa

# A hundred default tolerances: errors add up over steps and grow with the dynamics.
BOUNDS = {torch.float32: 1e-3, torch.complex64: 1e-3, torch.float64: 1e-6, torch.complex128: 1e-6}
ATOL_OVER_RTOL = 1e-2
FIELDS = {
    "linear": lambda xp, t, y, a, b: y @ a + b,
    "forced": lambda xp, t, y, a, b: y @ a + b * xp.cos(3 * t),
    "saturating": lambda xp, t, y, a, b: xp.sin(abs(y @ a) ** 2 / 8 + t) * b - y / 2,
    "rational": lambda xp, t, y, a, b: y @ a - 2 * y / (1 + abs(y) ** 2) + b,
}
ADJOINTS = [
    "checkpoint",
    "interpolate",
    "backsolve",
    "direct",
    oa.Checkpoint(checkpoints=2),
    oa.Interpolate(checkpoints=2),
    oa.Backsolve(checkpoints=2),
]


@st.composite
def grids(draw):
    """Uneven, with repeats, in either direction, and from either side of zero."""
    gaps = draw(st.lists(st.sampled_from([0.0, 1e-3, 0.1, 0.3]), max_size=3))
    gaps.insert(draw(st.integers(0, len(gaps))), 0.4)
    return draw(st.sampled_from([0.0, -0.5, 2.0])) + draw(st.sampled_from([1, -1])) * np.cumsum([0.0, *gaps])


def scipy_solution(field, times, y0, a, b):
    def slope(t, y):
        return field(np, t, y.reshape(y0.shape), a, b).ravel()

    dense = solve_ivp(slope, times[[0, -1]], y0.ravel(), "DOP853", dense_output=True, rtol=1e-12, atol=1e-13).sol
    return dense(times).T.reshape(-1, *y0.shape)


@settings(
    max_examples=60,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking a failure would take minutes
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    name=st.sampled_from(list(FIELDS)),
    shape=st.lists(st.integers(1, 3), min_size=1, max_size=3),
    dtype=st.sampled_from(list(BOUNDS)),
    times=grids(),
    method=st.sampled_from(["tsit5", "dopri5", "dopri8"]),
    adjoint=st.sampled_from(ADJOINTS),
    per_sample=st.booleans(),
    size=st.sampled_from([1.0, 1e-3, 0.0]),
    seed=st.integers(0, 2**16),
)
@pytest.mark.slow
def test_a_random_system(eager, name, shape, dtype, times, method, adjoint, per_sample, size, seed):
    dtype = (
        {torch.float64: torch.float32, torch.complex128: torch.complex64}.get(dtype, dtype) if eager.is_mps else dtype
    )
    generator, field, width = np.random.default_rng(seed), FIELDS[name], shape[-1]
    per_sample &= len(shape) > 1

    def draw(*shape):
        return generator.normal(size=shape) + (1j * generator.normal(size=shape) if dtype.is_complex else 0)

    inputs = [size * draw(*shape), draw(width, width) / width**0.5, size * draw(width)]
    leaves, weights = [eager.leaf(x, dtype) for x in inputs], draw(len(times), *shape)

    def f(t, y):
        return field(torch, t.view(-1, *[1] * (y.ndim - 1)), y, *leaves[1:])

    ys = eager.solve(f, leaves[0], times, method=method, adjoint=adjoint, per_sample=per_sample).ys
    gradients = torch.autograd.grad((ys * eager.tensor(weights, dtype)).real.sum(), leaves)

    expected = scipy_solution(field, times, *inputs)
    assert np.abs(ys.numpy(force=True) - expected).max() <= BOUNDS[dtype] * (np.abs(expected).max() + ATOL_OVER_RTOL)
    for index, gradient in enumerate(x.numpy(force=True) for x in gradients):
        nudge = draw(*gradient.shape)
        ends = [[x + step * nudge if i == index else x for i, x in enumerate(inputs)] for step in (1e-5, -1e-5)]
        up, down = ((scipy_solution(field, times, *end) * weights).real.sum() for end in ends)
        scale = max(np.linalg.norm(gradient), np.linalg.norm(weights) * size / 10) * np.linalg.norm(nudge)
        assert abs(np.vdot(gradient, nudge).real - (up - down) / 2e-5) <= BOUNDS[dtype] * scale + 1e-8
