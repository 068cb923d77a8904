"""The record of one forward pass, as the adjoints and the API see it on every engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from odeadjoint.core.host import Array
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.solvers.diagnosis import FailureState
from odeadjoint.solvers.events import Crossing
from odeadjoint.solvers.outputs import Outputs

if TYPE_CHECKING:
    from odeadjoint.sensitivity.batched_tape import BatchedTape


class Outcomes(NamedTuple):
    """How a solve went for each row, as the host has read it."""

    status: Array  # or a single zero, if all succeeded
    steps: Array | Tensor
    rejected: Array | Tensor
    failure_state: Callable[[], FailureState]  # if any failed


class Tape(ABC):
    """A solve's results and accepted steps, in device memory of its own. Only its plan knows how steps are laid out."""

    values: Tensor  # the states at the output times
    final_state: Tensor
    outcomes: Outcomes  # unless the problem is `no_wait`
    counters: Tensor  # if it is: the entries of `Counters` for each row, still on the device
    step_bytes: int  # of all that it may keep of one step
    crossing: Crossing | None = None  # if the host has searched for an event
    last_levels: Tensor | None = None  # (rows, slots), if the field has a map
    is_checked: bool | None = None  # whether the error of its gradients is estimated, once that is decided
    is_lopsided = False  # whether one row of a batch with shared steps has had much of their error
    values_version = -1  # when the caller got them, who may go on to write to them
    h_lambda_power = 1  # of the terms in a sweep's sum

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @cached_property
    def outputs(self) -> Outputs:
        return self.problem.main_outputs()

    @cached_property
    def first_times(self) -> Tensor:
        """If the problem is `no_wait`, a view of the extreme times of `f` in the first segment: shape (2, rows, 1)."""
        assert self.problem.no_wait is not None
        return self.problem.no_wait.tables.segments[0, 4:, :, None].expand(2, len(self.problem.y0), 1)

    @property
    @abstractmethod
    def step_count(self) -> int:
        """The accepted steps of the row that took most."""

    @abstractmethod
    def longest_share(self, failed: Array) -> float:
        """The largest share of its row's interval that a step took."""

    def may_hide_fast_terms(self) -> bool:
        """Whether a term that is multiplied by zero could vary much within a step."""
        return True

    @abstractmethod
    def rests(self, failed: Array) -> Any:
        """Whether some row has not moved. The answer may still be on the device."""

    @abstractmethod
    def batched(self) -> "BatchedTape":
        """The same steps with all rows side by side, ready to be replayed one at a time."""

    def fails_beyond(self, failed: Array) -> bool:
        """Whether a row has failed that is not one of these."""
        return bool((self.outcomes.status.astype(bool) & ~failed).any())

    def stand_in_for(self, original: "Tape") -> None:
        """Make these finer steps those of the `original` solve."""
        stepping = original.problem.forward._replace(scheme=self.problem.forward.scheme)
        own = self.problem
        self.problem = replace(original.problem, plan=own.plan, forward=stepping, own_storage=own.own_storage)
        self.outputs, self.crossing = original.outputs, original.crossing

    @property
    def is_worth_recording(self) -> bool:
        """Whether this solve would be no slower on the device if the host took no part."""
        return True

    def can_be_refined(self, failed: Array) -> bool:
        """Return whether steps may be subdivided. Fixed steps never are."""
        return not self.problem.forward.is_fixed and self.step_count > 0
