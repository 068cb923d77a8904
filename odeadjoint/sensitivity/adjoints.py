"""The adjoints, as users configure them."""

import numbers
from dataclasses import dataclass
from typing import Any

DEFAULT_CHECKPOINTS = 16


def _check_count(checkpoints: Any) -> None:
    if checkpoints is not None and (not isinstance(checkpoints, numbers.Integral) or int(checkpoints) < 1):
        raise ValueError(f"checkpoints must be a positive integer or None, not {checkpoints!r}")


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The exact gradient of the steps that were taken, with their sizes held constant.

    Args:
        checkpoints: About how many states to store, however many steps there are. The rest are
            recomputed. By default everything is kept for as long as it fits in memory.
        refine: Estimate the gradient's error now and then, and take finer steps if it is too large.
        gradient_rtol: The relative error that is acceptable. The default follows `rtol`.
    """

    checkpoints: int | None = None
    refine: bool = True
    gradient_rtol: float | None = None

    def __post_init__(self) -> None:
        _check_count(self.checkpoints)
        if (target := self.gradient_rtol) is not None and not (isinstance(target, numbers.Real) and 0 < target < 1):
            raise ValueError(f"gradient_rtol must be a number between 0 and 1, or None, not {target!r}")
        if target is not None and not self.refine:
            raise ValueError("gradient_rtol needs refine=True")


@dataclass(frozen=True, kw_only=True)
class _Continuous:
    checkpoints: int | None = None
    rtol: Any = None
    atol: Any = None

    def __post_init__(self) -> None:
        _check_count(self.checkpoints)


@dataclass(frozen=True)
class Interpolate(_Continuous):
    """Solves the adjoint equation backward, reading `y` from the forward solution's dense output.

    Args:
        checkpoints: As for `Checkpoint`.
        rtol, atol: Tolerances of the backward solve. They default to those of the forward one.
    """


@dataclass(frozen=True)
class Backsolve(_Continuous):
    """Solves the adjoint equation backward, and `y` with it.

    Where `y` drifts from a stored state, that stretch is redone as `Interpolate` would do it.

    Args:
        checkpoints: About how many states to store. The default is 16.
        rtol, atol: Tolerances of the backward solve. They default to those of the forward one.
    """
