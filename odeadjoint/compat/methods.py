"""torchdiffeq's names for methods."""

import functools

from odeadjoint.compat import legacy
from odeadjoint.core.errors import unknown_name
from odeadjoint.solvers.methods import STIFF_METHOD, dopri5, named_method, named_stepper
from odeadjoint.solvers.steppers.base import Stepper
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta
from odeadjoint.solvers.tableau import Tableau

ADAPTIVE = ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun", "tsit5", "kvaerno5")
FIXED = ("euler", "midpoint", "heun2", "heun3", "rk4")


@functools.cache
def tableau_of(name: str) -> Tableau:
    if name == "dopri5":
        return dopri5(error_scale=2 / 3)  # Shampine's (1986) estimate, by which tolerances mean what they do there
    if name == "fehlberg2":  # Fehlberg (1969), NASA TR R-315
        a, b = ((), (1 / 2,), (1 / 256, 255 / 256)), (1 / 512, 255 / 256, 1 / 512)
        return Tableau(a, b, order=2, error=(-1 / 512, 0, 1 / 512))
    if name == "heun3":
        return Tableau(((), (1 / 3,), (0, 2 / 3)), (1 / 4, 0, 3 / 4), order=3)
    if name == "rk4":  # Kutta's 3/8 rule
        return Tableau(((), (1 / 3,), (-1 / 3, 1), (1, -1, 1)), (1 / 8, 3 / 8, 3 / 8, 1 / 8), order=4)
    return named_method("heun" if name in ("adaptive_heun", "heun2") else name)


def stepper_of(name: str) -> Stepper:
    return named_stepper(name) if name == STIFF_METHOD else ExplicitRungeKutta(tableau_of(name))


def check_method(name: object) -> None:
    if name not in ADAPTIVE + FIXED:
        raise unknown_name("method", str(name), ADAPTIVE + FIXED + legacy.METHODS)


@functools.cache
def interpolated(name: str, interp: str) -> tuple[Tableau, Tableau]:
    """The tableau that steps, and the one that gives outputs between steps."""
    tableau = tableau_of(name)
    if interp == "linear":
        return tableau, tableau._with_linear_output()
    if interp != "cubic":
        raise unknown_name("interp", str(interp), ("linear", "cubic"))
    # Hermite's cubic needs the slope at the end of the step, which the next step then starts from.
    dense = [[0, 3 * weight, -2 * weight] for weight in tableau.b] + [[0, -1, 1]]
    dense[0] = [1, dense[0][1] - 2, dense[0][2] + 1]
    cubic = Tableau((*tableau.a, tableau.b), (*tableau.b, 0), order=tableau.order, dense=dense)
    return cubic, cubic
