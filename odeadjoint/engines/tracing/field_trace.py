"""Tracing `f` and its vector-Jacobian product, and proving that the trace stands for them."""

from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from odeadjoint.core.discovery import isolated
from odeadjoint.core.field import Field
from odeadjoint.engines.tracing.obstacles import EscapeWatcher
from odeadjoint.engines.tracing.program import Program
from odeadjoint.engines.tracing.recorder import Recorder


class CannotReplay(Exception):
    """The graph engine cannot run this solve. The message says why."""


class FieldTrace:
    """What `f` does now: a program from `(t, y, cotangent, *constants)` to `(slope, *gradients)`.

    The backward half is recorded in every solve too, because equal forward operators can hide
    different derivatives: a `no_grad` block, a hook or a custom Function.
    """

    def __init__(self, field: Field, t: Tensor, y: Tensor, cotangent: Tensor) -> None:
        self._field = field
        self.inputs = [t, y, cotangent]
        self._recorder, slope, activations = field.probe(t, y, partial(Recorder, self.inputs, y.device))
        self.outputs: list[Tensor | None] = [slope]
        if activations is not None and field.differentiable and self._recorder.obstacle is None:
            try:
                with isolated(field.parameters), torch.autograd.set_multithreading_enabled(False), self._recorder:
                    pulled, grads = field.pull(activations, cotangent, True)
            except RuntimeError as error:
                raise CannotReplay(f"the backward pass of f fails: {error}") from error
            self.outputs += [pulled, *grads]
        self.signature: Hashable = self._recorder.signature(self.outputs)
        if self._recorder.obstacle:
            raise CannotReplay(f"f {self._recorder.obstacle}")
        if (variable := field.scope.first_change()) is not None:
            raise CannotReplay(f"f has a side effect: it changes `{variable}`")
        self.constants = [x.detach() for x in self._recorder.constants]

    def verified_program(self, other_time: Tensor) -> Program:
        """The program, free of mutation, after checking it against a second real call at another point."""
        y = self.inputs[1]
        # Not random numbers, which would disturb the user's stream of them.
        noise = torch.arange(y.numel(), dtype=y.dtype, device=y.device).add(1).sin().view(y.shape)
        with EscapeWatcher(y.device) as escapes:
            second = FieldTrace(self._field, other_time, y * (0.99 + 0.01 * noise), noise)
        if escapes.obstacle:
            raise CannotReplay(f"f {escapes.obstacle}")
        if second.signature != self.signature or not _agree(second.constants, self.constants, 0.0):
            raise CannotReplay("f does not do the same in every call")
        inputs = [*second.inputs, *(x.clone() for x in self.constants)]
        try:
            program = self._recorder.program(self.outputs)
            program = (_without_mutation(program, inputs) if self._recorder.mutates else program).simplified()
            replayed = program.run(inputs)
        except RuntimeError as error:
            raise CannotReplay(f"the trace of f cannot be run: {error}") from error
        if not _agree(replayed, second.outputs, self._field.function.eps**0.5):
            raise CannotReplay("f computes something that PyTorch's operators do not show")
        return program


def _without_mutation(program: Program, inputs: Sequence[Tensor]) -> Program:
    with Recorder(inputs, inputs[0].device) as recorder:
        outputs = torch.func.functionalize(program.run)(inputs)
    result = recorder.program(outputs)
    if recorder.obstacle or recorder.mutates or recorder.constants:
        raise CannotReplay("f works in place in a way that cannot be rewritten")
    return result


def _agree(found: Sequence[Tensor | None], expected: Sequence[Tensor | None], tolerance: float) -> bool:
    for a, b in zip(found, expected, strict=True):
        if a is None or b is None or a.numel() == 0:
            continue
        scale = float(b.where(torch.isfinite(b), 0).abs().max()) if tolerance else 0.0
        if not torch.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True):
            return False
    return True
