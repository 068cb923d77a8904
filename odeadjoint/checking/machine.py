"""What this machine has: versions, devices, and what the compiled engines need."""

import platform

import numpy as np
import torch

import odeadjoint as oa
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.plans import fused_compiler, selection


def versions() -> dict[str, str]:
    return {
        "odeadjoint": oa.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "platform": platform.platform(),
    }


def accelerators() -> list[torch.device]:
    """Every device other than the CPU that PyTorch can use."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return []
    count = torch.get_device_module(accelerator).device_count()
    return [torch.device(accelerator.type, index) for index in range(count)]


def devices_named(name: str, present: list[torch.device]) -> list[torch.device]:
    """The devices that `name` selects. A name without an index selects all of that type."""
    return [x for x in present if name in (x.type, f"{x.type}:{x.index or 0}")]


def hardware(device: torch.device) -> str:
    """A short description of a device."""
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "cpu":
        return f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}"
    return ""


def why_unavailable(engine: str, device: torch.device) -> str | None:
    """What `engine` lacks on `device`, or None if it should run.

    A trial solve could not tell this: `solve` declines alike when a compiler is absent and when it rejects our code.
    """
    try:
        if engine == "graph":
            selection.graph_compiler(device)
        elif engine == "fused":
            fused_compiler.find_target(device, torch.float32)
    except CannotCompile as refusal:
        return str(refusal)
    return None
