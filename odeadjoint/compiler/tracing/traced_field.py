"""A vector field that runs the trace of `f` in place of `f`."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.compiler.tracing.field_trace import FieldTrace
from odeadjoint.compiler.tracing.parts import first_and_second, flow_and_map, has_map
from odeadjoint.compiler.tracing.program import Program, Ref, needed_for
from odeadjoint.compiler.tracing.state_jacobian import StateJacobian
from odeadjoint.core.vector_field import Usage


class _OfMap(NamedTuple):
    """The activations of a map."""

    tensors: list[Tensor]


class TracedField:
    """Runs a `FieldTrace` program. A call that asks for the map gets nothing else."""

    constant_jacobian: Tensor | None = None

    def __init__(
        self,
        program: Program,
        constants: Sequence[Tensor],
        parameters: Sequence[int],
        device: torch.device,
        has_second: bool = False,
    ) -> None:
        self.usage = Usage()
        if has_second:
            program, of_second = first_and_second(program)
            self.second = _TracedSecond(of_second, constants, parameters, device)
        self.parameters = [constants[position] for position in parameters]
        self.differentiable = len(program.outputs) > 1
        parts = [_Part(x, constants) for x in self._cut(program, device)]
        self._flow, self._map = parts[0], parts[-1]
        self.may_read_time, self.activation_bytes = self._flow.reads_time, sum(x.activation_bytes for x in parts)
        self.activation_bytes += self.second.activation_bytes if has_second else 0

    def _cut(self, program: Program, device: torch.device) -> list[Program]:
        return flow_and_map(program, device) if has_map(program) else [program]

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        self.usage.slopes += len(t) == len(y)
        return self._run(t, y)[0]

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, Any]:
        self.usage.linearizations += len(t) == len(y)
        return self._run(t, y)

    def _run(self, t: Tensor, y: Tensor) -> tuple[Tensor, Any]:
        if len(t) == len(y):
            return self._flow.run(t, y)
        result, activations = self._map.run(t, y)
        return result, _OfMap(activations)

    def vjp(self, activations: Any, cotangent: Tensor, parameters: bool) -> tuple[Tensor, list[Tensor | None]]:
        """Gradients that nobody uses are dropped when the body is simplified."""
        if isinstance(activations, _OfMap):
            return self._map.vjp(activations.tensors, cotangent)
        self.usage.vjps += 1
        return self._flow.vjp(activations, cotangent)

    def jacobian(self, activations: list[Tensor], like: Tensor) -> Tensor:
        if self.constant_jacobian is not None:
            return self.constant_jacobian
        self.usage.vjps += like.shape[1]
        return self._flow.jacobian([*activations, *self._flow.constants], like)

    def jvp(self, activations: list[Tensor], like: Tensor) -> None:
        """A trace has no second derivative."""

    def skips(self, finished: Tensor) -> bool:
        return False


class _TracedSecond(TracedField):
    """The second function of a trace. It has no map, and its calls are not counted with those of `f`."""

    def _cut(self, program: Program, device: torch.device) -> list[Program]:
        return [program]


class TracedProgram:
    """A verified trace, as the graph engines share it between solves.

    If the Jacobian of the second function depends on neither the time nor the state, it is taken once in each solve,
    and then counts as one more of the tensors that `f` reads.
    """

    def __init__(self, trace: FieldTrace, program: Program, literals: list[Tensor]) -> None:
        self._program, self._literals, self._count = program, literals, len(trace.constants)
        self._parameters, self._has_second = trace.parameters, trace.has_second
        self._like = torch.empty_like(trace.inputs[1])
        second = _Part(first_and_second(program)[1], ()) if trace.has_second else None
        self._linear = second if second and second.is_linear else None

    def constants(self, read: list[Tensor]) -> list[Tensor]:
        """Return the tensors that `f` has `read`, and those that follow from them alone."""
        if self._linear is None:
            return read
        laid_out = [x.detach() if x.is_contiguous() and not x.is_complex() else x.detach().clone() for x in read]
        activations = [self._like.new_zeros(x.shape, dtype=x.dtype) for x in self._linear.activations]
        return [*read, self._linear.jacobian([*activations, *laid_out, *self._literals], self._like)]

    def field(self, constants: Sequence[Tensor]) -> TracedField:
        """Return the field that runs on these `constants`."""
        inputs = [*constants[: self._count], *self._literals]
        field = TracedField(self._program, inputs, self._parameters, self._like.device, self._has_second)
        if self._linear:
            field.second.constant_jacobian = constants[-1]
        return field


class _Part:
    """Cuts a program into a forward half, a backward half and the activations between them."""

    def __init__(self, program: Program, constants: Sequence[Tensor]) -> None:
        self.constants = constants
        t, y, cotangent, *fixed = program.inputs
        slope, *gradients = program.outputs
        (self._time_rows, self._time_width), self._slope_width = (
            program.metas[t].shape,
            program.metas[cotangent].shape[1],
        )
        forward = needed_for(program.ops, [slope])
        self.reads_time = any(t in op.operands() for op in forward)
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
        self.activations = [program.metas[x] for x in kept]
        self.activation_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in self.activations)
        self._forward = program._replace(inputs=[t, y, *fixed], ops=forward, outputs=[slope, *kept])
        self._backward = program._replace(inputs=[cotangent, *kept, *fixed], ops=backward, outputs=gradients)

    @cached_property
    def jacobian(self) -> StateJacobian:
        return StateJacobian(self._backward)

    @property
    def is_linear(self) -> bool:
        """Whether the Jacobian depends on constants alone."""
        activations = self._backward.inputs[1 : 1 + len(self.activations)]
        return bool(self._backward.outputs) and not self.jacobian.depends_on(activations)

    def run(self, t: Tensor, y: Tensor) -> tuple[Tensor, list[Tensor]]:
        """A caller that gives no levels for the switches gets their natural values, and no readings."""
        if is_narrow := t.shape[1] < self._time_width:
            t = torch.cat([t, t.new_full((len(t), self._time_width - 1), torch.nan)], dim=1)
        t = torch.cat([t, t[:1]]) if len(t) < self._time_rows else t
        slope, *activations = self._forward.run([t, y.contiguous(), *self.constants])
        return slope[:, : y.shape[1]] if is_narrow else slope, activations

    def vjp(self, activations: list[Tensor], cotangent: Tensor) -> tuple[Tensor, list[Tensor | None]]:
        if missing := self._slope_width - cotangent.shape[1]:
            cotangent = torch.cat([cotangent, cotangent.new_zeros(len(cotangent), missing)], dim=1)
        pulled, *grads = self._backward.run([cotangent.contiguous(), *activations, *self.constants])
        return pulled, grads
