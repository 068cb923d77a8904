"""What `solve` returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from odeadjoint.core.errors import Status


@dataclass
class Stats:
    """The work that a solve did.

    Attributes:
        steps, rejected: Accepted and rejected steps. With `per_sample=True`, one count per row.
        f_evals: Evaluations of `f` on the whole batch, in the forward pass.
        backward_f_evals: The same for backward passes so far, where a vector-Jacobian product and the
            evaluation behind it count as one. `adjoint="direct"` leaves it at zero.
        engine, engine_reason: The engine that ran, and why.
        gradient_note: What the latest gradient had to check or redo to be accurate, and why. Usually empty.
        gradient_error: The estimated relative error of the latest gradient, or None if none was made for it.
    """

    steps: int | Tensor
    rejected: int | Tensor
    f_evals: int
    backward_f_evals: int
    engine: str
    engine_reason: str
    gradient_note: str = ""
    gradient_error: float | None = None


@dataclass(frozen=True, eq=False)
class Solution:
    """The result of `solve`. With `dense=True` it can be called with further times.

    Attributes:
        ts: The output times: `t` itself if it was a tensor. Otherwise `t` on the state's device, in float64 if
            any of the state has double precision, and else in float32.
        ys: The states, nested as `y0` is, each of shape `(len(t), *y0.shape)`.
        success, status: Whether and how the solve ended. With `per_sample=True`, tensors with one
            entry per row.
        event_t, event_y: The time and state at which the event stopped the solve, or NaN if it did not.
        event_fired: Which entries of the event function had reached zero there. All three are None without an
            event that stops the solve.
        event_count: How many events there were. With `per_sample=True`, one count per row. None without `event`.
    """

    ts: Tensor
    ys: Any
    success: bool | Tensor
    status: Status | Tensor
    stats: Stats
    _interpolate: Callable[[Any], Any] | None = field(repr=False)
    _parameters: tuple[Tensor, ...] = field(repr=False)
    event_t: Tensor | None = None
    event_y: Any = None
    event_fired: Tensor | None = None
    event_count: int | Tensor | None = None

    def __call__(self, times: Any) -> Any:
        """The states at `times`, in any order. For a single number, the state without a time dimension."""
        if self._interpolate is None:
            raise ValueError("this solution has no dense output. Solve with dense=True.")
        return self._interpolate(times)
