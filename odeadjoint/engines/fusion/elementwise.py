"""C expressions for elementwise operators.

A template names the operator's arguments, which arrive cast to the working type `{T}`. NaN must
propagate as it does in PyTorch, because step control relies on it.
"""

from typing import Any


def _larger(a: str, b: str) -> str:
    return f"({a} != {a} || {a} > {b} ? {a} : {b})"


def _smaller(a: str, b: str) -> str:
    return f"({a} != {a} || {a} < {b} ? {a} : {b})"


_SIGMOID = "(1 / (1 + exp(-{self})))"
_GAUSSIAN_CDF = "((1 + erf({self} * {T}(0.7071067811865476{f}))) / 2)"
_GAUSSIAN_PDF = "(exp(-{self} * {self} / 2) * {T}(0.3989422804014327{f}))"
_FUNCTIONS = ("sqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "erf")
_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_POWERS = {
    0: "1",
    1: "{self}",
    2: "{self} * {self}",
    3: "{self} * {self} * {self}",
    0.5: "sqrt({self})",
    -1: "1 / {self}",
}

# These also hold when every tensor is boolean.
LOGICAL = {
    **dict.fromkeys(("clone", "_to_copy"), "{self}"),
    **dict.fromkeys(("zeros", "zeros_like", "new_zeros", "zero"), "0"),
    **dict.fromkeys(("ones", "ones_like", "new_ones"), "1"),
    **dict.fromkeys(("bitwise_and", "logical_and"), "{self} && {other}"),
    **dict.fromkeys(("bitwise_or", "logical_or"), "{self} || {other}"),
    **dict.fromkeys(("bitwise_not", "logical_not"), "!{self}"),
    "copy": "{src}",
    "where": "{condition} ? {self} : {other}",
}

ARITHMETIC = {
    **{name: name + "({self})" for name in _FUNCTIONS},
    **{name: f"{{self}} {sign} {{other}}" for name, sign in _COMPARISONS.items()},
    **dict.fromkeys(("full", "full_like", "new_full"), "{fill_value}"),
    **dict.fromkeys(("sgn", "sign"), "({self} > 0) - ({self} < 0)"),
    "scalar_tensor": "{s}",
    "fill": "{value}",
    "masked_fill": "{mask} ? {value} : {self}",
    "add": "{self} + {alpha} * {other}",
    "sub": "{self} - {alpha} * {other}",
    "rsub": "{other} - {alpha} * {self}",
    "mul": "{self} * {other}",
    "div": "{self} / {other}",
    "addcmul": "{self} + {value} * {tensor1} * {tensor2}",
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
    "elu_backward": "{grad_output} * {scale} * ({self_or_result} > 0 ? {T}(1) : {input_scale} * ({is_result} ? "
    "{self_or_result} / {scale} + {alpha} : {alpha} * exp({self_or_result} * {input_scale})))",
    "gelu": "{self} * " + _GAUSSIAN_CDF,
    "gelu_backward": "{grad_output} * (" + _GAUSSIAN_CDF + " + {self} * " + _GAUSSIAN_PDF + ")",
}


def template(name: str, arguments: dict[str, Any], boolean: bool) -> str | None:
    """The expression for one call, or None if the operator must run as it is."""
    if name in LOGICAL or boolean:
        return LOGICAL.get(name)
    if arguments.get("rounding_mode") is not None or arguments.get("approximate", "none") != "none":
        return None
    if name in ("clamp", "clamp_min", "clamp_max"):
        raised = "{self}" if arguments.get("min") is None else _larger("{self}", "{min}")
        return raised if arguments.get("max") is None else _smaller(raised, "{max}")
    if name == "pow" and type(arguments["exponent"]) in (int, float):
        return _POWERS.get(arguments["exponent"], ARITHMETIC[name])
    return ARITHMETIC.get(name)
