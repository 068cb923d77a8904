"""The CPU target: the system's C++ compiler, SIMD lanes, and PyTorch's own threads."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.engines.fused import disk_cache
from odeadjoint.engines.fused.instructions import RowProgram
from odeadjoint.engines.fused.source import Shape
from odeadjoint.engines.fused.target import Launch
from odeadjoint.engines.tracing.field_trace import CannotReplay

_FLAGS = [
    "-std=gnu++17",
    "-O2",
    "-shared",
    "-fPIC",
    "-pipe",
    "-fno-exceptions",
    "-fno-math-errno",
    "-fno-strict-aliasing",
]
_FLAGS += ["-ffp-contract=fast", "-fno-tree-vectorize", "-w"]
# Bytes in a vector, and the flags for it. `-march=native` would make binaries that another machine cannot share.
_VECTORS = {"AVX512": (64, ["-mavx512f", "-mavx512dq", "-mfma"]), "AVX2": (32, ["-mavx2", "-mfma"])}
_MOST_WORKERS = 256  # not the number of threads, on which the order of summation must not depend


class CpuTarget:
    def __init__(self, compiler: list[str], dtype: torch.dtype) -> None:
        size, flags = _VECTORS.get(torch.backends.cpu.get_cpu_capability(), (16, []))
        self._lanes, self._command = size // dtype.itemsize, [*compiler, *_FLAGS, *flags]

    def shape(self, program: RowProgram, stages: int) -> Shape:
        return Shape(("cpu.h", "cpu_math.h"), self._lanes, team=1, threads=1)

    def most_workers(self, shape: Shape) -> int:
        return _MOST_WORKERS

    def load(self, source: str, shape: Shape) -> Launch:
        compiler = Path(self._command[0]).stat()
        identity = (self._command, compiler.st_mtime_ns, compiler.st_size, platform.machine(), platform.libc_ver())
        library = _library(disk_cache.cached(f"{identity}\n{source}", lambda: compiled(self._command, source)))
        return functools.partial(_launch, library)


def cpu_target(dtype: torch.dtype) -> CpuTarget:
    """With the compiler that `CXX` names, or else the usual one."""
    if sys.platform == "win32":
        raise CannotReplay("kernels for the CPU are not built on Windows")
    return _target(os.environ.get("CXX", ""), os.environ.get("PATH", os.defpath), dtype)


@functools.lru_cache(maxsize=8)
def _target(chosen: str, path: str, dtype: torch.dtype) -> CpuTarget:
    name, *flags = shlex.split(chosen) or [""]
    for candidate in [name] if name else ["c++", "g++", "clang++"]:
        if found := shutil.which(candidate, path=path):
            return CpuTarget([found, *flags], dtype)
    raise CannotReplay(f"no C++ compiler was found{f' at CXX={chosen}' if name else ''}. Install g++ or clang++")


def compiled(command: list[str], source: str) -> bytes:
    """A shared library."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "kernels.so"
            result = subprocess.run(
                [*command, "-x", "c++", "-", "-o", library], input=source.encode(), capture_output=True
            )
            allow_interrupt()  # Ctrl-C also stops the compiler, which is then not to blame
            if result.returncode == 0:
                return library.read_bytes()
            lines = result.stderr.decode(errors="replace").splitlines()
            cause = next((line for line in lines if "error" in line), lines[0] if lines else "no message")
    except OSError as error:
        cause = str(error)
    raise CannotReplay(f"the C++ compiler {command[0]} failed ({cause.strip()})")


@functools.cache
def _library(binary: bytes) -> ctypes.CDLL:
    """It is loaded from a private copy, which nothing can change while it runs. Either folder may forbid that."""
    for parent in (None, disk_cache.folder()):
        try:
            with tempfile.TemporaryDirectory(dir=parent) as folder:
                (path := Path(folder) / "kernels.so").write_bytes(binary)
                return ctypes.CDLL(str(path))
        except OSError as error:
            cause = error
    raise CannotReplay(f"the compiled kernels cannot be loaded ({cause})")


def _launch(library: ctypes.CDLL, name: str, arguments: bytes, workers: int) -> None:
    kernel, threads = getattr(library, name), min(torch.get_num_threads(), workers)
    queue = (ctypes.c_int64 * (1 + len(arguments) // 8)).from_buffer_copy(bytes(8) + arguments)
    while (taken := queue[0]) < workers:
        if threads == 1:
            kernel(queue)
        elif parallel := _openmp_region():
            parallel(kernel, queue, threads, 0)
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(kernel, [queue] * threads))
        allow_interrupt()
        if queue[0] == taken:
            raise MemoryError("the fused kernel could not allocate its working memory")


@functools.cache
def _openmp_region() -> Any:
    """The way into PyTorch's threads. They spin while they wait, and so would compete with any others."""
    with suppress(AttributeError):
        return ctypes.CDLL(None).GOMP_parallel
