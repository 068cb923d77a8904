"""Tracing `f` and its vector-Jacobian product, and proving that the trace stands for them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from odeadjoint.compiler.tracing.fallback_reasons import EscapeWatcher
from odeadjoint.compiler.tracing.program import Program
from odeadjoint.compiler.tracing.recorder import Recorder, rerecorded
from odeadjoint.core.backward_guard import Evaluation
from odeadjoint.core.effects import host_generator_states
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import fixed_noise
from odeadjoint.core.isolation import isolated

Fill = Callable[[Tensor], Tensor]  # makes a cotangent like its argument


class CannotCompile(Exception):
    """An engine that compiles `f` cannot run this solve. The message says why."""


class FieldTrace:
    """What `f` does now: a program from `(t, y, cotangent, *constants)` to `(slope, *gradients)`.

    The forward half is recorded at once. With what required grad, it determines the backward half,
    so that is put off until the program is needed, unless user code or host values have a say in it.
    `whole` overrides that choice.

    If switches are held, the time, the slope and the cotangent are wide, as in `FlatFunction`.
    """

    def __init__(
        self, field: EagerField, t: Tensor, y: Tensor, fill: Fill = torch.ones_like, whole: bool | None = None
    ) -> None:
        self._field, self.slots = field, -1
        while self.slots != field.watch.slots:  # the first call may find switches, which the second then holds
            self.slots, wide = field.watch.slots, field.watch.widened(t)
            cotangent = fill(y.new_empty(len(y), y.shape[1] + 2 * self.slots))
            self.inputs = [wide, y, cotangent]
            self._recorder, slope, activations = field.probe(wide, y, partial(Recorder, self.inputs, y.device))
        t, self.has_terms = wide, field.has_terms
        field.guard.spot_checks = [Evaluation(t, y, slope)] if field.collecting else []
        self.outputs: list[Tensor | None] = [slope]
        self.inner_dtype = field.function.inner_dtype
        self._met_compiler = self._met_host_tensor = False
        self.length = len(self._recorder.calls)
        self._verdict: tuple[Program, list[Tensor]] | str | None = None
        has_backward = field.differentiable or field.needs_jacobian
        self._activations = activations if has_backward else None
        self._whole = (field.custom_backward or self._recorder.uploads > 0) if whole is None else whole
        if self._whole:
            self._record_backward()
        self._require_replayable()
        recorded, self.parameters = self._recorder.signature(self.outputs), self._recorder.positions(field.parameters)
        self.signature: Hashable = (recorded, has_backward, self.parameters, self.has_terms)
        self.constants = list(self._recorder.constants)
        # Equal signatures say nothing about how such values come about, so `repeated` must vouch for them each time.
        self.uses_host_values = self._recorder.uploads > 0

    @property
    def reads_the_host(self) -> bool:
        """Whether the program depends on the values of a tensor on another device. Ask after `repeated`."""
        literals = {id(x.result) for x in self._recorder.calls if x.operator is torch.ops.aten.lift_fresh.default}
        device = self.inputs[1].device
        return self._met_host_tensor or any(
            x.device != device and id(x) not in literals for x in self._recorder.captured()
        )

    def _record_backward(self) -> None:
        field, activations, self._activations = self._field, self._activations, None
        if activations is None or self._recorder.fallback_reason:
            return
        try:
            with isolated(field.parameters), torch.autograd.set_multithreading_enabled(False), self._recorder:
                pulled, grads = field.vjp(activations, self.inputs[2], True)
        except RuntimeError as error:
            raise CannotCompile(f"the backward pass of f fails: {error}") from error
        self.outputs += [pulled, *grads]

    def _require_replayable(self) -> None:
        if self._recorder.fallback_reason:
            raise CannotCompile(f"f {self._recorder.fallback_reason}")
        if (variable := self._field.guard.closure.first_change()) is not None:
            raise CannotCompile(f"f has a side effect: it changes `{variable}`")

    def repeated(self, other_time: Tensor) -> "FieldTrace":
        """A second trace, at another time and state, which must show the same program with the same constants."""
        y, generators = self.inputs[1], host_generator_states()
        noise = fixed_noise(y)
        with EscapeWatcher(y.device) as escapes:
            # Hooks are counted for the whole process, so another thread could make the two traces choose differently.
            second = FieldTrace(self._field, other_time, y * (0.99 + 0.01 * noise), fixed_noise, self._whole)
        self._met_compiler, self._met_host_tensor = escapes.met_compiler, escapes.met_host_tensor
        if escapes.fallback_reason:
            raise CannotCompile(f"f {escapes.fallback_reason}")
        if host_generator_states() != generators:
            raise CannotCompile("f draws random numbers on the host")
        if second.signature != self.signature:
            raise self._unlike(second)
        if not _agree(second.constants, self.constants, 0.0):
            raise CannotCompile("f does not do the same in every call: it reads tensors with other values")
        return second

    def allows_call_traces(self, other_time: Tensor) -> bool:
        """Whether a `CallTrace` would show all that `f` does, and would not be compiled along with it."""
        if self._whole or self._recorder.mutates:
            return False
        self.repeated(other_time)
        return not self._met_compiler

    def _unlike(self, other: "FieldTrace") -> CannotCompile:
        return CannotCompile(f"f does not do the same in every call: {self._recorder.difference(other._recorder)}")

    def verified_program(self, other_time: Tensor) -> tuple[Program, list[Tensor]]:
        """The program, free of mutation, after checking it against a second real call at another point.

        Also returns the literals in PyTorch's derivative formulas, which are its last inputs.
        """
        if self._verdict is None:  # a second engine may ask
            try:
                self._verdict = self._verify(other_time)
            except CannotCompile as refusal:
                self._verdict = str(refusal)
        if isinstance(self._verdict, str):
            raise CannotCompile(self._verdict)
        return self._verdict

    def _verify(self, other_time: Tensor) -> tuple[Program, list[Tensor]]:
        second = self.repeated(other_time)
        uploads = self._recorder.uploads
        for trace in (self, second):
            trace._record_backward()
            trace._require_replayable()
        literals = self._recorder.constants[len(self.constants) :]
        if len(literals) > self._recorder.uploads - uploads:
            raise CannotCompile("the backward pass of f uses a tensor that its forward pass does not")
        if self._recorder.signature(self.outputs) != second._recorder.signature(second.outputs):
            raise self._unlike(second)
        inputs = [*second.inputs, *(x.clone() for x in self.constants), *literals]
        try:
            program = self._recorder.program(self.outputs)
            program = _without_mutation(program, inputs) if self._recorder.mutates else program.simplified()
            program = program.without_copies_of(program.inputs[1])  # `f` was lent one, in case it wrote to it
            replayed = program.run(inputs)
        except RuntimeError as error:
            raise CannotCompile(f"the trace of f cannot be run: {error}") from error
        if not _agree(replayed, second.outputs, self._field.function.eps**0.5):
            raise CannotCompile("f computes something that PyTorch's operators do not show")
        return program, literals


def _without_mutation(program: Program, inputs: Sequence[Tensor]) -> Program:
    result = rerecorded(torch.func.functionalize(program.run), inputs)
    if result is None:
        raise CannotCompile("f works in place in a way that cannot be rewritten")
    return result


def _agree(found: Sequence[Tensor | None], expected: Sequence[Tensor | None], tolerance: float) -> bool:
    for a, b in zip(found, expected, strict=True):
        if a is None or b is None or a.numel() == 0 or a.data_ptr() == b.data_ptr():
            continue
        scale = float(b.where(torch.isfinite(b), 0).abs().max()) if tolerance else 0.0
        if not torch.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True):
            return False
    return True
