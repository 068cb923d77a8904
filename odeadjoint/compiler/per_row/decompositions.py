"""Operators that have no lowering rule, written with others. PyTorch's own decompositions serve for all the rest.

Each function takes the arguments of its ATen operator. It may return `NotImplemented`.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from odeadjoint.compiler.per_row.cells import CELLS
from odeadjoint.core.torch_private import Operator, decomposition_of, operator_name

_LARGEST_SYSTEM = 8  # unknowns of a linear system, whose elimination is unrolled
_LARGEST_FILTER = 64  # entries of a convolution's filter for one pair of channels


def decomposition(operator: Operator) -> Callable[..., Any]:
    return _OWN.get(operator_name(operator)) or decomposition_of(operator) or (lambda *args, **kwargs: NotImplemented)


def _dims(x: Tensor, dim: Any) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim or range(x.ndim))


def _vector_norm(x: Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None) -> Tensor:
    dims = _dims(x, dim)
    if order == 2:
        return (x * x).sum(dims, keepdim, dtype=dtype).sqrt()
    if math.isinf(order):
        return (torch.amax if order > 0 else torch.amin)(x.abs(), dims, keepdim)
    return (x.abs() ** order).sum(dims, keepdim, dtype=dtype) ** (1 / order) if order else NotImplemented


def _variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Tensor:
    dims = _dims(x, dim)
    deviations, count = x - x.mean(dims, keepdim=True), math.prod(x.shape[d] for d in dims)
    return (deviations * deviations).sum(dims, keepdim) / max(count - (1 if correction is None else correction), 0)


def _extremum(reduce: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    return reduce(x) if dim is None else (reduce(x, dim, keepdim), _arg_extremum(reduce, x, dim, keepdim))


def _arg_extremum(reduce: Callable[..., Tensor], x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Return the first position of the extremum, which is the number of entries before it."""
    if dim is None:
        return _arg_extremum(reduce, x.flatten(), 0).reshape([1] * x.ndim * keepdim)
    is_extreme = (x == reduce(x, dim, True)) | (x != x)
    return (is_extreme.cumsum(dim) == 0).sum(dim, keepdim)


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Tensor:
    """Return a convolution as a matmul for each group, of the input's shifted windows by the filters."""
    sizes = weight.shape[2:]
    if transposed or math.prod(sizes) > _LARGEST_FILTER:
        return NotImplemented
    stride, padding, dilation = (list(option) * (len(sizes) // len(option)) for option in (stride, padding, dilation))
    x = functional.pad(x, [n for n in reversed(padding) for _ in range(2)]).movedim(1, -1)
    reaches = [n - (size - 1) * gap for n, size, gap in zip(x.shape[1:], sizes, dilation, strict=False)]
    windows = []
    for shifts in itertools.product(*map(range, sizes)):
        parts = zip(shifts, dilation, reaches, stride, strict=True)
        windows.append(x[(slice(None), *(slice(n * gap, n * gap + reach, step) for n, gap, reach, step in parts))])
    pairs = zip(torch.stack(windows, dim=-2).chunk(groups, dim=-1), weight.flatten(2).chunk(groups), strict=True)
    result = torch.cat([a.flatten(-2) @ b.mT.flatten(1).T for a, b in pairs], dim=-1)
    return (result if bias is None else result + bias).movedim(-1, 1)


def _vjp(function: Callable[..., Tensor], inputs: Sequence[Tensor], cotangent: Tensor) -> Any:
    """Return the gradients of a function that is linear in each input, by autograd."""
    with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        leaves = [x.detach().requires_grad_() for x in inputs]
        result = function(*leaves)
        return result if result is NotImplemented else torch.autograd.grad(result, leaves, cotangent)


def _convolution_backward(cotangent: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> Any:
    found = _vjp(lambda x, weight: _convolution(x, weight, None, *options[:-1]), [x, weight], cotangent)
    return found if found is NotImplemented else (*found, cotangent.sum([0, *range(2, x.ndim)]))


def _padded(reflects: bool, x: Tensor, padding: Sequence[int]) -> Tensor:
    """Return `x` padded with its mirror image, or with its edges."""
    if min(padding) < 0:
        return NotImplemented
    for number, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        dim, last = -1 - number, x.shape[-1 - number] - 1
        left = [x.narrow(dim, (before - n) * reflects, 1) for n in range(before)]
        x = torch.cat([*left, x, *(x.narrow(dim, last - (n + 1) * reflects, 1) for n in range(after))], dim)
    return x


def _padded_backward(reflects: bool, cotangent: Tensor, x: Tensor, padding: Sequence[int]) -> Any:
    return _vjp(lambda x: _padded(reflects, x, padding), [x], cotangent)


def _solve(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> Any:
    """Solve by Gaussian elimination with partial pivoting. A singular matrix gives NaN. There are no factors."""
    if a.shape[-1] > _LARGEST_SYSTEM:
        return NotImplemented
    is_vector = b.ndim == 1 or (b.ndim == a.ndim - 1 and b.shape == a.shape[:-1])
    b = b[..., None] if is_vector else b
    a, b = (a, b) if left else (a.mT, b.mT)
    rows, sides = list(a.unbind(-2)), list(b.unbind(-2))
    for i, j in itertools.combinations(range(len(rows)), 2):
        swaps = rows[j][..., i, None].abs() > rows[i][..., i, None].abs()
        for x in (rows, sides):
            x[i], x[j] = x[j].where(swaps, x[i]), x[i].where(swaps, x[j])
        pivot = rows[i][..., i, None]
        factor = rows[j][..., i, None] / pivot.masked_fill(pivot == 0, 1)
        rows[j], sides[j] = rows[j] - factor * rows[i], sides[j] - factor * sides[i]
    for i in reversed(range(len(rows))):
        pivot = rows[i][..., i, None]
        known = sum(rows[i][..., j, None] * sides[j] for j in range(i + 1, len(rows)))
        sides[i] = (sides[i] - known) / pivot.masked_fill(pivot == 0, torch.nan)
    result = torch.stack(torch.broadcast_tensors(*sides), -2 if left else -1)
    return result[..., 0] if is_vector else result, None, None, None


def _inverse(a: Tensor, *, check_errors: bool = False) -> Any:
    identity = torch.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    found = _solve(a, identity.reshape(*[1] * (a.ndim - 2), *identity.shape))
    return found if found is NotImplemented else found[:2]


def _cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Tensor:
    return a.roll(-1, dim) * b.roll(1, dim) - a.roll(1, dim) * b.roll(-1, dim)


def _diagonal(x: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))
    entries = [x[..., n, n + offset] for n in range(x.shape[-2]) if 0 <= n + offset < x.shape[-1]]
    return torch.stack(entries, dim=-1) if entries else NotImplemented


def _diagonal_backward(cotangent: Tensor, sizes: Sequence[int], *options: int) -> Any:
    return _vjp(lambda x: _diagonal(x, *options), [cotangent.new_zeros(sizes)], cotangent)


_OWN: dict[str, Callable[..., Any]] = {
    **CELLS,
    "linalg_vector_norm": _vector_norm,
    "var": _variance,
    "std": lambda *args, **kwargs: _variance(*args, **kwargs).sqrt(),
    "max": partial(_extremum, torch.amax),
    "min": partial(_extremum, torch.amin),
    "argmax": partial(_arg_extremum, torch.amax),
    "argmin": partial(_arg_extremum, torch.amin),
    "any": lambda x, dim=None, keepdim=False: (x != 0).sum(_dims(x, dim), keepdim) > 0,
    "all": lambda x, dim=None, keepdim=False: (x == 0).sum(_dims(x, dim), keepdim) == 0,
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    **{
        f"{kind}_pad{n}d": partial(_padded, kind == "reflection")
        for kind in ("reflection", "replication")
        for n in (1, 2)
    },
    **{
        f"{kind}_pad{n}d_backward": partial(_padded_backward, kind == "reflection")
        for kind in ("reflection", "replication")
        for n in (1, 2)
    },
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": _inverse,
    "linalg_cross": _cross,
    "diagonal": _diagonal,
    "diagonal_backward": _diagonal_backward,
    "trace": lambda x: _diagonal(x).sum(),
}
