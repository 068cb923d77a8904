"""Error control for the discrete adjoint of a stiff method, whose large `h_lambda` says nothing about the gradient."""

import math
from typing import Any

import numpy as np
import torch

from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.host import Array
from odeadjoint.sensitivity.error_indicators import Signs, has_fast_transition
from odeadjoint.sensitivity.finer_steps import revealing_share
from odeadjoint.sensitivity.interfaces import Gradients, Verdict
from odeadjoint.sensitivity.perturbed_solve import perturbation, perturbed_pieces
from odeadjoint.sensitivity.refinement import Estimate, Refinement
from odeadjoint.sensitivity.schedule import USUAL_PACE
from odeadjoint.sensitivity.tape import Tape

_MOST_ROUNDING = 0.5  # Beyond it, errors pass half a percent, and all steps and estimates share them.


class StiffRefinement(Refinement):
    """Splits the steps, because Newton's iteration may not meet a tighter tolerance.

    It also watches what finer steps would get wrong alike: fast transitions, damped modes and rounding.
    """

    _remedy = "Tighten rtol and atol, or solve in a wider dtype."
    _overflow = f"{Refinement._overflow} Or f is too stiff for this dtype."
    _most_stalls = 3  # after which the gradient is taken to be at its rounding error
    _rounding = 0.0  # of the linear systems, summed over the steps

    def _check(self, found: Gradients, signs: Signs) -> tuple[Gradients, Estimate]:
        # A jump, a reset or a signal may be tied to the clock, so that the phase does not carry across it.
        is_autonomous = not (self._problem.field.reads_time or self._problem.forward.scheme.roles)
        if is_autonomous and has_fast_transition(self.tape.batched()):
            found = self._check_phase(found)
        self._rounding = signs.pace / USUAL_PACE * _MOST_ROUNDING
        return (found, Estimate(math.inf, 0)) if self._rounding > _MOST_ROUNDING else super()._check(found, signs)

    def _signs(self, found: Gradients) -> Signs:
        assert found.h_lambda is not None
        return with_rounding(super()._signs(found), float(found.h_lambda[0]), found.h_lambda.dtype)

    def _check_phase(self, found: Gradients) -> Gradients:
        """The gradient with its phase restored after each fast transition, if that matters."""
        self._in_phase = True
        other = self._sweep()
        self._in_phase = not (self._only_steps or self._errors(found, other).max() <= self._target / 4)
        return other if self._in_phase else found

    def _refine(self, signs: Signs, estimate: Estimate) -> bool:
        pieces = self._first_pieces() if self.tape is self._original else np.full(self.tape.batched().step_count, 2)
        if pieces is None or pieces.sum() > self._room:
            return False
        with self._replaying():
            self.tape = self._problem.plan.replay(self.tape, pieces, self._failed)
        return True

    def _first_pieces(self) -> Array | None:
        tape, shares = self.tape, self.tape.batched().shares(self._failed)
        pieces = np.ceil(shares / revealing_share(self._problem)).astype(int).clip(min=2)
        if (change := perturbation(tape, self._failed)) is None:
            return pieces
        with self._replaying():
            perturbed = perturbed_pieces(tape, change, self._room)
        return None if perturbed is None else np.maximum(pieces, perturbed)

    def _can_repeat(self, level: Any) -> bool:
        return level is None and not self._in_phase

    def _are_wild(self, signs: Signs) -> bool:
        return False

    def _conclude(self, found: Gradients, estimate: Estimate) -> bool:
        if not self._rounding > _MOST_ROUNDING:
            return super()._conclude(found, estimate)
        note = f"the gradient may be inaccurate: over this interval, f is too stiff for {self._problem.y0.dtype}"
        self.verdict = Verdict(note, math.inf)
        warn_accuracy(f"{note}. Solve in a wider dtype.")
        return False


def with_rounding(signs: Signs, cancellation: float, dtype: torch.dtype) -> Signs:
    """The `signs` of a stiff method, whose sweep has summed each step's `cancellation` in place of `h_lambda`."""
    return signs._replace(pace=cancellation * torch.finfo(dtype).eps / _MOST_ROUNDING * USUAL_PACE)


def refinement_for(tape: Tape) -> type[Refinement]:
    return StiffRefinement if tape.problem.is_stiff else Refinement
