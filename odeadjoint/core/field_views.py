"""Other ways to call an `EagerField`: its second function, and `f` under plain autograd."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor

from odeadjoint.core.flat_function import FlatFunction
from odeadjoint.core.jacobians import Product

if TYPE_CHECKING:
    from odeadjoint.core.field import Activations, EagerField


class SecondField:
    """The second function of an `EagerField`, as a `StiffField` with the same parameters."""

    may_read_time = True
    constant_jacobian = None  # only a trace can show that there is one

    def __init__(self, field: EagerField) -> None:
        self._field = field

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        with self._field.calling_second():
            return self._field(t, y)

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, Activations]:
        with self._field.calling_second():
            return self._field.linearize(t, y)

    def vjp(
        self, activations: Activations, cotangent: Tensor, parameters: bool
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        with self._field.calling_second():
            return self._field.vjp(activations, cotangent, parameters)

    def jacobian(self, activations: Activations, like: Tensor) -> Tensor:
        with self._field.calling_second():
            return self._field.jacobian(activations, like)

    def jvp(self, activations: Activations, like: Tensor) -> Product | None:
        with self._field.calling_second():
            return self._field.jvp(activations, like)

    def skips(self, finished: Tensor) -> bool:
        return self._field.skips(finished)


@dataclass(frozen=True)
class UnderAutograd:
    """`f` with its autograd history. `function` is that of `field`, or another view of the same `f`."""

    field: EagerField
    function: FlatFunction

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        return self.field.slope_with_history(t, y, self.function)

    def second(self, t: Tensor, y: Tensor) -> Tensor:
        with self.function.calling_second():
            return self.function(t, y.clone()).clone()
