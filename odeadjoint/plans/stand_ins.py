"""A call trace that computes nothing: each expected function returns a stand-in with the shape of its result.

On a GPU the launches in one call of `f` take the host longer than a whole recorded solve does. A traced `f` never reads
a value, so it cannot tell the difference. A stand-in that `f` keeps, as for a log, gets its real value afterwards.
"""

import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.backward_guard import Evaluation
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.field import EagerField
from odeadjoint.plans.call_trace import CallTrace, FunctionCall


@dataclass(frozen=True)
class _Slot:
    """A tensor, by the order in which a call trace meets it."""

    number: int


class StandIns:
    """The functions of a complete call trace, with slots in place of its tensors, and a blank for each new result."""

    def __init__(self, example: CallTrace) -> None:
        slots = {id(x): _Slot(number) for number, x in enumerate(example.tensors)}
        known, unreal = {id(x) for x in (*example.inputs, *example.captured)}, {*map(id, example.inputs)}
        self.calls = [
            FunctionCall(*(_mapped(Tensor, lambda x: slots[id(x)], x) for x in call)) for call in example.calls
        ]
        self.slopes = [slots[id(x)].number for x in example.slopes]
        self.blanks: dict[int, Tensor] = {}
        self.is_skipped: list[bool] = []
        for call in example.calls:
            new = {id(x): x for x in tensors_in([call.result]) if id(x) not in known}
            is_attribute = getattr(call.function, "__name__", "") == "__get__"  # such as `.grad`, which may come and go
            operands = tensors_in([*call.args, *call.kwargs.values()])
            self.is_skipped.append(bool(new and not is_attribute) or not unreal.isdisjoint(map(id, operands)))
            known.update(new)
            if self.is_skipped[-1]:
                unreal.update(new)
                self.blanks.update({slots[key].number: _blank_like(x) for key, x in new.items()})


class SkippingCallTrace(CallTrace):
    """A call trace that must have the `expected` entries, and whose results are `stand_ins`."""

    def __init__(self, field: EagerField, t: Tensor, y: Tensor, expected: list[Any], stand_ins: StandIns) -> None:
        self._script, self._count = stand_ins, 0
        self._lent: dict[int, weakref.ref[Tensor]] = {}
        super().__init__(field, t, y, expected, has_branches=False)
        self._given_tensors = {number: x for number, x in enumerate(self.tensors) if number not in self._lent}
        self.tensors, self._made, self.slopes = [], [], []
        if kept := {number: x for number, ref in self._lent.items() if (x := ref()) is not None}:
            self._fill(kept)

    def _result(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        script, number, self._count = self._script, self._count, self._count + 1
        if not script.is_skipped[number]:
            return function(*args, **kwargs)
        return _mapped(_Slot, self._stand_in, script.calls[number].result)

    def _stand_in(self, slot: _Slot) -> Tensor:
        """A function may also return a tensor that it was given, as when a cast has nothing to do."""
        if slot.number < len(self.tensors):
            return self.tensors[slot.number]
        self._lent[slot.number] = weakref.ref(stand_in := self._script.blanks[slot.number].detach())
        return stand_in

    def spot_check(self) -> None:
        return None

    def late_spot_checks(self, constants: list[Tensor], copies: list[Tensor]) -> list[Evaluation]:
        """Return the evaluation that the call stood for, given `copies` of what `constants` held at the time.

        There is none if its functions need a context that `f` had opened, such as forward-mode differentiation.
        """
        with suppress(RuntimeError):
            values = self._computed({id(x): copy for x, copy in zip(constants, copies, strict=True)})
            return [self._evaluation([values[number] for number in self._script.slopes])]
        return []

    def _fill(self, kept: dict[int, Tensor]) -> None:
        with suppress(RuntimeError):
            values = self._computed({})
            for number, x in kept.items():
                x.data = values[number].detach()

    def _computed(self, copies: dict[int, Tensor]) -> dict[int, Tensor]:
        """Make the calls after all, on clones of the given tensors or of their `copies`. Return each slot's value."""
        given = self._given_tensors.items()
        values = {number: copies.get(id(x), x).detach().clone().requires_grad_(x.requires_grad) for number, x in given}
        for function, args, kwargs, is_grad_enabled, slots in self._script.calls[: self._count]:
            args, kwargs = _mapped(_Slot, lambda x: values[x.number], (args, kwargs))
            with torch.set_grad_enabled(is_grad_enabled):
                result = function(*args, **kwargs)
            pairs = zip(slots, result, strict=False) if isinstance(slots, tuple | list) else [(slots, result)]
            values.update({slot.number: x for slot, x in pairs if isinstance(slot, _Slot)})
        return values


def _blank_like(x: Tensor) -> Tensor:
    """Return a tensor with the shape of `x` and the memory of one number, which is NaN if it can be."""
    return x.new_full((), torch.nan if x.is_floating_point() else 0).expand(x.shape).detach()


def _mapped(kind: type, change: Callable[[Any], Any], value: Any) -> Any:
    """Return `value` with `change` applied to each item of this `kind`. Tuples keep their class, such as `max`'s."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, (tuple, list)):
        return type(value)([_mapped(kind, change, x) for x in value])
    return {key: _mapped(kind, change, x) for key, x in value.items()} if isinstance(value, dict) else value
