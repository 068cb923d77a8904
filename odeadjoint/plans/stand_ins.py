"""A call trace that computes nothing: each expected function returns a stand-in with the shape of its result.

On a GPU the launches in one call of `f` take the host longer than a whole recorded solve does. A traced `f` never reads
a value, so it cannot tell the difference.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.backward_guard import Evaluation
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.field import EagerField
from odeadjoint.core.trees import map_tensors
from odeadjoint.plans.call_trace import CallTrace, FunctionCall

_RUN = object()  # in place of a result: the function must really be called


class _Earlier(NamedTuple):
    """In place of a result: a tensor that the call trace has already met, as when a cast has nothing to do."""

    number: int


class StandIns:
    """What the functions of a complete call trace return. It keeps no tensor of `f` alive."""

    def __init__(self, example: CallTrace) -> None:
        numbers = {id(x): number for number, x in enumerate(example.tensors)}
        known, unreal = {id(x) for x in (*example.inputs, *example.captured)}, {*map(id, example.inputs)}
        self.results: list[Any] = []

        def stand_in(x: Any) -> Any:
            return x if not isinstance(x, Tensor) else _Earlier(numbers[id(x)]) if id(x) in known else _empty_like(x)

        for call in example.calls:
            new = {id(x) for x in tensors_in([call.result])} - known
            is_attribute = getattr(call.function, "__name__", "") == "__get__"  # such as `.grad`, which may come and go
            operands = tensors_in([*call.args, *call.kwargs.values()])
            is_skipped = (new and not is_attribute) or not unreal.isdisjoint(map(id, operands))
            self.results.append(_each(stand_in, call.result) if is_skipped else _RUN)
            known, unreal = known | new, unreal | new if is_skipped else unreal


class SkippingCallTrace(CallTrace):
    """A call trace that must have the `expected` entries, and whose results are those of `stand_ins`."""

    def __init__(self, field: EagerField, t: Tensor, y: Tensor, expected: list[Any], stand_ins: StandIns) -> None:
        self._results = stand_ins.results
        super().__init__(field, t, y, expected, has_branches=False)

    def _result(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        result = self._results[len(self.calls)]
        return function(*args, **kwargs) if result is _RUN else _each(self._resolved, result)

    def _resolved(self, x: Any) -> Any:
        return self.tensors[x.number] if type(x) is _Earlier else x

    def spot_check(self) -> None:
        return None

    def late_spot_checks(self, constants: list[Tensor], copies: list[Tensor]) -> list[Evaluation]:
        """Return the evaluation that the call stood for, given `copies` of what `constants` held at the time.

        There is none if its functions need a context that `f` had opened, such as forward-mode differentiation.
        """
        values = {id(x): copy for x, copy in zip(constants, copies, strict=True)}
        real = {id(x): values.get(id(x), x).detach().clone().requires_grad_(x.requires_grad) for x in self.captured}
        with suppress(RuntimeError):
            for call in self.calls:
                _compute(call, real)
            return [self._evaluation([real.get(id(x), x) for x in self._slopes])]
        return []

    def fill_stand_ins(self) -> None:
        """Give the stand-ins their real values, because `f` may have kept one. They must not be used again."""
        real: dict[int, Tensor] = {}
        with suppress(Exception):  # which the solve is about to meet again
            for call, planned in zip(self.calls, self._results, strict=False):
                if planned is not _RUN:
                    _compute(call, real)
                    for x in tensors_in([planned]):
                        x.data = real[id(x)].detach()


def _compute(call: FunctionCall, real: dict[int, Tensor]) -> None:
    """Make `call` with the `real` tensors in place of others, by id, and add its results to them."""
    args, kwargs = map_tensors(lambda x: real.get(id(x), x), (call.args, call.kwargs))
    with torch.set_grad_enabled(call.is_grad_enabled):
        real.update(zip(map(id, tensors_in([call.result])), tensors_in([call.function(*args, **kwargs)]), strict=False))


def _empty_like(x: Tensor) -> Tensor:
    """Return a tensor with the shape of `x` and the memory of one number, which is NaN if it can be."""
    return x.new_full((), torch.nan if x.is_floating_point() else 0).expand(x.shape).detach()


def _each(change: Callable[[Any], Any], result: Any) -> Any:
    """Apply `change` to the result of a function, or to each if it has several."""
    is_many = isinstance(result, (tuple, list)) and type(result) not in (_Earlier, torch.Size)
    return type(result)([change(x) for x in result]) if is_many else change(result)
