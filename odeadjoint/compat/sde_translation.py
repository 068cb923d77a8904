"""From the arguments of torchsde's functions to a `Request` whose clock counts steps."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.default_engine import UNNAMED, read_engine
from odeadjoint.api.request import Request
from odeadjoint.compat import brownian, sde_checks
from odeadjoint.compat.milstein_checks import check_milstein
from odeadjoint.core.effects import default_generator_states
from odeadjoint.core.host import upload, widened
from odeadjoint.plans.selection import has_graphs
from odeadjoint.sensitivity.adjoints import DEFAULT_CHECKPOINTS
from odeadjoint.sensitivity.checkpointed import CheckpointedAdjoint
from odeadjoint.sensitivity.direct import OnePassAdjoint
from odeadjoint.sensitivity.problem import Stepping
from odeadjoint.solvers.control import Scheme
from odeadjoint.solvers.methods import named_method
from odeadjoint.solvers.steppers.stochastic import steppers
from odeadjoint.solvers.steppers.stochastic.equation import Equation, with_log_ratio, with_times_in
from odeadjoint.solvers.steppers.stochastic.path import Path, read_row
from odeadjoint.solvers.steppers.stochastic.stepper import StochasticStepper
from odeadjoint.solvers.steppers.stochastic.steppers import Reversible

_MOST_CHECKPOINTS, _CHECKPOINT_BYTES = 512, 2**28  # of `sdeint_adjoint`, by default


@dataclass(frozen=True)
class SdeintCall:
    """The arguments that our own methods use. `checkpoints` is for `is_adjoint`, and None leaves it to us."""

    sde: Any
    y0: Tensor
    ts: Any
    bm: Any
    method: str
    dt: Any
    options: Mapping[str, Any]
    names: Mapping[str, str] | None
    logqp: bool
    solver_state: Sequence[Tensor] | None
    is_adjoint: bool
    checkpoints: int | None


class Translation:
    def __init__(self, call: SdeintCall) -> None:
        self._call, given = call, sde_checks.read_equation(call.sde, call.names)
        sde_checks.check_method(call.method, given)
        self._engine = read_engine(call.options.get("engine", UNNAMED))
        self._functions = tuple(given.functions.values())
        time_dtype = call.ts.dtype if isinstance(call.ts, Tensor) else call.y0.dtype
        if time_dtype in (torch.float16, torch.bfloat16):
            given = with_times_in(time_dtype, given)
        self._like = widened(call.y0.detach()[:0])
        self._times = brownian.read_output_times(call.ts, call.y0.dtype)
        self._grid = brownian.step_grid(self._times, call.dt, self._like.dtype)
        t0, generators = upload(self._times[:1], self._like)[0], default_generator_states(call.y0.device)
        self._noise_shape = noise_shape(call, given, t0)
        self._is_random = default_generator_states(call.y0.device) != generators
        if call.method == "milstein":
            times = upload(self._grid[[0, len(self._grid) * 3 // 5]], self._like)
            check_milstein(given, times, call.y0, bool(call.options.get("grad_free")))
        self._equation = with_log_ratio(given) if call.logqp else given
        self.start = self._start(t0)

    @property
    def has_steps(self) -> bool:
        return len(self._grid) > 1

    def request(self) -> Request:
        """`f` is the user's object, so that its variables are watched. What is called is one whole step."""
        call, steps, adjoint = self._call, len(self._grid) - 1, self._adjoint()
        stepper = StochasticStepper(named_method("euler"), self._path_fits(steps))
        stepping = Stepping(Scheme(stepper, None, checks_finite=False), steps, longest_step=1.0)
        path = self._path(adjoint)
        request = Request(
            f=call.sde,
            y0=self.start,
            t=brownian.in_steps(self._times, self._grid),
            forward=stepping,
            backward=stepping,
            adjoint=adjoint,
            rtol=None,
            atol=None,
            engine=self._engine,
            args=self._functions,
            stops=np.arange(path.block_length, steps, path.block_length),
            adapt=_stepper(self._change(), self._equation, self._noise_shape, call.y0.dtype),
            drive=path,
            switches=bool(call.options.get("switches", True)),
            is_plain_if_eager=not call.is_adjoint,  # as torchsde is, so that the functions may keep state or be random
        )
        may_compile = (
            request.engine != "eager" and (call.y0.is_cpu or has_graphs(call.y0.device)) and not self._is_random
        )
        is_plain = not (call.is_adjoint or may_compile) and request.engine in ("auto", "eager")
        return replace(request, adjoint=OnePassAdjoint()) if is_plain else request

    def _start(self, t0: Tensor) -> Tensor | Reversible:
        call = self._call
        y0 = torch.cat([call.y0, call.y0.new_zeros(len(call.y0), 1)], dim=1) if call.logqp else call.y0
        if call.method != "reversible_heun":
            return y0
        if call.solver_state is None:
            f, g = self._equation.both(t0, y0)
            return Reversible(y0, f.to(y0.dtype), g.to(y0.dtype), y0)
        g_shape = y0.shape if self._equation.noise_type == "diagonal" else (*y0.shape, self._noise_shape[1])
        if len(call.solver_state) != 3:
            raise ValueError("extra_solver_state must be the three tensors that extra=True returned")
        for index, shape in enumerate((y0.shape, g_shape, y0.shape)):
            sde_checks.require_shape(f"extra_solver_state[{index}]", call.solver_state[index], shape)
        return Reversible(y0, *call.solver_state)

    def _change(self) -> Callable[..., Any]:
        is_derivative_free = self._call.method == "milstein" and self._call.options.get("grad_free")
        return steppers.derivative_free_milstein if is_derivative_free else steppers.METHODS[self._call.method].change

    def _adjoint(self) -> CheckpointedAdjoint:
        if not self._call.is_adjoint or self._call.checkpoints is not None:
            return CheckpointedAdjoint(checkpoints=self._call.checkpoints)
        parts = self.start if isinstance(self.start, Reversible) else [self.start]
        fitting = _CHECKPOINT_BYTES // max(1, sum(x.numel() for x in parts) * self._like.element_size())
        return CheckpointedAdjoint(checkpoints=max(DEFAULT_CHECKPOINTS, min(_MOST_CHECKPOINTS, fitting)))

    def _path_fits(self, steps: int) -> bool:
        """Whether all increments together are within the bound on checkpoints, the user's or the default."""
        if self._call.checkpoints is not None:
            return steps <= self._call.checkpoints
        return steps * math.prod(self._noise_shape) * self._like.element_size() <= _CHECKPOINT_BYTES

    def _path(self, adjoint: CheckpointedAdjoint) -> Path:
        call, shape = self._call, self._noise_shape
        bm = brownian.default_motion(self._grid, shape, self._like) if call.bm is None else call.bm
        # Activations that are kept include their increments, so then none need to be held for long.
        room = (adjoint.checkpoints or _MOST_CHECKPOINTS // 2) // 2
        shown = brownian.rounded_beside(self._grid, self._times, self._like.dtype)
        return Path(brownian.increments_of(bm, self._grid, call.ts, shape), self._grid, shown, shape, self._like, room)


def motion_for_torchsde(call: SdeintCall, like: Tensor, **options: Any) -> Any:
    """torchsde's default Brownian motion, with the hint without which a long solve of fixed steps overflows."""
    times = brownian.read_output_times(call.ts, like.dtype.to_real())
    t0 = torch.tensor(times[0], dtype=like.dtype.to_real(), device=like.device)
    shape = noise_shape(call, sde_checks.read_equation(call.sde, call.names), t0)
    options["levy_area_approximation"] = {"srk": "space-time", "log_ode": "foster"}.get(call.method, "none")
    return brownian.default_motion(brownian.step_grid(times, call.dt, like.dtype), shape, like, **options)


def noise_shape(call: SdeintCall, equation: Equation, t0: Tensor) -> tuple[int, int]:
    """As in torchsde, the column that `logqp` adds has a channel of diagonal noise, which moves nothing."""
    channels = sde_checks.noise_channels(equation, t0, call.y0, call.bm)
    return len(call.y0), channels + (call.logqp and equation.noise_type == "diagonal")


def _stepper(
    change: Callable[..., Any], equation: Equation, noise_shape: tuple[int, int], dtype: torch.dtype
) -> Callable[[Any], Callable[..., Any]]:
    def step(row: Tensor, state: Any, *watched: Any) -> Any:
        return change(equation, read_row(row, noise_shape, dtype), state)

    return lambda sde: step
