"""A solve while `torch.export` runs the model."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from odeadjoint.api.exporting import refusals
from odeadjoint.api.exporting.field import ExportedField
from odeadjoint.api.exporting.loop import ExportedLoop, Outcome
from odeadjoint.api.exporting.passes import solve_in_scale
from odeadjoint.api.exporting.shapes import layouts
from odeadjoint.api.exporting.times import exported_times
from odeadjoint.api.exporting.tolerances import ExportedTolerances
from odeadjoint.api.missing_times import with_missing_times
from odeadjoint.api.request import Request
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.errors import Status, warn_accuracy
from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.torch_private import assert_at_run_time

_FAILURES = {
    Status.INVALID_TIMES: "t must be finite and sorted",
    Status.NOT_FINITE: "the state or its slope is not finite",
    Status.STEP_UNDERFLOW: "the step size underflowed. The solution may blow up",
    Status.MAX_STEPS: "max_steps is used up. The problem may be stiff",
}


def exported_solve(request: Request) -> Solution:
    """Record the solve. The result's status and counts are tensors."""
    refusals.check_options(request)
    return with_missing_times(_record, request)


def _record(request: Request) -> Solution:
    layout, static = layouts(request.y0, request.per_sample)
    request, leaves = request.for_layout(static), layout.split(request.y0, "y0")
    y0 = layout.flatten([x.detach() for x in leaves])
    _warn_of_onnx_constants(y0)
    field = ExportedField(request, layout, y0)
    with autocast_off(layout.device):
        times = exported_times(request, layout, y0)
        known = [*leaves, times.segments, times.outputs, *tensors_in([times.step_times]), *field.used]
        values, status, steps, attempts, evaluations = solve_in_scale(
            lambda tolerances: ExportedLoop(field, request.forward, times, tolerances, known).run(y0),
            Outcome.blank(y0, times),
            ExportedTolerances(request, field, static, y0, times),
            known,
        )
        status = status.where(times.is_valid, int(Status.INVALID_TIMES))
        for failure, message in _FAILURES.items() if request.throw else ():
            assert_at_run_time((status != int(failure)).all(), f"an exported ODE solve failed: {message}.")
        sources = [*leaves, *field.used, *tensors_in([request.t, request.stops])]
        ys = torch.where(status == 0, values, torch.nan) + _zero_with_nan_gradient(sources, y0)
    shape = (layout.rows,) if layout.per_sample else ()
    status, steps, attempts = (x.reshape(shape) for x in (status, steps, attempts))
    stats = Stats(steps, attempts - steps, evaluations, 0, "exported", "torch.export records the steps")  # type: ignore[arg-type]
    return Solution(times.given, layout.unflatten(ys), status == 0, status, stats, None, ())


def _warn_of_onnx_constants(y0: Tensor) -> None:
    if y0.dtype == torch.float64 and "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        warn_accuracy(
            "the ONNX exporter rounds Python numbers, such as a method's weights, to float32. So this float64 solve "
            "is accurate to about 1e-7 at best. Use torch.export for more."
        )


def _zero_with_nan_gradient(sources: Sequence[Tensor], like: Tensor) -> Tensor:
    """The loop is not differentiated. A gradient through it must be NaN, rather than lack a term in silence."""
    reals = [x.real if x.is_complex() else x for x in sources if x.is_floating_point() or x.is_complex()]
    total = torch.stack([x.sum().to(like) for x in reals]).sum()
    return torch.where(like.new_zeros((), dtype=torch.bool), total * torch.nan, 0.0)
