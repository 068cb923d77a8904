"""What "auto" may spend on compiling for one call site: one build, and then what its solves would have cost eagerly.

Costs are estimates from counts, and not measured times, so that a program chooses the same engines in every run.
"""

from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.core.field import EagerField
from odeadjoint.core.vector_field import Usage

LOWERING_SECONDS = 0.03
BUILDING_SECONDS = 2.0
_OPERATOR_SECONDS, _SOLVER_OPERATORS = 1e-5, 10  # for each evaluation
_MOST_SKIPS = 64


class Deferred(CannotCompile):
    """Compiling is possible for all that is known, but would not pay yet. `seconds` is what it would cost."""

    seconds = 0.0


def evaluation_seconds(trace: FieldTrace, field: EagerField) -> float:
    """Return a rough time for one eager evaluation, or one vector-Jacobian product."""
    bandwidth = 2e9 if field.function.layout.device.type == "cpu" else 2e11
    traffic = field.activation_bytes + _SOLVER_OPERATORS * trace.inputs[1].nbytes
    return (trace.length + _SOLVER_OPERATORS) * _OPERATOR_SECONDS + traffic / bandwidth


class Budget:
    """The seconds that one call site has earned and not spent, and how its attempts to compile have gone."""

    def __init__(self) -> None:
        self.solves, self.evaluation_seconds = 0, 0.0
        self._seconds, self._has_built, self._usage = 0.0, False, Usage()
        self._last_solve, self._lowerings = 0.0, 0
        self.refusal: CannotCompile | None = None  # of the latest solve, if `f` is the cause
        self.refusals = self._skips = 0  # in a row

    def note_solve(self, usage: Usage) -> None:
        """Count a solve that is starting, and credit the one before it, whose `usage` is now known."""
        last, self._usage, self.solves = self._usage, usage, self.solves + (usage is not self._usage)
        if last is not usage:
            self._last_solve = self.evaluation_seconds * (last.slopes + last.linearizations + last.vjps)
            self._seconds += self._last_solve

    def may_lower_for_one_solve(self) -> bool:
        """Whether a problem that may never come again is worth lowering. Two show which sizes its kernels serve."""
        return self.solves > 1 and (self._lowerings < 2 or self._last_solve > LOWERING_SECONDS)

    def can_afford(self, seconds: float) -> bool:
        return seconds <= max(self._seconds, 0) or not self._has_built

    def spend_on_lowering(self) -> None:
        """It may overdraw the budget, since the first lowering is part of the first build."""
        if self._seconds < 0:
            raise Deferred("this call site has changed its problem too often for compiling to pay")
        self._seconds, self._lowerings = self._seconds - LOWERING_SECONDS, self._lowerings + 1

    def spend_on_building(self, seconds: float) -> None:
        if not self.can_afford(seconds):
            deferred = Deferred("this call site has not yet run long enough to pay for compiling again")
            deferred.seconds = seconds
            raise deferred
        self._seconds -= seconds * self._has_built
        self._has_built = True

    def note_refusal(self, refusal: CannotCompile | None) -> None:
        """Note why no engine can run `f`, or None. A trace costs time too, so a stubborn `f` gets ever fewer."""
        self.refusal, self.refusals = refusal and refusal.again(), self.refusals + 1 if refusal else 0
        self._skips = min(2 ** max(self.refusals - 3, 0), _MOST_SKIPS) - 1

    def skips_trace(self) -> bool:
        self._skips -= 1
        return self._skips >= 0
