"""Whether kernels can be built for an NVIDIA GPU, and for which architecture. It needs no CUDA library to load."""

from collections.abc import Iterable

import torch

from odeadjoint.compiler.fallback import Remembered
from odeadjoint.compiler.tracing.field_trace import CannotCompile

_EMPTY_KERNEL = 'extern "C" __global__ void kernel() {}'


def is_nvidia(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def choose_architecture(card: int, supported: Iterable[int]) -> str:
    """NVRTC's target for a compute capability such as 90: the card's own code, or else PTX for the driver to finish."""
    newest = max((x for x in supported if x <= card), default=None)
    if newest is None:
        raise RuntimeError(f"this NVRTC no longer supports sm_{card}")
    return f"sm_{card}" if newest == card else f"compute_{newest}"


@Remembered
def require_nvrtc(device: torch.device) -> object:
    """Raises `CannotCompile` unless an empty kernel compiles and loads. It is kept, since unloading waits for it."""
    try:
        from odeadjoint.compiler.targets import nvrtc

        return nvrtc.Module(nvrtc.compile_to_binary(_EMPTY_KERNEL, nvrtc.target(device)), device)
    except (ImportError, RuntimeError) as error:
        raise CannotCompile(f"compiling needs the package cuda-bindings and a working NVRTC ({error})") from error
