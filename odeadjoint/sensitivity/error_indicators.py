"""Cheap signs of what a solve is like, by which an estimate of its gradient's error can be brought forward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.field import EagerField
from odeadjoint.core.host import Array, as_real, widened
from odeadjoint.core.torch_private import vector_norms
from odeadjoint.sensitivity.batched_tape import BatchedTape
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.tape import Tape

_DIP = 30.0  # how much shorter a fast transition's steps are than some before it and some after


class Signs(NamedTuple):
    """What one sweep shows. They say nothing of the gradient's error, only whether a solve is like earlier ones."""

    steps: int
    pace: float  # the mean `h_lambda`, over that of a mode which the step size controller can see
    magnitudes: list[float]  # the largest entry of each parameter
    is_finite: bool
    is_at_rest: bool  # whether some row has not moved
    zeros: list[bool]  # which gradients are zero, as that of a wall's position is until the state reaches it


def read_signs(tape: Tape, h_lambda: Tensor, gradients: list[Tensor], failed: Array) -> Signs:
    """This waits for the device once."""
    *numbers, (at_rest,) = Readings(
        [*measure(tape.problem.field, gradients, h_lambda), [tape.rests(failed)]], h_lambda
    ).read()
    return as_signs(tape, numbers, tape.step_count, at_rest)


def measure(field: EagerField, gradients: list[Tensor], h_lambda: Tensor) -> list[Sequence[Tensor]]:
    """The sums of `h_lambda`, the largest entry of each parameter, and the size of each gradient."""
    with torch.no_grad():
        sizes = [x.abs() if x.is_complex() else x for x in _dense(field.parameters)]  # MPS has no complex norms
        totals = vector_norms([_plain(x) for x in _dense(gradients)], 1)  # a sum keeps NaN on every device
        return [h_lambda.view(-1).unbind(), vector_norms(sizes, torch.inf), totals]


def as_signs(tape: Tape, numbers: list[list[float]], steps: int, is_at_rest: Any) -> Signs:
    """From the `numbers` that `measure` gave."""
    (total, weight), magnitudes, sizes = numbers
    pace = (total / weight) ** (1 / tape.h_lambda_power) / resolved_h_lambda(tape.problem) if weight else 0.0
    magnitudes = [x if x == x else 0.0 for x in magnitudes]  # NaN marks a missing entry
    return Signs(steps, pace, magnitudes, all(map(math.isfinite, sizes)), bool(is_at_rest), [not x for x in sizes])


def resolved_h_lambda(problem: Problem) -> float:
    """The step size times the rate, for a mode that the step size controller can see."""
    tableau = problem.tableau
    return (problem.rtol / tableau._error_constant) ** (1 / tableau._error_power)


def _plain(x: Tensor) -> Tensor:
    return x if x.dtype in (torch.float32, torch.float64) else as_real(widened(x))


def _dense(tensors: list[Tensor]) -> list[Tensor]:
    return [x for x in tensors if x.numel() and x.layout == torch.strided]


class Readings:
    """Groups of numbers and of scalar tensors, which reach the host in one copy."""

    def __init__(self, groups: Sequence[Sequence[Any]], like: Tensor) -> None:
        tensors, kind = [x for group in groups for x in group if isinstance(x, Tensor)], (like.dtype, like.device)
        self._stacked = torch.stack([x if (x.dtype, x.device) == kind else x.to(like) for x in tensors])
        self._groups = [[None if isinstance(x, Tensor) else x for x in group] for group in groups]

    def read(self) -> list[list[Any]]:
        numbers = iter(self._stacked.tolist())
        return [[next(numbers) if x is None else x for x in group] for group in self._groups]


def has_fast_transition(tape: BatchedTape) -> bool:
    sizes = tape.sizes
    around = np.minimum(np.maximum.accumulate(sizes), np.maximum.accumulate(sizes[::-1])[::-1])
    return bool(((sizes > 0) & (around > _DIP * sizes)).any())


def is_at_rest(tape: Tape, failed: Array) -> bool:
    with torch.no_grad():
        return tape.can_be_refined(failed) and bool(tape.rests(failed))
