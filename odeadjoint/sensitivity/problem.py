"""Everything that defines one solve, in the solver's terms."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from odeadjoint.core.engine import Engine
from odeadjoint.core.field import Field
from odeadjoint.core.host import Array
from odeadjoint.core.timeline import Timeline
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.sensitivity.adjoints import Adjoint
from odeadjoint.solvers.attempt import Scheme
from odeadjoint.solvers.integrator import Limits
from odeadjoint.solvers.outputs import Outputs


@dataclass(frozen=True)
class Problem:
    field: Field
    engine: Engine
    timeline: Timeline
    y0: Tensor  # the state matrix, detached
    scheme: Scheme
    adjoint: Adjoint
    tolerances: Tolerances
    rtol: float  # the tightest of them
    backward_tolerances: Tolerances  # for `y` in a continuous adjoint
    backward_rtol: float  # for the adjoint itself
    dt: float | None
    max_steps: int
    dense: bool

    @property
    def state_bytes(self) -> int:
        return max(1, self.y0.numel() * self.y0.element_size())

    @property
    def stage_bytes(self) -> int:
        return (1 + len(self.scheme.tableau.b)) * self.state_bytes

    def limits(self, burst: int, max_steps: int | None = None) -> Limits:
        span = self.timeline.span
        longest = np.where(span > 0, span, 1.0) if self.dt is None else np.full_like(span, self.dt)
        return Limits(longest, max_steps or self.max_steps, burst)

    def outputs(self, times: Array) -> Outputs:
        return Outputs(self.scheme.tableau, times, self.timeline, self.y0)
