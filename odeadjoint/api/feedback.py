"""What a plan that never waits learns from its earlier calls."""

import math

import torch
from torch import Tensor

from odeadjoint.api.launcher import Launcher
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.errors import warn_accuracy
from odeadjoint.core.field import EagerField
from odeadjoint.sensitivity.schedule import Schedule
from odeadjoint.solvers.tape import Counters

TOO_COARSE = (
    "the steps are too coarse for the gradient, and a plan with throw=False cannot refine them. "
    "Use throw=True, tighten rtol and atol, or set a small dt"
)


_AT_REST = "the gradient may be inaccurate, because the state is at rest and its error was not estimated"


class Feedback:
    """The largest summary so far, and the latest estimate of a gradient's error.

    The device copies them to the host, which looks whenever it likes.
    """

    def __init__(self, launcher: Launcher) -> None:
        self._launcher, like = launcher, launcher.passes.example.y0
        self._device, self._schedule = like.device, Schedule()
        self._summary = like.new_zeros(len(Counters._fields) + len(launcher.passes.doubts), dtype=torch.int64)
        self._copies = [x.to("cpu", copy=True) for x in (self._summary, like.new_zeros(()))]
        self._copies = [x.pin_memory() if like.is_cuda else x for x in self._copies]
        self._awaited: tuple[float, bool] | None = None  # an estimate's target, and whether `f` has kinks
        self._checked = (0, 0)  # the most steps and the rest that had been seen by the last estimate
        self._warned, self._has_gradients, self._has_rested = set[str](), False, False

    def note_forward(self, summary: Tensor) -> None:
        if not is_capturing(self._device):  # whose replays make no later call
            self._copies[0].copy_(torch.fmax(self._summary, summary, out=self._summary), non_blocking=True)

    def wants_estimate(self) -> bool:
        if not self._launcher.passes.is_checked or self._awaited or is_capturing(self._device):
            return False
        return self._schedule.is_due(None, []) or self._signs() != self._checked

    def note_backward(self, estimate: tuple[Tensor, float] | None, field: EagerField) -> None:
        self._has_gradients = True
        if estimate is None or self._awaited:
            return self._schedule.skip()
        self._awaited, self._checked = (estimate[1], field.watch.has_kinks), self._signs()
        self._copies[1].fill_(-1).copy_(estimate[0], non_blocking=True)

    def review(self) -> None:
        """Act on whatever has reached the host."""
        estimate, is_covered = None, self._awaited is not None or not self._has_gradients
        if self._awaited and (error := self._copies[1].item()) != -1:
            (target, has_kinks), self._awaited = self._awaited, None
            estimate = self._copies[1], target
            # A gradient that has been warned of gains nothing by further estimates.
            self._schedule.space_out(target / max(error, 1e-30) if error <= target else math.inf, has_kinks)
        most, doubts = self.read(self._copies[0], estimate, not is_covered and not self._has_rested)
        self._has_rested |= bool(most.at_rest)
        self._launcher.expect(most.recorded, most.steps)
        for doubt in doubts:
            if doubt not in self._warned:
                self._warned.add(doubt)
                warn_accuracy(f"in an earlier call of this plan, {doubt}.")

    def read(
        self, summary: Tensor, estimate: tuple[Tensor, float] | None = None, is_unchecked: bool = False
    ) -> tuple[Counters, list[str]]:
        """The counters, and the reasons why the solution, or its gradient if there is one, may be inaccurate."""
        most, doubts = self._launcher.passes.doubts.read(summary.tolist())
        doubts += [_AT_REST] * bool(is_unchecked and most.at_rest and self._launcher.passes.is_checked)
        return most, doubts + [TOO_COARSE] * (estimate is not None and not float(estimate[0]) <= estimate[1])

    def _signs(self) -> tuple[int, int]:
        return self._launcher.expected_steps, Counters(*self._copies[0].tolist()[: len(Counters._fields)]).at_rest
