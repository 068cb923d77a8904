"""Faster kernels for a large `f` on AMD processors.

PyTorch's x86 builds send float32 products and `tanh` to MKL, which does not use AVX-512 on AMD. The
oneDNN library in the same builds does, and is about twice as fast. Results differ only by rounding.
`torch.backends.mkldnn.enabled = False` turns this off.
"""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.discovery import OperatorCall
from odeadjoint.core.torch_private import DispatchMode, Operator, onednn_linear

_aten = torch.ops.aten
_MM, _ADDMM, _TANH = _aten.mm.default, _aten.addmm.default, _aten.tanh.default
_SMALLEST_PRODUCT = 2**22  # multiplications, below which oneDNN's set-up costs more than it saves
_SMALLEST_TANH, _TANH_WORK = 2**16, 64  # elements, and the multiplications that each is worth
_WORK_PER_OPERATOR = 2**21  # multiplications that pay for passing one operator through Python


class OneDnnKernels(DispatchMode):
    """Dispatch mode that sends large float32 matmuls and `tanh` calls to oneDNN."""

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        return _run(func, *args, **(kwargs or {}))


def fastest_form(operator: Operator, size: int) -> Any:
    """Return a function that computes `operator` on operands of at most this `size`, with oneDNN if that is faster."""
    is_suitable = operator in (_MM, _ADDMM, _TANH) and size**1.5 >= _SMALLEST_PRODUCT and mkl_is_held_back()
    return functools.partial(_run, operator) if is_suitable and torch.backends.mkldnn.enabled else operator


def _run(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    if (operator is _MM or operator is _ADDMM) and not kwargs and _multiplications(operator, args):
        *bias, left, right = args
        return onednn_linear(left, right.t(), bias[0].contiguous() if bias else None)
    if operator is _TANH and _tanh_size(operator, args):
        return args[0].reshape(-1).to_mkldnn().tanh_().to_dense().view(args[0].shape)
    return operator(*args, **kwargs)


def onednn_pays(calls: list[OperatorCall]) -> bool:
    """Return whether a function that makes `calls` would be faster under `OneDnnKernels`."""
    work = sum(
        _multiplications(call.operator, call.args) + _TANH_WORK * _tanh_size(call.operator, call.args) for call in calls
    )
    return work > _WORK_PER_OPERATOR * len(calls) and bool(torch.backends.mkldnn.enabled) and mkl_is_held_back()


@functools.cache
def mkl_is_held_back() -> bool:
    """Return whether this is an AMD processor with AVX-512, and PyTorch has both MKL and oneDNN."""
    libraries = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    cpu_info = Path("/proc/cpuinfo")
    return (
        libraries
        and torch.backends.cpu.get_cpu_capability() == "AVX512"
        and cpu_info.exists()
        and "AuthenticAMD" in cpu_info.read_text()
    )


def _multiplications(operator: Operator, args: tuple[Any, ...]) -> int:
    """Return the multiplication count of a matmul that oneDNN should take, or zero for any other call."""
    if (operator is not _MM and operator is not _ADDMM) or not all(map(_is_plain, args)):
        return 0
    *bias, left, right = args
    if left.ndim != 2 or right.ndim != 2 or left.shape[1] != len(right) or (bias and bias[0].shape != right.shape[1:]):
        return 0
    # oneDNN first copies a transposed left factor, which only a wide right one makes up for.
    worthwhile = left.is_contiguous() or right.shape[1] >= 128
    dense = right.is_contiguous() or right.t().is_contiguous()
    size = left.numel() * right.shape[1]
    return size if worthwhile and dense and size >= _SMALLEST_PRODUCT and min(*left.shape, right.shape[1]) >= 16 else 0


def _tanh_size(operator: Operator, args: tuple[Any, ...]) -> int:
    """Return the element count of a `tanh` that oneDNN should take, or zero for any other call."""
    is_suitable = operator is _TANH and _is_plain(args[0]) and args[0].is_contiguous()
    return args[0].numel() if is_suitable and args[0].numel() >= _SMALLEST_TANH else 0


def _is_plain(x: Tensor) -> bool:
    return (
        type(x) in (Tensor, torch.nn.Parameter)
        and x.dtype == torch.float32
        and x.is_cpu
        and x.layout == torch.strided
        and not x.is_nested
    )
