"""The drift and diffusion of an SDE, from whichever of torchsde's methods its object defines."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from odeadjoint.core.errors import unknown_name

ITO, STRATONOVICH = SDE_TYPES = ("ito", "stratonovich")
NOISE_TYPES = ("diagonal", "scalar", "additive", "general")
_ROLES = {
    "drift": "f",
    "diffusion": "g",
    "prior_drift": "h",
    "diffusion_prod": "g_prod",
    "drift_and_diffusion": "f_and_g",
    "drift_and_diffusion_prod": "f_and_g_prod",
}
_COMBINED = {"drift": ("f_and_g", "f_and_g_prod"), "diffusion": ("g_prod", "f_and_g", "f_and_g_prod")}
_LEAST_DIFFUSION = 1e-7  # the smallest divisor in `logqp`


def find_functions(sde: Any, names: Mapping[str, str]) -> dict[str, Callable[..., Any]]:
    """Return the methods of `sde` by their standard names. A combined one is dropped if it would bypass `names`."""
    for role, name in names.items():
        if role not in _ROLES:
            raise unknown_name("key of names", str(role), _ROLES)
        if role != "prior_drift" and not callable(getattr(sde, name, None)):
            raise ValueError(f"names[{role!r}] is {name!r}, but sde has no such method")
    bypassing = {x for role, name in names.items() if name != _ROLES[role] for x in _COMBINED.get(role, ())}
    chosen = {
        usual: names.get(role, usual) for role, usual in _ROLES.items() if role in names or usual not in bypassing
    }
    return {usual: getattr(sde, name) for usual, name in chosen.items() if callable(getattr(sde, name, None))}


class Equation:
    """`dy = f dt + g dW`, for a state of shape (batch, size)."""

    def __init__(self, functions: Mapping[str, Callable[..., Any]], sde_type: str, noise_type: str) -> None:
        self.functions, self.sde_type, self.noise_type = functions, sde_type, noise_type

    def drift(self, t: Tensor, y: Tensor) -> Tensor:
        return self.functions["f"](t, y) if "f" in self.functions else self.both(t, y)[0]

    def diffusion(self, t: Tensor, y: Tensor) -> Tensor:
        return self.functions["g"](t, y) if "g" in self.functions else self.both(t, y)[1]

    def both(self, t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the drift and the diffusion."""
        if "f_and_g" in self.functions:
            return self.functions["f_and_g"](t, y)
        if "f" not in self.functions or "g" not in self.functions:
            raise ValueError("sde needs the methods f and g, or f_and_g. Not every method can do with their products.")
        return self.drift(t, y), self.diffusion(t, y)

    def noise(self, t: Tensor, y: Tensor, dw: Tensor) -> Tensor:
        """Return the noise term `g dW`."""
        if "g_prod" in self.functions:
            return self.functions["g_prod"](t, y, dw)
        return self.times(self.diffusion(t, y), dw) if self.has_diffusion else self.drift_and_noise(t, y, dw)[1]

    def drift_and_noise(self, t: Tensor, y: Tensor, dw: Tensor) -> tuple[Tensor, Tensor]:
        if "f_and_g_prod" in self.functions:
            return self.functions["f_and_g_prod"](t, y, dw)
        if "f" in self.functions and "g_prod" in self.functions:
            return self.drift(t, y), self.noise(t, y, dw)
        f, g = self.both(t, y)
        return f, self.times(g, dw)

    def times(self, g: Tensor, dw: Tensor) -> Tensor:
        """Return `g dW` for a given `g`. It avoids `matmul`, which cannot be fused and TF32 cuts to three digits."""
        return g * dw if self.noise_type == "diagonal" else (g * dw[:, None]).sum(dim=2)

    @property
    def has_diffusion(self) -> bool:
        return "g" in self.functions or "f_and_g" in self.functions


def with_times_in(dtype: torch.dtype, equation: Equation) -> Equation:
    """Return `equation` with the time cast to `dtype` before each call."""

    def narrowed(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda t, *rest: function(t.to(dtype), *rest)

    functions = {name: narrowed(x) for name, x in equation.functions.items()}
    return Equation(functions, equation.sde_type, equation.noise_type)


def with_log_ratio(equation: Equation) -> Equation:
    """Append a column to the state, whose drift is `|u|^2 / 2` for `g u = f - h` (Li et al. 2020).

    The column's mean is the KL divergence from the SDE with the drift `h`.
    """
    if "h" not in equation.functions:
        raise ValueError("logqp=True needs the prior's drift: a method h, or one named by names['prior_drift']")

    def widened(g: Tensor) -> Tensor:
        return torch.cat([g, torch.zeros_like(g[:, :1])], dim=1)

    def both(t: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        y = y[:, :-1].contiguous()
        f, g = equation.both(t, y)
        gap = f - equation.functions["h"](t, y)
        if equation.noise_type == "diagonal":
            with torch.no_grad():  # a guard against dividing by zero is no switch of the model
                is_large, least = g.abs() > _LEAST_DIFFUSION, _LEAST_DIFFUSION * g.sign()
            u = gap / g.where(is_large, least)
        else:
            u = equation.times(torch.linalg.pinv(g, rtol=1e-15), gap)
        return torch.cat([f, 0.5 * (u * u).sum(dim=1, keepdim=True)], dim=1), widened(g)

    functions = {"f_and_g": both, "g": lambda t, y: widened(equation.diffusion(t, y[:, :-1].contiguous()))}
    return Equation(functions, equation.sde_type, equation.noise_type)
