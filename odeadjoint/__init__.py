"""Neural ODEs in PyTorch: adaptive Runge-Kutta methods, adjoints that are right or loud, and CUDA graphs.

Everything public is listed here. The submodules are private.
"""

from odeadjoint.api.default_engine import set_default_engine
from odeadjoint.api.gradient import Gradient, gradient
from odeadjoint.api.jacobian import Jacobian, jacobian
from odeadjoint.api.layers import NeuralODE, ODEFunction
from odeadjoint.api.prepare import PreparedSolve, prepare
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.api.solve import solve
from odeadjoint.api.steady.call import SteadyState, steady_state
from odeadjoint.api.steady.failures import NoSteadyState
from odeadjoint.auditing.problem_audit import audit
from odeadjoint.auditing.report import AdjointResult, Finding, Report
from odeadjoint.compat.odeint import odeint, odeint_adjoint, odeint_dense, odeint_event
from odeadjoint.compat.sdeint import sdeint, sdeint_adjoint
from odeadjoint.core import openmp as _openmp  # noqa: F401 (it must see every fork)
from odeadjoint.core.errors import (
    AccuracyWarning,
    EndlessEvents,
    FieldChanged,
    MaxStepsExceeded,
    NotFinite,
    PerformanceWarning,
    SlidingState,
    SolveError,
    Status,
    StepSizeUnderflow,
    StiffProblem,
)
from odeadjoint.core.event_function import Event
from odeadjoint.core.jumps import Jumps
from odeadjoint.core.signal import Signal
from odeadjoint.core.split import Split
from odeadjoint.plans.selection import clear_graph_cache
from odeadjoint.sensitivity.adjoints import Backsolve, Checkpoint, Interpolate
from odeadjoint.solvers.control import PID
from odeadjoint.solvers.tableau import Tableau

__version__ = "0.1.0"

__all__ = [
    "PID",
    "AccuracyWarning",
    "AdjointResult",
    "Backsolve",
    "Checkpoint",
    "EndlessEvents",
    "Event",
    "FieldChanged",
    "Finding",
    "Gradient",
    "Interpolate",
    "Jacobian",
    "Jumps",
    "MaxStepsExceeded",
    "NeuralODE",
    "NoSteadyState",
    "NotFinite",
    "ODEFunction",
    "PerformanceWarning",
    "PreparedSolve",
    "Report",
    "Signal",
    "SlidingState",
    "Solution",
    "SolveError",
    "Split",
    "Stats",
    "Status",
    "SteadyState",
    "StepSizeUnderflow",
    "StiffProblem",
    "Tableau",
    "audit",
    "clear_graph_cache",
    "gradient",
    "jacobian",
    "odeint",
    "odeint_adjoint",
    "odeint_dense",
    "odeint_event",
    "prepare",
    "sdeint",
    "sdeint_adjoint",
    "set_default_engine",
    "solve",
    "steady_state",
]

# A pickle names a class or function by its `__module__`, and only this one will never move.
# The price is that `inspect.getsource` looks for the classes in this file. It still finds their methods.
for _name in __all__:
    globals()[_name].__module__ = __name__
del _name
