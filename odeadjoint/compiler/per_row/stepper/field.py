"""The vector field that a stepper sees while it is staged. Each method emits a call of a routine in routines.h."""

import numpy as np
import torch
from torch import Tensor

from odeadjoint.compiler.per_row.instructions import RowProgram
from odeadjoint.compiler.per_row.lowering.builder import block_of
from odeadjoint.compiler.per_row.stepper.staging import Stager
from odeadjoint.core.host import Array

Point = tuple[Tensor, Tensor]  # a time and a state


class StagedField:
    """A `StiffField` whose activations are the point itself, so a VJP evaluates `f` again unless that has just run.

    The kernels add up the parameters' gradients as they come. In their place a VJP returns the number one, so that
    the caller can check that the stepper has added each of them to its totals, and unchanged.
    """

    def __init__(self, stager: Stager, program: RowProgram) -> None:
        self._stager, self._width, self._readings = stager, program.geometry.width, 2 * program.slots
        self.may_read_time, self.gradient_count = program.reads_time, 0
        self._latest: tuple[Point, Array, int] | None = None  # the last evaluation, its result, and the stager's region

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self.linearize(t, y)[0]

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, Point]:
        return self._stager.tensor(self._evaluated(t, y)[:, : self._width]), (t, y)

    def vjp(self, activations: Point, cotangent: Tensor, parameters: bool) -> tuple[Tensor, list[Tensor]]:
        stager, pulled = self._stager, self._stager.builder.allocate(cotangent.shape)
        seed = np.concatenate([stager.places(cotangent), stager.builder.filled((1, self._readings), 0.0)], axis=1)
        statement = "pull_back(m, products, a, {1}, {0}, active);" if parameters else "pull_back_state(m, a, {1}, {0});"
        stager.call(statement, pulled, seed, self._evaluated(*activations))
        if parameters:  # which counts even if nothing reads the result
            stager.effects.add(block_of(pulled))
        self.gradient_count += parameters
        return stager.tensor(pulled), [torch.ones((), device="cpu")] * parameters

    def jacobian(self, activations: Point, like: Tensor) -> Tensor:
        matrix, seed = map(
            self._stager.builder.allocate, [(1, self._width, self._width), [self._width + self._readings]]
        )
        self._stager.call("jacobian(m, a, {0}, {1});", matrix, seed, self._evaluated(*activations))
        return self._stager.tensor(matrix)

    def skips(self, finished: Tensor) -> bool:
        return False

    def _evaluated(self, t: Tensor, y: Tensor) -> Array:
        """Return the result of an evaluation whose residuals are in the frame. A call that needs them reads it."""
        stager, latest = self._stager, self._latest
        if latest and latest[0][0] is t and latest[0][1] is y and latest[2] == stager.region:
            return latest[1]
        result = stager.builder.allocate((1, self._width + self._readings))
        stager.call("linearize(m, a, {1}, {2}, {0});", result, stager.places(t), stager.places(y))
        self._latest = (t, y), result, stager.region
        return result
