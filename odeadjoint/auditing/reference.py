"""The gradient against which others are measured: autograd's in float64, corrected by finite differences."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from odeadjoint.auditing.finite_differences import FiniteDifferences, Mismatch, split_into_blocks
from odeadjoint.auditing.libraries import Library
from odeadjoint.auditing.problem import Problem, leaves_of
from odeadjoint.auditing.recorder import describe
from odeadjoint.auditing.tight_solve import TightSolve
from odeadjoint.auditing.trial import Trial, as_vector
from odeadjoint.core.host import Array
from odeadjoint.core.scope import Scope

_NEGLIGIBLE = 1e-4  # a part of the gradient that is this much smaller than the other is measured on the other's scale
_MOST_BLOCKS = 8
_LOCATING_EVALS = 20_000  # evaluations of f that may be spent on finding the wrong blocks of one part


@dataclass(frozen=True)
class Reference:
    """A gradient as one flat vector, whose first `state_size` entries belong to `y0` and the rest to the parameters.

    Attributes:
        mismatches: Where finite differences contradict `gradient`, and so take its place.
        wrong_inputs: The names of the tensors that have an entry in a mismatch.
        is_checked: Whether finite differences were accurate enough to confirm or contradict `gradient`.
    """

    gradient: Array
    state_size: int
    mismatches: list[Mismatch] = field(default_factory=list)
    wrong_inputs: list[str] = field(default_factory=list)
    is_checked: bool = False

    def error_of(self, found: Array) -> float | None:
        """The larger relative error of the two parts of a gradient, or None if the reference is zero or not finite.

        In a mismatch, one random projection stands for all its entries. The square of such a projection is an unbiased
        estimate of the squared norm, and exact for a single entry.
        """
        found, expected = found.astype(np.float64), self.gradient.astype(np.float64)
        for entries, direction, derivative in self.mismatches:
            projection = found[entries] @ direction
            found[entries] = expected[entries] = 0
            found[entries[0]], expected[entries[0]] = projection, derivative
        errors, sizes = (
            np.array([np.linalg.norm(part) for part in np.split(x, [self.state_size])])
            for x in (found - expected, expected)
        )
        if not 0 < sizes.max() < np.inf:
            return None
        return float(np.max(errors / np.maximum(sizes, _NEGLIGIBLE * sizes.max())))

    @property
    def autograd_error(self) -> float:
        """The error that autograd still has in float64 at tight tolerances."""
        if not self.mismatches:
            return 0.0
        return self.error_of(self.gradient) or np.inf


def reference_from(trial: Trial, problem: Problem, parameters: list[Tensor]) -> Reference:
    """The gradient of a trial, unchecked."""
    states = leaves_of(problem.y0)
    return Reference(trial.vector(problem, parameters), len(as_vector(trial.y0_gradients, states)))


def find_reference(library: Library, problem: Problem, parameters: dict[str, Tensor]) -> Reference | str:
    """The reference gradient, or why there is none."""
    scope = Scope(problem.f, problem.args)
    try:
        solve = TightSolve(library, problem, list(parameters.values()))
        trial = solve.differentiate()
        if trial.error is not None or trial.warning:
            return f"the float64 run failed ({describe(trial.error) if trial.error else trial.warning})"
        return _checked(solve, trial, problem, parameters)
    finally:
        scope.rewind()  # whatever `f` stores would otherwise stay in float64


def _checked(solve: TightSolve, trial: Trial, problem: Problem, parameters: dict[str, Tensor]) -> Reference:
    totals, of_copies = trial.gradients[: len(parameters)], trial.gradients[len(parameters) :]
    reference = reference_from(replace(trial, gradients=totals), problem, list(parameters.values()))
    if not np.isfinite(reference.gradient).all():
        return reference
    values = [as_vector([x], [x]) for x in solve.inputs]
    entries = np.split(np.arange(len(reference.gradient)), np.cumsum([len(x) for x in values])[:-1])
    states = len(entries) - len(parameters)
    can_shift = map(_is_used_only_as_its_copy, parameters.values(), totals, of_copies)
    parts = [entries[:states], [x for x, can in zip(entries[states:], can_shift, strict=True) if can]]

    differences = FiniteDifferences(solve.loss, float(trial.loss), np.concatenate(values), reference.gradient)
    blocks = int(np.clip(_LOCATING_EVALS // (2 * trial.stats.f_evals + 1), 1, _MOST_BLOCKS))
    results = [differences.check(split_into_blocks(tensors, blocks)) for part in parts if (tensors := [x for x in part if len(x)])]
    mismatches = [mismatch for result in results for mismatch in result or ()]
    named = zip(["y0"] * states + list(parameters), entries, strict=True)
    wrong = [name for name, x in named if any(np.isin(x[:1], m.entries).any() or np.isin(m.entries[0], x) for m in mismatches)]
    return replace(reference, mismatches=mismatches, wrong_inputs=list(dict.fromkeys(wrong)), is_checked=None not in results)


def _is_used_only_as_its_copy(x: Tensor, total: Tensor | None, of_copy: Tensor | None) -> bool:
    """Whether shifting the copy of `x` amounts to shifting `x`. A tensor computed from `x` earlier would not follow."""
    if x.layout != torch.strided:
        return False
    if total is None or of_copy is None:
        return total is None
    return torch.equal(total.cpu(), of_copy.to(total.dtype))
