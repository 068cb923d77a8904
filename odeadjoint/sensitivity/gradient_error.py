"""The relative error of a gradient, from a better one for the same cotangent, and how large it may be."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from odeadjoint.core.host import as_real, constant, fixed_noise, largest_of, unit_of
from odeadjoint.sensitivity.interfaces import Gradients
from odeadjoint.sensitivity.tape import Tape

_LARGEST_TARGET = 0.1
_SMOOTH, _PER_STEP = 100, 8  # tolerances
_SHARE_OF_TERMS = 0.25  # below which a sum counts as having cancelled
_SAFETY = 2.0
_FEWEST_WEIGHTS = 16  # in a tensor that counts as a layer. All layers count as one vector,
_LENIENCE = 3.0  # and one alone may be this much worse.
_FLOOR = 4.0  # tolerances of the loss


def target_of(tape: Tape, steps: int, crosses_kinks: bool = True) -> float:
    """Across a kink, the gradient converges with the root of the tolerance. Otherwise each step adds a few."""
    problem = tape.problem
    if problem.adjoint.gradient_rtol is not None:
        return problem.adjoint.gradient_rtol
    with_kinks = min(3 * problem.rtol**0.5, max(1e-2, 30 * problem.rtol), _LARGEST_TARGET)
    if crosses_kinks and problem.field.watch.has_kinks:
        return with_kinks
    return min(max(_SMOOTH, _PER_STEP * steps) * problem.rtol, with_kinks)


def scrambled(cotangent: Tensor) -> Tensor:
    """With arbitrary signs. Its gradient is about as large as the terms are that cancel at an optimum."""
    return cotangent * fixed_noise(cotangent).sign()


@torch.no_grad()
def relative_errors(
    found: Gradients, better: Gradients, terms: Gradients | None, tape: Tape, cotangent: Tensor, target: float
) -> Tensor:
    """For y0 and each parameter, on the device. `terms` is the gradient for the `scrambled` cotangent."""
    problem, unit = tape.problem, unit_of(cotangent)
    values, rough = [better.y0, *better.parameters], [found.y0, *found.parameters]
    rough += [torch.zeros_like(x) for x in values[len(rough) :]]  # finer steps may have met a new branch of `f`
    # Rates may span many decades, and the small gradient of a large one matters as much as any.
    norms = partial(_norms, weights=[1.0, *map(_weight, problem.field.parameters)], unit=unit)
    sizes, errors = norms(values), norms([a - b for a, b in zip(values, rough, strict=True)])
    scales = sizes if terms is None else sizes.maximum(norms([terms.y0, *terms.parameters]) * _SHARE_OF_TERMS)
    scales = scales + _floors(sizes, tape, cotangent, unit, target) / target
    errors = errors if problem.field.state_requires_grad else torch.cat([torch.zeros_like(errors[:1]), errors[1:]])
    is_weights = constant((0.0, *(float(x.numel() >= _FEWEST_WEIGHTS) for x in problem.field.parameters)), unit) > 0
    together = torch.linalg.vector_norm(errors.where(is_weights, 0.0)) / torch.linalg.vector_norm(scales * is_weights)
    alone = errors / scales
    # The finer gradient has an error too. Only over many entries can the two not agree by chance.
    relative = torch.where(is_weights, together.maximum(alone / _LENIENCE), alone * _SAFETY)
    return relative.where(errors != 0, 0.0)


def _floors(sizes: Tensor, tape: Tape, cotangent: Tensor, unit: Tensor, target: float) -> Tensor:
    """A gradient that decays or cancels to nothing is held to what rounding and the solution's error mean for it."""
    problem, eps = tape.problem, tape.problem.field.gradient_eps
    noise, of_loss = min(100 * eps, 1e-3), _norms([cotangent, cotangent * _state_size(tape)], [1.0, 1.0], unit)
    of_y0, of_others = (of_loss * max(min(problem.rtol, target / _SMOOTH), noise)).split(1)
    elasticities = sizes[1:] * torch.stack([_smallness(x).to(unit) for x in problem.field.parameters] or [unit])
    floors = torch.cat([of_y0, (of_others + noise * largest_of(elasticities)).expand(len(sizes) - 1)])
    return _FLOOR * (floors + eps * sizes)


def _sizes(parameter: Tensor) -> Tensor:
    """NaN marks an entry that is missing, as in the times of ragged jumps."""
    return parameter.detach().abs().nan_to_num(0)


def _weight(parameter: Tensor) -> Tensor | float:
    return _sizes(parameter).clamp(min=1) if parameter.layout == torch.strided else 1.0


def _smallness(parameter: Tensor) -> Tensor:
    """The gradient of a tiny parameter is large for its unit alone, and says nothing of the others' rounding."""
    is_dense = parameter.layout == torch.strided
    return largest_of(_sizes(parameter)).clamp(max=1) if is_dense else torch.ones((), device=parameter.device)


def _state_size(tape: Tape) -> Tensor:
    """A stiff state may end many decades below its start."""
    tolerances = tape.problem.tolerances
    ends = torch.stack([tape.problem.y0, tape.final_state]).nan_to_num(0, 0, 0).abs()
    return ends[1] + tolerances.atol / tolerances.rtol if tape.problem.is_stiff else ends.amax(0)


def _norms(tensors: Sequence[Tensor], weights: Sequence[Tensor | float], unit: Tensor) -> Tensor:
    """The weighted norms, times `unit`."""
    dense = [(x if x.layout == torch.strided else x.to_dense()) * w for x, w in zip(tensors, weights, strict=True)]
    return torch.stack([torch.linalg.vector_norm(as_real(x) * unit.to(x.device)).to(unit) for x in dense])
