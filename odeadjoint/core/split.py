"""A right-hand side that is the sum of a stiff and a nonstiff term."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from odeadjoint.core.errors import a_type


class Split(nn.Module):
    """The field `stiff(t, y, *args) + nonstiff(t, y, *args)`.

    `method="kencarp4"` takes implicit steps in the first term and explicit ones in the second. To any other method it
    is just the sum. A term that is a module becomes a submodule.
    """

    def __init__(self, *, stiff: Callable[..., Any], nonstiff: Callable[..., Any]) -> None:
        super().__init__()
        for name, term in (("stiff", stiff), ("nonstiff", nonstiff)):
            if not callable(term):
                raise TypeError(f"{name} must be a function of (t, y), not {a_type(term)}")
        self.stiff, self.nonstiff = stiff, nonstiff

    def forward(self, t: Tensor, y: Any, *args: Any) -> Any:
        # The stiff term comes first, so that a call of it alone meets the same switches and random numbers.
        return _sum(self.stiff(t, y, *args), self.nonstiff(t, y, *args), "")


def _sum(stiff: Any, nonstiff: Any, path: str) -> Any:
    """Add two nested results. Broadcasting would hide a term of the wrong shape, so they must be alike."""
    if isinstance(stiff, Tensor) and isinstance(nonstiff, Tensor) and stiff.shape == nonstiff.shape:
        return stiff + nonstiff
    if isinstance(stiff, Mapping) and isinstance(nonstiff, Mapping) and stiff.keys() == nonstiff.keys():
        return {key: _sum(stiff[key], nonstiff[key], f"{path}[{key!r}]") for key in stiff}
    if isinstance(stiff, tuple | list) and isinstance(nonstiff, tuple | list) and len(stiff) == len(nonstiff):
        return tuple(_sum(stiff[i], nonstiff[i], f"{path}[{i}]") for i in range(len(stiff)))
    raise ValueError(
        f"for y0{path}, stiff returned {_describe(stiff)} and nonstiff returned {_describe(nonstiff)}. "
        "Each term must return tensors shaped like the state. For a part that a term lacks, return zeros."
    )


def _describe(result: Any) -> str:
    if isinstance(result, Tensor):
        return f"shape {tuple(result.shape)}"
    if isinstance(result, Mapping):
        return f"the keys {list(result)}"
    return f"{len(result)} entries" if isinstance(result, tuple | list) else a_type(result)
