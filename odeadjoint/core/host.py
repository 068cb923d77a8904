"""Moving numbers between the host and the device without making a float64 tensor."""

import functools
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from odeadjoint.core.limits import check_depth, check_length
from odeadjoint.core.torch_private import (
    export_suspended,
    is_exporting,
    is_fake,
    is_tracked,
    jit_trace_suspended,
    transforms_suspended,
    unwrapped,
)

Array = NDArray[Any]


def numpy_dtype(dtype: torch.dtype) -> type[np.floating[Any]]:
    return np.float64 if dtype == torch.float64 else np.float32


def read_numbers(value: Any, name: str) -> Array:
    """A caller's tensor, array, sequence or number, as an int64 or float64 array."""
    plain = _without_tensors(value, name)
    try:
        array = np.asarray(plain)
    except ValueError as error:
        raise ValueError(f"{name} must be a rectangular array of numbers") from error
    if array.dtype.kind not in "iuf":
        raise TypeError(f"{name} must hold real numbers, not {type(value).__name__} of {array.dtype}")
    return array.astype(np.float64 if array.dtype.kind == "f" else np.int64)


def read_grid(times: Any, name: str) -> Array:
    """`read_numbers` for times, whose count has a limit."""
    check_length(times, name)
    return read_numbers(times, name)


def _without_tensors(value: Any, name: str, depth: int = 0) -> Any:
    if isinstance(value, Tensor):
        if type(value) is not Tensor and is_fake(value):
            raise NotImplementedError(f"torch.export hides the values of {name}, which is a tensor. Pass numbers.")
        with _on_plain_tensors():
            x, mapped = unwrapped(value)
            if mapped:
                raise NotImplementedError(f"vmap cannot map over {name}")
            # `tolist` reads float64 without making another float64 tensor, and knows bfloat16.
            return x.tolist() if x.dtype in (torch.float64, torch.bfloat16) else x.numpy(force=True)
    if isinstance(value, list | tuple):
        check_depth(depth, name)
        return [_without_tensors(item, name, depth + 1) for item in value]
    return value


def _on_plain_tensors() -> AbstractContextManager[Any]:
    return export_suspended() if is_exporting() else transforms_suspended()


def requires_grad(value: Any, depth: int = 0) -> bool:
    """Whether a caller's tensor, or any tensor in a caller's sequence, is being differentiated in any mode."""
    if isinstance(value, list | tuple):
        check_depth(depth, "a list of numbers")
        return any(requires_grad(item, depth + 1) for item in value)
    return isinstance(value, Tensor) and is_tracked(value)


def upload(array: Array, like: Tensor) -> Tensor:
    """`array` on the device of `like`, without waiting. Floats are cast to its dtype on the host."""
    if array.dtype.kind == "f":
        array = array.astype(numpy_dtype(like.dtype), order="C")
    # Only CUDA promises to have read the source by the time an asynchronous copy returns.
    return torch.from_numpy(np.ascontiguousarray(array)).to(like.device, non_blocking=like.is_cuda)


def safe_for_where(x: Any) -> Any:
    """On MPS, `where` has had faults with operands that are not contiguous. Other devices need no copy."""
    return x.contiguous() if isinstance(x, Tensor) and not (x.is_cpu or x.is_cuda) else x


def select(mask: Tensor, chosen: Any, other: Any) -> Tensor:
    """`torch.where`, for operands that may not be contiguous."""
    return torch.where(safe_for_where(mask), safe_for_where(chosen), safe_for_where(other))


def where_rows(rows: Array, chosen: Tensor, other: Tensor | float) -> Tensor:
    """`chosen` in these rows of the state, and `other` in the rest."""
    return select(upload(rows[:, None], chosen), chosen, other)


def fixed_noise(like: Tensor) -> Tensor:
    """Arbitrary numbers in [-1, 1]. Random ones would disturb the user's stream of them."""
    return torch.arange(like.numel(), dtype=like.dtype, device=like.device).add(1).sin().view(like.shape)


def unit_vectors(like: Tensor) -> Tensor:
    """For each column of `like`, a matrix of its shape with ones in that column."""
    identity = torch.eye(like.shape[1], dtype=like.dtype, device=like.device)
    return identity[:, None].expand(-1, *like.shape).contiguous()


def unit_of(x: Tensor) -> Tensor:
    """The factor that brings the largest entry of `x` to one, as far as the dtype's range allows."""
    return unit_for(largest_of(x))


def as_real(x: Tensor) -> Tensor:
    """A view with the real and imaginary parts of `x`, if it is complex. MPS has no complex norms."""
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def max_norms(x: Tensor) -> Tensor:
    """The largest magnitude in each row, or NaN if it has one, which MPS alone would drop."""
    return torch.linalg.vector_norm(x, torch.inf, dim=1).masked_fill(x.isnan().any(dim=1), torch.nan)


def largest_of(x: Tensor) -> Tensor:
    """A scale only: it may overlook NaN."""
    return torch.linalg.vector_norm(x, torch.inf) if x.numel() else x.new_ones(())


def unit_for(size: Tensor) -> Tensor:
    tiny = torch.finfo(size.dtype).tiny
    return size.clamp(tiny, 1 / tiny).reciprocal()


def widened(x: Tensor) -> Tensor:
    """`x` in at least single precision."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def summable(x: Tensor) -> Tensor:
    """A sparse `x` in COO layout, the one with all the arithmetic."""
    return x if x.layout == torch.strided or x.is_sparse else x.detach().to_sparse()


def constant(values: tuple[Any, ...], like: Tensor) -> Tensor:
    """A table of coefficients in the dtype and on the device of `like`. Never write to it."""
    return _constant(values, like.dtype, like.device)


@functools.lru_cache(maxsize=256)
def _constant(values: tuple[Any, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    # The cache must hold no transform's wrapper and no fake tensor, and a trace must not depend on what it holds.
    with _on_plain_tensors(), jit_trace_suspended():
        return torch.from_numpy(np.array(values, dtype=numpy_dtype(dtype))).to(device)
