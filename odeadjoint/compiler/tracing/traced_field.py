"""A vector field that runs the trace of `f` in place of `f`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from odeadjoint.compiler.tracing.program import Program, Ref, needed_for
from odeadjoint.core.host import unit_vectors
from odeadjoint.core.vector_field import Usage


class TracedField:
    """Cuts a `FieldTrace` program into a forward half, a backward half and the activations between them."""

    def __init__(self, program: Program, constants: Sequence[Tensor], parameters: Sequence[int]) -> None:
        self.usage = Usage()
        self._constants = constants
        t, y, cotangent, *fixed = program.inputs
        slope, *gradients = program.outputs
        self.parameters = [constants[position] for position in parameters]
        self.differentiable = bool(gradients)
        self._time_width, self._slope_width = (program.metas[x].shape[1] for x in (t, cotangent))
        forward = needed_for(program.ops, [slope])
        self.may_read_time = any(t in op.operands() for op in forward)
        # Views cost nothing to redo, and what depends on constants alone is redone once for a whole step.
        varying, worth_keeping = {t, y}, [t, y]
        for op in forward:
            if varying.intersection(op.operands()):
                results = [ref for ref in op.results if ref is not None]
                varying.update(results)
                worth_keeping += [] if op.is_view else results
        backward = needed_for(program.ops, gradients, given=worth_keeping)
        used: set[Ref | None] = {*gradients, *(ref for op in backward for ref in op.operands())}
        kept = [ref for ref in worth_keeping if ref in used]
        self.activation_bytes = sum(math.prod(program.metas[x].shape) * program.metas[x].dtype.itemsize for x in kept)
        self._forward = program._replace(inputs=[t, y, *fixed], ops=forward, outputs=[slope, *kept])
        self._backward = program._replace(inputs=[cotangent, *kept, *fixed], ops=backward, outputs=gradients)

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        self.usage.slopes += 1
        return self._run(t, y)[0]

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        self.usage.linearizations += 1
        return self._run(t, y)

    def _run(self, t: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A caller that gives no levels for the switches gets their natural values, and no readings."""
        if is_narrow := t.shape[1] < self._time_width:
            t = torch.cat([t, t.new_full((len(t), self._time_width - 1), torch.nan)], dim=1)
        slope, *activations = self._forward.run([t, y.contiguous(), *self._constants])
        return slope[:, : y.shape[1]] if is_narrow else slope, activations

    def vjp(self, activations: list[Tensor], cotangent: Tensor, parameters: bool) -> tuple[Tensor, list[Tensor | None]]:
        """Gradients that nobody uses are dropped when the body is simplified."""
        self.usage.vjps += 1
        if missing := self._slope_width - cotangent.shape[1]:
            cotangent = torch.cat([cotangent, cotangent.new_zeros(len(cotangent), missing)], dim=1)
        pulled, *grads = self._backward.run([cotangent.contiguous(), *activations, *self._constants])
        return pulled, grads

    def jacobian(self, activations: list[Tensor], like: Tensor) -> Tensor:
        return torch.stack([self.vjp(activations, unit.clone(), False)[0] for unit in unit_vectors(like)], dim=1)

    def jvp(self, activations: list[Tensor], like: Tensor) -> None:
        """A trace has no second derivative."""

    def skips(self, finished: Tensor) -> bool:
        return False
