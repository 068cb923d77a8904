"""Formulas: operators that can be computed one element at a time, and so fused into another kernel."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from odeadjoint.compiler.batched.access import Access
from odeadjoint.compiler.batched.inverse import lazy_inverse
from odeadjoint.compiler.batched.matmul import Matmul, is_small, split_k_matmul
from odeadjoint.compiler.operators import CONCATS, SLICE_SCATTERS, positional, template
from odeadjoint.compiler.tracing.program import Meta, Op, Ref, is_contiguous, is_dense

C_TYPES = {torch.float32: "float", torch.float64: "double", torch.bool: "bool"}

LONGEST_SUM = 16  # terms that one thread adds up. Longer sums go to PyTorch's reduction.
MOST_PARTS = 32  # operands of a concat
MOST_SPLITS = 96  # partial results of a split-k matmul, which are summed in a loop
_SLOW_FUNCTIONS = ("exp", "log", "sin", "cos", "tan", "erf", "pow", "fmod")


class Writer(Protocol):
    """The code generator, as a formula uses it. Each method emits C and returns the name of a variable."""

    def read(self, access: Access, offset: str) -> str:
        """Load or compute the element at `offset` in the root of `access`."""

    def choose(self, c_type: str, cases: Sequence[tuple[str, Callable[[], str]]]) -> str:
        """Evaluate the first case whose condition holds, or else the last case."""

    def looped_sum(self, access: Access, offset: str) -> str:
        """Sum along the first dimension of `access`, which must be in memory, starting at `offset`."""

    def address(self, access: Access, offset: str) -> str:
        """Point to the element at `offset` in the root of `access`, which must be in memory."""


@dataclass(frozen=True)
class Elementwise:
    """An elementwise operator."""

    result: Access
    operands: tuple[Access, ...]  # broadcast to the result's shape
    expression: str  # with `{0}`, `{1}`, ... for the operands
    reads_per_operand = 1

    @property
    def cost(self) -> int:
        return 1 + 6 * sum(map(self.expression.count, _SLOW_FUNCTIONS))

    def emit(self, writer: Writer, offset: str) -> str:
        pairs = [self.result.coalesced(x) for x in self.operands]
        offsets = [offset if x.in_step_with(result) else x.offset_of(result.indices_of(offset)) for result, x in pairs]
        return self.expression.format(*map(writer.read, self.operands, offsets))


@dataclass(frozen=True)
class Concat:
    """A concat or slice scatter: each part lies along `dim` from its own start, and `background` fills the rest."""

    result: Access
    parts: tuple[tuple[int, Access], ...]
    dim: int
    background: Access | None  # or zeros
    c_type: str
    cost = 2
    reads_per_operand = 1

    @property
    def operands(self) -> tuple[Access, ...]:
        return (*(part for _, part in self.parts), *([self.background] if self.background else []))

    def emit(self, writer: Writer, offset: str) -> str:
        indices = self.result.indices_of(offset)

        def reader(access: Access | None, start: int) -> Callable[[], str]:
            shifted = [*indices[: self.dim], f"({indices[self.dim]} - {start}u)", *indices[self.dim + 1 :]]
            return lambda: writer.read(access, access.offset_of(shifted)) if access else "0"

        # The subtraction wraps around below the start, so one comparison checks both ends.
        cases = [
            (f"{indices[self.dim]} - {start}u < {x.shape[self.dim]}u", reader(x, start)) for start, x in self.parts
        ]
        return writer.choose(self.c_type, [*cases, ("", reader(self.background, 0))])


@dataclass(frozen=True)
class Roll:
    """A cyclic shift, by `shifts[dim]` places along each dimension."""

    result: Access
    operands: tuple[Access]
    shifts: tuple[int, ...]
    cost = 2
    reads_per_operand = 1

    def emit(self, writer: Writer, offset: str) -> str:
        dims = zip(self.result.indices_of(offset), self.result.shape, self.shifts, strict=True)
        indices = [f"(({i} + {-shift % size}u) % {size}u)" if shift % size else i for i, size, shift in dims]
        return writer.read(self.operands[0], self.operands[0].offset_of(indices))


@dataclass(frozen=True)
class ShortSum:
    """An unrolled sum of at most `LONGEST_SUM` terms."""

    result: Access  # with the summed dimensions kept
    operands: tuple[Access]
    cost = 1

    @property
    def reads_per_operand(self) -> int:
        return self.operands[0].numel // self.result.numel

    def emit(self, writer: Writer, offset: str) -> str:
        (source,) = self.operands
        dims = zip(self.result.indices_of(offset), self.result.shape, source.shape, strict=True)
        choices = [[index] if kept == size else [f"{i}u" for i in range(size)] for index, kept, size in dims]
        return " + ".join(writer.read(source, source.offset_of(indices)) for indices in itertools.product(*choices))


@dataclass(frozen=True)
class LoopedSum:
    """A sum, computed in a loop, along the first dimension of an operand in memory."""

    result: Access  # without the summed dimension
    operands: tuple[Access]
    reads_per_operand = 1

    @property
    def cost(self) -> int:
        return self.operands[0].shape[0]

    def emit(self, writer: Writer, offset: str) -> str:
        (source,) = self.operands
        return writer.looped_sum(source, source.offset_of(["0u", *self.result.indices_of(offset)]))


@dataclass(frozen=True)
class Dot:
    """On a CPU, the sum along `dim` of one operand in memory, or of the product of two."""

    result: Access  # with the summed dimension kept
    operands: tuple[Access, ...]  # of one shape
    dim: int
    cost = 2**20  # so that it is never recomputed
    reads_per_operand = 1

    def emit(self, writer: Writer, offset: str) -> str:
        indices, sizes = self.result.indices_of(offset), [self.operands[0].shape[self.dim]]
        sizes += [x.stride[self.dim] for x in self.operands]
        addresses = [writer.address(x, x.offset_of(indices)) for x in self.operands]
        return f"dot<{', '.join(map(str, sizes))}>({', '.join(addresses)})"


Formula = Elementwise | Concat | Roll | ShortSum | LoopedSum | Dot | Matmul


def formula_for(op: Op, accesses: dict[Ref, Access], metas: list[Meta]) -> Formula | None:
    """Return the formula that computes `op` inside a generated kernel, or None if there is none."""
    if len(op.results) != 1 or (ref := op.results[0]) is None or not is_dense(metas[ref].shape, metas[ref].stride):
        return None
    refs = [ref, *op.operands()]
    if op.operator is lazy_inverse or not all(is_plain(metas[x], accesses[x]) for x in refs):
        return None
    if op.operator in (torch.ops.aten.mm.default, split_k_matmul):
        return _matmul(op, accesses[ref], accesses, metas[ref].dtype.itemsize)
    name, arguments = op.name, op.arguments
    dtypes = {metas[x].dtype for x in refs}
    if name in CONCATS or name in SLICE_SCATTERS:
        return _concat(name, arguments, accesses[ref], accesses, C_TYPES[dtypes.pop()]) if len(dtypes) == 1 else None
    if name == "roll":
        return _roll(arguments, accesses[ref], accesses[arguments["self"]])
    if name == "sum":
        summable = len(dtypes) == 1 and torch.bool not in dtypes
        return _sum(arguments, accesses[ref], accesses[arguments["self"]]) if summable else None
    floats = dtypes - {torch.bool}
    if len(floats) > 1 or (expression := template(name, arguments, boolean=not floats)) is None:
        return None
    return _elementwise(expression, arguments, accesses[ref], accesses, floats.pop() if floats else torch.bool)


def is_plain(meta: Meta, access: Access) -> bool:
    """Return whether a kernel can address the tensor: a C type, no lazy sign, not empty, and 32-bit offsets."""
    reach = access.offset + sum(size * stride for size, stride in zip(access.shape, access.stride, strict=True))
    return meta.dtype in C_TYPES and not any(meta.lazy_signs) and access.numel > 0 and max(access.numel, reach) < 2**31


def _elementwise(
    expression: str, arguments: dict[str, Any], result: Access, accesses: dict[Ref, Access], dtype: torch.dtype
) -> Elementwise | None:
    c_type, suffix = C_TYPES[dtype], "" if dtype == torch.float64 else "f"
    expression, names = positional(expression)
    fields, operands = [], list[Access]()
    for value in (arguments[name] for name in names):
        if isinstance(value, Ref):
            fields.append(f"{c_type}({{{len(operands)}}})")
            operands.append(accesses[value].broadcast(result.shape))
        elif isinstance(value, int | float) and abs(value) <= float(np.finfo(np.float32).max):
            number = float(value if dtype == torch.float64 else np.float32(value))
            fields.append(f"{c_type}({number!r}{suffix})")
        else:
            return None
    return Elementwise(result, tuple(operands), expression.format(*fields, T=c_type, f=suffix))


def _concat(
    name: str, arguments: dict[str, Any], result: Access, accesses: dict[Ref, Access], c_type: str
) -> Concat | None:
    dim = arguments["dim"] % len(result.shape)
    size, background = result.shape[dim], accesses[arguments["self"]] if name.endswith("scatter") else None
    if name in CONCATS:
        parts, start = [accesses[x] for x in arguments["tensors"]], 0
    else:
        parts = [accesses[arguments["src" if background else "grad_output"]]]
        start = arguments["index"] % size if "index" in arguments else slice(arguments["start"], None).indices(size)[0]
    if name == "stack" or name.startswith("select"):
        parts = [x.unsqueeze(dim) for x in parts]
    if arguments.get("step", 1) != 1 or len(parts) > MOST_PARTS:
        return None
    starts = itertools.accumulate((x.shape[dim] for x in parts), initial=start)
    return Concat(result, tuple(zip(starts, parts, strict=False)), dim, background, c_type)


def _roll(arguments: dict[str, Any], result: Access, source: Access) -> Roll | None:
    rank, dims = len(source.shape), list(arguments.get("dims") or [0] * (len(source.shape) == 1))
    if not (rank and dims):  # which rolls the flattened tensor
        return None
    moves = list(zip(dims, arguments["shifts"], strict=True))
    return Roll(result, (source,), tuple(sum(n for dim, n in moves if dim % rank == i) for i in range(rank)))


def _matmul(op: Op, result: Access, accesses: dict[Ref, Access], itemsize: int) -> Matmul | None:
    if op.operator is torch.ops.aten.mm.default:
        left, right = (accesses[ref] for ref in op.args)
        is_suitable = is_contiguous(result.shape, result.stride) and is_small(left, right)
        return Matmul(result, (left,), (right,), left.shape[1], itemsize) if is_suitable else None
    lefts, rights = (tuple(accesses[ref] for ref in refs) for refs in op.args[:2])
    return Matmul(result, lefts, rights, op.args[2], itemsize)


def _sum(arguments: dict[str, Any], result: Access, source: Access) -> ShortSum | LoopedSum | None:
    if not source.shape:
        return None
    dims = sorted(dim % len(source.shape) for dim in arguments.get("dim") or range(len(source.shape)))
    if math.prod(source.shape[dim] for dim in dims) > LONGEST_SUM:
        is_short = dims == [0] and source.shape[0] <= MOST_SPLITS and not arguments.get("keepdim")
        return LoopedSum(result, (source,)) if is_short else None
    for dim in () if arguments.get("keepdim") else dims:
        result = result.unsqueeze(dim)
    return ShortSum(result, (source,))
