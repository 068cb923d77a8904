"""The CUDA target: NVRTC, and a thread or a block for each trajectory."""

import functools
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch
from torch import Tensor

from odeadjoint.compiler.per_row.instructions import RowProgram
from odeadjoint.compiler.per_row.source import Shape, cuda_blocks, cuda_shape, cuda_workspace
from odeadjoint.compiler.targets import disk_cache, nvrtc
from odeadjoint.compiler.tracing.field_trace import CannotCompile
from odeadjoint.core.capture import keep_if_capturing

_THREADS_PER_PROCESSOR = 1024
_MOST_COMPILERS = 12
_modules: "weakref.WeakValueDictionary[tuple[str, torch.device], nvrtc.Module]" = weakref.WeakValueDictionary()


class CudaTarget:
    is_asynchronous = True

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._processors = torch.cuda.get_device_properties(device).multi_processor_count

    def shape(self, program: RowProgram, stages: int) -> Shape:
        return cuda_shape(program, stages)

    def most_workers(self, shape: Shape) -> int:
        return self._processors * _THREADS_PER_PROCESSOR // shape.team

    def load(self, source: str, shape: Shape) -> "_RowKernels":
        with _refusing():
            return _RowKernels(_module(source, self._device), shape, self._device, self._processors)


class _RowKernels:
    """The per-row kernels in one module."""

    def __init__(self, module: nvrtc.Module, shape: Shape, device: torch.device, processors: int) -> None:
        self._module, self._shape, self._device, self._processors = module, shape, device, processors

    def most_together(self) -> int:
        blocks = self._processors * self._module.resident_blocks("solve", self._shape.threads)
        return blocks * self._shape.threads // self._shape.team

    def workspace(self, workers: int, like: Tensor) -> Tensor:
        return cuda_workspace(workers, like)

    def launch(self, name: str, arguments: bytes, workers: int, together: bool, work: int) -> None:
        keep_if_capturing(self._device, self._module)
        self._module.launch_with(name, cuda_blocks(self._shape, workers), self._shape.threads, arguments, together)


def _module(source: str, device: torch.device) -> nvrtc.Module:
    """Fields that differ only in their sizes have the same source, and share its module."""
    if (module := _modules.get((source, device))) is None:
        module = _modules[source, device] = load_modules([source], device)[0]
    return module


def load_modules(sources: Sequence[str], device: torch.device) -> list[nvrtc.Module]:
    """Kernels from the disk cache, or else from NVRTC, which compiles them side by side."""
    architecture = nvrtc.target(device)
    identity = f"{nvrtc.version(), nvrtc.options(architecture)}\n"

    def binary(source: str) -> bytes:
        build = functools.partial(nvrtc.compile_to_binary, source, architecture)
        return disk_cache.cached(identity + source, build, bytes)

    with ThreadPoolExecutor(_MOST_COMPILERS) as pool:
        return [nvrtc.Module(x, device) for x in pool.map(binary, sources)]


@contextmanager
def _refusing() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise CannotCompile(f"its kernels cannot be built ({str(error).splitlines()[0]})") from error


cuda_target = functools.cache(CudaTarget)
