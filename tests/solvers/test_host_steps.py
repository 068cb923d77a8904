"""The host's clock must decide as `TryStep` does."""

from unittest import mock

import pytest
import torch
from support.helpers import assert_near

import odeadjoint as oa
from odeadjoint.plans import eager as eager_plan


def van_der_pol(t, y):
    return torch.stack([y[1], 3 * (1 - y[0] ** 2) * y[1] - y[0] + t.sin()])


def on_both_clocks(solve):
    on_host = solve()
    with mock.patch.object(eager_plan, "can_step_on_host", return_value=False):
        return on_host, solve()


@pytest.mark.parametrize("options", [{}, {"method": "bosh3"}, {"method": "dopri8"}, {"method": "rk4", "dt": 0.07}])
@pytest.mark.parametrize(("t", "stops"), [([0, 1, 7], None), ([1000.5, 1000, 999.7], None), ([0, 4], [0.01, 2.5])])
def test_the_same_steps(options, t, stops):
    y0, options = torch.tensor([1.0, 0.5], dtype=torch.float64), options | {"stops": stops, "rtol": 1e-4, "atol": 1e-4}
    found, expected = on_both_clocks(lambda: oa.solve(van_der_pol, y0, t, engine="eager", **options))
    assert found.stats == expected.stats
    assert_near(found.ys, expected.ys, 1e-10)


@pytest.mark.parametrize("options", [{"step_t": [0.3, 0.3001, 2.0]}, {"first_step": 3.0}, {"max_step": 0.05}])
def test_the_same_steps_with_torchdiffeqs_options(options):
    y0, t = torch.tensor([1.0, 0.5], dtype=torch.float64), torch.tensor([0.0, 1.0, 4.0])
    assert_near(*on_both_clocks(lambda: oa.odeint(van_der_pol, y0, t, rtol=1e-3, atol=1e-3, options=options)), 1e-10)


@pytest.mark.parametrize("f", [lambda t, y: y * y, lambda t, y: (1 - t).sqrt() + 0 * y, lambda t, y: y / 0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_same_failure(f, dtype):
    y0 = torch.ones(1, dtype=dtype)
    found, expected = on_both_clocks(lambda: oa.solve(f, y0, [0, 2], engine="eager", throw=False))
    assert found.status == expected.status != oa.Status.SUCCESS
