"""The CPU target: SIMD lanes, and PyTorch's own threads."""

import ctypes
import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.per_row.instructions import RowProgram
from odeadjoint.compiler.per_row.source import Shape
from odeadjoint.compiler.targets import cxx
from odeadjoint.core import openmp
from odeadjoint.core.interrupts import allow_interrupt

_FLAGS = [
    "-std=gnu++17",
    "-pipe",
    "-fno-exceptions",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-w",
]
_PER_ROW_FLAGS = ["-O2", "-ffp-contract=fast", "-fno-tree-vectorize"]
# An expression that is repeated in two loops, such as a step's acceptance, must round alike in both.
_LOOP_FLAGS = ["-O2", "-ffp-contract=off", "-ftree-vectorize", "-fno-trapping-math"]
# Bytes in a vector, and the flags for it. `-march=native` would make binaries that another machine cannot share.
_VECTORS = {"AVX512": (64, ["-mavx512f", "-mavx512dq", "-mfma"]), "AVX2": (32, ["-mavx2", "-mfma"])}
_NARROWEST_VECTOR = 16
_LARGEST_WORKSPACE = 2**30  # bytes
_NEXT, _TICKETS, _ARRIVALS, _THREADS, _CALLS, _TEAM_SIZE, _QUEUE_WORDS = 0, 1, 2, 3, 4, 8, 9  # in `Queue` of cpu.h
_WORK_PER_THREAD = 2**14  # about 0.1 ms. Waking a thread that has gone to sleep can take longer.
_MOST_WORKERS = 256  # not the number of threads, on which the order of summation must not depend


class CpuTarget:
    is_asynchronous = False

    def __init__(self, compiler: cxx.Command, dtype: torch.dtype) -> None:
        size, flags = _vectors()
        self._lanes, self._fewest_lanes = size // dtype.itemsize, _NARROWEST_VECTOR // dtype.itemsize
        self._compiler, self._flags = compiler, (*_FLAGS, *_PER_ROW_FLAGS, *flags)

    def shape(self, program: RowProgram, stages: int) -> Shape:
        """A single trajectory gets the narrowest vector, whose arithmetic is quicker and whose arrays are smaller."""
        lanes = self._fewest_lanes if program.geometry.rows == 1 else self._lanes
        return Shape(("cpu.h", "cpu_math.h"), "cpu_shared_steps.h", lanes, team=1, threads=1)

    def most_workers(self, shape: Shape) -> int:
        return _MOST_WORKERS

    def load(self, source: str, shape: Shape) -> "_RowKernels":
        return _RowKernels(cxx.build(self._compiler, self._flags, source, "solve"))


def _vectors() -> tuple[int, list[str]]:
    return _VECTORS.get(torch.backends.cpu.get_cpu_capability(), (_NARROWEST_VECTOR, []))


def build_loops(source: str, entry: str) -> ctypes.CDLL:
    """Return the library of a batched schedule's loops. Raises `CannotCompile` if the compiler fails."""
    return cxx.build(cxx.find_compiler(), (*_FLAGS, *_LOOP_FLAGS, *_vectors()[1]), source, entry)


def cpu_target(dtype: torch.dtype) -> CpuTarget:
    return _target(cxx.find_compiler(), dtype)


_target = functools.cache(CpuTarget)


class _RowKernels:
    """The per-row kernels in one library."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    @functools.cached_property
    def _worker_bytes(self) -> int:
        return int(self._library.worker_bytes())

    def most_together(self) -> int:
        return _LARGEST_WORKSPACE // self._worker_bytes

    def workspace(self, workers: int, like: Tensor) -> Tensor:
        nbytes = workers * self._worker_bytes + _threads_for(workers) * self._library.thread_bytes()
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def launch(self, name: str, arguments: bytes, workers: int, together: bool, work: int) -> None:
        worth_waking = 1 + workers * work // _WORK_PER_THREAD if work else workers
        kernel, threads = getattr(self._library, name), min(_threads_for(workers), worth_waking)
        queue = words(_QUEUE_WORDS + len(arguments) // 8).from_buffer_copy(bytes(8 * _QUEUE_WORDS) + arguments)
        queue[_THREADS], queue[_TEAM_SIZE] = threads, (threads > 1 and openmp.parallel_region and openmp.team_size) or 0
        for calls in itertools.count():
            taken, queue[_CALLS], queue[_TICKETS], queue[_ARRIVALS] = queue[_NEXT], calls, 0, 0
            run_in_threads(kernel, queue, threads)
            allow_interrupt()
            if queue[_NEXT] >= workers:
                return
            if queue[_NEXT] == taken and not together:
                raise MemoryError("the fused kernel could not allocate its working memory")


@functools.cache
def words(count: int) -> Any:
    """Return the C type of so many words. A type that is made for each launch is work for the garbage collector."""
    return ctypes.c_int64 * count


def _threads_for(workers: int) -> int:
    return min(torch.get_num_threads(), workers)


def run_in_threads(kernel: Callable[[Any], None], argument: Any, threads: int) -> None:
    """Call a C function in so many threads at once."""
    if threads == 1:
        kernel(argument)
    elif openmp.parallel_region:  # PyTorch's threads spin while they wait, and so would compete with any others
        openmp.parallel_region(kernel, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(kernel, [argument] * threads))
