"""The operations in which models are written, so that one text serves PyTorch, NumPy and JAX."""

import operator
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional


class TorchOps:
    """Each is what one would write in PyTorch, so a solver sees plain code and gets no hints."""

    greater, less, remainder = operator.gt, operator.lt, operator.mod
    where, sign, floor, searchsorted = torch.where, torch.sign, torch.floor, torch.searchsorted
    abs, relu, clamp, minimum, maximum = torch.abs, torch.relu, torch.clamp, torch.minimum, torch.maximum
    sin, exp, tanh, sigmoid = torch.sin, torch.exp, torch.tanh, torch.sigmoid
    linear, softplus = functional.linear, functional.softplus
    leaky_relu = staticmethod(functional.leaky_relu)

    @staticmethod
    def branch(condition: Tensor, then: Callable[[], Tensor], otherwise: Callable[[], Tensor]) -> Tensor:
        if condition:
            return then()
        return otherwise()

    @staticmethod
    def take(table: Tensor, index: Tensor) -> Tensor:
        """The last entry also serves beyond the table's end."""
        return table[index.long().clamp(0, len(table) - 1)]

    @staticmethod
    def unbind(y: Tensor) -> tuple[Tensor, ...]:
        return y.unbind(-1)

    @staticmethod
    def stack(*parts: Tensor) -> Tensor:
        return torch.stack(parts, dim=-1)
