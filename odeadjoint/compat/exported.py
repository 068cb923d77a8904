"""`odeint` under `torch.export`, where the values of a tensor `t` are not known."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from odeadjoint.api.execution import execute
from odeadjoint.api.exporting.refusals import refuse
from odeadjoint.compat.grids import grid_without_values, step_size_of
from odeadjoint.compat.translation import OdeintCall

_ANY_TIMES = np.array([-math.inf, math.inf])  # for which a request keeps all of `step_t`


def solve(call: OdeintCall, t: Any) -> Any:
    """Return the states at the times `t`."""
    choice = call.forward
    refuse({"perturb is not exported. Leave that option out": choice.options.get("perturb")})
    request = OdeintCall(call.func, call.y0, choice).request(call.y0, _ANY_TIMES, grid=_ANY_TIMES)
    stepping = request.forward
    if not choice.is_fixed:
        count = t.shape[0] if getattr(t, "ndim", 0) else np.size(t)
        stepping = stepping._replace(max_steps=stepping.max_steps * (count - 1))
    elif size := step_size_of(choice.options):
        stepping = stepping._replace(longest_step=size, step_times=None)
    else:
        t, grid = grid_without_values(call.func, call.y0, t, choice.options)
        stepping = stepping._replace(step_times=grid)
    return execute(replace(request, t=t, forward=stepping)).ys
