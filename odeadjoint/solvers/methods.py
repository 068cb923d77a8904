"""The built-in methods, by name."""

import functools
from collections.abc import Callable

from odeadjoint.core.errors import unknown_name
from odeadjoint.solvers.dop853 import dop853
from odeadjoint.solvers.steppers.base import Stepper
from odeadjoint.solvers.steppers.explicit import ExplicitRungeKutta
from odeadjoint.solvers.steppers.implicit.kvaerno import Kvaerno5
from odeadjoint.solvers.steppers.implicit.stepper import ImplicitRungeKutta
from odeadjoint.solvers.steppers.kencarp import KenCarp4
from odeadjoint.solvers.steppers.symplectic import verlet, yoshida4
from odeadjoint.solvers.tableau import Tableau

STIFF_METHOD = "kvaerno5"


# fmt: off
def _tsit5() -> Tableau:
    """Tsitouras (2011), Runge-Kutta pairs of order 5(4) satisfying only the first column simplifying assumption."""
    b = (0.09646076681806523, 0.01, 0.4798896504144996, 1.379008574103742, -3.290069515436081, 2.324710524099774)
    a = (
        (),
        (0.161,),
        (-0.008480655492356989, 0.335480655492357),
        (2.8971530571054935, -6.359448489975075, 4.3622954328695815),
        (5.325864828439257, -11.748883564062828, 7.4955393428898365, -0.09249506636175525),
        (5.86145544294642, -12.92096931784711, 8.159367898576159, -0.071584973281401, -0.028269050394068383),
        b,
    )
    error = (-0.00178001105222577714, -0.0008164344596567469, 0.007880878010261995, -0.1447110071732629,
             0.5823571654525552, -0.45808210592918697, 1 / 66)
    dense = (
        (1.0, -2.763706197274826, 2.9132554618219126, -1.0530884977290216),
        (0, 0.1317, -0.2234, 0.1017),
        (0, 3.9302962368947516, -5.941033872131505, 2.490627285651253),
        (0, -12.411077166933676, 30.33818863028232, -16.548102889244902),
        (0, 37.50931341651104, -88.1789048947664, 47.37952196281928),
        (0, -27.896526289197286, 65.09189467479366, -34.87065786149661),
        (0, 1.5, -4.0, 2.5),
    )
    return Tableau(a, (*b, 0), order=5, error=error, dense=dense)


def dopri5(error_scale: float = 1.0) -> Tableau:
    """Dormand and Prince (1980), with Shampine's (1986) dense output."""
    b = (35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84)
    a = (
        (),
        (1 / 5,),
        (3 / 40, 9 / 40),
        (44 / 45, -56 / 15, 32 / 9),
        (19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729),
        (9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656),
        b,
    )
    error = [error_scale * x for x in (71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40)]
    dense = (
        (1, -8048581381 / 2820520608, 8663915743 / 2820520608, -12715105075 / 11282082432),
        (0, 0, 0, 0),
        (0, 131558114200 / 32700410799, -68118460800 / 10900136933, 87487479700 / 32700410799),
        (0, -1754552775 / 470086768, 14199869525 / 1410260304, -10690763975 / 1880347072),
        (0, 127303824393 / 49829197408, -318862633887 / 49829197408, 701980252875 / 199316789632),
        (0, -282668133 / 205662961, 2019193451 / 616988883, -1453857185 / 822651844),
        (0, 40617522 / 29380423, -110615467 / 29380423, 69997945 / 29380423),
    )
    return Tableau(a, (*b, 0), order=5, error=error, dense=dense)


@functools.cache
def cash_karp() -> Tableau:
    """Cash and Karp (1990): order 5(4) from six slopes in all, where a Dormand-Prince step after a jump needs seven.

    It is declared as of order 4, which is all that it can interpolate to without a seventh.
    """
    a = (
        (),
        (1 / 5,),
        (3 / 40, 9 / 40),
        (3 / 10, -9 / 10, 6 / 5),
        (-11 / 54, 5 / 2, -70 / 27, 35 / 27),
        (1631 / 55296, 175 / 512, 575 / 13824, 44275 / 110592, 253 / 4096),
    )
    b = (37 / 378, 0, 250 / 621, 125 / 594, 0, 512 / 1771)
    lower = (2825 / 27648, 0, 18575 / 48384, 13525 / 55296, 277 / 14336, 1 / 4)
    return Tableau(a, b, order=4, error=[x - y for x, y in zip(b, lower, strict=True)])
# fmt: on


def _bosh3() -> Tableau:
    """Bogacki and Shampine (1989), with Hermite's cubic as dense output."""
    b = (2 / 9, 1 / 3, 4 / 9)
    dense = ((1, -4 / 3, 5 / 9), (0, 1, -2 / 3), (0, 4 / 3, -8 / 9), (0, -1, 1))
    return Tableau(((), (1 / 2,), (0, 3 / 4), b), (*b, 0), order=3, error=(-5 / 72, 1 / 12, 1 / 9, -1 / 8), dense=dense)


# A bare tableau stands for the explicit Runge-Kutta method that it defines.
_METHODS: dict[str, Callable[[], Stepper | Tableau]] = {
    "tsit5": _tsit5,
    "dopri5": dopri5,
    "dopri8": dop853,
    "bosh3": _bosh3,
    "heun": lambda: Tableau(((), (1,)), (1 / 2, 1 / 2), order=2, error=(-1 / 2, 1 / 2)),
    "midpoint": lambda: Tableau(((), (1 / 2,)), (0, 1), order=2),
    "euler": lambda: Tableau(((),), (1,), order=1),
    "rk4": lambda: Tableau(((), (1 / 2,), (0, 1 / 2), (0, 0, 1)), (1 / 6, 1 / 3, 1 / 3, 1 / 6), order=4),
    "kencarp4": KenCarp4,
    "verlet": verlet,
    "yoshida4": yoshida4,
    STIFF_METHOD: lambda: ImplicitRungeKutta(Kvaerno5()),
}


@functools.cache
def named_stepper(name: str) -> Stepper:
    if name not in _METHODS:
        raise unknown_name("method", name, _METHODS)
    method = _METHODS[name]()
    return ExplicitRungeKutta(method) if isinstance(method, Tableau) else method


def named_method(name: str) -> Tableau:
    return named_stepper(name).tableau
