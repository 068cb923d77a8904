"""A record of the PyTorch functions that `f` calls. It takes a fraction of the time of a trace.

Equal calls on alike tensors run equal operators, so a call trace can stand for a trace that agreed with it once.
What a function mode cannot see, such as TorchScript, returns tensors that no call trace has met, and so never matches.
"""

import types
from typing import Any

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


class CallTrace(TorchFunctionMode):
    """The functions in one call of `f`. If it is complete, equal `entries` mean that two calls did the same."""

    def __init__(self, field: EagerField, t: Tensor, y: Tensor, expected: list[Any] | None, has_branches: bool) -> None:
        super().__init__()
        self._expected = expected
        self.entries: list[Any] = [field.state_requires_grad, field.function.autocast]
        self.captured: list[Tensor] = []
        self.is_complete = True
        self._made: list[Tensor] = []  # kept so that no id is used twice
        self._numbers: dict[int, int] = {}
        hooks = hooks_registered()
        try:
            t = field.watch.widened(t)
            slopes = field.dry_run(t, y, self._given, Tracing(has_branches, self._describe))
        except (
            Exception,
            _Departed,
            CounterRead,
            TooManyPaths,
        ):  # a trace knows which errors mean that `f` must be called in another way
            self.is_complete = False
            return
        is_pure = hooks_registered() == hooks and field.guard.closure.first_change() is None
        self.is_complete &= is_pure and not any(map(version, self._made[len(slopes) + 1 :]))
        self.spot_check = Evaluation(t, y, field.function.flatten([x.detach() for x in slopes]))

    def is_sound_for(self, constants: list[Tensor]) -> bool:
        """Whether any change to a trace with these constants would show in a call trace."""
        functions = [x for x in self.entries if isinstance(x, types.FunctionType)]
        # Another library's function may hand itself to the mode, which then does not see inside it.
        is_visible = self.is_complete and all(x.__module__.split(".")[0] == "torch" for x in functions)
        # A property such as `.grad` returns a tensor that looks new, so a change to it would not show.
        return is_visible and {*map(id, constants)} <= {*map(id, self.captured)}

    def _given(self, inputs: list[Tensor]) -> "CallTrace":
        self._define(inputs)
        return self

    def __torch_function__(self, func: Any, kinds: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        start = len(self.entries)
        self.entries += (func, torch.is_grad_enabled())
        self._describe(args)
        if kwargs:
            self._describe(tuple(kwargs.items()))
        if self._expected and self.entries[start:] != self._expected[start : len(self.entries)]:
            self.is_complete = False
            raise _Departed
        result = func(*args, **kwargs) if kwargs else func(*args)
        self._define(result if isinstance(result, tuple | list) else (result,))
        return result

    def _define(self, results: Any) -> None:
        for x in results:
            if isinstance(x, Tensor) and id(x) not in self._numbers:
                self._numbers[id(x)] = len(self._numbers)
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
                    self.captured.append(x)
                    entries += (x.dtype, x.shape, x.stride() if x.layout == torch.strided else None)
                entries += (kind, numbers[id(x)], x.requires_grad)
            elif kind in _PLAIN:
                entries += (kind, x)
            elif kind is float:
                entries += (kind, repr(x))  # which tells the two zeros apart, and makes NaN equal to itself
            elif kind in (tuple, list, torch.Size, slice):
                entries.append(kind)
                self._describe((x.start, x.stop, x.step) if kind is slice else x)
            else:
                self.is_complete = False
