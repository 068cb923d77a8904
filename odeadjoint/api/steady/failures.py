"""The ways in which a search for an equilibrium fails, and their messages."""

import enum

from odeadjoint.core.errors import SolveError
from odeadjoint.solvers.methods import STIFF_METHOD


class NoSteadyState(SolveError):
    """The solution does not settle at a stable equilibrium, or the Jacobian there is singular."""


class Failure(enum.IntEnum):
    """Why a row has no result."""

    NONE = 0
    START = enum.auto()
    BLOW_UP = enum.auto()
    GROWTH = enum.auto()
    OSCILLATION = enum.auto()
    MAX_STEPS = enum.auto()
    SLIDING = enum.auto()
    SINGULAR = enum.auto()
    UNSTABLE = enum.auto()


IF_EXPLICIT = f' If the problem is stiff, use method="{STIFF_METHOD}".'
MESSAGES = {
    Failure.START: "y0 or f(t, y0) is not finite.",
    Failure.BLOW_UP: "no equilibrium was reached: the solution blows up or leaves the domain of f.",
    Failure.GROWTH: "no equilibrium was reached: the solution grows or drifts, to |y|={size:.1e} by t={t:.3g}.",
    Failure.OSCILLATION: (
        "no equilibrium was reached: at t={t:.3g} the solution still oscillates over the same range, as on a limit "
        "cycle. If it is only weakly damped, raise max_steps."
    ),
    Failure.MAX_STEPS: (
        "no equilibrium was reached within max_steps: the solution still moves after t={t:.3g}. It may oscillate for "
        "ever. If it settles slowly, raise max_steps.{if_explicit}"
    ),
    Failure.SLIDING: "no equilibrium was reached: after t={t:.3g}, the state slides along a switch of f. Smooth it.",
    Failure.SINGULAR: (
        "the solution comes to rest where the Jacobian of f is singular, and conserved totals do not explain that. "
        "The equilibrium is degenerate or not isolated, or the rates differ by more than {dtype} resolves. So it has "
        "no implicit gradient. Use solve over a long interval instead."
    ),
    Failure.UNSTABLE: (
        "the solution rests at an equilibrium that is unstable, or only neutrally stable, so nearby solutions do not "
        "approach it. Move y0 a little to find a stable one."
    ),
}
