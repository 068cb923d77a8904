"""The argument `mass`: its checks, and the request that solves `M y' = f` in its normal form.

Both sides are multiplied by a constant matrix `T`. For a regular `M` that is its inverse, which leaves an ordinary ODE.
For a singular one, `T M` is Hermite's normal form, with a row of zeros for each algebraic equation.
"""

import numbers
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.api_boundary import api_boundary
from odeadjoint.core.errors import a_type, warn_accuracy
from odeadjoint.core.flat_function import autocast_dtype
from odeadjoint.core.host import Array, fixed_noise, read_numbers, upload, widened
from odeadjoint.core.jumps import Jumps
from odeadjoint.core.layout import Layout, Leaf
from odeadjoint.core.leaves import can_change
from odeadjoint.core.torch_private import (
    is_exporting,
    transform_is_active,
    transforms_suspended,
    tree_flatten,
    unwrapped,
)
from odeadjoint.solvers.methods import STIFF_METHOD, named_stepper
from odeadjoint.solvers.pencils import Pivots, find_pivots, rank_misfit
from odeadjoint.solvers.steppers.implicit import matrices
from odeadjoint.solvers.steppers.implicit.kvaerno import Kvaerno5
from odeadjoint.solvers.steppers.implicit.linear import LARGEST_DENSE
from odeadjoint.solvers.steppers.implicit.mass import SingularMassRungeKutta

if TYPE_CHECKING:
    from odeadjoint.api.request import Request

_MOST_ROUNDING = 10.0  # of `T f`, times the root of the dtype's precision


class Projector(NamedTuple):
    """A singular `T M`. It has derivatives only in the directions that keep its rank."""

    diagonal: Tensor  # one for a differential equation, and zero for an algebraic one
    factor: Tensor  # `T`
    mass: Tensor


class NormalForm(partial[Any]):
    """The function `T f`. It is a `partial` so that whatever inspects it finds `f`."""

    layout: Layout
    factors: list[Any]  # `T`, for each leaf of the state
    given: Callable[..., Any]  # `f` and `mass` as they were given
    mass: Any

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        slopes = self.layout.split(super().__call__(*arguments, **keywords), "f(t, y)")
        # What `f` should not have returned is passed on as it is, to be reported.
        triples = zip(self.factors, slopes, self.layout.leaves, strict=True)
        return self.layout.assemble([_times(factor, x) if _is_like(x, leaf) else x for factor, x, leaf in triples])


def read_mass(mass: Any) -> Any:
    """Return `mass` if it is None, a matrix or a number, or a tuple, list or dict of matrices and numbers."""
    if mass is not None:
        _check_kinds(mass)
    return mass


def mass_function(mass: Any, layout: Layout) -> Callable[..., Any]:
    """Return the map `(t, y, *args) -> M y` for states of this `layout`."""
    blocks = layout.split(mass, "mass")

    def times_mass(t: Tensor, y: Any, *args: Any) -> Any:
        return layout.assemble([_times(*pair) for pair in zip(blocks, layout.split(y, "y"), strict=True)])

    return times_mass


@api_boundary
def with_mass(request: "Request") -> "Request":
    """Return the request in normal form, whose `mass` is None unless that is singular. A template stays as is."""
    if request.forward.scheme.stepper is not named_stepper(STIFF_METHOD):
        raise ValueError(f'mass needs method="{STIFF_METHOD}"')
    if request.y0 is None or is_exporting():  # which refuses implicit methods
        return request
    f, layout = NormalForm(request.f), Layout(request.y0, request.per_sample)
    pairs = zip(layout.leaves, _checked_blocks(request.mass, layout), strict=True)
    factors, blocks = zip(*(_normal_form(block, f"mass{leaf.path}") for leaf, block in pairs), strict=True)
    f.layout, f.factors, f.given, f.mass = layout, list(factors), request.f, request.mass
    if all(x == 1.0 for x in blocks) or not layout.rows * layout.width:
        return replace(request, f=f, mass=None)
    _check_dae(layout, request.jumps)
    may_jump = request.stops is not None or request.jumps is not None
    return for_dae(replace(request, f=f, mass=layout.assemble(blocks)), may_jump)


def for_dae(request: "Request", restarts: bool) -> "Request":
    """Return the request with the stepper for a singular mass matrix."""
    scheme = request.forward.scheme
    scheme = scheme._replace(stepper=SingularMassRungeKutta(cast(Kvaerno5, scheme.tableau), restarts))
    stepping = request.forward._replace(scheme=scheme)
    return replace(request, forward=stepping, backward=stepping, searches_event=True)


def mass_tensors(request: "Request") -> list[Tensor]:
    """Return the tensors that the normal form has made of `mass`. They are new in each solve."""
    parts = (request.f.factors, request.mass) if isinstance(request.f, NormalForm) else ()
    return [x for x in tree_flatten(parts)[0] if isinstance(x, Tensor)]


def _normal_form(block: Any, name: str) -> tuple[Any, Projector | float]:
    """Return `T` and `T M`, which is the number one for a regular matrix."""
    if not isinstance(block, Tensor):
        if not np.isfinite(block):
            raise ValueError(f"{name} is not finite")
        return (1 / float(block), 1.0) if block else (1.0, 0.0)

    matrix = widened(block if block.ndim else block.reshape(1, 1))
    matrix = matrix.reshape(matrix.shape[:-2].numel(), *matrix.shape[-2:])
    if not matrix.numel():
        return 1.0, 1.0
    pivots, largest = _pivots(matrix, torch.finfo(block.dtype).eps, name), matrix.detach().abs().amax(2, keepdim=True)
    scales = largest.where(largest > 0, 1.0).reciprocal()

    def factor(scaled: Tensor) -> Tensor:
        return (matrices.inverse(scaled) * scales.mT).reshape(block.shape).to(block.dtype).contiguous()

    if pivots.rows.all():
        return factor(matrix * scales), 1.0
    _require_no_transform()
    is_pivot, completion = (upload(x.astype(float), scales) for x in (pivots.columns, pivots.completion))
    diagonal = is_pivot.reshape(block.shape[:-1]).to(block.dtype.to_real())
    found = factor(matrix * scales * is_pivot[:, None] + completion)
    projector = Projector(diagonal, found, block.clone(memory_format=torch.contiguous_format))
    if block.requires_grad and torch.is_grad_enabled() and _can_gain_rank(block, projector):
        warn_accuracy(
            f"{name} is singular only at the present value of a tensor that requires grad, as when a capacitance is "
            "zero. Its gradient leaves out every change that raises the rank. Make that zero a constant, or positive."
        )
    return found, projector


def _can_gain_rank(block: Tensor, projector: Projector) -> bool:
    """Return whether `u M v` has a derivative, for arbitrary null vectors on both sides."""
    with torch.no_grad():
        size = projector.diagonal.shape[-1] if block.ndim else 1
        factor, mass = (x.reshape(-1, size, size) for x in projector[1:])
        first, second = 1.5 + fixed_noise(torch.stack([mass[:, 0].real] * 2))
        algebraic = 1 - projector.diagonal.reshape(-1, size)
        left = _times(factor.mT, algebraic * first)
        right = algebraic * second - _times(factor, _times(mass, algebraic * second))
        direction = (left[:, :, None] * right[:, None]).conj().reshape(block.shape).to(block.dtype)
        usual = direction * (1.5 + fixed_noise(direction.real))
    return can_change(block, direction, usual, limit=10 * torch.finfo(block.dtype).eps ** 0.5)


def _pivots(matrix: Tensor, eps: float, name: str) -> Pivots:
    with transforms_suspended():
        plain, size = unwrapped(matrix)[0].numpy(force=True), matrix.shape[-1]
    if not np.isfinite(plain).all():
        raise ValueError(f"{name} is not finite")
    plain = plain.astype(np.promote_types(plain.dtype, float)).reshape(-1, size, size)
    pivots = find_pivots(plain, eps)
    if (smallest := pivots.smallest.min(initial=1.0)) * _MOST_ROUNDING < eps**0.5:
        warn_accuracy(
            f"{name} is nearly singular, so rounding may change the solution by {eps / smallest:.0e} of its size. "
            "Make it exactly singular, choose variables in which it is closer to diagonal, or use a wider dtype."
        )
    elif (misfit := rank_misfit(plain, pivots)) > _MOST_ROUNDING * eps**0.5:
        warn_accuracy(
            f"{name} is singular only if small entries change by {misfit:.0e} of their size, and the solution may be "
            "as far off. Rounding does that where a small capacitance is added to a large one. Build it in a wider "
            "dtype, or choose variables in which it is closer to diagonal."
        )
    return pivots


def _require_no_transform() -> None:
    if transform_is_active():
        raise NotImplementedError("a singular mass matrix needs plain autograd, not torch.func or forward mode")


def _check_dae(layout: Layout, jumps: Jumps | None) -> None:
    _require_no_transform()
    if jumps and jumps.update and _has_repeats(read_numbers(jumps.times, "jumps.times")):
        raise NotImplementedError(
            "with a singular mass matrix, two jumps with `update` cannot have the same time, because the second "
            "would see old algebraic variables. Make them one jump."
        )
    if layout.width > LARGEST_DENSE:
        remedy = "" if layout.per_sample else " If it is a batch, pass per_sample=True."
        raise NotImplementedError(
            f"with a singular mass matrix, at most {LARGEST_DENSE} numbers of the state can share their steps, "
            f"and here {layout.width} do.{remedy}"
        )


def _has_repeats(times: Array) -> bool:
    return bool((np.diff(np.sort(np.atleast_1d(times), axis=0), axis=0) == 0).any())


def _is_like(slope: Any, leaf: Leaf) -> bool:
    """Return whether `slope` suits the leaf, as far as a product with `T` would hide or stumble over a fault."""
    if not (isinstance(slope, Tensor) and slope.shape == leaf.shape):
        return False
    return slope.dtype in (leaf.dtype, leaf.dtype.to_real()) or autocast_dtype(slope.device) is not None


def _checked_blocks(mass: Any, layout: Layout) -> list[Any]:
    blocks = layout.split(mass, "mass")
    for leaf, block in zip(layout.leaves, blocks, strict=True):
        _check_block(block, leaf, layout)
    return blocks


def _times(block: Any, y: Tensor) -> Tensor:
    """The product avoids `matmul`, which TF32 and autocast would silently cut to three digits."""
    if isinstance(block, Projector):
        return block.diagonal * (y + _times(block.factor, _times(block.mass, y - block.diagonal * y)))
    is_matrix = isinstance(block, Tensor) and block.ndim > 0
    return (block * y.unsqueeze(-2)).sum(dim=-1) if is_matrix else block * y


def _check_kinds(mass: Any) -> None:
    if isinstance(mass, Mapping | tuple | list):
        for part in mass.values() if isinstance(mass, Mapping) else mass:
            _check_kinds(part)
    elif not isinstance(mass, Tensor | numbers.Real):
        hint = "It is constant, so it cannot be a function." if callable(mass) else "Use torch.as_tensor."
        raise TypeError(f"mass must be a tensor, or one for each tensor of y0, not {a_type(mass)}. {hint}")


def _check_block(block: Any, leaf: Leaf, layout: Layout) -> None:
    name, state = f"mass{leaf.path}", f"y0{leaf.path}"
    if isinstance(block, numbers.Real):
        return
    if not isinstance(block, Tensor):
        raise TypeError(f"{name} must be a tensor, as {state} is, not {a_type(block)}. Use torch.as_tensor.")
    if block.layout != torch.strided:
        raise TypeError(f"{name} must be dense, not {block.layout}. Use .to_dense().")
    if block.dtype not in (leaf.dtype, leaf.dtype.to_real()):
        raise TypeError(f"{name} is {block.dtype}, but {state} is {leaf.dtype}. Give them the same dtype.")
    if block.device != layout.device:
        raise ValueError(f"{name} is on {block.device}, but {state} is on {layout.device}")
    if block.ndim and not _fits(tuple(block.shape), tuple(leaf.shape), layout.per_sample):
        raise ValueError(
            f"{name} has shape {tuple(block.shape)}, but {state} has shape {tuple(leaf.shape)}. It must be (n, n) for "
            "a state whose last dimension is n, or (B, n, n) for a batch (B, n). For a diagonal, use torch.diag."
        )


def _fits(matrix: tuple[int, ...], state: tuple[int, ...], per_sample: bool) -> bool:
    """Return whether the matrix acts on the state's last dimension, which must not be that of the samples."""
    if not (2 <= len(matrix) <= len(state) + 1 and len(state) > per_sample and matrix[-2:] == state[-1:] * 2):
        return False
    return all(own in (1, size) for own, size in zip(reversed(matrix[:-2]), reversed(state[:-1]), strict=False))
