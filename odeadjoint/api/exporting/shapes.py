"""States with dynamic sizes, which an export fixes at those of its example as soon as Python reads them."""

import copy
import math
from collections.abc import Sequence
from typing import Any

import torch

from odeadjoint.core.layout import Layout
from odeadjoint.core.torch_private import export_suspended


def layouts(y0: Any, per_sample: bool) -> tuple[Layout, Layout]:
    """The layout of `y0`, and a static one, in which each dynamic size is one."""
    shared = Layout(y0, per_sample=False)
    tensors = shared.split(y0, "y0")
    with export_suspended():
        stand_ins = [torch.empty((), dtype=x.dtype, device=x.device).expand(_static(x.shape)) for x in tensors]
        static = Layout(shared.assemble(stand_ins), per_sample)
    layout = copy.copy(static)
    layout.rows = tensors[0].shape[0] if per_sample else 1
    layout.leaves = [
        leaf._replace(shape=x.shape, width=leaf.width * math.prod(dynamic_sizes(x.shape[per_sample:])))
        for leaf, x in zip(static.leaves, tensors, strict=True)
    ]
    layout.width = sum(leaf.width for leaf in layout.leaves)
    return layout, static


def _static(shape: Sequence[Any]) -> list[int]:
    return [size if isinstance(size, int) else 1 for size in shape]


def dynamic_sizes(shape: Sequence[Any]) -> list[Any]:
    return [size for size in shape if not isinstance(size, int)]
