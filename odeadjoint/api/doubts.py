"""What an ordinary solve checks on the host, as flags that the device works out."""

import itertools

import torch
from torch import Tensor

from odeadjoint.api.request import time_resolution
from odeadjoint.api.scale import component_sizes, has_small_parts, small_size
from odeadjoint.core.host import largest_of
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.tape import Tape
from odeadjoint.solvers.tape import Counters

SMALL_STATE = "a part of the state stays too small for the default atol to control it. Set atol, or rescale the state"
COARSE_TIME = "f reads t, which its dtype resolves too coarsely here. Shift time so that it stays near zero"


class Doubts:
    """The checks that apply to solves like the `example`."""

    def __init__(self, example: Problem, has_default_atol: bool) -> None:
        field, is_controlled = example.field, has_default_atol and not example.forward.is_fixed
        self.small: Tensor | float | None = small_size(example) if is_controlled else None
        self._resolution = time_resolution(example) if field.reads_time else None
        self._messages = [SMALL_STATE] * is_controlled + [COARSE_TIME] * field.reads_time

    def fit(self, example: Tape, units: Tensor | None) -> None:
        """Doubt only components that are far smaller than in an `example` that the host has looked at."""
        if self.small is not None:
            small = self.small if units is None else self.small * units
            self.small = 0.0 if has_small_parts(component_sizes(example), small) else small

    def appended(self, counters: Tensor, tape: Tape) -> Tensor:
        """A vector of `Counters`, followed by a flag for each check."""
        assert tape.problem.no_wait is not None
        flags = []
        if self.small is not None:
            flags.append(has_small_parts(component_sizes(tape), self.small))
        if self._resolution:
            (eps, unit, limit), (segments, _, spans) = self._resolution, tape.problem.no_wait.tables
            largest = torch.linalg.vector_norm(segments[:, 4:], torch.inf, dim=(0, 1))
            coarseness = largest / (spans if unit is None else spans.clamp(max=unit))
            flags.append(largest_of(coarseness.nan_to_num(0, 0)) > 2 * limit / eps)  # an empty interval needs none
        return torch.cat([counters, *(x[None] for x in flags)]) if flags else counters

    def read(self, summary: list[int]) -> tuple[Counters, list[str]]:
        """The counters, and the message of each flag that is set."""
        count = len(Counters._fields)
        return Counters(*summary[:count]), list(itertools.compress(self._messages, summary[count:]))

    def __len__(self) -> int:
        return len(self._messages)
