"""Compiling a trace for the fused engine."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.per_row import eligibility
from odeadjoint.compiler.per_row.compiled import FusedField
from odeadjoint.compiler.targets.nvidia import is_nvidia, require_nvrtc
from odeadjoint.compiler.targets.target import Target
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.core.field import EagerField
from odeadjoint.plans.budget import BUILDING_SECONDS, Budget
from odeadjoint.plans.fused import FusedKernels

NEEDS_CPU_OR_NVIDIA = "the kernels need a CPU or an NVIDIA GPU"
_built: set[int] = set()  # the hashes of the sources that this process has built


class FusedCompiler:
    """Raises `CannotCompile` if the job or the device rules it out."""

    name = "fused"
    chosen = "this problem repeats, or is large enough to pay for compiling"

    def __init__(self, job: eligibility.Job, field: EagerField, is_optional: bool) -> None:
        eligibility.require_plain(job, field)
        self._job, self._field, self._is_optional, layout = job, field, is_optional, field.function.layout
        self._target = find_target(layout.device, layout.dtype)
        self.context: Any = (self._target, layout.device, job.scheme, layout.per_sample, is_optional)

    def pays(self, trace: FieldTrace, budget: Budget, has_repeated: bool) -> bool:
        """The kernels serve other sizes and numbers too, so a call site that repeats need not repeat its problem."""
        is_long = budget.evaluation_seconds * eligibility.usual_evaluations(self._job, self._field) > BUILDING_SECONDS
        return has_repeated or is_long or budget.may_lower_for_one_solve()

    def compile(self, trace: FieldTrace, other_time: Tensor, budget: Budget | None) -> FusedKernels:
        trace.verified_program(other_time)
        if budget:
            budget.spend_on_lowering()
        job = self._job.holding(trace)
        program, literals = eligibility.plan(job, trace, self._field, other_time, other_time.device.type)
        suits = partial(eligibility.require_worthwhile, job=job, device_type=other_time.device.type)
        check = suits if self._is_optional else None
        if check:
            check(program)
        fused = FusedField(program, literals, job.scheme, self._target, trace.inputs[1], partial(_approve, budget))
        return FusedKernels(fused, trace, other_time, self._field.activation_bytes, self._target.is_asynchronous, check)


def _approve(budget: Budget | None, source: str) -> None:
    if budget:
        budget.spend_on_building(0.0 if hash(source) in _built else BUILDING_SECONDS)
    _built.add(hash(source))


def find_target(device: torch.device, dtype: torch.dtype) -> Target:
    if device.type not in ("cuda", "meta"):  # the CPU's kernels also serve a device that has none of its own
        from odeadjoint.compiler.targets.cpu import cpu_target

        return cpu_target(dtype)
    if not is_nvidia(device):
        raise CannotCompile(f"{NEEDS_CPU_OR_NVIDIA}, and y0 is on {device}")
    require_nvrtc(device)
    from odeadjoint.compiler.targets.cuda import cuda_target

    return cuda_target(device)
