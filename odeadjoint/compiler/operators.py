"""The table of ATen operators that both schedules use: families, linearity and C templates.

A template names the operator's arguments, which arrive cast to the working type `{T}`. The type may be a SIMD vector,
so each condition is a comparison. NaN must propagate as it does in PyTorch, because step control relies on it.
"""

import re
from typing import Any

COPIES = ("clone", "detach", "alias", "lift_fresh_copy")
CONCATS = ("cat", "stack")
SLICE_SCATTERS = ("slice_backward", "select_backward", "slice_scatter", "select_scatter")
REDUCTIONS = ("sum", "mean", "linalg_vector_norm")
INDEXING = ("index", "_unsafe_index", "index_select", "gather")
UNINITIALIZED = ("empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided")
FILLS: dict[str, int | str] = {  # the value, or the name of the argument that holds the value
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), 0),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), 1),
    **dict.fromkeys(("full", "full_like", "new_full"), "fill_value"),
    "scalar_tensor": "s",
}
MATMULS = {  # the name of each factor, and its dimensions in a loop over (batch, n, m, k) that sums over k
    "mm": (("self", (1, 3)), ("mat2", (3, 2))),
    "bmm": (("self", (0, 1, 3)), ("mat2", (0, 3, 2))),
    "mv": (("self", (1, 3)), ("vec", (3,))),
    "dot": (("self", (3,)), ("tensor", (3,))),
}
BILINEAR = ("mul", *MATMULS)
LINEAR = {  # the positions of the arguments in which an operator is jointly linear
    **dict.fromkeys(("neg", "sum", "mean", "_to_copy", "div", *INDEXING, "diagonal", "cumsum"), (0,)),
    **dict.fromkeys(("add", "sub", "copy", "slice_scatter", "select_scatter", "as_strided_scatter"), (0, 1)),
    **dict.fromkeys(("masked_fill", "index_put", "_unsafe_index_put", "constant_pad_nd"), (0, 2)),
    "where": (1, 2),
    **dict.fromkeys(("index_add", "scatter", "scatter_add"), (0, 3)),
}


def _larger(a: str, b: str) -> str:
    return f"({a} != {a} || {a} > {b} ? {a} : {b})"


def _smaller(a: str, b: str) -> str:
    return f"({a} != {a} || {a} < {b} ? {a} : {b})"


_SIGMOID = "(1 / (1 + exp(-{self})))"
_GAUSSIAN_CDF = "((1 + erf({self} * {T}(0.7071067811865476{f}))) / 2)"
_GAUSSIAN_PDF = "(exp(-{self} * {self} / 2) * {T}(0.3989422804014327{f}))"
_GELU_TANH = "tanh({T}(0.7978845608028654{f}) * {self} * (1 + {T}(0.044715{f}) * {self} * {self}))"
_GELU_TANH_RATE = "({T}(0.7978845608028654{f}) * (1 + {T}(0.134145{f}) * {self} * {self}))"
_MISH_TANH = "tanh(log1p(exp({self})))"
FUNCTIONS = (
    *("sqrt", "exp", "expm1", "log", "log1p", "erf", "floor", "ceil", "trunc", "rint"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("exp2", "log2", "log10", "erfc"),
)
BINARY_FUNCTIONS = ("pow", "atan2", "fmod")
_REMAINDER = "fmod({self}, {other})"
_SIGNS_DIFFER = "({self} < 0 && {other} > 0 || {self} > 0 && {other} < 0)"
_TRUNCATED_QUOTIENT = "rint(({self} - " + _REMAINDER + ") / {other})"
_QUOTIENTS = {
    "trunc": "trunc({self} / {other})",
    "floor": "{other} == 0 ? {self} / {other} : "
    + f"{_TRUNCATED_QUOTIENT} - {{T}}({_REMAINDER} != 0 && {_SIGNS_DIFFER})",
}
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_POWERS = {
    0: "1",
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    4: "({self} * {self}) * ({self} * {self})",
    0.5: "sqrt({self})",
    -1: "1 / {self}",
    -2: "1 / ({self} * {self})",
}
_APPROXIMATIONS = {
    "gelu": "{self} * (1 + " + _GELU_TANH + ") / 2",
    "gelu_backward": "{grad_output} * (1 + " + _GELU_TANH + ") / 2"
    f" * (1 + {{self}} * (1 - {_GELU_TANH}) * {_GELU_TANH_RATE})",
}

# Elementwise templates that are also valid when every tensor is boolean.
LOGICAL = {
    **dict.fromkeys(("clone", "_to_copy"), "{self}"),
    **{name: str(value) for name, value in FILLS.items() if isinstance(value, int)},
    **dict.fromkeys(("bitwise_and", "logical_and"), "{self} != 0 && {other} != 0"),
    **dict.fromkeys(("bitwise_or", "logical_or"), "{self} != 0 || {other} != 0"),
    **dict.fromkeys(("bitwise_not", "logical_not"), "{self} == 0"),
    **dict.fromkeys(("bitwise_xor", "logical_xor"), "{T}({self} != 0) != {T}({other} != 0)"),
    "copy": "{src}",
    "where": "{condition} != 0 ? {self} : {other}",
}

# Elementwise templates for floating-point tensors. An entry here reaches both schedules.
ARITHMETIC = {
    **{name: name + "({self})" for name in FUNCTIONS if name != "rint"},
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()},
    **{name: f"{{{value}}}" for name, value in FILLS.items() if isinstance(value, str)},
    **dict.fromkeys(("sgn", "sign"), "{T}({self} > 0) - {T}({self} < 0)"),
    "fill": "{value}",
    "masked_fill": "{mask} != 0 ? {value} : {self}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
    "addcdiv": "{self} + {value} * {tensor1} / {tensor2}",
    "round": "rint({self})",
    "fmod": _REMAINDER,
    "remainder": f"{_REMAINDER} != 0 && {_SIGNS_DIFFER} ? {_REMAINDER} + {{other}} : {_REMAINDER}",
    "floor_divide": _QUOTIENTS["floor"],
    "isnan": "{self} != {self}",
    "atan2": "atan2({self}, {other})",
    "neg": "-{self}",
    "abs": "fabs({self})",
    "reciprocal": "1 / {self}",
    "rsqrt": "1 / sqrt({self})",
    "pow": "pow({self}, {exponent})",
    "maximum": _larger("{self}", "{other}"),
    "minimum": _smaller("{self}", "{other}"),
    "sigmoid": _SIGMOID,
    "sigmoid_backward": "{grad_output} * (1 - {output}) * {output}",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "relu": "{self} < 0 ? {T}(0) : {self}",
    "threshold_backward": "{self} <= {threshold} ? {T}(0) : {grad_output}",
    "leaky_relu": "{self} > 0 ? {self} : {self} * {negative_slope}",
    "leaky_relu_backward": "{self} > 0 ? {grad_output} : {grad_output} * {negative_slope}",
    "silu": "{self} / (1 + exp(-{self}))",
    "silu_backward": "{grad_output} * " + _SIGMOID + " * (1 + {self} * (1 - " + _SIGMOID + "))",
    "softplus": "{self} * {beta} > {threshold} ? {self} : log1p(exp({self} * {beta})) / {beta}",
    "softplus_backward": "{self} * {beta} > {threshold} ? {grad_output} : {grad_output} / (1 + exp(-{self} * {beta}))",
    "elu": "({self} > 0 ? {self} : {alpha} * expm1({self} * {input_scale})) * {scale}",
    "elu_backward": "{grad_output} * {scale} * ({self_or_result} > 0 ? {T}(1) : {input_scale} * ({is_result} != 0 ? "
    "{self_or_result} / {scale} + {alpha} : {alpha} * exp({self_or_result} * {input_scale})))",
    "celu": "{self} > 0 ? {self} : {alpha} * expm1({self} / {alpha})",
    "hardtanh": "{self} < {min_val} ? {min_val} : {self} > {max_val} ? {max_val} : {self}",
    "hardtanh_backward": "{self} <= {min_val} || {self} >= {max_val} ? {T}(0) : {grad_output}",
    "mish": "{self} * " + _MISH_TANH,
    "mish_backward": f"{{grad_output}} * ({_MISH_TANH} + {{self}} * {_SIGMOID} * (1 - {_MISH_TANH} * {_MISH_TANH}))",
    "gelu": "{self} * " + _GAUSSIAN_CDF,
    "gelu_backward": "{grad_output} * (" + _GAUSSIAN_CDF + " + {self} * " + _GAUSSIAN_PDF + ")",
}


# The templates that also give PyTorch's result for integers which floats hold exactly.
INTEGER_SAFE = (
    *("add", "sub", "rsub", "mul", "div", "neg", "abs", "relu", "sign", "sgn", "fmod", "remainder", "floor_divide"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum", "where", "masked_fill", "fill", "copy", "_to_copy"),
)


def is_elementwise(name: str, arguments: dict[str, Any]) -> bool:
    return template(name, arguments, boolean=False) is not None


def needs_no_library(name: str) -> bool:
    """Whether PyTorch runs the operator as plain kernels, with no workspace and no wait for the device."""
    others = (*COPIES, *CONCATS, *SLICE_SCATTERS, *REDUCTIONS, "clamp", "clamp_min", "clamp_max", "_unsafe_view")
    return name in LOGICAL or name in ARITHMETIC or name in others


def template(name: str, arguments: dict[str, Any], boolean: bool) -> str | None:
    """Return the C template of an elementwise call, or None if no kernel can be generated for the call."""
    compares_tensors = name in _COMPARISONS and type(arguments["other"]) not in (bool, int, float)
    if name in LOGICAL or (boolean and not compares_tensors):
        return LOGICAL.get({"mul": "logical_and", "add": "logical_or"}.get(name, name))
    if (mode := arguments.get("rounding_mode")) is not None:
        return _QUOTIENTS[mode]
    if arguments.get("decimals"):
        return None
    if arguments.get("approximate") == "tanh":
        return _APPROXIMATIONS.get(name)
    if name in ("clamp", "clamp_min", "clamp_max"):
        raised = "{self}" if arguments.get("min") is None else _larger("{self}", "{min}")
        return raised if arguments.get("max") is None else _smaller(raised, "{max}")
    if name == "pow" and type(arguments["exponent"]) in (int, float):
        return _POWERS.get(arguments["exponent"], ARITHMETIC[name])
    return ARITHMETIC.get(name)


def positional(text: str) -> tuple[str, list[str]]:
    """Return a template with `{0}`, `{1}`, ... in place of argument names, and the names in that order."""
    names = [name for name in dict.fromkeys(re.findall(r"{(\w+)}", text)) if name not in ("T", "f")]
    return text.format(T="{T}", f="{f}", **{name: f"{{{i}}}" for i, name in enumerate(names)}), names
