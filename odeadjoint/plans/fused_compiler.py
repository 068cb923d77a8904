"""Compiling a trace for the fused engine."""

from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.per_row import eligibility
from odeadjoint.compiler.per_row.compiled import FusedField
from odeadjoint.compiler.targets.nvidia import is_nvidia, require_nvrtc
from odeadjoint.compiler.targets.target import Target
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.core.field import EagerField
from odeadjoint.plans.fused import FusedKernels

NEEDS_CPU_OR_NVIDIA = "the kernels need a CPU or an NVIDIA GPU"


class FusedCompiler:
    """Raises `CannotCompile` if the job or the device rules it out."""

    name = "fused"
    chosen = "this problem repeats, or is large enough to pay for compiling"

    def __init__(self, job: eligibility.Job, field: EagerField, is_optional: bool) -> None:
        eligibility.require_plain(job, field)
        self._job, self._field, self._is_optional, layout = job, field, is_optional, field.function.layout
        self._target = find_target(layout.device, layout.dtype)
        self.context: Any = (self._target, job.scheme, layout.per_sample, is_optional)

    def is_urgent(self, trace: FieldTrace) -> bool:
        return eligibility.pays_at_once(self._job, trace, self._field)

    def compile(self, trace: FieldTrace, other_time: Tensor) -> FusedKernels:
        job = self._job.holding(trace)
        program, literals = eligibility.plan(job, trace, self._field, other_time)
        if self._is_optional:
            eligibility.require_worthwhile(program, job, other_time.device.type)
        fused = FusedField(program, literals, job.scheme, self._target, trace.inputs[1])
        return FusedKernels(fused, trace, other_time, self._field.activation_bytes, self._target.is_asynchronous)


def find_target(device: torch.device, dtype: torch.dtype) -> Target:
    if device.type == "cpu":
        from odeadjoint.compiler.targets.cpu import cpu_target

        return cpu_target(dtype)
    if not is_nvidia(device):
        raise CannotCompile(f"{NEEDS_CPU_OR_NVIDIA}, and y0 is on {device}")
    require_nvrtc(device)
    from odeadjoint.compiler.targets.cuda import cuda_target

    return cuda_target(device)
