"""The gradient against which others are measured: autograd's in float64, corrected by finite differences."""

from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from odeadjoint.auditing.finite_differences import (
    Estimate,
    FiniteDifferences,
    Mismatch,
    random_direction,
    split_into_blocks,
)
from odeadjoint.auditing.libraries import Library
from odeadjoint.auditing.problem import AuditedProblem, leaves_of
from odeadjoint.auditing.tight_solve import TightGradient, TightSolve
from odeadjoint.auditing.trial import TrialRun, as_vector, real_size
from odeadjoint.core.host import Array

_NEGLIGIBLE = 1e-4  # a part of the gradient this much smaller than the other is measured on the other's scale
_SECOND_TRY = 1e-2  # the factor on the tolerances
_MOST_BLOCKS = 8
_LOCATING_EVALS = 20_000  # evaluations of f that may be spent on finding the wrong blocks of one part


@dataclass(frozen=True)
class Reference:
    """A gradient as one flat vector, whose first `state_size` entries belong to `y0` and the rest to the parameters.

    Attributes:
        inputs: The name and the entries of each tensor.
        mismatches: Where finite differences contradict `gradient`, and so take its place.
        is_checked: Whether finite differences were accurate enough to confirm or contradict `gradient`.
    """

    gradient: Array
    state_size: int
    inputs: list[tuple[str, Array]] = field(default_factory=list)
    mismatches: list[Mismatch] = field(default_factory=list)
    is_checked: bool = False

    def parts_of(self, vector: Array) -> list[Array]:
        return np.split(vector, [self.state_size])

    def names_in(self, mismatch: Mismatch) -> list[str]:
        return [name for name, entries in self.inputs if np.isin(entries, mismatch.entries).any()]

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
            np.array([np.linalg.norm(part) for part in self.parts_of(x)]) for x in (found - expected, expected)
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


def reference_from(trial: TrialRun, problem: AuditedProblem, parameters: list[Tensor]) -> Reference:
    """Return the gradient of `trial` as a reference, unchecked by finite differences."""
    return Reference(trial.vector(problem, parameters), sum(map(real_size, leaves_of(problem.y0))))


def find_reference(library: Library, problem: AuditedProblem, parameters: dict[str, Tensor]) -> Reference | str:
    """Return the reference gradient, or the reason why there is none."""
    snapshot = problem.closure()
    try:
        solve = TightSolve(library, problem, list(parameters.values()))
        if isinstance(tight := solve.gradient(), str):
            return f"the float64 run failed ({tight})"
        sizes, states = [real_size(x) for x in solve.inputs], len(leaves_of(problem.y0))
        entries = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        inputs = list(zip(["y0"] * states + list(parameters), entries, strict=True))
        reference = Reference(tight.vector, sum(sizes[:states]), inputs)
        return _checked(reference, solve, tight) if np.isfinite(tight.vector).all() else reference
    finally:
        snapshot.rewind()  # whatever `f` stores would otherwise stay in float64


def _checked(reference: Reference, solve: TightSolve, tight: TightGradient) -> Reference:
    """Check `reference` by finite differences.

    Autograd gets a second try at tighter tolerances, so that it is not blamed for the error of the solver.
    """
    values, gradients = (reference.parts_of(x) for x in (as_vector(solve.inputs, solve.inputs), tight.vector))
    direction = np.concatenate(list(map(random_direction, values, gradients)))
    differences, parts = FiniteDifferences(solve.loss, tight.loss, direction), _blocks_by_part(reference, tight)
    estimate = Estimate(tight.vector, np.zeros_like(tight.vector))
    results = [differences.check(estimate, blocks) for blocks in parts]
    if any(result != [] for result in results):
        second = solve.gradient(_SECOND_TRY)
        if isinstance(second, TightGradient) and np.isfinite(second.vector).all():
            estimate = Estimate(second.vector, second.vector - tight.vector)
            results = [differences.check(estimate, blocks) for blocks in parts]
    mismatches = [mismatch for result in results for mismatch in result or ()]
    return replace(reference, gradient=estimate.gradient, mismatches=mismatches, is_checked=None not in results)


def _blocks_by_part(reference: Reference, tight: TightGradient) -> list[list[Array]]:
    """Return the blocks of entries that can be perturbed: one list for `y0`, and one for the parameters."""
    count = int(np.clip(_LOCATING_EVALS // (2 * tight.f_evals + 1), 1, _MOST_BLOCKS))
    tensors = [x for (_, x), can in zip(reference.inputs, tight.shiftable, strict=True) if can and len(x)]
    parts = ([x for x in tensors if (x[0] < reference.state_size) == is_state] for is_state in (True, False))
    return [split_into_blocks(part, count) for part in parts if part]
