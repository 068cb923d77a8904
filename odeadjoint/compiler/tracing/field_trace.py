"""Tracing `f` and its vector-Jacobian product, and proving that the trace stands for them."""

import copy
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from odeadjoint.compiler.tracing.fallback_reasons import (
    DIFFERS,
    READS_A_VALUE,
    SIDE_EFFECT,
    TOO_MANY_PATHS,
    WRITES_OUTSIDE,
    EscapeWatcher,
    rewrite_for,
)
from odeadjoint.compiler.tracing.paths import may_avoid_reads, run_with_paths_masked
from odeadjoint.compiler.tracing.program import Program
from odeadjoint.compiler.tracing.recorder import Recorder, SpeculativeRecorder, rerecorded
from odeadjoint.compiler.tracing.rewrites import folded
from odeadjoint.core.backward_guard import Evaluation
from odeadjoint.core.counters import CounterRead
from odeadjoint.core.effects import host_generator_states
from odeadjoint.core.field import EagerField
from odeadjoint.core.flat_function import Tracing
from odeadjoint.core.host import fixed_noise
from odeadjoint.core.isolation import isolated
from odeadjoint.core.switches.sites import Site
from odeadjoint.core.torch_private import storage_id
from odeadjoint.core.value_reads import MOST_PATHS, TooManyPaths

Fill = Callable[[Tensor], Tensor]  # makes a cotangent like its argument


class CannotCompile(Exception):
    """An engine that compiles `f` cannot run this solve. The message says why.

    If a user can change that, `rewrite` says how, and `site` says where if that is known.
    """

    def __init__(self, reason: str, rewrite: str = "", site: Site | None = None) -> None:
        super().__init__(reason)
        self.rewrite, self.site = rewrite, site

    def again(self) -> "CannotCompile":
        """A copy without the traceback, which would keep the tensors of a solve alive."""
        return copy.copy(self)


def _refusal(fallback_reason: str, site: Site | None = None) -> CannotCompile:
    return CannotCompile(f"f {fallback_reason}", rewrite_for(fallback_reason), site)


def require_no_iterator(field: EagerField) -> None:
    """Raises `CannotCompile` if `f` advances an iterator, because a trace's calls could not be taken back."""
    if name := field.guard.closure.iterator():
        raise _refusal(f"{SIDE_EFFECT}: it advances `{name}`")


class FieldTrace:
    """What `f` does now: a program from `(t, y, cotangent, *constants)` to `(slope, *gradients)`.

    The forward half is recorded at once. With what required grad, it determines the backward half,
    so that is put off until the program is needed, unless user code or host values have a say in it.
    A trace that is `like` an earlier one makes the same choices.

    If switches are held, the time, the slope and the cotangent are wide, as in `FlatFunction`.
    If the field `has_second`, the outputs go on with the value and the gradients of its second function, whose
    cotangent is the first columns of the same one. `parts.first_and_second` takes them apart.
    """

    takes_every_path: bool  # as in `on_every_path`
    _recorder: Recorder
    _whole: bool

    def __init__(
        self, field: EagerField, t: Tensor, y: Tensor, fill: Fill = torch.ones_like, like: "FieldTrace | None" = None
    ) -> None:
        self._field, self._fill, self.takes_every_path = field, fill, bool(like and like.takes_every_path)
        self._counted: list[tuple[Tensor, float]] = like._counted if like else []  # by one path
        try:
            slope, activations = self._record_forward(t, y)
        except CannotCompile:
            field.function.counters.forget(field.guard.closure)  # an eager solve leaves them to `f`
            raise
        self.has_terms, self.roles, self.counts = field.has_terms, field.watch.roles, bool(field.function.counters)
        field.guard.spot_checks = [Evaluation(self.inputs[0], y, slope)] if field.collecting else []
        self.has_second, second = field.has_second, field.second_probe
        self._outputs: list[list[Tensor | None]] = [[slope], [second[0]] if second else []]
        self.inner_dtype = field.function.inner_dtype
        self._met_compiler = self._met_host_tensor = False
        self.length = len(self._recorder.calls)
        self._verdict: tuple[Program, list[Tensor]] | CannotCompile | None = None
        has_backward = field.differentiable or field.needs_jacobian
        self._activations = activations if has_backward else None
        self._second_activations = second[1] if second else None
        self._whole = (field.custom_backward or bool(self._recorder.uploads)) if like is None else like._whole
        if self._whole:
            self._record_backward()
            self._require_replayable()
        recorded, self.parameters = self._recorder.signature(self.outputs), self._recorder.positions(field.parameters)
        self.signature: Hashable = recorded, has_backward, self.parameters, self.has_terms, self.roles, self.has_second
        self.constants = list(self._recorder.constants)
        self.uploads = list(self._recorder.uploads)

    @property
    def outputs(self) -> list[Tensor | None]:
        return [x for of_one_function in self._outputs for x in of_one_function]

    def _record_forward(self, t: Tensor, y: Tensor) -> tuple[Tensor, Any]:
        """Record `f` as it is, and again if it sets something up, counts its calls, or reads what it need not."""
        field, closure = self._field, self._field.guard.closure
        result = self._record_call(t, y)
        with field.trial_calls(self._recorder.outside_writes()):
            if closure.first_change(of_numbers=False) and not closure.has_grown():  # perhaps noise that it keeps
                field.function.counters.forget(closure)
                field.guard.closure = field.guard.take_snapshot()
                result = self._record_call(t, y)
            result = self._record_as_compiled(t, y) or result
            self._require_replayable()
            field.function.counters.tensors = self._tensor_counters()
            if field.has_second and field.function.counters:  # whose calls are not those that a solve counts
                raise _refusal(f"{SIDE_EFFECT}: it counts its calls, beside a mass matrix or a stiff term")
        return result

    def _record_as_compiled(self, t: Tensor, y: Tensor) -> tuple[Tensor, Any] | None:
        """Record `f` again with its counters watched and all its paths taken, if it has either."""
        field, closure = self._field, self._field.guard.closure
        lifts = self._recorder.fallback_reason == READS_A_VALUE and not self.takes_every_path
        lifts, changes = lifts and may_avoid_reads(self._recorder.calls, y), closure.changed_numbers()
        if closure.first_change(of_numbers=False) or not (lifts or (changes and not self._recorder.fallback_reason)):
            return None
        if changes:
            field.function.counters.adopt(closure, self._counters_among(changes, t, y))
        self._require_no_side_effect()
        if lifts:
            self.takes_every_path, self._counted = True, self._recorder.counters()
        if lifts and field.watch.slots:  # other paths may have further switches
            with self._tracing():
                field.watch.survey(lambda t, y: field.probe(t, y, partial(self._new_recorder, [], y))[1], t, y)
        return self._record_call(t, y)

    def _counters_among(self, changes: dict[Any, float], t: Tensor, y: Tensor) -> list[Any]:
        """The numbers that a second call changes again. Another thread may have changed the rest."""
        self._record_call(t, y)
        again = self._field.guard.closure.changed_numbers()
        return [place for place, change in changes.items() if again.get(place) != change]

    def _tensor_counters(self) -> list[tuple[Tensor, float]]:
        """Each tensor that one evaluation adds to, with the number. Every path must add the same."""
        found = self._recorder.counters()
        one_path = found[: len(self._counted)] if self._paths else found
        if _increments(found) != _increments(one_path) * (len(self._paths) or 1):
            raise _refusal(WRITES_OUTSIDE)
        return one_path

    def _new_recorder(self, inputs: list[Tensor], y: Tensor) -> Recorder:
        if self.takes_every_path:
            return SpeculativeRecorder(inputs, y.device, [x for x, _ in self._counted])
        return Recorder(inputs, y.device)

    def _record_call(self, t: Tensor, y: Tensor) -> tuple[Tensor, Any]:
        field, self.slots = self._field, -1
        while self.slots != field.watch.slots:  # the first call may find switches, which the second then holds
            self.slots, wide = field.watch.slots, field.watch.widened(t)
            columns = y.shape[1] + 2 * self.slots + (y.shape[1] + self.slots) * (len(wide) > len(y))
            self.inputs = [wide, y, self._fill(y.new_empty(len(y), columns))]
            recorder = partial(self._new_recorder, self.inputs, y)
            with self._tracing():
                self._recorder, slope, activations = field.probe(wide, y, recorder)
        self._paths, field.function.paths = field.function.paths, []
        return slope, activations

    @contextmanager
    def _tracing(self) -> Iterator[None]:
        """The context of a call. What `f` raises only because of how it is called here means that it stays eager."""
        field, names = self._field, [name for _, name in self._field.function.counters.places]
        try:
            with field.function.traced(Tracing(self.takes_every_path)):
                yield
        except TooManyPaths:
            raise _refusal(f"{TOO_MANY_PATHS}: over {MOST_PATHS}") from None
        except (CounterRead, Exception) as error:
            if not (names or self.takes_every_path):
                raise
            if names and isinstance(error, CounterRead | TypeError):
                raise _refusal(f"{SIDE_EFFECT}: it changes `{names[0]}`") from None
            cause = f"{READS_A_VALUE}, and one way through it raises {type(error).__name__}: {error}"
            raise _refusal(cause if self.takes_every_path else f"{SIDE_EFFECT}: it changes `{names[0]}`") from None
        if self.takes_every_path and (variable := field.guard.closure.first_change()):
            field.guard.closure.rewind()  # the solve may never take that path
            raise _refusal(f"{SIDE_EFFECT}: it changes `{variable}`")

    def shapeless_signature(self) -> Hashable:
        return self._recorder.shapeless_signature()

    @property
    def has_branches(self) -> bool:
        return bool(self._paths)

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
        of_second, self._second_activations, (_, y, cotangent) = self._second_activations, None, self.inputs
        if activations is None or self._recorder.fallback_reason:
            return
        try:
            with isolated(field.parameters), torch.autograd.set_multithreading_enabled(False), self._recorder:
                products = [field.vjp(activations, cotangent, True)]
                if of_second:
                    own = cotangent[:, : y.shape[1]] if cotangent.shape != y.shape else cotangent
                    products.append(field.second.vjp(of_second, own, True))
        except RuntimeError as error:
            raise CannotCompile(f"the backward pass of f fails: {error}") from error
        for outputs, (pulled, grads) in zip(self._outputs, products, strict=False):
            outputs += [pulled, *grads]

    def _require_replayable(self) -> None:
        if self._recorder.fallback_reason:
            raise _refusal(self._recorder.fallback_reason, self._recorder.site)
        if self._recorder.reads_a_counter():
            raise _refusal(WRITES_OUTSIDE)
        self._require_no_side_effect()

    def _require_no_side_effect(self) -> None:
        if (variable := self._field.guard.closure.first_change()) is not None:
            raise _refusal(f"{SIDE_EFFECT}: it changes `{variable}`")

    def repeated(self, other_time: Tensor) -> "FieldTrace":
        """A second trace, at another time and state, which must show the same program with the same constants."""
        y, generators = self.inputs[1], host_generator_states()
        noise = fixed_noise(y)
        with EscapeWatcher(y.device) as escapes:
            # Hooks are counted for the whole process, so another thread could make the two traces choose differently.
            second = FieldTrace(self._field, other_time, y * (0.99 + 0.01 * noise), fixed_noise, self)
        self._met_compiler, self._met_host_tensor = escapes.met_compiler, escapes.met_host_tensor
        if escapes.fallback_reason:
            raise _refusal(escapes.fallback_reason, escapes.site)
        if host_generator_states() != generators:
            raise _refusal("draws random numbers on the host")
        if second.signature != self.signature:
            raise self._unlike(second)
        if not _agree(second.constants, self.constants, 0.0):
            raise _refusal(f"{DIFFERS}: it reads tensors with other values")
        return second

    def confirm_uploads(self, other_time: Tensor) -> None:
        """Equal signatures say nothing about how values from the host come about, so a second trace must agree."""
        if self.uploads:
            self.repeated(other_time)

    def allows_call_traces(self, other_time: Tensor) -> bool:
        """Whether a `CallTrace` would show all that `f` does, and would not be compiled along with it."""
        if self._field.custom_backward:
            return False
        if not isinstance(self._verdict, tuple):  # which has repeated it
            self.repeated(other_time)
        return not (self._met_compiler or self.reads_the_host)  # as an index, a host tensor is read inside a function

    def _unlike(self, other: "FieldTrace") -> CannotCompile:
        return _refusal(f"{DIFFERS}: {self._recorder.difference(other._recorder)}")

    def verified_program(self, other_time: Tensor) -> tuple[Program, list[Tensor]]:
        """The program, free of mutation, after checking it against a second real call at another point.

        Also returns its last inputs: the literals in PyTorch's derivative formulas, and those that were `folded`.
        """
        if self._verdict is None:  # a second engine may ask
            try:
                self._verdict = self._verify(other_time)
            except CannotCompile as refusal:
                self._verdict = refusal.again()
        if isinstance(self._verdict, CannotCompile):
            raise self._verdict.again()
        return self._verdict

    def _verify(self, other_time: Tensor) -> tuple[Program, list[Tensor]]:
        second = self.repeated(other_time)
        uploads = len(self._recorder.uploads)
        for trace in (self, second):
            trace._record_backward()
            trace._require_replayable()
        literals = self._recorder.constants[len(self.constants) :]
        if len(literals) > len(self._recorder.uploads) - uploads:
            raise CannotCompile("the backward pass of f uses a tensor that its forward pass does not")
        if self._recorder.signature(self.outputs) != second._recorder.signature(second.outputs):
            raise self._unlike(second)
        inputs = [*second.inputs, *(x.clone() for x in self.constants), *literals]
        try:
            program = self._pure_program(inputs)
            program = program.without_copies_of(program.inputs[1])  # `f` was lent one, in case it wrote to it
            replayed = program.run(inputs)
        except RuntimeError as error:
            raise CannotCompile(f"the trace of f cannot be run: {error}") from error
        if not _agree(replayed, second.outputs, self._field.function.eps**0.5, self.has_branches):
            raise CannotCompile("f computes something that PyTorch's operators do not show")
        program, further = folded(program)
        return program, literals + further

    def _pure_program(self, inputs: Sequence[Tensor]) -> Program:
        paths = [self._recorder.refs([path.is_taken, *path.inputs]) for path in self._paths]
        program = self._recorder.program(self.outputs)
        if paths:
            return without_mutation(partial(run_with_paths_masked, program, paths), inputs)
        return without_mutation(program.run, inputs) if self._recorder.mutates else program.simplified()


def _increments(counters: list[tuple[Tensor, float]]) -> list[tuple[int, float]]:
    return [(storage_id(x), n) for x, n in counters]


def without_mutation(run: Callable[[Sequence[Tensor]], list[Any]], inputs: Sequence[Tensor]) -> Program:
    result = rerecorded(torch.func.functionalize(run), inputs)
    if result is None:
        raise CannotCompile("f works in place in a way that cannot be rewritten")
    return result


def _agree(
    found: Sequence[Tensor | None], expected: Sequence[Tensor | None], tolerance: float, may_mend_nan: bool = False
) -> bool:
    for a, b in zip(found, expected, strict=True):
        if a is None or b is None or a.numel() == 0 or a.data_ptr() == b.data_ptr():
            continue
        scale = float(b.where(torch.isfinite(b), 0).abs().max()) if tolerance else 0.0
        if not torch.allclose(
            a.where(b == b, b) if may_mend_nan else a, b, rtol=0, atol=tolerance * scale, equal_nan=True
        ):
            return False
    return True
