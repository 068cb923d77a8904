"""Which ATen operators switch, have a kink, or hand a value to Python. In-place variants share their names."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.torch_private import Operator, operator_name


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPARISONS = names("lt le gt ge")
SIGNS = names("sign sgn signbit")
CASTS = names("_to_copy copy to type_as")
ROUNDINGS = names("floor ceil round trunc floor_divide div")  # `div` only with a rounding mode
SELECTIONS = names("max min sort topk")  # only their second result, the indices, switches
DERIVATIVES = names("threshold_backward leaky_relu_backward hardtanh_backward")
SWITCHES = COMPARISONS | SIGNS | CASTS | ROUNDINGS | SELECTIONS | DERIVATIVES
SWITCHES |= names("copysign heaviside frac remainder fmod searchsorted bucketize threshold hardshrink")
SWITCHES |= names("argmax argmin argsort")
KINKS = SELECTIONS | names(
    "relu relu6 leaky_relu prelu _prelu_kernel rrelu_with_noise abs clamp clamp_min clamp_max clip hardtanh hardswish "
    "hardsigmoid softshrink amax amin aminmax maximum minimum fmax fmin median kthvalue cummax cummin "
    "max_pool1d max_pool2d max_pool3d max_pool2d_with_indices max_pool3d_with_indices "
    "adaptive_max_pool2d adaptive_max_pool3d"
)
HELD_KINKS = names("relu leaky_relu abs clamp clamp_min clamp_max clip hardtanh maximum minimum")  # which have a rule
EQUALITIES = names("eq ne")  # which switch only where a kink makes their operand level out
# Those through which a kink reaches a switch unmixed.
ENTRYWISE = HELD_KINKS | names(
    "add sub rsub mul div neg pow sqrt exp tanh sigmoid clone detach alias _to_copy copy memory "
    "select slice view _unsafe_view reshape unsqueeze squeeze expand unbind split t transpose permute stack cat"
)
SCALAR_READS = names("_local_scalar_dense item")
_READS = SCALAR_READS | names("is_nonzero equal allclose nonzero masked_select")
_NOTABLE = SWITCHES | EQUALITIES | KINKS | _READS | {"index"}
# Inference mode does not resolve these before a dispatch mode sees them.
_SYNONYMS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "fix": "trunc", "divide": "div"}


@functools.cache
def plain_name(operator: Operator) -> str:
    """`"floor"` for both `aten.floor` and `aten.floor_`."""
    name = operator_name(operator).removesuffix("_")
    return _SYNONYMS.get(name, name)


@functools.cache
def notable_name(operator: Operator) -> str | None:
    """The plain name of an operator that may switch, have a kink or reach Python. None for all others."""
    return name if (name := plain_name(operator)) in _NOTABLE else None


def is_switching(name: str, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Tensor]) -> bool:
    """Whether the last result of this call jumps as its operands move."""
    if name in CASTS:
        dtype, source = results[0].dtype, args[name == "copy"]
        is_integer = not (dtype.is_floating_point or dtype.is_complex or dtype == torch.bool)
        return is_integer and isinstance(source, Tensor) and source.is_floating_point()
    if name == "div":
        return kwargs.get("rounding_mode") is not None
    return len(results) == 2 if name in SELECTIONS else name in SWITCHES


def tests_equality(name: str, results: Sequence[Tensor]) -> bool:
    return name in EQUALITIES or (name in CASTS and results[0].dtype == torch.bool)


def reaches_python(name: str, operands: Sequence[Tensor]) -> bool:
    """Whether Python gets to see values from this call, as a number or as the shape of its result."""
    return name in _READS or (name == "index" and any(x.dtype == torch.bool for x in operands[1:]))


def deciding(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments in which a switching operator jumps."""
    if name in DERIVATIVES or name in ("copysign", "copy"):
        return args[1:2]
    return args[:1] if name in CASTS or name == "heaviside" else args


def passed_on(name: str, args: Sequence[Any]) -> Sequence[Any]:
    """The arguments that the result of a switching operator follows between its jumps."""
    if name in DERIVATIVES or name == "copysign":
        return args[:1]
    return () if name in SIGNS or name in ROUNDINGS else args[name == "heaviside" :]
