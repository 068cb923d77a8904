"""Rewrites that merge many small matmuls into a few large ones, and split off biases for fusion."""

import functools
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.compiler.batched.access import resolve_views
from odeadjoint.compiler.batched.split_k import MM_OR_SUM, sums_many_rows
from odeadjoint.compiler.tracing.program import Op, Program, Ref, substitute
from odeadjoint.compiler.tracing.rewrites import decompose, with_strides

_aten = torch.ops.aten
_FULL_PRECISION = (torch.float32, torch.float64)  # narrower types would round their partial results
_LIBRARY_MATMULS = (_aten.mv.default, _aten.bmm.default)  # splitting a bias off one would only add a launch
_SMALLEST_BATCH = 3


class _Term(NamedTuple):
    """One summand of a tree of additions."""

    ref: Ref
    transposed: bool


def run_regrouped(program: Program, inputs: Sequence[Tensor]) -> list[Any]:
    """Run a simplified program in its rewritten form. Recording this call gives the rewritten program.

    A sum of matmuls with equal layouts, such as a weight's gradient over the stages of a step, becomes one matmul
    of the concatenated operands. A sum of reductions, such as a bias's gradient, likewise becomes one reduction.
    """
    sums, metas = _Sums(program), list(program.metas)
    values = dict(zip(program.inputs, inputs, strict=True))
    for op in program.ops:
        result, parts = op.results[0], decompose(op, metas) if _is_rewritable(op, program) else [op]
        if result is not None and (batches := sums.batches(result)):
            values[result] = with_strides(sums.add_up(batches, values), metas[result])
        elif parts != [op] and not any(part.operator in _LIBRARY_MATMULS for part in parts):
            for part in parts:
                values.update({ref: with_strides(x, metas[ref]) for ref, x in part.call(values.__getitem__)})
        else:
            values.update(op.call(values.__getitem__))
    return [None if ref is None else values[ref] for ref in program.outputs]


def _is_rewritable(op: Op, program: Program) -> bool:
    return not op.kwargs and all(program.metas[ref].dtype in _FULL_PRECISION for ref in op.operands())


class _Sums:
    """The trees of additions in a program, and the merging of their terms."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._accesses = resolve_views(program)
        self._producers = {ref: op for op in program.ops for ref in op.results}
        readers = [ref for op in program.ops if not op.is_view for ref in op.operands()]
        self._uses = Counter(self._accesses[ref].root for ref in [*readers, *program.outputs] if ref is not None)
        summands = [ref for op in program.ops if self._is_addition(op) for ref in op.args]
        self._partial = {self._accesses[ref].root for ref in summands if self._is_partial_sum(ref)}

    def batches(self, result: Ref) -> list[list[_Term]]:
        """Return the summands of `result` in mergeable groups, or an empty list if no group is worth merging."""
        if result in self._partial or not self._is_addition(self._producers[result]):
            return []
        groups = defaultdict(list)
        for term in self._terms(result, transposed=False):
            groups[self._merge_key(term)].append(term)
        single = [[term] for group in groups.values() if len(group) < _SMALLEST_BATCH for term in group]
        merged = [group for group in groups.values() if len(group) >= _SMALLEST_BATCH]
        return single + merged if merged else []

    def add_up(self, batches: list[list[_Term]], values: dict[Ref, Tensor]) -> Tensor:
        parts = [self._merge(terms, values) if len(terms) > 1 else values[terms[0].ref] for terms in batches]
        parts = [x.t() if terms[0].transposed else x for x, terms in zip(parts, batches, strict=True)]
        return functools.reduce(torch.add, parts)

    def _merge(self, terms: list[_Term], values: dict[Ref, Tensor]) -> Tensor:
        ops, view = [self._producers[self._accesses[term.ref].root] for term in terms], self._accesses[terms[0].ref]
        firsts = [values[op.args[0]] for op in ops]
        if ops[0].operator is _aten.mm.default:
            total = torch.cat([x.t() for x in firsts]).t().mm(torch.cat([values[op.args[1]] for op in ops]))
        else:
            is_long = sums_many_rows(ops[0], firsts[0].shape)
            operand = torch.cat(firsts) if is_long else functools.reduce(torch.add, firsts)
            total = ops[0].operator(operand, *ops[0].args[1:])
        return with_strides(total, self._program.metas[view.root]).as_strided(view.shape, view.stride, view.offset)

    def _terms(self, result: Ref, transposed: bool) -> Iterator[_Term]:
        for ref in self._producers[result].args:
            access = self._accesses[ref]
            if access.root in self._partial:
                yield from self._terms(access.root, transposed != (access != self._accesses[access.root]))
            else:
                yield _Term(ref, transposed)

    def _is_partial_sum(self, ref: Ref) -> bool:
        """Return whether `ref` is a sum with a single reader, or the transpose of such a sum."""
        access = self._accesses[ref]
        whole = self._accesses[access.root]
        flipped = whole.transposed() if len(whole.shape) == 2 else None
        has_one_reader = access in (whole, flipped) and self._uses[access.root] == 1
        return has_one_reader and self._is_addition(self._producers.get(access.root))

    def _is_addition(self, op: Op | None) -> bool:
        if op is None or op.operator is not _aten.add.Tensor or not _is_rewritable(op, self._program):
            return False
        return all(isinstance(x, Ref) for x in op.args) and len({self._program.metas[x][:2] for x in op.args}) == 1

    def _merge_key(self, term: _Term) -> Hashable:
        """Return a key that is equal for terms that can be merged."""
        access = self._accesses[term.ref]
        op, is_shared = self._producers.get(access.root), self._uses[access.root] > 1
        if op is None or op.operator not in MM_OR_SUM or not _is_rewritable(op, self._program) or is_shared:
            return object()
        layouts = substitute(op.args, lambda x: self._program.metas[x][1:3])
        return op.operator, repr(layouts), access[1:], self._program.metas[access.root].stride, term.transposed
