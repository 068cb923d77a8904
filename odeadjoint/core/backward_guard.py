"""Making sure that the backward pass sees the `f` that the forward pass saw."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.closure import ClosureSnapshot
from odeadjoint.core.errors import FieldChanged, warn_accuracy
from odeadjoint.core.torch_private import version


class _Captured(NamedTuple):
    tensor: Tensor
    version: int
    requires_grad: bool


class Evaluation(NamedTuple):
    """One evaluation from the forward pass."""

    t: Tensor
    y: Tensor
    slope: Tensor


class BackwardGuard:
    """Restores what can be restored, and catches the rest by version counts and by repeating two evaluations."""

    def __init__(self, take_snapshot: Callable[[], ClosureSnapshot], eps: float) -> None:
        self.take_snapshot = take_snapshot
        self.spot_checks: list[Evaluation] = []
        self.is_lenient = False  # whether this is `odeint_adjoint`, in which an `f` that differs only warns
        self.gives_changes = False  # whether `f` returns a change of the state, and so has the state's rounding
        self._eps, self._is_settled = eps, False
        self._captured: dict[int, _Captured] = {}
        self._own_state: dict[int, Tensor] = {}  # what `f` itself writes to

    @cached_property
    def closure(self) -> ClosureSnapshot:
        return self.take_snapshot()

    def before_first_call(self) -> ClosureSnapshot:
        """Read the variables of `f`, unless that has been done. Until now, the host had a device to start."""
        return self.closure

    @property
    def remedy(self) -> str:
        return "Use odeint." if self.is_lenient else 'Pass what changes through `args`, or use adjoint="direct".'

    def note(self, tensors: Iterable[Tensor]) -> None:
        for x in tensors:
            self._captured.setdefault(id(x), _Captured(x, version(x), x.requires_grad))

    def note_written(self, tensors: Iterable[Tensor]) -> None:
        self._own_state.update({id(x): x for x in tensors})

    def release(self, tensors: list[Tensor]) -> None:
        """Stop watching tensors on which the result of `f` does not depend."""
        self._captured = {key: x for key, x in self._captured.items() if not any(x.tensor is y for y in tensors)}

    def captured(self) -> list[Tensor]:
        """The tensors that `f` is known to read."""
        return [entry.tensor for entry in self._captured.values()]

    def outlives_calls(self, tensor: Tensor) -> bool:
        """Whether `f` had this tensor before its present call."""
        return id(tensor) in self._captured or id(tensor) in self.closure.tensor_names()

    def settle(self) -> None:
        """End the forward pass. What `f` changed during it is its own state, which it may go on changing."""
        self.closure.settle()
        self._excuse_own_writes()
        self._is_settled = True

    def _excuse_own_writes(self) -> None:
        self._find_writes()
        self._captured = {key: x for key, x in self._captured.items() if key not in self._own_state}

    def name_of(self, tensor: Tensor) -> str:
        name = self.closure.tensor_names().get(id(tensor))
        return f"`{name}`" if name else f"a tensor of shape {tuple(tensor.shape)}"

    def require_unwritten(self) -> None:
        for x in self._captured.values():
            if version(x.tensor) != x.version:
                raise FieldChanged(
                    f"{self.name_of(x.tensor)}, which f uses, was modified by an inplace operation after the solve. "
                    "Call backward before changing it, or bind a new tensor instead of writing to this one."
                )

    @contextmanager
    def restored(self, rebind: bool = True) -> Iterator[None]:
        """Require that no tensor was written to, and for the duration undo what was rebound, frozen or unfrozen.

        Without `rebind`, variables stay as they are. That is enough for kept activations and traces, which run none
        of the user's Python but may share the memory of an array.
        """
        self.require_unwritten()
        toggled = [x for x in self._captured.values() if x.tensor.requires_grad != x.requires_grad and x.tensor.is_leaf]
        for x in toggled:
            x.tensor.requires_grad_(x.requires_grad)
        try:
            with self.closure.restored() if rebind else self.closure.arrays_restored():
                yield
        finally:
            for x in toggled:
                x.tensor.requires_grad_(not x.requires_grad)

    @contextmanager
    def writes_undone(self) -> Iterator[None]:
        """Afterwards, take back what `f` wrote in this block to tensors such as BatchNorm's statistics."""
        self._find_writes()
        copies = [(x, x.clone()) for x in self._own_state.values() if not x.requires_grad]
        try:
            yield
        finally:
            for tensor, copy in copies:
                tensor.data.copy_(copy)  # behind autograd's back, because BatchNorm saves them and never reads them

    @contextmanager
    def from_the_start(self) -> Iterator[None]:
        """The context of one more run of `f` through the solve."""
        self.closure.rewind()
        with self.writes_undone():
            yield

    def _find_writes(self) -> None:
        self.note_written(x.tensor for x in self._captured.values() if version(x.tensor) != x.version)

    @contextmanager
    def same_function(self, f: Callable[[Tensor, Tensor], Tensor]) -> Iterator[None]:
        """The context in which `f` may be called again."""
        if not self._is_settled:  # a forward pass that checks itself
            self._excuse_own_writes()
        with self.restored(), self.writes_undone():
            self._require_same(f)
            yield
            # Another thread may have rebound or written to something that `f` reads.
            if self.closure.is_disturbed() or any(version(x.tensor) != x.version for x in self._captured.values()):
                self._require_same(f)

    def _require_same(self, f: Callable[[Tensor, Tensor], Tensor]) -> None:
        for spot_check in self.spot_checks:
            base = spot_check.y if self.gives_changes else 0
            rows, width = spot_check.y.shape  # a further row asks for the map, and readings may follow the slope
            now = f(spot_check.t[:rows] if spot_check.t.ndim else spot_check.t, spot_check.y)
            if self._differs(now[:, :width] + base, spot_check.slope[:, :width] + base):
                message = (
                    f"f no longer returns what it did during the solve, at t={spot_check.t.flatten()[0].item():g}. "
                    "It keeps state of its own, draws random numbers outside PyTorch, or reads something that has "
                    f"changed since and cannot be restored, or that another thread is changing. {self.remedy}"
                )
                if not self.is_lenient:
                    raise FieldChanged(message)
                return warn_accuracy(message)

    def _differs(self, now: Tensor, before: Tensor) -> bool:
        """The slack is for kernels whose order of summation varies, also where their terms cancel."""
        if before.numel() == 0:
            return False
        sizes = [
            x.abs().where(torch.isfinite(x), 0.0) for x in (before, self.spot_checks[0].slope[:, : before.shape[1]])
        ]
        slack = self._eps ** (2 / 3) * sizes[0] + min(32 * self._eps, 0.02) * torch.maximum(*sizes).max()
        return bool((torch.isfinite(before) & ~((now - before).abs() <= slack)).any())
