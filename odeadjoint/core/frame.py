"""The vector field and the shapes of a solve, as the caller's autograd sees them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch import Tensor

Function = Callable[[Tensor, Tensor], Tensor]  # of (rows, 1) times and the state matrix

RIGHT_DERIVATIVES = 4  # the highest correct order of derivatives attached to a value computed without autograd


class Frame(NamedTuple):
    """The caller's `f`, and conversions between caller and solver. Under `vmap` the caller has fewer rows."""

    f: Function
    lift: Callable[[Tensor], Tensor] = lambda x: x  # from the solver's shape (..., rows, k) to the caller's
    outside: Callable[[], AbstractContextManager[Any]] = nullcontext  # for work on the solver's plain tensors

    @property
    def second(self) -> Function:
        """The second function of `f`, as in `PairedField`."""
        function: Function = self.f.second  # type: ignore[attr-defined]
        return function
