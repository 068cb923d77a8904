"""PyTorch's OpenMP threads, which generated kernels share.

A forked process inherits the pool's bookkeeping but not its threads, and would wait for them for ever. So the pool is
released before each fork, and both processes start a new one when they next need it.
"""

import ctypes
import multiprocessing
import os
from collections.abc import Callable

import torch  # noqa: F401 (it loads the OpenMP runtime)

_SOFT_PAUSE = 1  # `omp_pause_soft`, which keeps the settings


def _find_parallel_region() -> Callable[..., object] | None:
    """Return `GOMP_parallel` if it is safe to call, and arrange for the pool to be released before each fork."""
    was_forked = multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) == "fork"
    if was_forked or not hasattr(os, "fork"):  # the parent, without this module, did not release its pool
        return None
    try:
        runtime = ctypes.CDLL(None)
        parallel, pause = runtime.GOMP_parallel, runtime.omp_pause_resource_all
    except AttributeError:
        return None
    os.register_at_fork(before=lambda: pause(_SOFT_PAUSE))
    return parallel


parallel_region = _find_parallel_region()  # `GOMP_parallel`, or None where it is absent or unsafe
team_size = parallel_region and ctypes.cast(ctypes.CDLL(None).omp_get_num_threads, ctypes.c_void_p).value  # its address
