"""The user's event function, called with a state matrix."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.discovery import needs_tracking, walk_graph
from odeadjoint.core.host import Array, constant, read_numbers, upload
from odeadjoint.core.interrupts import interruptible
from odeadjoint.core.layout import Layout
from odeadjoint.core.torch_private import next_node_number


@dataclass(frozen=True, eq=False)
class Event:
    """A zero of any entry of `function(t, y, *args)`. The first one stops the solve, unless there is a `reset`.

    Args:
        function: Returns a real tensor. With `per_sample=True`, its dimension 0 is the batch.
        direction: 1 counts only zeros at which it rises as the solve goes on, -1 only those at which it
            falls, and 0 both. A sequence or tensor gives each entry its own.
        reset: At each event the state becomes `reset(t, y, *args)`, and the solve goes on.
    """

    function: Callable[..., Tensor]
    direction: Any = 0
    reset: Callable[..., Any] | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"event must be a function g(t, y, *args) or an Event, not {type(self.function).__name__}")
        if not np.isin(read_numbers(self.direction, "direction"), (-1, 0, 1)).all():
            raise ValueError(f"direction must be 1, -1 or 0, not {self.direction!r}")
        if self.reset is not None and not callable(self.reset):
            raise TypeError(f"reset must be a function r(t, y, *args), not {type(self.reset).__name__}")


class EventFunction:
    """The event function as a map from (rows, 1) times and a (rows, width) state to (rows, entries) values.

    It runs under plain autograd.
    """

    def __init__(self, event: Event, args: tuple[Any, ...], layout: Layout) -> None:
        self._event, self._args, self._layout = event, args, layout
        self.shape = torch.Size()  # of the last result
        self.function, self.reset, self._calls_autograd = event.function, event.reset, False
        given = read_numbers(event.direction, "direction").astype(float)
        like = torch.empty(0, dtype=layout.dtype, device=layout.device)
        self.given_directions = constant((given.item(),), like) if given.size == 1 else upload(given, like)

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        if not self._calls_autograd:
            try:
                return self._evaluate(t, y)
            except RuntimeError as error:
                if not needs_tracking(error):
                    raise
                self._calls_autograd = True
        return self._evaluate_tracked(t, y)

    def _evaluate(self, t: Tensor, y: Tensor) -> Tensor:
        return self.at(self._layout.time_of(t), self._layout.unflatten(y.clone()))

    def at(self, t: Tensor, y: Any) -> Tensor:
        """Return the values for the user's time and state."""
        layout, value = self._layout, interruptible(self.function, t, y, *self._args)
        self.shape = self.checked(value).shape
        entries = self.shape[layout.per_sample :].numel()
        return value.reshape(layout.rows, entries).to(layout.dtype).to(layout.device)

    def _evaluate_tracked(self, t: Tensor, y: Tensor) -> Tensor:
        """Evaluate a function that differentiates with respect to `y`. The result has a history only if needed."""
        if y.requires_grad and torch.is_grad_enabled():
            return self._evaluate(t, y)
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            first_node, leaf = next_node_number(), y.detach().requires_grad_()
            value = self._evaluate(t, leaf)
        exits = walk_graph([value], range(first_node, next_node_number()), set())[1]
        uses_others = any(getattr(node, "variable", None) is not leaf for node, _ in exits)
        return value if uses_others and torch.is_grad_enabled() else value.detach()

    def checked(self, value: Any) -> Tensor:
        """Return the event function's `value`, after validating its type and batch dimension."""
        if not isinstance(value, Tensor) or not value.is_floating_point():
            found = value.dtype if isinstance(value, Tensor) else type(value).__name__
            raise TypeError(f"the event function must return a floating-point tensor that changes sign, not {found}")
        if self._layout.per_sample and value.shape[:1] != (self._layout.rows,):
            raise ValueError(
                f"with per_sample=True the event function must return shape ({self._layout.rows}, ...), "
                f"not {tuple(value.shape)}"
            )
        return value

    def direction_matrix(self) -> Tensor:
        """Return `directions` on the device, or a single one for all entries."""
        if self.given_directions.numel() == 1:
            return self.given_directions
        shape = self.directions().shape
        return self.given_directions.expand(self.shape).reshape(shape)

    def directions(self) -> Array:
        """Return the crossing direction for each entry of the last result, with shape (rows, entries)."""
        given = read_numbers(self._event.direction, "direction")
        try:
            spread = np.broadcast_to(given.reshape(()) if given.size == 1 else given, self.shape)
        except ValueError:
            raise ValueError(
                f"direction has shape {given.shape}, but the event function returns shape {tuple(self.shape)}"
            ) from None
        return spread.reshape(self._layout.rows, self.shape[self._layout.per_sample :].numel())
