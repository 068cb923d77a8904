"""Compiling and launching generated kernels, through the compiler that comes with PyTorch's CUDA builds."""

import ctypes
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from odeadjoint.core.torch_private import current_stream_handle


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a call that returns `(status, value)`."""
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA call failed with {status.name}")
    return values[0] if values else None


def version() -> tuple[int, ...]:
    return tuple(nvrtc.nvrtcVersion()[1:])


def options(capability: tuple[int, int]) -> list[bytes]:
    # An expression that is repeated in two kernels, such as a step's acceptance, must round alike in both.
    flags = [f"--gpu-architecture=sm_{capability[0]}{capability[1]}".encode(), b"--fmad=false", b"--std=c++17"]
    return [*flags, b"--minimal"] if version() >= (12, 4) else flags  # fewer headers, which saves a fifth of the time


@functools.lru_cache(maxsize=512)
def compile_to_binary(source: str, capability: tuple[int, int]) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"odeadjoint.cu", 0, [], []))
    flags = options(capability)
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]):
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed: {log.decode(errors='replace')}")
        binary = bytearray(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Module:
    """Kernels loaded on a device. It must outlive every graph that launches them."""

    def __init__(self, binary: bytes, device: torch.device) -> None:
        self._device = device
        self._handle = checked(driver.cuModuleLoadData(np.frombuffer(binary, dtype=np.uint8).ctypes.data))
        self._functions: dict[str, Any] = {}
        weakref.finalize(self, _retired.append, (device, self._handle)).atexit = False
        _unload_retired()

    def __call__(self, name: str, blocks: int, threads: int, tensors: Sequence[Tensor]) -> None:
        pointers = np.array([x.data_ptr() for x in tensors], dtype=np.uint64)
        addresses = np.arange(len(tensors), dtype=np.uint64) * np.uint64(8) + np.uint64(pointers.ctypes.data)
        self._launch(name, blocks, threads, addresses.ctypes.data)

    def launch_with(self, name: str, blocks: int, threads: int, structure: bytes) -> None:
        """For a kernel whose one argument is a structure."""
        address = ctypes.c_char_p(structure)
        self._launch(name, blocks, threads, ctypes.addressof(address))

    def _launch(self, name: str, blocks: int, threads: int, addresses: int) -> None:
        if name not in self._functions:
            self._functions[name] = checked(driver.cuModuleGetFunction(self._handle, name.encode()))
        stream = driver.CUstream(current_stream_handle(self._device))
        checked(driver.cuLaunchKernel(self._functions[name], blocks, 1, 1, threads, 1, 1, 0, stream, addresses, 0))


# A module may be dropped while its kernels still run, or during a capture, so it is unloaded later.
_retired: list[tuple[torch.device, Any]] = []


def _unload_retired() -> None:
    while _retired:
        device, handle = _retired.pop()
        with torch.cuda.device(device):
            torch.cuda.synchronize()
            driver.cuModuleUnload(handle)
