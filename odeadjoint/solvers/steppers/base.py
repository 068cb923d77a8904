"""The interface of an integration method. The loop, the adjoints and the engines know a method only through it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from odeadjoint.core.errors import SolveError, StepSizeUnderflow
from odeadjoint.core.frame import Frame
from odeadjoint.core.host import constant
from odeadjoint.core.layout import Layout
from odeadjoint.core.tolerances import Tolerances
from odeadjoint.core.totals import accumulate
from odeadjoint.solvers.segment import Clock, Moment, SegmentInputs, System, moments
from odeadjoint.solvers.tableau import Row, Tableau

# From a segment's inputs, a step's stacked start and size, and its first state, to its last state and its stages.
DifferentiableStep = Callable[[SegmentInputs, Tensor, Tensor], tuple[Tensor, Any]]


@dataclass
class Step:
    """A step to take. States have shape (rows, width), and times and sizes (rows, 1). An idle row has size zero."""

    field: Any
    system: System
    inputs: SegmentInputs
    nodes: Row
    clock: Clock
    y: Tensor
    size: Tensor
    is_fixed: bool
    first_slope: Tensor | None = None  # from the step before, if the tableau is FSAL and this is no replay
    memory: Any = None  # from `init` or the step before, unless this is a replay
    state_only: bool = False  # whether stages that serve only the error estimate or the dense output may be skipped

    def __post_init__(self) -> None:
        self.dt = self.size * self.inputs.bounds.direction
        self.activations: list[Any] = [None] * len(self.nodes)

    @cached_property
    def moments(self) -> list[Moment]:
        return moments(self.inputs.bounds, self.clock, self.size, self.nodes)

    def slope(self, stage: int, y: Tensor) -> Tensor:
        """Evaluate the right-hand side at this stage's node, and keep what `BackwardStep.vjp` needs."""
        slope, self.activations[stage] = self.system(self.field, self.inputs.data, self.moments[stage], y)
        return slope


class TrialStep(NamedTuple):
    """A step that the controller has yet to accept."""

    y: Tensor
    slopes: list[Tensor]  # one for each stage of the tableau
    residuals: Any = None  # tensors that `step_vjp` needs beside the activations
    memory: Any = None  # a tensor of shape (rows, m, n) for the next step
    penalty: Tensor | None = None  # zero, or a squared error that replaces the estimate, as when Newton's method fails
    start: Tensor | None = None  # the state from which the stages start, if the step has first made it `consistent`
    error_floor: Tensor | None = None  # what rounding adds to `atol`, for each entry


class Cotangents(NamedTuple):
    """The cotangents of the state and of the FSAL slope, between two steps."""

    y: Tensor
    slope: Tensor


@dataclass
class BackwardStep:
    """An accepted step to differentiate, with its size held constant."""

    field: Any
    dt: Tensor
    activations: list[Any]
    residuals: Any
    after: Cotangents
    output_seeds: Tensor | None  # (rows, 1 + stages, width), if any output may lie inside the step
    measures_rounding: bool  # whether a stiff method should set `cancellation`
    totals: list[Tensor]  # the parameters' gradients so far
    memory: Any  # from `init_backward` or the step after
    cancellation: Tensor | None = None  # how much its linear solves magnify rounding

    def __post_init__(self) -> None:
        self.products: list[tuple[Tensor, Tensor]] = []

    def vjp(self, stage: int, cotangent: Tensor) -> Tensor:
        """The cotangent of the state that `Step.slope` got at this stage. Parameters' gradients go to `totals`."""
        result, gradients = self.field.vjp(self.activations[stage], cotangent, True)
        accumulate(self.totals, gradients)
        self.products.append((cotangent, result))
        return result

    def seeds(self) -> Sequence[Tensor]:
        """The cotangents that the dense output sends to the step's first state, and then to each slope."""
        y, seeds = self.after.y, self.output_seeds
        if seeds is None:
            seeds = constant((0.0,), y).expand(len(y), 1 + len(self.activations), y.shape[1])
        return seeds.unbind(1)


@dataclass(frozen=True)
class Stepper(ABC):
    """A one-step method. Its functions must be pure, of fixed shape and free of branches on values, so they compile.

    `tableau` gives the order, the nodes, the error estimate and the interpolant, as weights of the slopes that `step`
    returns. The interpolant is data rather than a method, because generated kernels evaluate it too.
    """

    tableau: Tableau

    # A stiff method takes Jacobians by autograd, and cannot be run backward in time.
    is_stiff: ClassVar[bool] = False
    is_driven: ClassVar[bool] = False  # whether the clock counts steps, and `f` gets a row of a `Drive` for the time
    advice_on_short_steps: ClassVar[str] = ""
    fixed_step_failure: ClassVar[str] = ""  # a cause to report in place of a blow-up, with `{}` for the time
    fixed_step_error: ClassVar[type[SolveError]] = StepSizeUnderflow  # raised with it if a fixed step has a penalty
    why_no_continuous_adjoint: ClassVar[str] = ""  # if it cannot solve the adjoint equation

    def for_layout(self, layout: Layout) -> "Stepper":
        """This method for states of that `layout`. Raises if it cannot take them."""
        return self

    def check_field(self, new_field: Callable[[], Any], times: Tensor, y0: Tensor) -> None:
        """Raise if the method does not suit `f`. `new_field()` is an `EagerField` apart from the solve's own."""
        return None

    def for_jumps(self) -> "Stepper":
        """This method for a solve in which `f` or the state may jump between steps."""
        return self

    def consistent(self, field: Any, t: Tensor, y: Tensor, tolerances: Tolerances) -> Tensor:
        """A state near `y` from which a solve can start. That of a DAE must meet its algebraic equations."""
        return y

    def init(self, field: Any, t: Callable[[], Tensor], y: Tensor) -> tuple[Any, Tensor | None]:
        """The memory for a segment's first step, and a bound on its size. Either may be None."""
        return None, None

    @abstractmethod
    def step(self, step: Step) -> TrialStep:
        """Take one step."""

    def init_backward(self, y: Tensor, in_phase: bool) -> Any:
        """The memory for the last step's `step_vjp`."""
        return None

    @abstractmethod
    def step_vjp(self, step: BackwardStep) -> Cotangents:
        """The cotangents before a step. With an FSAL tableau, the first slope's is returned rather than pulled back."""

    @property
    def error_weights(self) -> Sequence[Row]:
        """The estimates whose squared errors are added up."""
        return self.tableau._estimates[:1]

    def differentiable_steps(self, field: Any, frame: Frame, y0: Tensor, is_fixed: bool) -> DifferentiableStep | None:
        """A function that takes the accepted steps in turn under plain autograd, if `step` is not fit for that."""
        return None

    def graph_fallback_reason(self, is_fixed: bool, width: int) -> str:
        """Why the graph engine cannot run this method, if it cannot."""
        return ""

    def fused_fallback_reason(self) -> str:
        """Why the fused engine cannot run this method, if that is known before it is lowered."""
        return ""

    @property
    def is_plain_explicit(self) -> bool:
        """Whether the tableau says all, so that the fused engine can take its own explicit step."""
        return False
