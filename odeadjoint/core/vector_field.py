"""The right-hand side as steppers see it, whether it runs `f` itself or a trace of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


class VectorField(Protocol):
    """`f` on the solver's terms: `t` has shape (rows, 1), `y` and the slope (rows, width)."""

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        """The slope."""

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, Any]:
        """The slope, and the activations that `vjp` needs."""

    def vjp(self, activations: Any, cotangent: Tensor, parameters: bool) -> tuple[Tensor, Sequence[Tensor | None]]:
        """The vector-Jacobian product for `y`, and for each parameter if `parameters` is set."""


class ParameterizedField(VectorField, Protocol):
    parameters: list[Tensor]


class StiffField(VectorField, Protocol):
    """What an implicit method needs as well. `like` has the shape of `y`."""

    may_read_time: bool

    def jacobian(self, activations: Any, like: Tensor) -> Tensor:
        """The Jacobian of each row, of shape (rows, width, width)."""

    def jvp(self, activations: Any, like: Tensor) -> Callable[[Tensor], Tensor] | None:
        """The Jacobian-vector product, if autograd can give it."""

    def skips(self, finished: Tensor) -> bool:
        """Whether masked work can be left out, because all rows have `finished`. Only an eager engine can tell."""


class PairedField(StiffField, Protocol):
    """A field with a second function of `(t, y)`: the map `y -> M y` of a mass matrix, or a `Split`'s stiff term."""

    @property
    def second(self) -> StiffField:
        """Its `vjp` gives gradients for the same list of parameters."""


class Mispredicted(Exception):
    """`f` does not do what the last solves, or its first call, suggested. The solve must start again."""


@dataclass
class Usage:
    """Running counts of calls to the three methods of `VectorField`."""

    slopes: int = 0
    linearizations: int = 0
    vjps: int = 0
    # For loops whose length the host never learns: the evaluations in an attempt, and in a backward step.
    per_attempt: int = 0
    per_step: int = 0

    @property
    def evaluations(self) -> int:
        """As a backward pass counts them: a product and the evaluation behind it are one."""
        return self.slopes + self.vjps

    def add(self, other: "Usage", times: int = 1) -> None:
        self.slopes += times * other.slopes
        self.linearizations += times * other.linearizations
        self.vjps += times * other.vjps
