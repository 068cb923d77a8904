"""The CUDA target: NVRTC, and a thread or a block for each trajectory."""

import functools
from contextlib import nullcontext

import torch

from odeadjoint.engines import nvrtc
from odeadjoint.engines.fused import disk_cache
from odeadjoint.engines.fused.instructions import RowProgram
from odeadjoint.engines.fused.source import Shape, cuda_shape
from odeadjoint.engines.fused.target import Launch
from odeadjoint.engines.tracing.field_trace import CannotReplay

_THREADS_PER_PROCESSOR = 1024


class CudaTarget:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count

    def shape(self, program: RowProgram, stages: int) -> Shape:
        return cuda_shape(program, stages)

    def most_workers(self, shape: Shape) -> int:
        return self._processors * _THREADS_PER_PROCESSOR // shape.team

    def load(self, source: str, shape: Shape) -> Launch:
        capability = torch.cuda.get_device_capability(self._device)
        try:
            description = f"{nvrtc.version(), nvrtc.options(capability)}\n{source}"
            binary = disk_cache.cached(description, lambda: nvrtc.compile_to_binary(source, capability))
            with torch.cuda.device(self._device):
                module = nvrtc.Module(binary, self._device)
        except RuntimeError as error:
            raise CannotReplay(f"its kernels cannot be built ({str(error).splitlines()[0]})") from error

        def launch(name: str, arguments: bytes, workers: int) -> None:
            with (
                nullcontext() if torch.cuda.current_device() == self._device.index else torch.cuda.device(self._device)
            ):
                module.launch_with(name, -(workers * shape.team // -shape.threads), shape.threads, arguments)

        return launch


cuda_target = functools.cache(CudaTarget)
