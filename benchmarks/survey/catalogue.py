"""The survey's problems by name. Each is drawn from its name and the seed alone."""

import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from benchmarks.survey.families import kinks, networks, scales, smooth, state_switches, time_switches
from benchmarks.survey.problem import Problem, Rng
from benchmarks.survey.truth import Truth, Unsuitable, checked_truth

Model = Callable[[Rng], Problem]
PER_FAMILY, MOST_DRAWS = 11, 50
FAMILIES: dict[str, list[Model]] = {
    "state-switches": state_switches.MODELS,
    "learnt-times": time_switches.LEARNT,
    "fixed-times": time_switches.FIXED,
    "badly-scaled": scales.MODELS,
    "relu-networks": networks.KINKED,
    "kinks": kinks.MODELS,
    "hard-row": smooth.HARD_ROW,
    "smooth-networks": networks.SMOOTH,
    "zero-factors": networks.ZEROED + smooth.HIDDEN,
    "resting-parts": smooth.RESTING,
    "mild-stiffness": smooth.STIFF,
}


class Entry(NamedTuple):
    name: str
    family: str
    model: Model

    def draw(self, seed: int) -> tuple[Problem, Truth]:
        """The first draw that has a well-conditioned gradient, and a truth that checks."""
        reasons = set()
        for attempt in range(MOST_DRAWS):
            rng = np.random.default_rng([seed, zlib.crc32(self.name.encode()), attempt])
            problem = self.model(rng)
            problem = replace(problem, targets=rng.normal(0, 0.5, (len(problem.ts) - 1, *problem.y0.shape)))
            try:
                return problem, checked_truth(problem, rng)
            except Unsuitable as reason:
                reasons.add(str(reason))
        raise Unsuitable(f"None of {MOST_DRAWS} draws of {self.name} will do: {', or '.join(sorted(reasons))}")


def _entries(family: str, models: list[Model]) -> list[Entry]:
    """The models take turns."""
    turns = (divmod(i, len(models)) for i in range(PER_FAMILY))
    return [Entry(f"{models[i].__name__}-{turn + 1}", family, models[i]) for turn, i in turns]


ENTRIES = {entry.name: entry for family, models in FAMILIES.items() for entry in _entries(family, models)}
