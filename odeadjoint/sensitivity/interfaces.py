"""The two interfaces that a solve is assembled from: the plan that runs it, and the adjoint that differentiates it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from torch import Tensor

from odeadjoint.core.host import Array
from odeadjoint.solvers.engine import Engine
from odeadjoint.solvers.outputs import Outputs

if TYPE_CHECKING:
    from odeadjoint.sensitivity.problem import Problem
    from odeadjoint.sensitivity.tape import Tape


OnStep = Callable[[Array], None] | None  # told each row's local time


class Gradients(NamedTuple):
    """The result of one backward sweep."""

    y0: Tensor
    parameters: list[Tensor]
    h_lambda: Tensor | None = None  # a sum and its weight, from which the mean follows


class Verdict(NamedTuple):
    """What a backward pass has to say of its accuracy."""

    note: str = ""
    error: float | None = None  # the estimated relative error, if one was made

    def then(self, later: Verdict | None) -> Verdict:
        """Both notes, and the later estimate."""
        return Verdict("; ".join(filter(None, [self.note, later.note])), later.error) if later else self


class Storage(NamedTuple):
    """What a forward pass stores for the backward one."""

    keep: Literal["nothing", "states", "stages", "activations"]  # of every step, while that fits
    checkpoints: int | None = None  # the most states to store, or None for as many as memory allows
    stride: int = 1  # the fewest steps between two checkpoints
    has_landmarks: bool = False  # whether to store an output near each checkpoint


class Plan(Engine, Protocol):
    """How one solve runs: eagerly, as CUDA graphs or as fused kernels."""

    is_asynchronous: bool  # whether `forward` and `backward` can return before the device has run them
    fallback_reason: str  # why its loops have turned out to need the host, if so

    def forward(self, problem: Problem, on_step: OnStep = None) -> Tape:
        """Integrate. It waits for the device, unless the problem is `no_wait`."""

    def backward(
        self, tape: Any, outputs: Outputs, cotangent: Tensor, measures: bool = False, in_phase: bool = False
    ) -> Gradients:
        """The discrete adjoint of one of this plan's tapes, for the `cotangent` of the states at `outputs`.

        If it `measures`, it sums the terms of the mean `h_lambda`, or how much a stiff method magnifies rounding.
        """

    def replay(self, tape: Any, pieces: Array, failed: Array) -> Tape:
        """A `BatchedTape` with each step taken in this many equal `pieces`. The `failed` rows stay at the start."""

    def eager(self) -> Plan | None:
        """A plan for the same solve that calls `f` itself, or None if nothing could show that `f` is still the same."""


@dataclass(frozen=True)
class Adjoint(ABC):
    """A way to differentiate a solve. `checkpoints`, `refine` and the tolerances are as in the public options."""

    checkpoints: int | None = None
    refine: bool = True
    gradient_rtol: float | None = None
    rtol: Any = None
    atol: Any = None

    name: ClassVar[str]
    is_continuous: ClassVar[bool] = False  # it solves the adjoint equation, which needs a method that is not stiff
    uses_autograd: ClassVar[bool] = False  # the steps are in the caller's graph, so there is no `backward`
    is_one_pass: ClassVar[bool] = False  # they get there as they are taken, rather than by a replay
    is_lenient: ClassVar[bool] = False  # it warns or falls back where the others raise

    @abstractmethod
    def storage(self, problem: Problem) -> Storage:
        """What to store of a solve that may need a gradient."""

    def backward(self, tape: Tape, outputs: Outputs, cotangent: Tensor, failed: Array) -> tuple[Gradients, Verdict]:
        """The gradients, and what had to be checked or redone. The `failed` rows have none."""
        raise NotImplementedError
