"""Compiling and launching generated kernels, through the compiler that comes with PyTorch's CUDA builds."""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

from odeadjoint.compiler.targets.nvidia import choose_architecture
from odeadjoint.core.torch_private import current_stream_handle

# CUDA allows one capture at a time in a process, and no wait for the whole device during it.
capture_lock = threading.RLock()


def checked(result: tuple[Any, ...]) -> Any:
    """The value of a call that returns `(status, value)`."""
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA call failed with {status.name}")
    return values[0] if values else None


def version() -> tuple[int, ...]:
    return tuple(nvrtc.nvrtcVersion()[1:])


def supported_architectures() -> list[int]:
    return checked(nvrtc.nvrtcGetSupportedArchs())


def target(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return choose_architecture(10 * major + minor, supported_architectures())


def options(architecture: str) -> list[bytes]:
    # An expression that is repeated in two kernels, such as a step's acceptance, must round alike in both.
    flags = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false", b"--std=c++17"]
    return [*flags, b"--minimal"] if version() >= (12, 4) else flags  # fewer headers, which saves a fifth of the time


@functools.lru_cache(maxsize=512)
def compile_to_binary(source: str, architecture: str) -> bytes:
    """A cubin, or PTX for a virtual architecture."""
    is_virtual = architecture.startswith("compute_")
    size, read = (
        (nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX) if is_virtual else (nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    )
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"odeadjoint.cu", 0, [], []))
    flags = options(architecture)
    try:
        if int(nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]):
            log = bytearray(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            raise RuntimeError(f"NVRTC failed: {log.decode(errors='replace')}")
        binary = bytearray(checked(size(program)))
        checked(read(program, binary))
        return bytes(binary)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Context:
    """Makes a device's primary context current. A new thread, such as autograd's, has none until PyTorch needs one."""

    def __init__(self, index: int) -> None:
        checked(driver.cuInit(0))
        self._handle = checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(index))))

    def __enter__(self) -> None:
        checked(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *error: object) -> None:
        driver.cuCtxPopCurrent()


context_of = functools.cache(Context)


class Module:
    """Kernels loaded on a device. It must outlive every graph that launches them."""

    def __init__(self, binary: bytes, device: torch.device) -> None:
        self._device, self._context = device, context_of(device.index)
        self._functions: dict[str, Any] = {}
        with capture_lock, self._context:
            self._handle = checked(driver.cuModuleLoadData(np.frombuffer(binary, dtype=np.uint8).ctypes.data))
            weakref.finalize(self, retire, self._context, driver.cuModuleUnload, self._handle).atexit = False
            _unload_retired()

    def __call__(self, name: str, blocks: int, threads: int, pointers: Sequence[Tensor | int]) -> None:
        """For a kernel whose arguments are all pointers."""
        values = (ctypes.c_int64 * len(pointers))(*[x.data_ptr() if isinstance(x, Tensor) else x for x in pointers])
        addresses = np.arange(start := ctypes.addressof(values), start + 8 * len(pointers), 8)
        self._launch(name, blocks, threads, addresses.ctypes.data)

    def launch_with(self, name: str, blocks: int, threads: int, structure: bytes, together: bool) -> None:
        """For a kernel whose one argument is a structure. Blocks that run `together` are all resident at once."""
        address = ctypes.c_char_p(structure)
        self._launch(name, blocks, threads, ctypes.addressof(address), together)

    def resident_blocks(self, name: str, threads: int) -> int:
        """Return how many blocks of a kernel fit on one multiprocessor."""
        with self._context:
            return checked(driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(self._function(name), threads, 0))

    def _launch(self, name: str, blocks: int, threads: int, addresses: int, together: bool = False) -> None:
        arguments = blocks, 1, 1, threads, 1, 1, 0, driver.CUstream(current_stream_handle(self._device)), addresses
        with self._context:
            if together and blocks > 1:
                checked(driver.cuLaunchCooperativeKernel(self._function(name), *arguments))
            else:
                checked(driver.cuLaunchKernel(self._function(name), *arguments, 0))

    def _function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = checked(driver.cuModuleGetFunction(self._handle, name.encode()))
        return self._functions[name]


_retired: list[tuple[Context, Callable[[Any], Any], Any]] = []


def retire(context: Context, free: Callable[[Any], Any], handle: Any) -> None:
    """Free a module or a graph later. It may be dropped while its kernels still run, or during a capture."""
    _retired.append((context, free, handle))


def _unload_retired() -> None:
    """Call it under `capture_lock`."""
    while _retired:
        context, free, handle = _retired.pop()
        with context:
            driver.cuCtxSynchronize()
            free(handle)
