"""From the arguments of torchdiffeq's functions to a `Request`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.default_engine import UNNAMED, read_engine
from odeadjoint.api.execution import execute
from odeadjoint.api.options import read_max_steps, read_step
from odeadjoint.api.request import Request
from odeadjoint.api.solution import Solution
from odeadjoint.compat import failures, methods, user_code
from odeadjoint.compat.grids import backward_grid, forward_grid
from odeadjoint.compat.unused import zero_from_unused
from odeadjoint.core.errors import warn_caller
from odeadjoint.core.flat_function import Adapter
from odeadjoint.core.host import Array, read_grid, read_numbers
from odeadjoint.core.layout import Layout
from odeadjoint.core.limits import check_step_size
from odeadjoint.sensitivity.checkpointed import CheckpointedAdjoint
from odeadjoint.sensitivity.continuous import DropInBacksolve
from odeadjoint.sensitivity.direct import OnePassAdjoint
from odeadjoint.sensitivity.interfaces import Adjoint
from odeadjoint.sensitivity.problem import Stepping
from odeadjoint.solvers.control import Control, Scheme
from odeadjoint.solvers.methods import cash_karp
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta

_FIXED_OPTIONS = ("step_size", "grid_constructor", "interp", "perturb", "norm", "engine", "switches")
_FACTORS = {"safety": 0.9, "ifactor": 10.0, "dfactor": 0.2}
_ADAPTIVE_OPTIONS = (
    *_FACTORS,
    *("min_step", "max_step", "first_step", "step_t", "jump_t", "max_num_steps", "norm", "dtype", "engine"),
    "switches",
)
_UNLIMITED = 2**31 - 1
_PATIENCE = 100_000


class Choice:
    """A method with its options and tolerances."""

    def __init__(self, method: str | None, options: Mapping[str, Any] | None, rtol: Any, atol: Any) -> None:
        self.method, self.rtol, self.atol = "dopri5" if method is None else method, rtol, atol
        methods.check_method(self.method)
        self.is_inherited = False  # whether this is a backward method that the program did not name
        if not isinstance(options, Mapping | None):
            raise TypeError(f"options must be a dict, not {type(options).__name__}")
        self.is_fixed = self.method in methods.FIXED
        known, given = _FIXED_OPTIONS if self.is_fixed else _ADAPTIVE_OPTIONS, options or {}
        if given.get("mass") is not None:  # to ignore it would be to solve another equation
            raise ValueError('options cannot hold a mass matrix. Use solve(f, y0, t, method="kvaerno5", mass=M).')
        if unknown := {name: value for name, value in given.items() if name not in known}:
            warn_caller(UserWarning(f"Unexpected arguments {unknown} are ignored by method {self.method!r}"))
        self.options = {name: value for name, value in given.items() if name in known and value is not None}

    def for_backward(self, method: str | None, options: Mapping[str, Any] | None, rtol: Any, atol: Any) -> "Choice":
        inherited = {name: value for name, value in self.options.items() if name not in ("norm", "engine", "switches")}
        if method not in (None, self.method) and options is None and inherited:
            raise ValueError("adjoint_method differs from method, so options do not carry over. Give adjoint_options.")
        choice = Choice(method or self.method, inherited if options is None else options, rtol, atol)
        choice.is_inherited = method is None
        return choice

    def times(self, name: str) -> Array:
        return read_grid(self.options.get(name, ()), name).ravel()


class OdeintCall:
    """One call. `backward` is None unless it asks for a backsolve, and `shown` are the parameters its code expects."""

    def __init__(
        self,
        func: Callable[..., Any],
        y0: Any,
        forward: Choice,
        backward: Choice | None = None,
        shown: Sequence[Tensor] = (),
    ) -> None:
        if not callable(func):
            raise TypeError(f"func must be callable, not {type(func).__name__}")
        self.func, self.y0, self.forward, self.backward, self._shown = func, y0, forward, backward, shown
        self.layout = Layout(y0, per_sample=False)
        named = forward.options.get("engine", backward.options.get("engine", UNNAMED) if backward else UNNAMED)
        self._engine = read_engine(named, usual="eager")

    def grid(self, t: Any) -> Any:
        """That of fixed forward steps, or None."""
        return forward_grid(self.func, self.y0, t, self.forward.options) if self.forward.is_fixed else None

    def solve(self, request: Request) -> Solution:
        solution = execute(request)
        if (zero := zero_from_unused(self._shown if self.backward else (), solution, self.layout.device)) is None:
            return solution

        def tied(states: Any) -> Any:
            return self.layout.assemble([x + zero.to(x.dtype) for x in self.layout.split(states, "y")])

        if solution.event_t is None:
            return replace(solution, ys=tied(solution.ys))
        time = solution.event_t + zero.to(solution.event_t.dtype)
        return replace(solution, ys=tied(solution.ys), event_y=tied(solution.event_y), event_t=time)

    def request(self, y0: Any, t: Any, grid: Any = None) -> Request:
        forward, stops = self._stepping(self.forward, t, self.grid(t) if grid is None else grid, backward=False)
        backward = forward
        if choice := self.backward:
            own_grid = backward_grid(self.func, self.y0, t, choice.options) if choice.is_fixed else None
            backward, own_stops = self._stepping(choice, t, own_grid, backward=True)
            stops = stops if self.forward.is_fixed else np.concatenate([stops, own_stops])
            if len(own_stops) and self.forward.is_fixed and not len(stops):
                backward = backward._replace(step_times=own_stops)  # stops would change the forward grid
        is_adaptive = not (forward.is_fixed and backward.is_fixed)
        fallback_reason = self._fallback_reason(forward, backward)
        adjoint = self._adjoint(fallback_reason)
        return Request(
            f=self.func,
            y0=y0,
            t=t,
            forward=forward,
            backward=backward,
            adjoint=adjoint,
            rtol=self._tolerance(self.forward.rtol) if is_adaptive else None,
            atol=self._tolerance(self.forward.atol) if is_adaptive else None,
            engine=self._engine,
            stops=np.unique(stops) if len(stops) else None,
            adapt=_adapter(adjoint),
            fallback_reason=fallback_reason,
            switches=bool(self.forward.options.get("switches", True)),
            is_drop_in=True,
        )

    def _adjoint(self, fallback_reason: str) -> Adjoint:
        if backward := self.backward:
            if backward.is_fixed:
                return DropInBacksolve()
            rtol, atol = map(self._backward_tolerance, (backward.rtol, backward.atol))
            return DropInBacksolve(rtol=rtol, atol=atol)
        is_eager = self._engine == "eager" or (fallback_reason and self._engine == "auto")
        return OnePassAdjoint() if is_eager else CheckpointedAdjoint()

    def _fallback_reason(self, *steppings: Stepping) -> str:
        if any(x.observer for x in steppings):
            return "func has callbacks"
        choices = [x for x in (self.forward, self.backward) if x and not x.is_fixed]
        return "the norm is a Python function" if any(callable(x.options.get("norm")) for x in choices) else ""

    def _tolerance(self, value: Any) -> Any:
        """For a tuple, any sequence has one entry for each member."""
        is_sequence = isinstance(value, Tensor | np.ndarray) and value.ndim == 1
        return list(value) if is_sequence and self.layout.leaves[0].path else value

    def _backward_tolerance(self, value: Any) -> Any:
        """torchdiffeq's backward state is the time, `y`, the adjoint and each parameter."""
        by_member = isinstance(value, list | tuple) and len(value) == 3 + len(self._shown) != len(self.layout.leaves)
        return min(value[1:3]) if by_member else self._tolerance(value)

    def _stepping(self, choice: Choice, t: Any, grid: Any, backward: bool) -> tuple[Stepping, Array]:
        """With the times at which `func` may jump."""
        stepping, stops = (
            self._fixed(choice, grid, backward) if choice.is_fixed else self._adaptive(choice, t, backward)
        )
        show = partial(user_code.show_backward, self.layout, self._shown) if backward else self.layout.unflatten
        observer = user_code.observer(self.func, "_adjoint" if backward else "", choice.is_fixed, show)
        return stepping._replace(observer=observer, reword=failures.reworded), stops

    def _fixed(self, choice: Choice, grid: Any, backward: bool) -> tuple[Stepping, Array]:
        interp = "linear" if backward else choice.options.get("interp", "linear")
        tableau, output_tableau = methods.interpolated(choice.method, interp)
        grid = read_numbers(grid, "the grid")
        scheme = Scheme(ExplicitRungeKutta(tableau), None, checks_finite=False)
        stepping = Stepping(scheme, _UNLIMITED, output_tableau=output_tableau)
        return (
            (stepping, grid) if choice.options.get("perturb") else (stepping._replace(step_times=grid[1:-1]), grid[:0])
        )

    def _adaptive(self, choice: Choice, t: Any, backward: bool) -> tuple[Stepping, Array]:
        options = choice.options
        scheme = Scheme(methods.stepper_of(choice.method), self._control(options, backward))
        # torchdiffeq allows as many steps between each two outputs.
        each = read_max_steps(_number(options, "max_num_steps", _UNLIMITED), "max_num_steps")
        most = each * max(len(t) - 1, 1) if getattr(t, "ndim", 1) else each
        longest, step_times = _longest_step(options, t), None
        if len(wanted := np.unique(choice.times("step_t"))):
            times = read_grid(t, "t")
            step_times = wanted[(wanted > times.min()) & (wanted < times.max())]
        # The adjoint jumps at each output, so a last slope that the next step could reuse would often be wasted.
        lean = ExplicitRungeKutta(cash_karp()) if choice.is_inherited and choice.method == "dopri5" else None
        stepping = Stepping(scheme, most, longest, step_times, lean_stepper=lean, patience=_PATIENCE)
        return stepping, choice.times("jump_t")

    def _control(self, options: dict[str, Any], backward: bool) -> Control:
        safety, most, least = (_number(options, name, usual) for name, usual in _FACTORS.items())
        if not (safety > 0 and most > 0 and 0 <= least < 1):
            raise ValueError(f"safety and ifactor must be positive and dfactor in [0, 1), not {safety, most, least}")
        first = read_step(options["first_step"], "first_step") if "first_step" in options else None
        shortest = _number(options, "min_step", 0.0)
        shortest = shortest and read_step(shortest, "min_step")
        control = Control(safety=safety, least_factor=least, most_factor=most, first_step=first, shortest_step=shortest)
        norm = options.get("norm")
        if callable(norm) and backward:
            return control._replace(squared_norm=user_code.backward_norm(norm, self.layout, self._shown))
        if callable(norm):
            return control._replace(squared_norm=user_code.forward_norm(norm, self.layout))
        if norm is not None and not (backward and norm == "seminorm"):
            raise ValueError(f"norm must be a function, or 'seminorm' in adjoint_options, not {norm!r}")
        if len(self.layout.leaves) > 1 and not backward:
            return control._replace(squared_norm=user_code.LargestMember(tuple(x.width for x in self.layout.leaves)))
        return control


def _number(options: dict[str, Any], name: str, default: float) -> float:
    return read_numbers(options[name], name).item() if name in options else default


def _longest_step(options: dict[str, Any], t: Any) -> float:
    if (longest := _number(options, "max_step", math.inf)) != math.inf:
        longest, times = read_step(longest, "max_step"), read_grid(t, "t")
        if times.size and np.isfinite(times).all():  # or else the solve says what is wrong
            check_step_size(longest, float(np.ptp(times)), "max_step")
    return longest


def _adapter(adjoint: Adjoint) -> Adapter:
    if adjoint.is_one_pass and torch.is_inference_mode_enabled():
        # The solver leaves that mode, and this adjoint has no first call in which to see that `func` needs it.
        return lambda f: torch.inference_mode()(user_code.lenient(f))
    return user_code.lenient
