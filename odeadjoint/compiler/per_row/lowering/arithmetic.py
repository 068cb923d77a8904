"""Lowering rules for elementwise operators, reductions and matmuls."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from odeadjoint.compiler.operators import ARITHMETIC, INTEGER_SAFE, MATMULS, positional, template
from odeadjoint.compiler.per_row.instructions import REDUCERS, Space, Total
from odeadjoint.compiler.per_row.lowering.builder import MixesRows, Unsupported, Value
from odeadjoint.compiler.per_row.lowering.call import Rule, RuleCall, Term
from odeadjoint.compiler.tracing.program import Ref
from odeadjoint.core.host import Array


def elementwise(call: RuleCall) -> Value:
    """Lower an elementwise operator. A boolean is stored as zero or one, and an integer as a float."""
    refs = [x for x in call.arguments.values() if isinstance(x, Ref)]
    is_logical = call.result.dtype == torch.bool and call.name in ("add", "mul")
    if (formula := template(call.name, call.arguments, is_logical)) is None:
        raise Unsupported("in a way that has no rule" if call.name in ARITHMETIC else "")
    axis = call.row_axis([call.broadcast(ref) for ref in refs], call.shape)
    expression, names = positional(formula)
    operands = [operand(call, name, axis) for name in names]
    if call.name == "add" and (places := _sparse_sum(call, operands, axis)) is not None:
        return Value(places, axis)
    if call.result.dtype == torch.bool:
        expression = f"number({expression}) != 0"
    elif not call.result.dtype.is_floating_point:
        if call.name not in INTEGER_SAFE:
            raise Unsupported("on integers")
        expression = f"exact(trunc(number({expression})))"
    return Value(call.builder.compute(expression, operands, call.tensors.local_shape(call.shape, axis)), axis)


def _sparse_sum(call: RuleCall, operands: list[Array], axis: int | None) -> Array | None:
    """Return the places of a sum in which at most one entry has two terms that are not known zeros, or else None.

    The derivative of `y[i]` is zero but for one entry, so without this each would cost a loop over all of `y`.
    """
    shape, zero = call.tensors.local_shape(call.shape, axis), call.builder.filled((), 0.0)
    if not call.result.dtype.is_floating_point or call["alpha"] != 1 or math.prod(shape) < 2:
        return None
    left, _, right = (np.broadcast_to(x, shape) for x in operands)
    places, has_both = np.where(left == zero, right, left), (left != zero) & (right != zero)
    if has_both.sum() > 1:
        return None
    if has_both.any():
        places[has_both] = call.builder.compute("{0} + {1}", [left[has_both], right[has_both]], [1])
    return places


def operand(call: RuleCall, name: str, axis: int | None) -> Array:
    """Return an argument of an elementwise operator, as an operand of a loop over the result."""
    if isinstance(call[name], Ref):
        return call.arranged(call.broadcast(call[name]), axis, len(call.shape))
    if not isinstance(call[name], int | float):
        raise Unsupported("with a complex number")
    return call.tensors.constants.number(float(call[name])).reshape([1] * len(call.shape))


def _summed(
    call: RuleCall, expression: str, terms: Sequence[Term], shape: Sequence[int], count: int = 1, reduction: str = "sum"
) -> Value:
    """Emit a loop over `shape` that reduces the last `count` dimensions. A sum over rows yields one row's term."""
    axis = call.row_axis(terms, ())
    operands = [call.arranged(term, axis, len(shape)) for term in terms]
    places = call.builder.compute(expression, operands, call.tensors.local_shape(shape, axis), count, reduction)
    if axis is not None and axis >= places.ndim and reduction != "sum":
        raise MixesRows
    return Value(places, axis if axis is not None and axis < places.ndim else None)


def _reduce(call: RuleCall) -> Value:
    shape, given = call.tensors.shape(call["self"]), call.arguments.get("dim")
    dims = sorted({dim % max(len(shape), 1) for dim in ([given] if type(given) is int else given or range(len(shape)))})
    kept = [dim for dim in range(len(shape)) if dim not in dims]
    order = kept + dims[: len(shape)]
    term, count = (call["self"], np.argsort(order).tolist()), len(order) - len(kept)
    reduction = call.name if call.name in REDUCERS else "sum"
    places, axis = _summed(call, "{0}", [term], [shape[dim] for dim in order], count, reduction)
    if call.name == "mean":
        divided = f"{{0}} / number({math.prod(shape) // math.prod(call.shape)})"
        places = call.builder.compute(divided, [places], places.shape)
    axis = kept[axis] if axis is not None and call.arguments.get("keepdim") else axis
    return Value(_in_dtype(call, places).reshape(call.tensors.local_shape(call.shape, axis)), axis)


def _scan(call: RuleCall) -> Value:
    """Lower a cumulative sum or product: each entry reduces those up to itself."""
    ndim, reduction = len(call.shape), call.name.removeprefix("cum")
    dim, axis = call["dim"] % ndim, call.tensors.axis(call["self"])
    if dim == axis:
        raise MixesRows
    source = call.arranged((call["self"], [ndim if x == dim else x for x in range(ndim)]), axis, ndim + 1)
    positions = [call.builder.counter(call.shape[dim], x, ndim + 1) for x in (ndim, dim)]
    expression = f"{{1}} <= {{2}} ? {{0}} : {REDUCERS[reduction][0]}"
    shape = [*call.tensors.local_shape(call.shape, axis), call.shape[dim]]
    return Value(_in_dtype(call, call.builder.compute(expression, [source, *positions], shape, 1, reduction)), axis)


def _in_dtype(call: RuleCall, places: Array) -> Array:
    """Return a reduction's entries as the result's dtype holds them."""
    dtype = call.result.dtype
    if dtype.is_floating_point:
        return places
    if call.tensors.metas[call["self"]].dtype.is_floating_point:
        raise Unsupported(f"with {dtype}")
    return call.builder.compute("{0} != 0" if dtype == torch.bool else "exact({0})", [places], places.shape)


def _factors(call: RuleCall) -> tuple[list[Term], list[int]]:
    """Return the two factors of a matmul, and its loop's shape (batch, n, m, k)."""
    terms: list[Term] = [(call[name], dims) for name, dims in MATMULS[call.name]]
    sizes = {dim: n for ref, dims in terms for dim, n in zip(dims, call.tensors.shape(ref), strict=True)}
    return terms, [sizes.get(dim, 1) for dim in range(4)]


def _matmul(call: RuleCall) -> Value:
    terms, shape = _factors(call)
    places, axis = _linear(call, terms, shape) or _summed(call, "{0} * {1}", terms, shape)
    dims = sorted({dim for _, own in terms for dim in own} - {3})
    axis = None if axis is None else dims.index(axis)
    return Value(places.reshape(call.tensors.local_shape(call.shape, axis)), axis)


def _linear(call: RuleCall, terms: list[Term], shape: list[int]) -> Value | None:
    """Lower a matmul with weights that all rows share, which has a faster routine. Return None for other matmuls."""
    tensors, axis = call.tensors, call.row_axis(terms, ())
    (left, left_dims), (right, right_dims) = terms
    if (len(left_dims), len(right_dims)) != (2, 2) or (left in tensors.values) == (right in tensors.values):
        return None
    from_left = right in tensors.values
    if axis not in (None, 2 if from_left else 1) or not math.prod(shape):
        return None
    weights = tensors.constants.load(left if from_left else right, None, transposed=from_left)
    weights = weights.T if from_left else weights
    if call.builder.space_of(weights) != Space.SHARED or (np.diff(weights.ravel()) != 1).any():
        return None
    values = tensors.values[right].places.T if from_left else tensors.values[left].places
    places = call.builder.matmul(call.builder.in_work_space(values), weights)
    return Value((places.T if from_left else places)[None], axis)


def accumulate_matmul(call: RuleCall) -> Total | None:
    """Accumulate a weight-gradient matmul with no per-row copy, and return its total. None for other calls."""
    if call.name != "mm" or not all(call[name] in call.tensors.values for name in ("self", "mat2")):
        return None
    terms, shape = _factors(call)
    if (axis := call.row_axis(terms, ())) not in (None, 3) or not math.prod(shape):
        return None
    left, right = (call.builder.in_work_space(call.arranged(term, axis, 4)) for term in terms)
    factors, is_transposed = [left[0, :, 0].T, right[0, 0].T], call.shape[0] > call.shape[1]
    return Total(
        call.builder.accumulate_outer(*factors[:: -1 if is_transposed else 1]), call.shape, None, is_transposed
    )


RULES: dict[str, Rule] = {
    **dict.fromkeys((*REDUCERS, "mean"), _reduce),
    **dict.fromkeys(("cumsum", "cumprod"), _scan),
    **dict.fromkeys(MATMULS, _matmul),
}
