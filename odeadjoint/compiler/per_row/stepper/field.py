"""The vector field that a stepper sees while it is staged. Each method emits a call of a routine in routines.h."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.compiler.per_row.instructions import TIME, RowProgram
from odeadjoint.compiler.per_row.lowering.builder import block_of
from odeadjoint.compiler.per_row.stepper.staging import Stager
from odeadjoint.core.host import Array

Point = tuple[Tensor, Tensor]  # a time and a state


class _Evaluation(NamedTuple):
    function: str
    t: Tensor
    y: Tensor
    result: Array


class StagedField:
    """A `StiffField` whose activations are the point itself, so a VJP evaluates `f` again unless that has just run.

    The kernels add up the parameters' gradients as they come. In their place a VJP returns the number one, so that
    the caller can check that the stepper has added each of them to its totals, and unchanged.
    """

    def __init__(self, stager: Stager, program: RowProgram, is_second: bool = False) -> None:
        self._stager, self._width, self._readings = stager, program.geometry.width, 2 * program.slots
        self._function, forward = ("SECOND", program.second_forward) if is_second else ("FIRST", program.forward)
        self.may_read_time = any(x.block == TIME for instruction in forward for x in instruction.operands)
        if program.second_forward and not is_second:
            self.second = StagedField(stager, program, is_second=True)

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self.linearize(t, y)[0]

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, Point]:
        return self._stager.tensor(self._evaluated(t, y)[:, : self._width]), (t, y)

    def vjp(self, activations: Point, cotangent: Tensor, parameters: bool) -> tuple[Tensor, list[Tensor]]:
        stager, pulled = self._stager, self._stager.builder.allocate(cotangent.shape)
        seed = np.concatenate([stager.places(cotangent), stager.builder.filled((1, self._readings), 0.0)], axis=1)
        if not parameters:
            self._call("pull_back_state", "m, a, {1}, {0}", pulled, seed, self._evaluated(*activations))
            return stager.tensor(pulled), []
        self._call("pull_back", "m, products, a, {1}, {0}, active", pulled, seed, self._evaluated(*activations))
        stager.effects.add(block_of(pulled))
        return stager.tensor(pulled), [torch.ones((), device="cpu")]

    def jacobian(self, activations: Point, like: Tensor) -> Tensor:
        width, allocate = self._width, self._stager.builder.allocate
        matrix, seed = allocate([1, width, width]), allocate([width + self._readings])
        self._call("jacobian", "m, a, {0}, {1}", matrix, seed, self._evaluated(*activations))
        return self._stager.tensor(matrix)

    def skips(self, finished: Tensor) -> bool:
        return False

    def _evaluated(self, t: Tensor, y: Tensor) -> Array:
        """Return the result of an evaluation whose residuals are in the frame. A call that needs them reads it."""
        stager, latest = self._stager, self._stager.frame
        if not (latest and latest.function == self._function and latest.t is t and latest.y is y):
            result = stager.builder.allocate((1, self._width + self._readings))
            self._call("linearize", "m, a, {1}, {2}, {0}", result, stager.places(t), stager.places(y))
            stager.frame = _Evaluation(self._function, t, y, result)
        return stager.frame.result

    def _call(self, routine: str, arguments: str, result: Array, *operands: Array) -> None:
        self._stager.call(f"{routine}<{self._function}>({arguments});", result, *operands)
