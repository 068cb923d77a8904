"""How each of PyTorch's switching functions is written in terms of the two that can be held."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from odeadjoint.core.host import select

Edges = Callable[[Tensor], tuple[Tensor, Tensor]]  # from levels to the operands at which they begin and end


class Holder(Protocol):
    def compare(self, natural: Tensor, gap: Tensor) -> Tensor:
        """The held value of a comparison that is true where `gap` is positive."""

    def staircase(self, natural: Tensor, x: Tensor, edges: Edges) -> Tensor:
        """The held value of a function of `x` that rises in steps of one."""


def _comparison(name: str) -> Callable[..., Tensor]:
    def rule(holder: Holder, input: Tensor, other: Any) -> Tensor:
        return holder.compare(getattr(torch, name)(input, other), input - other if name[0] == "g" else other - input)

    return rule


_above, _below = _comparison("gt"), _comparison("lt")


def _sign(holder: Holder, input: Tensor) -> Tensor:
    return _above(holder, input, 0).to(input.dtype) - _below(holder, input, 0).to(input.dtype)


def _heaviside(holder: Holder, input: Tensor, values: Tensor) -> Tensor:
    return select(_above(holder, input, 0), 1, select(_below(holder, input, 0), 0, values))


def _copysign(holder: Holder, input: Tensor, other: Tensor) -> Tensor:
    return select(_below(holder, other, 0), -input.abs(), input.abs())


def _threshold(holder: Holder, input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    result = select(_above(holder, input, threshold), input, value)
    return input.copy_(result) if inplace else result


def _hardshrink(holder: Holder, input: Tensor, lambd: float = 0.5) -> Tensor:
    return select(_above(holder, input.abs(), lambd), input, 0)


def _floor(holder: Holder, input: Tensor) -> Tensor:
    return holder.staircase(input.floor(), input, lambda n: (n, n + 1))


def _ceil(holder: Holder, input: Tensor) -> Tensor:
    return holder.staircase(input.ceil(), input, lambda n: (n - 1, n))


def _trunc(holder: Holder, input: Tensor) -> Tensor:
    natural = select(input < 0, input.ceil(), input.floor())
    return holder.staircase(natural, input, lambda n: (select(n > 0, n, n - 1), select(n < 0, n, n + 1)))


def _round(holder: Holder, input: Tensor, decimals: int = 0) -> Tensor:
    x = input * 10.0**decimals if decimals else input
    whole = holder.staircase(x.round(), x, lambda n: (n - 0.5, n + 0.5))
    return whole / 10.0**decimals if decimals else whole


def _divide(holder: Holder, input: Any, other: Any, rounding_mode: str | None = "floor") -> Tensor:
    return (_floor if rounding_mode == "floor" else _trunc)(holder, input / other)


def _remainder(holder: Holder, input: Any, other: Any, rounding_mode: str = "floor") -> Tensor:
    return input - _divide(holder, input, other, rounding_mode) * other


def _searchsorted(
    holder: Holder, sorted_sequence: Tensor, input: Tensor, out_int32: bool = False, sorter: Any = None, **options: Any
) -> Tensor:
    table = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    natural, count = torch.searchsorted(table.detach(), input.detach(), **options), table.shape[-1]

    def entry(level: Tensor) -> Tensor:
        index = level.long().clamp(0, count - 1)
        return table.gather(-1, index.reshape(*table.shape[:-1], -1)).reshape(index.shape)

    def edges(n: Tensor) -> tuple[Tensor, Tensor]:
        return select(n > 0, entry(n - 1), -torch.inf), select(n < count, entry(n), torch.inf)

    return holder.staircase(natural, input, edges).to(torch.int32 if out_int32 else torch.int64)


def _bucketize(holder: Holder, input: Tensor, boundaries: Tensor, **options: Any) -> Tensor:
    return _searchsorted(holder, boundaries, input, **options)


def _leaky_relu(holder: Holder, input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    result = select(_above(holder, input, 0), input, input * negative_slope)
    return input.copy_(result) if inplace else result


def _clamp(holder: Holder, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    raised = input if min is None else select(_below(holder, input, min), min, input)
    return raised if max is None else select(_above(holder, raised, max), max, raised)


def _abs(holder: Holder, input: Tensor) -> Tensor:
    return input * _sign(holder, input)


def _swapped(rule: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda holder, input, other: rule(holder, other, input)


# Each takes a `Holder` and the function's own arguments.
_RULES: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("gt", "greater"), _above),
    **dict.fromkeys(("lt", "less"), _below),
    **dict.fromkeys(("ge", "greater_equal"), _comparison("ge")),
    **dict.fromkeys(("le", "less_equal"), _comparison("le")),
    **dict.fromkeys(("sign", "sgn"), _sign),
    **dict.fromkeys(("threshold", "_threshold"), _threshold),
    **dict.fromkeys(("trunc", "fix"), _trunc),
    **dict.fromkeys(("remainder", "mod"), _remainder),
    **dict.fromkeys(("div", "divide", "floor_divide", "floordiv"), _divide),
    "signbit": lambda holder, input: _below(holder, input, 0),
    "heaviside": _heaviside,
    "copysign": _copysign,
    "hardshrink": _hardshrink,
    "floor": _floor,
    "ceil": _ceil,
    "round": _round,
    "frac": lambda holder, input: input - _trunc(holder, input),
    "fmod": partial(_remainder, rounding_mode="trunc"),
    "rmod": _swapped(_remainder),
    "rfloordiv": _swapped(_divide),
    "searchsorted": _searchsorted,
    "bucketize": _bucketize,
}
# Continuous functions, which are held only where they lead into a switch, or to refine a gradient.
_KINKS: dict[str, Callable[..., Tensor]] = {
    **dict.fromkeys(("abs", "absolute"), _abs),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **dict.fromkeys(("max", "maximum"), lambda holder, input, other: _clamp(holder, input, min=other)),
    **dict.fromkeys(("min", "minimum"), lambda holder, input, other: _clamp(holder, input, max=other)),
    "clamp_max": lambda holder, input, max: _clamp(holder, input, max=max),
    "relu": partial(_leaky_relu, negative_slope=0.0),
    "leaky_relu": _leaky_relu,
    "hardtanh": lambda holder, input, min_val=-1.0, max_val=1.0, inplace=False: _clamp(holder, input, min_val, max_val),
}
_RULES |= _KINKS
KINKS = frozenset(x for name in _KINKS for x in (name, f"{name}_", f"__{name}__"))
_CASTS = ("long", "int", "short", "char", "byte", "to", "type", "type_as", "__int__")
_IN_PLACE = {**{f"{name}_": name for name in _RULES}, "__imod__": "mod", "__ifloordiv__": "floordiv"}
NAMES = frozenset([*_RULES, *(f"__{name}__" for name in _RULES), *_IN_PLACE, *_CASTS])


def rule_for(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[[Holder], Any] | None:
    """The held form of a call of a function whose name is in `NAMES`, or None if this call is no switch."""
    name = function.__name__
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if "out" in kwargs or not any(x.is_floating_point() for x in operands) or any(x.is_complex() for x in operands):
        return None
    if name in _CASTS:
        if not (args[0].is_floating_point() and _gives_integers(function, args, kwargs)):
            return None
        return lambda holder: function(_trunc(holder, args[0]), *args[1:], **kwargs)
    if name.strip("_") in ("div", "divide") and kwargs.get("rounding_mode") is None:
        return None
    if name in ("max", "min") and len(operands) != 2:  # a reduction
        return None
    if name in _IN_PLACE:
        return lambda holder: args[0].copy_(_RULES[_IN_PLACE[name]](holder, args[0].clone(), *args[1:], **kwargs))
    return lambda holder: _RULES[name.strip("_")](holder, *args, **kwargs)


def _gives_integers(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if function.__name__ not in ("to", "type", "type_as"):
        return True
    dtypes = [getattr(x, "dtype", x) for x in (*args[1:], *kwargs.values())]
    return any(x in (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8) for x in dtypes)
