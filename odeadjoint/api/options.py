"""Checking the options of a solve, before any work is done."""

import functools
import math
import numbers
from dataclasses import fields
from typing import Any

from odeadjoint.core.errors import unknown_name
from odeadjoint.core.event_function import Event
from odeadjoint.core.host import read_numbers, requires_grad
from odeadjoint.core.jumps import Jumps
from odeadjoint.sensitivity.adjoints import Backsolve, Checkpoint, Interpolate
from odeadjoint.sensitivity.checkpointed import CheckpointedAdjoint
from odeadjoint.sensitivity.continuous import BacksolveAdjoint, InterpolatingAdjoint
from odeadjoint.sensitivity.direct import DirectAdjoint
from odeadjoint.sensitivity.interfaces import Adjoint
from odeadjoint.sensitivity.problem import Stepping
from odeadjoint.solvers.control import PID, Control, Scheme
from odeadjoint.solvers.methods import named_stepper
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta
from odeadjoint.solvers.steppers.kencarp import KenCarp4
from odeadjoint.solvers.tableau import Tableau

_ADJOINTS: dict[Any, Any] = {
    Checkpoint: CheckpointedAdjoint,
    Interpolate: InterpolatingAdjoint,
    Backsolve: BacksolveAdjoint,
}
NAMED_ADJOINTS: dict[str, Adjoint] = {kind.name: kind() for kind in (*_ADJOINTS.values(), DirectAdjoint)}


def read_stepping(method: Any, dt: Any, controller: Any, max_steps: Any) -> Stepping:
    is_plain = type(method) is str and type(dt) in (float, type(None)) and controller is None and type(max_steps) is int
    return (_read_plain_stepping if is_plain else _read_stepping)(method, dt, controller, max_steps)


def _read_stepping(method: Any, dt: Any, controller: Any, max_steps: Any) -> Stepping:
    size = None if dt is None else read_step(dt, "dt")
    return Stepping(_read_scheme(method, size, controller), read_max_steps(max_steps), size or math.inf)


_read_plain_stepping = functools.lru_cache(maxsize=64)(_read_stepping)


def _read_scheme(method: Any, dt: float | None, controller: Any) -> Scheme:
    if not isinstance(method, str | Tableau):
        raise TypeError(f"method must be a name or a Tableau, not {type(method).__name__}")
    if not isinstance(controller, PID | None):
        raise TypeError(f"controller must be a PID, not {type(controller).__name__}")
    stepper = named_stepper(method) if isinstance(method, str) else ExplicitRungeKutta(method)
    if dt is not None:
        return Scheme(stepper, None)
    if not stepper.tableau._estimates:
        raise ValueError(f"method {method!r} has no error estimate, so it needs a fixed step. Pass dt.")
    return Scheme(
        stepper, Control(controller or PID(), dead_band=stepper.dead_band if isinstance(stepper, KenCarp4) else None)
    )


def read_step(dt: Any, name: str) -> float:
    if requires_grad(dt):
        raise ValueError(f"{name} cannot require grad: step sizes are constants. Pass {name}.detach().")
    size = read_numbers(dt, name)
    if size.size != 1 or not 0 < size.item() < math.inf:
        raise ValueError(f"{name} must be one positive, finite number, also when time runs backward, not {dt!r}")
    return float(size.item())


def read_adjoint(adjoint: Any) -> Adjoint:
    if isinstance(adjoint, str):
        if adjoint not in NAMED_ADJOINTS:
            raise unknown_name("adjoint", adjoint, NAMED_ADJOINTS)
        return NAMED_ADJOINTS[adjoint]
    for options, kind in _ADJOINTS.items():
        if isinstance(adjoint, options):
            return kind(**{x.name: getattr(adjoint, x.name) for x in fields(options)})
    raise TypeError(f"adjoint must be a name, or an instance of Checkpoint, Interpolate or Backsolve, not {adjoint!r}")


def read_event(event: Any) -> Event | None:
    return event if isinstance(event, Event | None) else Event(event)


def read_jumps(jumps: Any) -> Jumps | None:
    if not isinstance(jumps, Jumps | None):
        raise TypeError(f"jumps must be a Jumps, such as Jumps(times, add=amounts), not {type(jumps).__name__}")
    return jumps


def read_args(args: Any) -> tuple[Any, ...]:
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}. For one argument, write args=(x,).")
    return tuple(args)


def read_max_steps(max_steps: Any, name: str = "max_steps") -> int:
    whole = isinstance(max_steps, numbers.Real) and math.isfinite(max_steps) and max_steps == math.floor(max_steps)
    if not whole or max_steps < 1:
        raise ValueError(f"{name} must be a positive integer, not {max_steps!r}")
    return int(max_steps)
