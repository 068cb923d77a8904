"""Error control for the discrete adjoint.

Steps are chosen for the solution, and the gradient can need smaller ones: a state at rest shows nothing of its
Jacobian, a factor of zero nothing of what it multiplies, and a kink little of the jump in its derivative. So the
error is estimated from the gradient on finer steps, which assumes no smoothness. Only an estimate leads to refinement.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.core.errors import FieldChanged, warn_accuracy
from odeadjoint.core.host import Array
from odeadjoint.core.torch_private import version
from odeadjoint.sensitivity.error_indicators import Signs, read_signs
from odeadjoint.sensitivity.finer_steps import (
    SHORTER,
    Level,
    has_few_kinks,
    retake,
    retake_with_kinks_held,
    revealing_share,
)
from odeadjoint.sensitivity.gradient_error import relative_errors, scrambled, target_of
from odeadjoint.sensitivity.interfaces import Gradients, Verdict
from odeadjoint.sensitivity.rows import batch_size, compare_rows
from odeadjoint.sensitivity.schedule import schedule_of
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.methods import STIFF_METHOD
from odeadjoint.solvers.outputs import Outputs

_MOST_STEPS, _MOST_GROWTH = 4096, 16  # refinement ends when it passes both
_MOST_ROUNDS = 24
_MOST_FOR_KINKS = 8  # attempts with kinks held, for each step without
_MOST_SHORTER = 16.0  # in one round
_HOPELESS = 1000  # `h_lambda` can overstate the steps that are needed, but not by this much


class Estimate(NamedTuple):
    error: float  # of the worst gradient, or infinity if it is unknown
    culprit: int  # its index among y0 and the parameters


class Refinement:
    """The discrete gradient for one cotangent, on steps that resolve it.

    Args:
        failed: The rows that have no gradient.
        replaying: Gives the context in which `f` may be evaluated again.
        only_steps: Whether another way of differentiating will use the steps, which must then be right as they are.
    """

    _remedy = f'Use adjoint="interpolate" or a small dt, or method="{STIFF_METHOD}" if f is stiff.'
    _overflow = "The derivative of f overflows, or is infinite as that of sqrt is at zero."
    _most_stalls = _MOST_ROUNDS  # rounds that gain little

    def __init__(
        self,
        tape: Tape,
        outputs: Outputs,
        cotangent: Tensor,
        failed: Array,
        replaying: Callable[[], AbstractContextManager[None]],
        only_steps: bool = False,
    ) -> None:
        self.tape, self.verdict = tape, Verdict()
        self._original, self._problem, self._target = tape, tape.problem, target_of(tape, tape.step_count)
        self._outputs, self._cotangent, self._failed, self._replaying = outputs, cotangent, failed, replaying
        self._in_phase, self._only_steps = False, only_steps
        self._is_compiled = self._problem.plan.name != "eager"
        self._may_hold_kinks = self._problem.field.watch.has_kinks and not self._problem.is_stiff
        self._level: Any = Level()
        self._terms: Gradients | None = None

    def run(self) -> Gradients:
        problem, original = self._problem, self._original
        found, schedule = self._sweep(), schedule_of(problem, problem.field.function.site)
        self._first_signs = signs = self._signs(found)
        if original.is_checked is None:  # further cotangents of one solve are treated as its first
            original.is_checked = schedule.is_due(signs, problem.field.parameters)
            schedule.skip()
        if not original.is_checked and signs.is_finite and (not schedule.level or self._take(schedule.level)):
            self.verdict = Verdict(self._effort())
            return self._sweep() if schedule.level else found
        if not self._can_evaluate():
            schedule.note(signs, problem, math.inf)
            return found
        found, estimate = self._check(found, signs)
        is_sound = self._conclude(found, estimate)
        level = None if self.tape is original else self._level
        margin = self._target / max(estimate.error, 1e-30) if is_sound and self._can_repeat(level) else 0.0
        schedule.note(signs, problem, margin, level if margin >= 1 else None)
        return found

    def _can_evaluate(self) -> bool:
        """Kept activations give a gradient even if `f` no longer does what it did."""
        try:
            with self._replaying():
                return True
        except FieldChanged:
            self.verdict = Verdict("the gradient's error was not estimated, because f has changed since the solve")
            return False

    def _check(self, found: Gradients, signs: Signs) -> tuple[Gradients, Estimate]:
        """The gradient itself if it is accurate. Otherwise, the finest that was taken."""
        estimate = latest = Estimate(math.inf, 0)
        stalls, spent = 0, None
        for count in range(_MOST_ROUNDS):
            coarser, level, before = self.tape, self._level, latest
            if not self._refine(signs, estimate):
                break
            better = self._sweep()
            latest, last, signs = self._estimate(found, better), signs, self._signs(better)
            # Two gradients that err alike can agree by chance, so then three must.
            estimate = max(latest, before) if level.is_spent(self._problem) else latest
            if count == 0:
                self._compare_solutions()
                better, estimate, signs = self._confirmed(found, better, estimate, signs)
            if count == 0 and estimate.error <= self._target_for_own_steps():
                self.tape, self._level = coarser, level
                break
            if estimate.error <= self._target:
                if count and self._level.is_rough(self._problem):
                    self._level = level  # which will do for later solves, at a fraction of the cost
                return better, estimate
            # A compiled plan finds shorter steps cheaper than eager ones, and a table has a kink at each of many knots.
            spent = spent or ((self.tape, self._level) if self._level.is_spent(self._problem) else None)
            is_due = not self._is_compiled or (spent and not self._problem.field.watch.interpolates)
            if is_due and (held := self._with_kinks_held(self.tape, self._level)):
                return held
            found, stalls = better, stalls + (latest.error > before.error / 3)
            # Unless wild steps have overflowed, this is f's own derivative or an overflowed loss.
            if not (signs.is_finite or last.is_finite) and not self._are_wild(signs):
                return found, estimate._replace(error=math.nan)
            if stalls == self._most_stalls:
                break
        return (spent and self._with_kinks_held(*spent)) or (found, estimate)

    def _confirmed(
        self, found: Gradients, better: Gradients, estimate: Estimate, signs: Signs
    ) -> tuple[Gradients, Estimate, Signs]:
        """Compare with a still finer gradient before `found` passes. Across a few kinks, two can agree by chance."""
        if not (has_few_kinks(self._problem) and estimate.error <= self._target and self._refine(signs, estimate)):
            return better, estimate, signs
        best = self._sweep()
        return best, max(estimate, self._estimate(found, best)), self._signs(best)

    def _target_for_own_steps(self) -> float:
        """A state at rest crosses no kink, so kinks do not excuse the error of its steps."""
        return target_of(self._original, self._original.step_count, not self._first_signs.is_at_rest)

    def _with_kinks_held(self, tape: Tape, level: Level) -> tuple[Gradients, Estimate] | None:
        """The gradient on steps that end at the kinks of `f`, if it has few and that is all that `tape` lacks."""
        before, held = (self.tape, self._level), Level(1 / self._problem.tightening, holds_kinks=True)
        if not self._may_hold_kinks:
            return None
        self._may_hold_kinks, budget = False, _MOST_FOR_KINKS * tape.step_count
        if self._take(held, budget):
            found = self._sweep()
            if self._take(held.finer(self._problem, level.step_share), budget):
                better, self._level = self._sweep(), held
                if (estimate := self._estimate(found, better)).error <= self._target:
                    return better, estimate
        self.tape, self._level = before
        return None

    def _refine(self, signs: Signs, estimate: Estimate) -> bool:
        """Go on to finer steps. Returns whether there are any to be had."""
        is_first, share = self.tape is self._original, self.tape.longest_share(self._failed)
        pace = _MOST_SHORTER if math.isnan(signs.pace) else signs.pace
        shorter = SHORTER if is_first else min(max(pace, SHORTER), _MOST_SHORTER)
        is_hopeless = math.isfinite(pace) and pace / share > _HOPELESS * self._room
        if not is_first and (is_hopeless or SHORTER / share > self._room):
            return False
        excess = 2 * estimate.error / self._target if math.isfinite(estimate.error) else 1.0
        share /= min(shorter, max(0.9 * self._room * share, SHORTER))
        share = min(share, revealing_share(self._problem)) if is_first and self.tape.may_hide_fast_terms() else share
        level = self._level.finer(self._problem, share, excess)

        # A jump that no operator shows can defeat a tighter tolerance.
        return self._take(level) or self._take(level._replace(tightening=self._level.tightening))

    def _take(self, level: Level, max_steps: int = 0) -> bool:
        """Solve again at `level`. Returns whether all rows that have a gradient got through."""
        take = retake_with_kinks_held if level.holds_kinks else retake
        with self._replaying():
            tape = take(self._original, level, self._failed, max_steps or 2 * self._room)
        if tape is None or tape.fails_beyond(self._failed):
            return False
        self.tape, self._level = tape, level
        return True

    def _can_repeat(self, level: Any) -> bool:
        """Whether later solves can use this level without a check."""
        return True

    def _are_wild(self, signs: Signs) -> bool:
        """Whether the steps may be so long that the sweep has overflowed."""
        if not torch.isfinite(self._cotangent).all():
            return False
        return signs.pace > 3 or (math.isnan(signs.pace) and self.tape.step_count < self._room / _MOST_SHORTER)

    def _compare_solutions(self) -> None:
        """The finer solve shows the first one's true error too, which a compiled forward pass has not looked into."""
        original = self._original
        if (
            self._is_compiled
            and batch_size(self._problem)
            and self._level.tightening > 1
            and not original.crossing
            and version(original.values) == original.values_version
        ):
            compare_rows(self._problem, original.values, self.tape.values)

    @property
    def _room(self) -> int:
        return max(_MOST_STEPS, _MOST_GROWTH * self._original.step_count)

    def _sweep(self, cotangent: Tensor | None = None) -> Gradients:
        field, cotangent = self._problem.field, self._cotangent if cotangent is None else cotangent
        field.retain_activations |= self.tape is not self._original and not field.is_compiled
        return self.tape.problem.plan.backward(self.tape, self._outputs, cotangent, True, self._in_phase)

    def _signs(self, found: Gradients) -> Signs:
        assert found.h_lambda is not None
        return read_signs(self.tape, found.h_lambda, [found.y0, *found.parameters], self._failed)

    def _estimate(self, found: Gradients, better: Gradients) -> Estimate:
        errors = self._errors(found, better)
        if self._terms is None and self._target < errors.max() < math.inf and self._cotangent.count_nonzero() > 1:
            terms = self._sweep(scrambled(self._cotangent))
            # On steps that are far too long, the terms are no more right than their sum.
            self._terms, errors = (
                (terms, self._errors(found, better, terms)) if self._signs(terms).pace < 2 else (None, errors)
            )
        return Estimate(float(errors.max()), int(errors.argmax()))

    def _errors(self, found: Gradients, better: Gradients, terms: Gradients | None = None) -> Array:
        errors = relative_errors(found, better, terms or self._terms, self._original, self._cotangent, self._target)
        return np.nan_to_num(errors.numpy(force=True).astype(float), nan=math.inf, posinf=math.inf)

    def _effort(self) -> str:
        steps, before = self.tape.step_count, self._original.step_count
        return (
            ""
            if self.tape is self._original
            else f"the gradient took {steps} steps in place of {before}{self._cause()}"
        )

    def _cause(self) -> str:
        """What may have made the solution's steps too coarse."""
        signs = self._first_signs
        if signs.is_at_rest:
            return ", as the state is at rest"
        return ", as f has kinks" if self._problem.field.watch.has_kinks else ""

    def _conclude(self, found: Gradients, estimate: Estimate) -> bool:
        """Set the verdict, and warn unless the gradient is accurate. Returns whether it is."""
        index, error = estimate.culprit, estimate.error
        if error <= self._target:
            self.verdict = Verdict(self._effort(), error)
            return True
        name = self._problem.field.guard.name_of(self._problem.field.parameters[index - 1]) if index else "y0"
        if math.isnan(error):
            note, advice = f"the gradient of {name} is not finite", self._overflow
        elif math.isfinite(error):
            off = f"by about {error:.0e}, even with {self.tape.step_count} steps"
            note, advice = f"the gradient of {name} is inaccurate, {off}: it needs far smaller ones", self._remedy
        elif self.tape is self._original:
            note, advice = (
                "the gradient may be inaccurate: the finer steps that would check it are too many, or fail",
                self._remedy,
            )
        else:
            note, advice = (
                f"the gradient of {name} is inaccurate: f is stiff or very fast, and it overflows on these steps",
                self._remedy,
            )
        self.verdict = Verdict(note := note + self._cause() * (not math.isnan(error)), error)
        if torch.isfinite(self._cotangent).all():
            warn_accuracy(f"{note}. {advice}")
        return False
