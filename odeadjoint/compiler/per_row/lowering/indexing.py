"""Lowering rules for operators whose indices are data: gathers, scatters and searches.

A constant that is indexed stays in global memory as a *table*, whose sizes the kernels get at run time. Any other
tensor is held by the row itself, and is indexed by a masked sum over all of its entries.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from odeadjoint.compiler.per_row.instructions import Space
from odeadjoint.compiler.per_row.lowering.arithmetic import operand
from odeadjoint.compiler.per_row.lowering.builder import MixesRows, Unsupported, Value
from odeadjoint.compiler.per_row.lowering.call import Rule, RuleCall, Term
from odeadjoint.compiler.tracing.program import Ref
from odeadjoint.core.host import Array

_LONGEST_DIMENSION, _LARGEST_TABLE = 2**24, 2**31  # which float32 and a 32-bit offset can count


class _Indexing(NamedTuple):
    """How the entries of a *selection*, such as `x[i, :]`, lie in the tensor `x` that is indexed."""

    shape: tuple[int, ...]  # of the selection
    positions: list[int | Term]  # for each dimension of `x`: the selection's dimension that runs along it, or an index
    wraps: bool  # whether negative indices count from the end


def _advanced_indexing(call: RuleCall, sizes: Sequence[int]) -> _Indexing:
    """Return the indexing of `x[indices]`. The indices' dimensions come first unless the indices are adjacent."""
    given = {dim: ref for dim, ref in enumerate(call["indices"]) if ref is not None}
    shapes = [call.tensors.shape(ref) for ref in given.values()]
    ndim, others = max(map(len, shapes)), [dim for dim in range(len(sizes)) if dim not in given]
    common = [max(x[dim] for x in shapes if len(x) >= -dim) for dim in range(-ndim, 0)]
    start = min(given) if max(given) - min(given) < len(given) else 0
    positions: dict[int, int | Term] = {dim: n + ndim * (n >= start) for n, dim in enumerate(others)}
    for (dim, ref), shape in zip(given.items(), shapes, strict=True):
        dims = range(start + ndim - len(shape), start + ndim)
        is_identity = sizes[dim] in shape and math.prod(shape) == sizes[dim] and call.tensors.constants.is_range(ref)
        is_identity = is_identity and sizes[dim] > 1 and dims[shape.index(sizes[dim])] not in positions.values()
        positions[dim] = dims[shape.index(sizes[dim])] if is_identity else (ref, dims)
    kept = [sizes[dim] for dim in others]
    return _Indexing((*kept[:start], *common, *kept[start:]), [positions[x] for x in range(len(sizes))], wraps=True)


def _indexing(call: RuleCall) -> _Indexing:
    sizes = call.tensors.shape(call["self"])
    if not sizes or not math.prod(sizes):
        raise Unsupported("on a tensor without dimensions or entries")
    if "indices" in call.arguments:
        return _advanced_indexing(call, sizes)
    dim, index = call["dim"] % len(sizes), call.tensors.shape(call["index"])
    is_vector = call.name.startswith("index_")
    shape = (*sizes[:dim], math.prod(index), *sizes[dim + 1 :]) if is_vector else index
    if (*shape[:dim], *shape[dim + 1 :]) != (*sizes[:dim], *sizes[dim + 1 :]) or len(shape) != len(sizes):
        raise Unsupported("with an index that covers only a part of the other dimensions")
    term = call["index"], [dim][: len(index)] if is_vector else range(len(sizes))
    return _Indexing(shape, [term if x == dim else x for x in range(len(sizes))], wraps=False)


def _matches(index: int, position: int, size: int, wraps: bool) -> str:
    """Return the condition that the operand `index` selects the operand `position`."""
    return f"({{{index}}} == {{{position}}}" + f" || {{{index}}} + {size} == {{{position}}}" * wraps + ")"


def _gather(call: RuleCall) -> Value:
    if call["self"] not in call.tensors.values:
        return _fetch(call)
    (shape, positions, wraps), sizes = _indexing(call), call.tensors.shape(call["self"])
    indexed = {dim: x for dim, x in enumerate(positions) if not isinstance(x, int)}
    looped, ndim = {dim: len(shape) + n for n, dim in enumerate(indexed)}, len(shape) + len(indexed)
    terms = [(call["self"], [x if isinstance(x, int) else looped[dim] for dim, x in enumerate(positions)])]
    if (axis := call.row_axis([*terms, *indexed.values()], ())) is not None and axis >= len(shape):
        raise MixesRows
    operands, tests, checks = [call.arranged(terms[0], axis, ndim)], ["number(1) > 0"], ["number(1) > 0"]
    for dim, term in indexed.items():
        index, size = len(operands), sizes[dim]
        operands += [call.arranged(term, axis, ndim), call.builder.counter(size, looped[dim], ndim)]
        tests.append(_matches(index, index + 1, size, wraps))
        checks.append(f"{{{index}}} >= {-size * wraps} && {{{index}}} < {size}")
    expression = f"{' && '.join(tests)} ? {{0}} : {' && '.join(checks)} ? number(0) : not_a_number()"
    loop = [*call.tensors.local_shape(shape, axis), *(sizes[dim] for dim in indexed)]
    return Value(call.builder.compute(expression, operands, loop, len(indexed)), axis)


def _scatter(call: RuleCall) -> Value:
    """Lower the transpose of a gather. An assignment needs a single index, since the order of several is undefined."""
    (shape, positions, wraps), count = _indexing(call), len(call.shape)
    others = [dim for dim in range(len(shape)) if dim not in positions]
    adds = call.arguments.get("accumulate", call.name != "scatter")
    if call.arguments.get("alpha", 1) != 1 or "reduce" in call.arguments:
        raise Unsupported("with a factor or a reduction")
    if not adds and math.prod(shape[dim] for dim in others) != 1:
        raise Unsupported("to assign through a tensor of indices")
    looped = [positions.index(dim) if dim in positions else count + others.index(dim) for dim in range(len(shape))]
    indexed = {dim: (x[0], [looped[d] for d in x[1]]) for dim, x in enumerate(positions) if not isinstance(x, int)}
    given, ndim = (
        next(call[x] for x in ("values", "source", "src", "value") if x in call.arguments),
        count + len(others),
    )
    terms = [(given, looped[len(shape) - len(call.tensors.shape(given)) :])] if isinstance(given, Ref) else []
    if (axis := call.row_axis([*terms, *indexed.values(), call.broadcast(call["self"])], ())) in indexed:
        raise MixesRows
    operands = [call.arranged(x, axis, ndim) for x in terms] or [call.builder.filled([1] * ndim, float(given))]
    tests = ["number(1) > 0"]
    for dim, term in indexed.items():
        tests.append(_matches(len(operands), len(operands) + 1, call.shape[dim], wraps))
        operands += [call.arranged(term, axis, ndim), call.builder.counter(call.shape[dim], dim, ndim)]
    loop, test = call.tensors.local_shape([*call.shape, *(shape[dim] for dim in others)], axis), " && ".join(tests)
    axis = axis if axis is not None and axis < count else None  # or else each row holds its term of a sum
    old = operand(call, "self", axis)
    if not adds:
        operands.append(old.reshape(*old.shape, *[1] * len(others)))
        return Value(
            call.builder.compute(f"{test} ? {{0}} : {{{len(operands) - 1}}}", operands, loop, len(others)), axis
        )
    places = call.builder.compute(f"{test} ? {{0}} : number(0)", operands, loop, len(others))
    return Value(call.builder.compute("{0} + {1}", [places, old], places.shape), axis)


def _table(call: RuleCall, ref: Ref) -> int:
    sizes = call.tensors.shape(ref)
    if max(sizes) >= _LONGEST_DIMENSION or not 0 < math.prod(sizes) < _LARGEST_TABLE:
        raise Unsupported(f"on a table of shape {sizes}")
    return call.tensors.constants.table(ref)


def _position(call: RuleCall, dim: int, axis: int | None) -> Array:
    """Return an operand that holds each entry's position along the result's `dim`."""
    local, ndim = call.tensors.local_shape(call.shape, axis)[dim], len(call.shape)
    counter = call.builder.counter(local, dim, ndim)
    if dim != axis:
        return counter
    row = call.builder.allocate([1] * ndim, Space.ROW)
    return row if local == 1 else call.builder.compute(f"{{0}} * {local} + {{1}}", [row, counter], counter.shape)


def _call_of(function: str, options: Sequence[int], operands: Sequence[Array]) -> str:
    return f"{function}(tables, {', '.join([*map(str, options), *(f'{{{n}}}' for n in range(len(operands)))])})"


def _fetch(call: RuleCall) -> Value:
    _, positions, wraps = _indexing(call)
    axis, ndim = call.row_axis([x for x in positions if not isinstance(x, int)], call.shape), len(call.shape)
    operands = [_position(call, x, axis) if isinstance(x, int) else call.arranged(x, axis, ndim) for x in positions]
    expression = _call_of("fetch", [_table(call, call["self"]), int(wraps)], operands)
    return Value(call.builder.compute(expression, operands, call.tensors.local_shape(call.shape, axis)), axis)


def _search(call: RuleCall) -> Value:
    table = call["boundaries" if call.name == "bucketize" else "sorted_sequence"]
    if call.arguments.get("sorter") is not None:
        raise Unsupported("with a sorter")
    right, ndim = call["right"] or call.arguments.get("side") == "right", len(call.shape)
    *leading, size = call.tensors.shape(table)
    terms: list[Term] = [call.broadcast(call["self"])] if isinstance(call["self"], Ref) else []
    if table not in call.tensors.values:
        axis = call.row_axis(terms, ())
        operands = [operand(call, "self", axis), *(_position(call, dim, axis) for dim in range(len(leading)))]
        expression = _call_of("search", [_table(call, table), int(right)], operands)
        return Value(call.builder.compute(expression, operands, call.tensors.local_shape(call.shape, axis)), axis)
    terms.append((table, [*range(len(leading)), ndim]))
    if (axis := call.row_axis(terms, ())) == ndim:
        raise MixesRows
    operands = [call.arranged(terms[-1], axis, ndim + 1), operand(call, "self", axis)[..., None]]
    loop = [*call.tensors.local_shape(call.shape, axis), size]
    return Value(call.builder.compute("!({0} > {1})" if right else "!({0} >= {1})", operands, loop, 1), axis)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("index", "_unsafe_index", "index_select", "gather"), _gather),
    **dict.fromkeys(("index_put", "_unsafe_index_put", "index_add", "scatter", "scatter_add"), _scatter),
    **dict.fromkeys(("searchsorted", "bucketize"), _search),
}
