"""A function that uses every elementwise operator for which kernels are generated."""

import math

import torch
from torch.nn import functional

aten = torch.ops.aten
SPECIAL = [0.0, 1.0, -1.0, 0.5, -2.5, 30.0, -30.0, math.nan]


def every_elementwise_operator(x, y, scalar):
    p, q = x > 0, y > 0
    unary = "sqrt exp expm1 log log1p sin cos tanh erf sgn sign neg abs reciprocal rsqrt sigmoid relu clone".split()
    unary += "floor ceil tan asin acos atan sinh cosh trunc round asinh acosh atanh exp2 log2 log10 erfc isnan".split()
    binary = "eq ne lt le gt ge add sub mul div pow maximum minimum atan2 fmod remainder".split()
    return [
        *(getattr(torch, name)(x) for name in unary),
        *(getattr(torch, name)(x, y) for name in binary),
        *(x**exponent for exponent in (0, 1, 2, 3, 0.5, -1, 1.7, -2, 4)),
        *(
            p & q,
            p | q,
            *(p ^ q, p.logical_xor(q), p == q, x // y, x.div(y, rounding_mode="trunc")),
            ~p,
            p.logical_and(q),
            p.logical_or(q),
            p.logical_not(),
            torch.where(p, q, ~q),
            p.to(x.dtype),
            x * p,
        ),
        *(
            torch.add(x, y, alpha=-0.3),
            torch.sub(x, y, alpha=2),
            1 - x,
            2**x,
            x <= 0.5,
            torch.addcmul(x, y, x, value=0.1),
            torch.addcdiv(x, y, x, value=0.1),
        ),
        *(
            x.clamp(-1, 0.7),
            x.clamp(min=y),
            x.clamp(max=y),
            x.clamp_min(0.1),
            x.clamp_max(0.1),
            x.masked_fill(q, 3),
            torch.where(p, y, 2.0),
        ),
        *(
            torch.zeros_like(x),
            torch.ones_like(p),
            torch.full_like(x, 0.1),
            x.new_zeros(3),
            x.new_ones(2),
            x.new_full((2,), 4),
        ),
        *(factory(2, dtype=x.dtype, device=x.device) for factory in (torch.zeros, torch.ones)),
        torch.full((2,), -3.0, dtype=x.dtype, device=x.device),
        *(aten.zero(x), aten.fill(x, scalar), aten.copy(x, y[:, :1])),
        *(
            functional.leaky_relu(x, 0.2),
            functional.silu(x),
            functional.softplus(x, 2, 15),
            functional.selu(x),
            functional.gelu(x),
            functional.gelu(x, approximate="tanh"),
            functional.celu(x, 0.7),
            functional.relu6(x),
            functional.mish(x),
        ),
        *(
            aten.sigmoid_backward(y, x),
            aten.tanh_backward(y, x),
            aten.threshold_backward(y, x, 0),
            aten.silu_backward(y, x),
        ),
        *(aten.leaky_relu_backward(y, x, 0.2, False), aten.softplus_backward(y, x, 2, 15), aten.gelu_backward(y, x)),
        *(aten.gelu_backward(y, x, approximate="tanh"), aten.mish_backward(y, x)),
        # PyTorch's own kernels disagree about a NaN here.
        aten.hardtanh_backward(y, x.where(x == x, 0), -1, 0.7),
        *(aten.elu_backward(y, 1.5, 1.1, 0.9, is_result, x.where(x == x, 0)) for is_result in (False, True)),
    ]
