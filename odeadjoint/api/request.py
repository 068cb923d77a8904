"""The arguments of a solve, and their translation into a `Problem`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.mass import mass_function
from odeadjoint.compiler.per_row.eligibility import Job
from odeadjoint.core.closure import ClosureSnapshot
from odeadjoint.core.errors import MaxStepsExceeded, warn_accuracy
from odeadjoint.core.event_function import Event
from odeadjoint.core.field import EagerField
from odeadjoint.core.flat_function import Adapter
from odeadjoint.core.host import requires_grad
from odeadjoint.core.jumps import Jumps
from odeadjoint.core.layout import Layout
from odeadjoint.core.signal import Signal
from odeadjoint.core.split import Split
from odeadjoint.core.switches.holding import MovingStops, moving_stops
from odeadjoint.core.switches.hybrid import Hybrid
from odeadjoint.core.switches.watch import SwitchOptions
from odeadjoint.core.timeline import Timeline
from odeadjoint.core.tolerances import make_tolerances
from odeadjoint.plans.eager import AutogradPlan
from odeadjoint.plans.guard import CompiledField, Guard
from odeadjoint.plans.lru import LRU
from odeadjoint.plans.selection import NEEDS_AUTOGRAD, Selection, Spec, select_plan
from odeadjoint.sensitivity.adjoints import DEFAULT_CHECKPOINTS
from odeadjoint.sensitivity.checkpointed import CheckpointedAdjoint
from odeadjoint.sensitivity.interfaces import Adjoint, Plan
from odeadjoint.sensitivity.problem import Problem, Stepping
from odeadjoint.solvers.steppers.kencarp import KenCarp4
from odeadjoint.solvers.steppers.stochastic.stepper import Drive

_FIXED_STEPS = "steps of a fixed size cannot end there. Let an adaptive method choose them"
_SDE = "the steps of an SDE cannot end there. Smooth the switch"


class Trusted(NamedTuple):
    """A compiled field that a prepared solve runs on these `constants`, without checking its guard."""

    guard: Guard
    compiled: CompiledField
    constants: list[Tensor]
    closure: ClosureSnapshot | None
    repeated: LRU[Any]  # its solves that may be recorded

    def plan(self, field: EagerField) -> Plan:
        self.guard.trust(field, self.constants)
        field.collecting &= field.differentiable  # no later branch can use anything else
        return self.guard.plan(self.compiled, self.constants, field, None)


@dataclass(frozen=True)
class Request:
    """The checked arguments of a solve, whichever function made them."""

    f: Callable[..., Any]
    y0: Any
    t: Any
    forward: Stepping
    backward: Stepping
    adjoint: Adjoint
    rtol: Any
    atol: Any
    engine: str
    args: tuple[Any, ...] = ()
    stops: Any = None
    per_sample: bool = False
    event: Event | None = None
    dense: bool = False
    throw: bool = True
    progress: bool = False
    adapt: Adapter | None = None
    fallback_reason: str = ""  # why only the eager engine will do, if so
    drive: Drive | None = None
    is_plain_if_eager: bool = False  # whether a one-pass adjoint replaces the adjoint if no engine compiles `f`
    note: str = ""  # why the adjoint is not the one that was asked for, if so
    tracks_times: bool = False  # whether `t` stands for times that a transform differentiates
    jumps: Jumps | None = None
    searches_event: bool = False  # whether the host must search for an event, because no engine compiles it
    has_sensitivities: bool = False  # whether the state holds its own, as for `jacobian`
    outer_hybrid: Hybrid | None = None  # the jumps and the event that a transform sees
    switches: bool = True
    why_not_held: str = ""  # with the remedy, if holding the switches has failed
    is_drop_in: bool = (
        False  # whether to warn and go on where `solve` would raise, as the libraries that it replaces do
    )
    outer_stops: MovingStops | None = None  # those of `stops` that a transform differentiates
    units: Tensor | None = None  # factors on the default `atol`, for each entry of the state matrix
    is_prepared: bool = False  # whether to compile at once
    trusted: Trusted | None = None
    mass: Any = None
    outer_second: Callable[..., Any] | None = None  # the second function, for the state that `adapt` hands to `f`

    @property
    def has_second(self) -> bool:
        return self.mass is not None or self.takes_terms_apart

    @property
    def takes_terms_apart(self) -> bool:
        """Whether the method treats the two terms of a `Split` differently."""
        return isinstance(self.forward.scheme.stepper, KenCarp4)

    def second(self, layout: Layout) -> Callable[..., Any] | None:
        """The field's second function: the map `y -> M y` of a mass matrix, or the stiff term of a `Split`."""
        if self.outer_second is not None or not self.has_second:
            return self.outer_second
        return (
            self.f.stiff if isinstance(self.f, Split) and self.takes_terms_apart else mass_function(self.mass, layout)
        )

    @property
    def times_need_gradients(self) -> bool:
        return self.tracks_times or requires_grad(self.t)

    def called_with(self, y0: Any, t: Any, args: tuple[Any, ...]) -> "Request":
        return self._with(y0=y0, t=t, args=args)

    def trusting(self, trusted: Trusted) -> "Request":
        return self._with(trusted=trusted)

    def for_layout(self, layout: Layout) -> "Request":
        """The request with its method fitted to the state."""
        scheme = self.forward.scheme
        if (stepper := scheme.stepper.for_layout(layout)) is scheme.stepper:
            return self
        if self.has_sensitivities:
            raise NotImplementedError("jacobian does not support this method. Use torch.func.jacfwd of solve.")
        return self._with(forward=self.forward._replace(scheme=scheme._replace(stepper=stepper)))

    def _with(self, **changes: Any) -> "Request":
        """`dataclasses.replace`, in a tenth of the time."""
        copy = object.__new__(Request)
        vars(copy).update(vars(self), **changes)
        return copy

    def new_field(self, inputs: AutogradInputs) -> EagerField:
        differentiable = inputs.y0.requires_grad or requires_grad(self.t)
        is_stiff = self.forward.scheme.stepper.is_stiff
        closure = self.trusted.closure if self.trusted else None
        layout = inputs.layout
        switches, second = self.switch_options(layout, self.hybrid(inputs)), self.second(layout)
        return EagerField(self.f, self.args, layout, differentiable, self.adapt, is_stiff, closure, switches, second)

    def hybrid(self, inputs: AutogradInputs) -> Hybrid | None:
        """The jumps and the event, if they are part of the field.

        An event that only stops a solve is made one for the compiled engines. Otherwise the host searches for it.
        """
        event, stepping, adjoint = inputs.event, self.forward, self.adjoint
        if inputs.jumps or self.has_sensitivities or (event and event.reset):
            return Hybrid(inputs.jumps, event, self.has_sensitivities)
        is_eager = self.engine == "eager" or self.fallback_reason or adjoint.uses_autograd
        needs_host = self.is_drop_in or stepping.is_fixed or stepping.scheme.stepper.is_stiff or adjoint.is_continuous
        if event and not self.is_drop_in and _sees_a_signal(event.function, self.args):  # whose knots may hide a zero
            return Hybrid(event=event)
        return Hybrid(event=event) if event and not (self.searches_event or is_eager or needs_host) else None

    def switch_options(self, layout: Layout, hybrid: Hybrid | None = None) -> SwitchOptions:
        refusal = _SDE if self.drive else _FIXED_STEPS if self.forward.is_fixed else self.why_not_held
        stops = self.outer_stops or moving_stops(self.stops, layout)
        if stops and refusal:
            raise ValueError(f"stops cannot require grad here, because {refusal}.")
        has_grid = self.drive or self.forward.step_times is not None or (self.is_drop_in and self.forward.is_fixed)
        holds_knots = self.switches and not has_grid
        finds = self.switches and (torch.is_grad_enabled() or holds_knots or not refusal)
        return SwitchOptions(finds, refusal, stops, self.outer_hybrid or hybrid, holds_knots)


def _sees_a_signal(function: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    return any(type(x) is Signal for x in (*args, *ClosureSnapshot(function, args).values()))


def with_suitable_adjoint(request: Request) -> Request:
    """A stiff problem cannot be solved backward, and its large rates magnify a continuous adjoint's errors."""
    if request.jumps or (request.event and request.event.reset):
        return without_continuous_adjoint(request, "the state jumps")
    if cause := request.forward.scheme.stepper.why_no_continuous_adjoint:
        return without_continuous_adjoint(request, cause)
    if not (request.forward.scheme.stepper.is_stiff or request.backward.scheme.stepper.is_stiff):
        return request
    if request.adjoint.is_one_pass:
        return replace(request, adjoint=CheckpointedAdjoint())
    return without_continuous_adjoint(request, "the method is implicit")


def without_continuous_adjoint(request: Request, cause: str) -> Request:
    """The request with the checkpointed adjoint in place of a continuous one, and the same bound on memory."""
    if not (adjoint := request.adjoint).is_continuous:
        return request
    count = adjoint.checkpoints or (DEFAULT_CHECKPOINTS if adjoint.name == "backsolve" else None)
    note = f"the checkpointed adjoint stands in for a continuous one, because {cause}"
    return replace(request, adjoint=CheckpointedAdjoint(count), note=note)


def build_problem(
    request: Request, field: EagerField, timeline: Timeline, inputs: AutogradInputs
) -> tuple[Problem, Selection]:
    """The problem, and how its plan was chosen."""
    request = request.for_layout(inputs.layout)
    y0, event, detached = inputs.y0, inputs.event, inputs.y0.detach()
    make = partial(make_tolerances, function=field.function, like=y0, span=timeline.columns.span)
    inner_dtype, (tolerances, rtol) = field.function.inner_dtype, make(request.rtol, request.atol)
    forward = _within_max_steps(request, timeline)
    field.guard.is_lenient = request.adjoint.is_lenient
    field.guard.gives_changes = request.drive is not None
    selection = choose_plan(request, field, timeline, detached)
    if field.function.inner_dtype != inner_dtype:  # which shows only in a call of `f`
        tolerances, rtol = make(request.rtol, request.atol)
    if (table := field.watch.table) and table.count:
        request = without_continuous_adjoint(request, "f has switches" if table.holds_switches else "f reads a Signal")
        forward = forward._replace(scheme=forward.scheme.holding(table, field.has_terms))
    roles = forward.scheme.roles
    own = _own_backward_tolerances(request)
    backward_tolerances, backward_rtol = make(*own) if own else (tolerances, rtol)
    has_time_gradients = request.dense or (event is not None and not event.reset) or request.times_need_gradients
    problem = Problem(
        field=field,
        plan=selection.plan,
        timeline=timeline.right_continuous if roles.has_map else timeline,
        y0=y0 if request.adjoint.is_one_pass else detached,
        forward=forward,
        backward=request.backward,
        adjoint=request.adjoint,
        tolerances=tolerances,
        rtol=rtol,
        backward_tolerances=backward_tolerances,
        backward_rtol=backward_rtol,
        dense=request.dense,
        event=event,
        drive=request.drive,
        needs_dense_rates=field.needs_jacobian and has_time_gradients and not roles.may_stop,
        note=request.note,
        checks_solution=not request.is_drop_in,
    )
    return problem, selection


def choose_plan(request: Request, field: EagerField, timeline: Timeline, y0: Tensor) -> Selection:
    if request.trusted:
        return Selection(request.trusted.plan(field), request.trusted.guard.reason, request.trusted.guard)
    field.watch.times = times = probe_times(timeline, request.drive, y0)
    request = request.for_layout(field.function.layout)
    request.forward.scheme.stepper.check_field(partial(_plain_field, request, field), times, y0)
    if request.adjoint.is_one_pass:
        return Selection(AutogradPlan(field), "plain autograd follows the steps")
    spec = make_spec(request, timeline, y0.shape[1], field.collecting, field.watch.options.hybrid is not None)
    selection = select_plan(spec, field, times, y0)
    if request.adjoint.uses_autograd:
        # Its second run starts from here: after whatever the first call of `f` set up, such as lazy layers.
        field.guard.closure.refresh()
    return selection


def _plain_field(request: Request, field: EagerField) -> EagerField:
    """Another field for the same `f`, which holds no switches and leaves no mark on `field`."""
    with torch.set_grad_enabled(field.collecting):
        return EagerField(request.f, request.args, field.function.layout, field.state_requires_grad, request.adapt)


def make_spec(request: Request, timeline: Timeline, width: int, needs_gradient: bool, is_hybrid: bool) -> Spec:
    """What the choice of a plan depends on, for rows of the state with this `width`."""
    stepping, stepper, adjoint = request.forward, request.forward.scheme.stepper, request.adjoint
    not_compiled = request.fallback_reason or (NEEDS_AUTOGRAD if adjoint.uses_autograd and needs_gradient else "")
    lacking = {
        "the host's search for an event": request.event is not None and not is_hybrid,
        "dense=True": request.dense,
        "the gradient of a time with an implicit method": stepper.is_stiff and request.times_need_gradients,
        "the continuous adjoints": adjoint.is_continuous and needs_gradient,
        "torchdiffeq's step_t": stepping.step_times is not None and not stepping.is_fixed,
    }
    not_fused = next((f"the kernels lack {name}" for name, is_used in lacking.items() if is_used), "")
    fixed_steps = timeline.longest_span / stepping.longest_step if stepping.is_fixed else None
    job = Job(stepping.scheme, fixed_steps, stepper.fused_fallback_reason() or not_fused)
    no_graph = stepper.graph_fallback_reason(stepping.is_fixed, width)
    return Spec(request.engine, job, not_compiled, request.is_prepared, no_graph)


def probe_times(timeline: Timeline, drive: Drive | None, y0: Tensor) -> Tensor:
    """What `f` gets as the time at the start, and somewhere later."""
    if drive is None:
        return timeline.probe_times(y0)
    block = drive.block(0)
    return torch.stack([block[:1], block[-1:]])


def _own_backward_tolerances(request: Request) -> tuple[Any, Any] | None:
    adjoint = request.adjoint
    if adjoint.rtol is None and adjoint.atol is None:
        return None
    rtol = request.rtol if adjoint.rtol is None else adjoint.rtol
    atol = request.atol if adjoint.atol is None else adjoint.atol
    return rtol, atol


def _within_max_steps(request: Request, timeline: Timeline) -> Stepping:
    """The forward stepping. A solve that is sure to run out of steps does so at once."""
    stepping, columns = request.forward, timeline.columns
    dt, limit = stepping.longest_step, stepping.max_steps
    if (request.event and not request.event.reset) or max(
        len(timeline.segments), timeline.longest_span / dt - 0.5
    ) <= limit:
        return stepping
    is_doomed = np.maximum(columns.segment_counts, columns.span / dt - 0.5) > limit
    if not (request.throw and is_doomed.any()):
        return stepping._replace(max_steps=1) if is_doomed.all() else stepping
    if (segments := columns.segment_counts.max()) > limit:
        cause = f"`stops` cut the interval into {segments:,} parts, which each need a step"
    else:
        cause = f"{'dt' if stepping.is_fixed else 'max_step'}={dt:g} needs {timeline.longest_span / dt:.3g} steps"
    raise stepping.reword(MaxStepsExceeded(f"{cause}, but max_steps={limit}. Raise max_steps, or take fewer steps."))


def time_resolution(problem: Problem) -> tuple[float, float | None, float]:
    """The precision with which `f` holds the time, the longest time scale that counts, and the coarseness allowed."""
    dtype = problem.field.time_dtype
    eps = torch.finfo(dtype).eps
    # Half precision is too coarse for any long interval, not only for one that starts late.
    return eps, 1.0 if dtype.itemsize == 2 else None, max(10 * problem.rtol, 4 * eps)


def check_time_resolution(problem: Problem) -> None:
    if not problem.field.reads_time or problem.drive:
        return
    dtype, (eps, unit, limit) = problem.field.time_dtype, time_resolution(problem)
    if (coarseness := problem.timeline.columns.coarseness(eps, unit)) > limit:
        warn_accuracy(
            f"f reads t, which {dtype} resolves only to {coarseness:.0e} of the time scale here. "
            "Shift time so that it stays near zero, or solve in a wider dtype.",
            "time",
        )
