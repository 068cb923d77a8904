"""A record of the PyTorch functions that `f` calls. It takes a fraction of the time of a trace.

Equal calls on alike tensors run equal operators, so a call trace can stand for a trace that agreed with it once.
What a function mode cannot see, such as TorchScript, returns tensors that no call trace has met, and so never matches.
"""

import types
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeadjoint.core.backward_guard import Evaluation
from odeadjoint.core.counters import CounterRead
from odeadjoint.core.field import EagerField
from odeadjoint.core.flat_function import Tracing
from odeadjoint.core.torch_private import hooks_registered, version
from odeadjoint.core.value_reads import TooManyPaths

_PLAIN = frozenset(
    {int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format}
)


class _Departed(BaseException):
    """Ends a call before it does anything new, such as drawing random numbers."""


class FunctionCall(NamedTuple):
    """One call of a PyTorch function."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    is_grad_enabled: bool
    result: Any


class CallTrace(TorchFunctionMode):
    """The functions in one call of `f`. If it is complete, equal `entries` mean that two calls did the same."""

    def __init__(self, field: EagerField, t: Tensor, y: Tensor, expected: list[Any] | None, has_branches: bool) -> None:
        super().__init__()
        self._expected = expected
        self.entries: list[Any] = [field.collecting, field.state_requires_grad, field.function.autocast]
        self.calls: list[FunctionCall] = []
        self.slopes: list[Tensor] = []
        self.tensors: list[Tensor] = []  # all that it has met, so that no id is used twice
        self.captured: list[Tensor] = []
        self.is_complete = True
        self._made: list[Tensor] = []
        self._numbers: dict[int, int] = {}  # the places in `tensors`, by id
        self._seen_writes = 0  # as of the latest call, while there is nothing to expect
        hooks = hooks_registered()
        try:
            self._t, self._y, self._flatten = field.watch.widened(t), y, field.function.flatten
            self.slopes = field.dry_run(self._t, y, self._given, Tracing(has_branches, self._describe, is_check=True))
        except (Exception, _Departed, CounterRead, TooManyPaths):  # a trace knows what each of them means
            self.is_complete = False
            return
        is_pure = hooks_registered() == hooks and field.guard.closure.first_change() is None
        self.writes = self._writes()
        self.is_complete &= is_pure and (expected is not None or self.writes == self._seen_writes)

    def _writes(self) -> int:
        """Count the in-place operators on its results. Unlike other code that it cannot see, they make no tensor."""
        return sum(map(version, self._made))

    def spot_check(self) -> Evaluation | None:
        """Return the evaluation that a complete call has made."""
        return self._evaluation(self.slopes)

    def _evaluation(self, slopes: list[Tensor]) -> Evaluation:
        return Evaluation(self._t, self._y, self._flatten([x.detach() for x in slopes]))

    def is_sound(self) -> bool:
        """Whether it has seen inside every call. Another library's function may hand itself to the mode."""
        functions = [x for x in self.entries if isinstance(x, types.FunctionType)]
        return self.is_complete and all(x.__module__.split(".")[0] == "torch" for x in functions)

    def _given(self, inputs: list[Tensor]) -> "CallTrace":
        self.inputs = inputs
        self._define(inputs)
        del self._made[len(self._made) - len(inputs) :]
        return self

    def __torch_function__(self, func: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        start, kwargs = len(self.entries), kwargs or {}
        self.entries += (func, torch.is_grad_enabled())
        self._describe(args)
        if kwargs:
            self._describe(tuple(kwargs.items()))
        if self._expected and self.entries[start:] != self._expected[start : len(self.entries)]:
            self.is_complete = False
            raise _Departed
        self.is_complete &= self._expected is not None or self._writes() == self._seen_writes
        result = self._result(func, args, kwargs)
        self._define(result if isinstance(result, tuple | list) else (result,))
        self._seen_writes = 0 if self._expected else self._writes()
        return result

    def _result(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_grad_enabled, result = torch.is_grad_enabled(), function(*args, **kwargs)
        self.calls.append(FunctionCall(function, args, kwargs, is_grad_enabled, result))
        return result

    def _define(self, results: Any) -> None:
        for x in results:
            if isinstance(x, Tensor) and id(x) not in self._numbers:
                self._numbers[id(x)] = len(self._numbers)
                self.tensors.append(x)
                self._made.append(x)
                self.entries += (x.dtype, x.shape)  # `f` may have turned on autocast

    def _describe(self, values: Any) -> None:
        entries, numbers = self.entries, self._numbers
        entries.append(len(values))
        for x in values:
            kind = type(x)
            if isinstance(x, Tensor):
                if id(x) not in numbers:
                    numbers[id(x)] = len(numbers)
                    self.tensors.append(x)
                    self.captured.append(x)
                    entries += (x.dtype, x.shape, x.stride() if x.layout == torch.strided else None, x.requires_grad)
                entries += (kind, numbers[id(x)])
            elif kind in _PLAIN:
                entries += (kind, x)
            elif kind is float or isinstance(x, (complex, np.number)):
                entries += (kind, repr(x))  # which tells the two zeros apart, and makes NaN equal to itself
            elif kind in (tuple, list, torch.Size, slice):
                entries.append(kind)
                self._describe((x.start, x.stop, x.step) if kind is slice else x)
            else:
                self.is_complete = False
