"""Validation of an SDE, and inference of its noise shape from one call at the initial state."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from odeadjoint.core.errors import a_type, unknown_name
from odeadjoint.solvers.steppers.stochastic.equation import NOISE_TYPES, SDE_TYPES, Equation, find_functions
from odeadjoint.solvers.steppers.stochastic.steppers import METHODS


def is_sde(value: Any) -> bool:
    return hasattr(value, "sde_type") or hasattr(value, "noise_type")


def read_equation(sde: Any, names: Mapping[str, str] | None) -> Equation:
    for attribute, choices in (("sde_type", SDE_TYPES), ("noise_type", NOISE_TYPES)):
        if not hasattr(sde, attribute):
            raise ValueError(f"sde needs the attribute {attribute}: one of {', '.join(choices)}")
        if getattr(sde, attribute) not in choices:
            raise unknown_name(attribute, str(getattr(sde, attribute)), choices)
    return Equation(find_functions(sde, names or {}), sde.sde_type, sde.noise_type)


def check_method(name: str, equation: Equation) -> None:
    fitting = [
        x
        for x, method in METHODS.items()
        if equation.sde_type in method.sde_types and equation.noise_type in method.noise_types
    ]
    if name not in fitting:
        raise ValueError(
            f"method {name!r} cannot solve an SDE of type {equation.sde_type} with {equation.noise_type} noise. "
            f"Choose one of {', '.join(fitting)}."
        )


def check_state(y0: Any) -> None:
    if not isinstance(y0, Tensor) or y0.ndim != 2:
        found = f"one of shape {tuple(y0.shape)}" if isinstance(y0, Tensor) else a_type(y0)
        raise ValueError(f"y0 must be a tensor of shape (batch, size), not {found}")
    if not (y0.is_floating_point() or y0.is_complex()):
        raise TypeError(f"y0 must be floating point, not {y0.dtype}. Use .float().")


def noise_channels(equation: Equation, t0: Tensor, y0: Tensor, bm: Any) -> int:
    """Return the number of Brownian channels. Shapes that merely broadcast would change the SDE, so are refused."""
    if equation.has_diffusion:
        has_drift = "f" in equation.functions or "f_and_g" in equation.functions
        f, g = equation.both(t0, y0) if has_drift else (y0, equation.diffusion(t0, y0))
        require_shape("f", f, y0.shape)
        require_shape(f"g, for {equation.noise_type} noise,", g, _diffusion_shape(equation.noise_type, y0, g))
        channels = g.shape[-1]
    elif equation.noise_type in ("diagonal", "scalar"):
        channels = 1 if equation.noise_type == "scalar" else y0.shape[1]
    elif bm is None:
        raise ValueError("the number of noise channels is unknown. Pass bm, or give sde a method g.")
    else:
        channels = bm.shape[-1]
    if not equation.has_diffusion or {"g_prod", "f_and_g_prod"} & equation.functions.keys():
        f, noise = equation.drift_and_noise(t0, y0, y0.new_zeros(len(y0), channels))
        require_shape("f", f, y0.shape)
        require_shape("the product of g", noise, y0.shape)
    return channels


def _diffusion_shape(noise_type: str, y0: Tensor, g: Any) -> tuple[Any, ...]:
    if noise_type in ("diagonal", "scalar"):
        return y0.shape if noise_type == "diagonal" else (*y0.shape, 1)
    return (*y0.shape, g.shape[-1] if isinstance(g, Tensor) and g.ndim == 3 else "channels")


def require_shape(name: str, value: Any, shape: tuple[Any, ...]) -> None:
    if not isinstance(value, Tensor) or value.shape != shape:
        found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else a_type(value)
        raise ValueError(f"{name} must have shape ({', '.join(map(str, shape))}), but has {found}")
