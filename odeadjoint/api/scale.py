"""The default `atol` suits components of about unit size. Those that prove far smaller get one in proportion."""

import torch
from torch import Tensor
from torch.nn import functional

from odeadjoint.core.flat_function import autocast_off
from odeadjoint.core.host import fixed_noise, upload
from odeadjoint.core.tolerances import Tolerances, default_atol, smallest_atol
from odeadjoint.core.vector_field import PairedField
from odeadjoint.sensitivity.problem import Problem
from odeadjoint.sensitivity.slopes import field_times, slopes_at
from odeadjoint.sensitivity.tape import Tape

_SMALL = 1e3  # absolute tolerances
_LARGEST_SMALL = 1e-4  # where half precision makes those far larger
_SCALED = 1e-2  # the size, in its unit, below which a component gains by a smaller one
_MOST_WEIGHT, _CHANCE = 100.0, 1e-2
_RANGE = 1e-15  # below the row's largest component, under which none is resolved


def small_size(problem: Problem) -> float:
    """The size below which the default `atol` hardly controls a component."""
    atol = default_atol(problem.field.function, problem.rtol)
    return max(min(_SMALL * atol, _LARGEST_SMALL), 50 * atol)


def has_small_parts(sizes: Tensor, small: Tensor | float) -> Tensor:
    """Whether more components are small than chance explains in a large state of ordinary numbers."""
    weights = (sizes.reciprocal() * small).nan_to_num(0, 0)  # a component that stays zero needs no control
    return functional.threshold(weights, 1.0, 0.0).clamp(max=_MOST_WEIGHT).sum() > _CHANCE * sizes.numel()


def component_sizes(tape: Tape, first_change: Tensor | None = None) -> Tensor:
    """How large each component is before it grows by itself. `first_change` is its first slope times the interval."""
    start, peak = tape.problem.y0.detach().abs(), torch.linalg.vector_norm(tape.values.detach(), torch.inf, dim=0)
    start = start if first_change is None else start.maximum(first_change.abs().fmin(peak))
    return start.where(start > 0, peak)


def least_entry(y0: Tensor) -> Tensor:
    """No component is smaller. Ask before the solve, whose own wait for the device then brings it to the host."""
    return y0.detach().abs().amin().to("cpu", non_blocking=y0.is_cuda)


@torch.no_grad()
def smaller_units(tape: Tape, units: Tensor | float, is_split: bool) -> Tensor | None:
    """Factors on the default `atol` for each component, if the `units` of this solve are far too large for some."""
    problem, slope = tape.problem, tape.problem.field.first_slope
    small, spans = small_size(problem), upload(problem.timeline.span[:, None], problem.y0)
    sizes = component_sizes(tape, None if slope is None else slope[:, : problem.y0.shape[1]] * spans)
    # A solve that did not control a component may have overstated it. A second look is stricter.
    limits = small if isinstance(units, float) else units * torch.where(units < 1, _SCALED, small)
    if not has_small_parts(sizes, limits):
        return None
    sizes = sizes.nan_to_num(0, 0, 0)
    if is_split:  # then a component that should stay zero holds the method's error, which shrinks with its unit
        sizes = sizes.masked_fill(_cancelled(tape, (problem.y0 == 0) & (sizes > 0) & (sizes < small)), 0.0)
    if tape.outcomes.status.any():  # so a component that starts from zero has shown nothing of its size
        sizes = sizes.where(problem.y0 != 0, sizes.minimum(problem.y0.abs().amax(dim=1, keepdim=True)))
    # No step can resolve a component below what rounding in `f` adds up to.
    floors = (_rounding(tape) * spans / default_atol(problem.field.function, problem.rtol)).nan_to_num(0, 0, 0)
    wanted = sizes.maximum(floors).maximum(sizes.amax(dim=1, keepdim=True) * _RANGE).where(sizes > 0, units)
    wanted = wanted.log2().floor().exp2().minimum(units + torch.zeros_like(wanted))  # which rounding cannot change
    return wanted if has_small_parts(wanted, units * max(small, _SCALED)) else None


def in_units(problem: Problem, units: Tensor) -> Tolerances:
    rtol, atol = problem.tolerances
    floor = smallest_atol(atol.dtype, problem.timeline.columns.span)
    return Tolerances(rtol.expand_as(units).contiguous(), (atol * units).clamp(min=floor))


def _ends(tape: Tape) -> Tensor:
    y0 = tape.problem.y0
    return torch.stack([y0, y0 if tape.outcomes.status.any() else tape.final_state]).detach()


def _cancelled(tape: Tape, suspects: Tensor) -> Tensor:
    """Those `suspects` in which the two terms of a `Split` act, but cancel at both ends if all of them are zero."""
    problem = tape.problem
    if len(problem.timeline.segments) > 1:  # the ends say nothing of a jump or an input between them
        return torch.zeros_like(suspects)
    times, terms = field_times(problem, problem.timeline.outputs[[0, -1]]), problem.plan.bind(_sum_and_stiff_term)
    while suspects.any():
        with autocast_off(suspects.device), problem.plan.reevaluating():
            pairs = zip(times, _ends(tape).masked_fill(suspects, 0.0), strict=True)
            total, stiff = torch.stack([terms(t, y)[0].abs() for t, y in pairs], dim=1)
        cancels = (total <= 4 * problem.field.function.eps * stiff).all(dim=0) & (stiff > 0).any(dim=0)
        if (cancels | ~suspects).all():
            break
        suspects = suspects & cancels
    return suspects


def _sum_and_stiff_term(field: PairedField, t: Tensor, y: Tensor) -> tuple[Tensor]:
    return (torch.stack([field(t, y), field.second(t, y)]),)


def _rounding(tape: Tape) -> Tensor:
    """A tenth of what a few roundings of the state do to the slope, at the ends where a component is small."""
    problem = tape.problem
    ends = _ends(tape)
    eps = min(problem.field.function.eps, torch.finfo(torch.float32).eps)  # half precision's defaults allow for its own
    nudged = ends * (1 + 4 * eps * fixed_noise(ends))
    times = problem.timeline.outputs[[0, -1, 0, -1]]
    before, after = slopes_at(problem, times, torch.cat([ends, nudged]), None).chunk(2)
    return (after - before).abs().where(ends.abs() < small_size(problem), 0.0).amax(dim=0) / 10
