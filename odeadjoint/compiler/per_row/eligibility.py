"""Whether a solve can be fused, and whether that pays. Nothing here needs a compiler or a GPU."""

from functools import partial
from typing import NamedTuple

from torch import Tensor

from odeadjoint.compiler.per_row.expansion import expanded
from odeadjoint.compiler.per_row.instructions import Geometry, RowProgram
from odeadjoint.compiler.per_row.lowering.linearity import require_linear
from odeadjoint.compiler.per_row.lowering.program import geometries, lower
from odeadjoint.compiler.per_row.lowering.roles import Roles
from odeadjoint.compiler.per_row.source import state_copies, trajectory_bytes
from odeadjoint.compiler.per_row.stepper.program import lower_stepper
from odeadjoint.compiler.per_row.storage import Storage
from odeadjoint.compiler.tracing.field_trace import CannotCompile, FieldTrace
from odeadjoint.compiler.tracing.program import Program
from odeadjoint.core.field import EagerField
from odeadjoint.core.layout import Layout
from odeadjoint.solvers.control import Control, Scheme
from odeadjoint.solvers.steppers.implicit.linear import LARGEST_DENSE

_MOST_BYTES = 48 * 2**10  # the shared memory that every NVIDIA GPU gives a block
_MOST_STEPPER_BYTES_ON_A_CPU = 256 * 2**10  # beside those, for each lane. They should fit in a core's cache.
_MOST_INSTRUCTIONS = 2000  # more take too long to compile
_MOST_WEIGHTS = 2**17
_LITTLE_WORK, _MOST_WORK_ON_A_GPU = 512, 24_000  # operations in one row's evaluation
_MOST_WORK_IN_STEP = 2**25  # in that of all rows
_MOST_ROWS_ON_A_GPU = 4096  # that share their steps. Each block adds up the norms of all.
_FEW_ROWS, _MOST_WORK_IN_FEW_ROWS = 4, 2**17
_MOST_WORK_OFF_THE_DEVICE = 2**23  # in all rows' evaluation, for a state on MPS that the CPU's kernels take over
_USUAL_STEPS, _USUAL_STIFF_STEPS = 20, 400  # the latter in explicit steps of the same cost


class Job(NamedTuple):
    """What the fused engine needs to know of a solve, beyond `f`."""

    scheme: Scheme
    fixed_steps: float | None
    fallback_reason: str  # an option that rules it out, if any

    def holding(self, trace: FieldTrace) -> "Job":
        """With the switches that the `trace` holds."""
        stepper = self.scheme.stepper.for_jumps() if trace.slots else self.scheme.stepper
        scheme = self.scheme._replace(stepper=stepper, slots=trace.slots, has_terms=trace.has_terms, roles=trace.roles)
        return self._replace(scheme=scheme)


def require_plain(job: Job, field: EagerField) -> None:
    """Raises `CannotCompile` for the reasons that need no trace."""
    layout, rule = field.function.layout, job.scheme.control
    if job.fallback_reason:
        raise CannotCompile(job.fallback_reason)
    is_unchecked = not (job.scheme.checks_finite or job.scheme.stepper.is_driven)
    if is_unchecked or (rule and rule != Control(*rule[:4], dead_band=rule.dead_band)):
        raise CannotCompile("the kernels lack torchdiffeq's grids, norms, first_step and min_step")
    if any(leaf.dtype != layout.dtype for leaf in layout.leaves) or field.function.autocast:
        raise CannotCompile("the kernels need a state that is all float32 or all float64, and no autocast")


def usual_evaluations(job: Job, field: EagerField) -> float:
    """A rough guess at those of one solve and its gradient."""
    steps = job.fixed_steps or (_USUAL_STIFF_STEPS if job.scheme.stepper.is_stiff else _USUAL_STEPS)
    return steps * len(job.scheme.tableau.b) * (3 if field.differentiable else 1)


def require_worthwhile(program: RowProgram, job: Job, device_type: str) -> None:
    """Raises `CannotCompile` where matrix products over the batch would overtake the kernels."""
    work, rows = program.work, program.geometry.rows
    keeps_step = job.fixed_steps is not None or program.geometry.shares_steps
    if device_type == "cpu":  # where a few rows leave most lanes of a vector idle
        is_adaptive_and_stiff = job.scheme.stepper.is_stiff and job.fixed_steps is None  # which graphs can run too
        work += is_adaptive_and_stiff * program.geometry.width**3 // 2  # a share of the step's inverses
        is_large = rows < _FEW_ROWS and work > _MOST_WORK_IN_FEW_ROWS
    elif device_type == "cuda":
        is_large = work > _MOST_WORK_ON_A_GPU or (
            keeps_step and work > _LITTLE_WORK and rows * work > _MOST_WORK_IN_STEP
        )
        is_large |= program.geometry.shares_steps and rows > _MOST_ROWS_ON_A_GPU
    else:
        is_large = rows * work > _MOST_WORK_OFF_THE_DEVICE
    if is_large:
        raise CannotCompile(
            f"f takes {work:,} operations for each of {rows:,} rows, for which whole batches are faster"
        )


def plan(
    job: Job, trace: FieldTrace, field: EagerField, other_time: Tensor, device_type: str
) -> tuple[RowProgram, list[Tensor]]:
    """The program of one trajectory, and the literals that are its prologue's last inputs."""
    if job.scheme.locates and not job.scheme.is_fsal:
        raise CannotCompile(
            "the kernels locate switches and events only for a method whose last stage is the new state"
        )
    layout = field.function.layout
    best, *whole = geometries(
        layout, shares_steps=job.scheme.control is not None, is_driven=job.scheme.stepper.is_driven
    )
    program, literals = trace.verified_program(other_time)
    _require_narrow(layout, best, job.scheme)
    program, further = expanded(program, [*trace.inputs, *trace.constants, *literals], trace.has_second)
    literals = literals + further
    if field.custom_backward:
        require_linear(program, Roles(program, []).linear)
    lowered = partial(_lowered, program, layout, job.scheme, trace.has_second, device_type)
    try:
        return lowered(best), literals
    except CannotCompile as refusal:
        if not whole:
            raise
        reason = str(refusal)
    try:
        return lowered(*whole), literals
    except CannotCompile as refusal:
        is_new = not str(refusal).startswith(reason) and "mixes rows" in reason
        raise CannotCompile(f"{reason}. As one trajectory, {refusal}" if is_new else reason) from None


def _hint(layout: Layout, geometry: Geometry) -> str:
    return "" if geometry.rows > 1 or layout.per_sample else ". All rows are one trajectory unless per_sample=True"


def _require_narrow(layout: Layout, geometry: Geometry, scheme: Scheme) -> None:
    if state_copies(scheme, frames=1) * geometry.width * layout.dtype.itemsize > _MOST_BYTES:
        raise CannotCompile(
            f"the state is too large: one trajectory has {geometry.width:,} numbers{_hint(layout, geometry)}"
        )


def _lowered(
    program: Program, layout: Layout, scheme: Scheme, has_second: bool, device_type: str, geometry: Geometry
) -> RowProgram:
    _require_narrow(layout, geometry, scheme)
    hint = _hint(layout, geometry)
    if scheme.stepper.is_stiff and geometry.width > LARGEST_DENSE:
        raise CannotCompile(
            f"the kernels need a dense Jacobian, and one trajectory has {geometry.width:,} numbers{hint}"
        )
    lowered = lower(program, layout, geometry, has_second)
    if not scheme.stepper.is_plain_explicit:
        lowered = lowered._replace(stepper=lower_stepper(scheme, lowered, layout.dtype, geometry.rows > layout.rows))
    storage = Storage(lowered)
    size = trajectory_bytes(lowered, storage, scheme, layout.dtype)
    room = _MOST_BYTES + _MOST_STEPPER_BYTES_ON_A_CPU * (lowered.stepper is not None and device_type != "cuda")
    if size > room:
        subject = "f with its Jacobian" if scheme.stepper.is_stiff else "f"
        raise CannotCompile(f"{subject} is too large: a trajectory needs {size // 1024} KiB of {room // 1024}{hint}")
    if (count := len(lowered.instructions)) > _MOST_INSTRUCTIONS:
        raise CannotCompile(
            f"f is too long: with its derivative it has {count:,} of at most {_MOST_INSTRUCTIONS:,} loops"
        )
    if (count := storage.sizes["products"]) > _MOST_WEIGHTS:
        raise CannotCompile(f"f is too large: it has {count:,} of at most {_MOST_WEIGHTS:,} weights")
    return lowered
