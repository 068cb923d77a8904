"""`solve`: the entry point that the rest of the API builds on."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from odeadjoint.api import options
from odeadjoint.api.default_engine import UNNAMED, read_engine
from odeadjoint.api.execution import execute
from odeadjoint.api.mass import read_mass, with_mass
from odeadjoint.api.request import Request
from odeadjoint.api.solution import Solution
from odeadjoint.core.api_boundary import uncompiled
from odeadjoint.core.errors import a_type
from odeadjoint.core.event_function import Event
from odeadjoint.core.jumps import Jumps
from odeadjoint.core.split import Split
from odeadjoint.sensitivity.adjoints import Backsolve, Checkpoint, Interpolate
from odeadjoint.solvers.control import PID
from odeadjoint.solvers.methods import STIFF_METHOD
from odeadjoint.solvers.tableau import Tableau


@uncompiled
def solve(
    f: Callable[..., Any],
    y0: Any,
    t: Any,
    *,
    args: Sequence[Any] = (),
    method: str | Tableau = "tsit5",
    adjoint: str | Checkpoint | Interpolate | Backsolve = "checkpoint",
    rtol: Any = None,
    atol: Any = None,
    dt: float | None = None,
    mass: Any = None,
    stops: Any = None,
    switches: bool = True,
    jumps: Jumps | None = None,
    per_sample: bool = False,
    event: Callable[..., Any] | Event | None = None,
    dense: bool = False,
    max_steps: int = 100_000,
    controller: PID | None = None,
    engine: str = UNNAMED,
    throw: bool = True,
    progress: bool = False,
) -> Solution:
    """Solve `dy/dt = f(t, y, *args)` from `y(t[0]) = y0`, differentiably.

    Args:
        f: Any callable. Every tensor that it uses and that requires grad gets its gradient.
        y0: A real or complex tensor, or a tuple, list or dict of them.
        t: The output times, increasing or decreasing. With `per_sample`, also of shape (T, B), where a row may
            end in NaN. Its outputs there are NaN.
        args: Further arguments of `f`.
        method: "tsit5", "dopri5", "dopri8", "bosh3" or "heun", and "kvaerno5" for a stiff problem, or
            "kencarp4" for a `Split` with a stiff term.
            With `dt`, also "euler", "midpoint" or "rk4", and the symplectic "verlet" or "yoshida4" for a
            state `(q, p)`. Or a `Tableau`.
        adjoint: "checkpoint", "interpolate", "backsolve" or "direct", or one of the first three
            as an object with options.
        rtol, atol: Numbers, tensors, or one for each tensor of `y0`. The defaults follow the dtype.
        dt: A fixed step size. Outputs between steps are interpolated.
        mass: A constant matrix `M`, to solve `M dy/dt = f` with "kvaerno5". It may be singular.
        stops: Times at which `f` may jump in a way that no PyTorch operator shows. Steps end there.
        switches: Find where comparisons, rounding and the like make `f` jump, end steps there, and add what
            the moving crossing does to the gradient. False gives plain autograd's view of them.
        jumps: Changes of the state at given times, such as doses.
        per_sample: Give each row of dimension 0 its own steps. `f` then gets `t` of shape (B,), and
            must treat rows independently.
        event: Stop at the first zero of `event(t, y, *args)`. An `Event` can give it a direction, or a reset.
        dense: Keep every step, so that the solution can be called with further times.
        max_steps: The most steps to attempt.
        controller: The gains of the step size controller.
        engine: "eager", "graph", "fused" or "auto". `set_default_engine` changes the default.
        throw: If False, a failed solve or row gives NaN instead of an exception.
        progress: Show a progress bar.

    Raises:
        ValueError, TypeError: An argument is invalid, or `f` returns something unlike `y0`.
        SolveError: The solve failed and `throw` is True.
    """
    return execute(_request(**locals()))


def make_request(f: Callable[..., Any], y0: Any, t: Any, **given: Any) -> Request:
    """The request that `solve` makes of these arguments."""
    return _request(f, y0, t, **_DEFAULTS | given)


def check_option_names(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - _DEFAULTS.keys():
        raise TypeError(f"solve has no option {min(unknown)!r}")


def _request(f: Callable[..., Any], y0: Any, t: Any, **given: Any) -> Request:
    if not callable(f):
        raise TypeError(f"f must be callable, not {type(f).__name__}. The order is solve(f, y0, t).")
    stepping = options.read_stepping(given["method"], given["dt"], given["controller"], given["max_steps"])
    request = Request(
        f=f,
        y0=y0,
        t=t,
        args=options.read_args(given["args"]),
        forward=stepping,
        backward=stepping,
        adjoint=options.read_adjoint(given["adjoint"]),
        event=options.read_event(given["event"]),
        jumps=options.read_jumps(given["jumps"]),
        mass=read_mass(given["mass"]),
        **{name: given[name] for name in ("rtol", "atol", "stops")},
        engine=read_engine(given["engine"]),
        **{name: bool(given[name]) for name in ("switches", "per_sample", "dense", "throw", "progress")},  # type: ignore[arg-type]
    )
    if request.takes_terms_apart:
        _check_split(request)
    return request if request.mass is None else with_mass(request)


def _check_split(request: Request) -> None:
    if request.mass is not None:
        raise ValueError(f'method="kencarp4" takes no mass matrix. Use method="{STIFF_METHOD}".')
    if not isinstance(request.f, Split):
        raise TypeError(
            f'method="kencarp4" needs f in two terms, not {a_type(request.f)}. Pass Split(stiff=..., '
            f'nonstiff=...), or use method="{STIFF_METHOD}" to take implicit steps in all of f.'
        )


_DEFAULTS = {x.name: x.default for x in inspect.signature(solve).parameters.values() if x.default is not x.empty}
