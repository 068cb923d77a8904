"""Nested tuples of tensors laid out in one buffer, so that a single copy moves them all."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.compiler.tracing.program import is_dense
from odeadjoint.core.torch_private import copy_all

_ALIGNMENT = 256  # bytes, as the allocator gives and as the fastest library kernels want


class Slot(NamedTuple):
    """The layout of one tensor in a packed tree."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    stride: tuple[int, ...]


class Schema:
    """The nesting and the memory layout of a packed tree. Schemas are interned, so they compare by identity."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        self.is_tensor = isinstance(skeleton, Slot)
        self.slots = list(_slots(skeleton))

        sizes = [math.prod(slot.shape) * slot.dtype.itemsize for slot in self.slots]
        *self._starts, self.nbytes = itertools.accumulate((n + -n % _ALIGNMENT for n in sizes), initial=0)

    def views(self, buffer: Tensor, count: int | None = None) -> list[Tensor]:
        """The tensors in these bytes, or the first `count` of them."""
        slots, base = self.slots[:count], int(buffer.storage_offset())
        typed = {dtype: buffer.view(dtype) for dtype in {slot.dtype for slot in slots}}
        return [
            typed[dtype].as_strided(shape, stride, (base + start) // dtype.itemsize)
            for (dtype, shape, stride), start in zip(slots, self._starts, strict=False)
        ]

    def value_in(self, buffer: Tensor) -> Any:
        """A lone tensor as it is, None for an empty tree, or else a packed tree."""
        return self.views(buffer)[0] if self.is_tensor else self._skeleton and PackedTree(self, buffer)

    def empty_rows(self, count: int, device: torch.device) -> "Tensor | PackedRows":
        """Room for `count` values. A lone tensor must be contiguous."""
        if self.is_tensor:
            return torch.empty(count, *self.slots[0].shape, dtype=self.slots[0].dtype, device=device)
        return PackedRows(self, torch.empty(count, self.nbytes, dtype=torch.uint8, device=device))

    def separate_views(self, buffer: Tensor) -> list[Tensor]:
        """Views that each seem to own their memory, as the tensors of a trace did."""
        storage, base = buffer.untyped_storage(), int(buffer.storage_offset())
        ends = [*self._starts, self.nbytes][1:]
        return [
            buffer.new_empty(0, dtype=slot.dtype).set_(storage[base + start : base + end], 0, slot.shape, slot.stride)
            for slot, start, end in zip(self.slots, self._starts, ends, strict=True)
        ]

    def nest(self, tensors: list[Tensor]) -> Any:
        return _nest(self._skeleton, iter(tensors))


class PackedTree:
    """An immutable value: either the tensors themselves, or the bytes that hold them."""

    _serials = itertools.count()

    def __init__(self, schema: Schema, contents: Tensor | list[Tensor]) -> None:
        self.schema, self.contents = schema, contents
        self.serial = next(self._serials)

    @staticmethod
    def of(tree: Any) -> "PackedTree":
        if isinstance(tree, PackedTree):
            return tree
        tensors: list[Tensor] = []
        return PackedTree(_schema(_skeleton(tree, tensors)), tensors)

    def tensors(self, count: int | None = None) -> list[Tensor]:
        return self.contents if isinstance(self.contents, list) else self.schema.views(self.contents, count)

    def laid_out(self) -> list[Tensor]:
        """The tensors, each copied if it does not have the strides of its slot."""
        pairs = zip(self.tensors(), self.schema.slots, strict=True)
        return [
            x.resolve_conj().resolve_neg()
            if x.stride() == slot.stride or x.is_contiguous()
            else x.new_empty_strided(*slot[1:]).copy_(x)
            for x, slot in pairs
        ]

    def in_one_piece(self) -> Any:
        """This tree, after copying its tensors to one buffer."""
        if isinstance(self.contents, list):
            buffer = torch.empty(self.schema.nbytes, dtype=torch.uint8, device=self.contents[0].device)
            self.copy_to(buffer, self.schema.views(buffer))
            self.contents = buffer
        return self

    def copy_to(self, buffer: Tensor, views: list[Tensor]) -> None:
        """Copy to bytes with this schema, whose tensors are `views`."""
        if isinstance(self.contents, Tensor):
            buffer.copy_(self.contents)
        elif len(views) == 1:
            views[0].copy_(self.contents[0])
        else:
            copy_all(views, self.contents)

    def unpack(self) -> Any:
        return self.schema.nest(self.tensors())


class PackedRows:
    """Packed trees of one schema, one in each row of a matrix of bytes."""

    def __init__(self, schema: Schema, rows: Tensor) -> None:
        self._schema, self.rows = schema, rows

    def __getitem__(self, index: int | slice) -> Any:
        return (PackedRows if isinstance(index, slice) else PackedTree)(self._schema, self.rows[index])

    def clone(self) -> "PackedRows":
        return PackedRows(self._schema, self.rows.clone())


class StaticBuffer:
    """Memory at a fixed address, into which packed trees of one schema are loaded for a graph to read."""

    def __init__(self, schema: Schema, device: torch.device) -> None:
        self.buffer = torch.empty(schema.nbytes, dtype=torch.uint8, device=device)
        self.tensors = schema.separate_views(self.buffer)

    def load(self, packed: PackedTree) -> None:
        packed.copy_to(self.buffer, self.tensors)


@functools.lru_cache(maxsize=4096)
def _schema(skeleton: Any) -> Schema:
    return Schema(skeleton)


def _skeleton(tree: Any, tensors: list[Tensor]) -> Any:
    if isinstance(tree, Tensor):
        tensors.append(tree)
        return _slot(tree.dtype, tuple(tree.shape), tree.stride())
    return None if tree is None else (type(tree), *[_skeleton(item, tensors) for item in tree])


@functools.lru_cache(maxsize=4096)
def _slot(dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> Slot:
    """A dense layout that keeps the tensor's order of dimensions, such as channels-last, if it has one."""
    usual = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    unusual = any(size > 1 and a != b for size, a, b in zip(shape, stride, usual, strict=True))
    return Slot(dtype, shape, stride if unusual and is_dense(shape, stride) else usual)


def _slots(skeleton: Any) -> Iterator[Slot]:
    if isinstance(skeleton, Slot):
        yield skeleton
    elif skeleton is not None:
        for item in skeleton[1:]:
            yield from _slots(item)


def _nest(skeleton: Any, tensors: Iterator[Tensor]) -> Any:
    if skeleton is None or isinstance(skeleton, Slot):
        return skeleton and next(tensors)
    kind, items = skeleton[0], [_nest(item, tensors) for item in skeleton[1:]]
    return kind(*items) if hasattr(kind, "_fields") else kind(items)
