"""The custom operators for the two passes of a plan.

The forward one calls the plan under autograd, and keeps that graph for the backward one. A *ticket*, a tensor that
holds a number, names the graph and keeps it alive.
"""

import itertools
import weakref
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.api.lazy import LazyStats
from odeadjoint.api.prepare import plans_by_key
from odeadjoint.api.solution import Solution
from odeadjoint.core import torch_private as private
from odeadjoint.core.isolation import isolated
from odeadjoint.solvers.tape import Counters

TENSOR = ...  # marks the place of a tensor in the outline of a call's arguments
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a plan may wait for the device, and launches graphs of its own


class _Pending(NamedTuple):
    """A solve that may yet be differentiated."""

    ys: list[Tensor]
    inputs: list[Tensor]


_pending: dict[int, _Pending] = {}
_ticket_numbers = itertools.count()


def filled(outline: Any, tensors: Sequence[Tensor]) -> Any:
    """The arguments `(y0, t, args)` that have this outline and these tensors."""
    (leaves, structure), given = private.tree_flatten(outline), iter(tensors)
    return private.tree_unflatten([next(given) if x is TENSOR else x for x in leaves], structure)


@torch.library.custom_op("odeadjoint::solve", mutates_args=(), tags=_TAGS)
def solve(
    tensors: list[Tensor],
    tracked: list[bool],
    key: str,
    call: int,
    states: int,
    times: int,
    per_sample: bool,
    autocast: torch.dtype | None,
) -> list[Tensor]:
    """Call the plan `key`. Returns each tensor of `ys`, then the counts of `_counts`, and then a ticket.

    Args:
        tensors: Those among the arguments, of which the first `states` are `y0`, and then those that `f` uses.
        tracked: Which of `tensors` need a gradient.
        call: The number of the arguments' outline.
        times: The length of `t`.
    """
    plan = plans_by_key[key]
    used, count = plan._used_tensors, len(tensors) - len(plan._used_tensors)
    precision = torch.autocast(tensors[0].device.type, autocast) if autocast else nullcontext()
    with private.autograd_restored(), torch.set_grad_enabled(any(tracked)), precision:
        _require_unchanged(tensors[count:], used)
        # Compiled code may reuse the memory of an operator's inputs and outputs, so the solve has its own.
        given = [_copy(x).requires_grad_(flag) for x, flag in zip(tensors[:count], tracked, strict=False)]
        y0, t, args = filled(plan._outlines[call], given)
        solution = plan(y0, t, *args)
        ys, inputs = private.tree_flatten(solution.ys)[0], list(itertools.compress([*given, *used], tracked))
        if any(tracked):
            _require_known(solution._parameters, [*given, *used])
    return [*map(_copy, ys), _counts(solution, ys[0].device), _ticket(_Pending(ys, inputs))]


@solve.register_fake
def _(
    tensors: list[Tensor], tracked: Any, key: str, call: int, states: int, times: int, per_sample: bool, autocast: Any
) -> list[Tensor]:
    counts = tensors[0].new_empty(4, tensors[0].shape[0] if per_sample else 1, dtype=torch.int64)
    return [
        *(x.new_empty(times, *x.shape) for x in tensors[:states]),
        counts,
        torch.empty(1, dtype=torch.int64, device="cpu"),
    ]


@torch.library.custom_op("odeadjoint::solve_backward", mutates_args=(), tags=_TAGS)
def solve_backward(ticket: Tensor, cotangents: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    """The gradients of the tracked `inputs`, of which only the shapes are read."""
    number, retain = int(ticket), private.backward_retains_graph()
    if (pending := _pending.get(number) if retain else _pending.pop(number, None)) is None:
        raise RuntimeError("what this solve stored has been freed. Pass retain_graph=True to the first backward call.")
    seeds = [(y, v) for y, v in zip(pending.ys, cotangents, strict=True) if y.requires_grad]
    with private.autograd_restored(), isolated(pending.inputs):
        gradients = private.vector_jacobian(seeds, pending.inputs, retain)
    return [x.new_zeros(x.shape) if g is None else _copy(g.to_dense()) for x, g in zip(inputs, gradients, strict=True)]


@solve_backward.register_fake
def _(ticket: Tensor, cotangents: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    tensors, ctx.tracked = inputs[:2]
    ctx.save_for_backward(output[-1], *itertools.compress(tensors, ctx.tracked))


def _backward(ctx: Any, cotangents: list[Tensor]) -> tuple[Any, ...]:
    ticket, *inputs = ctx.saved_tensors
    gradients = iter(solve_backward(ticket, list(cotangents[:-2]), inputs))
    return [next(gradients) if flag else None for flag in ctx.tracked], *[None] * 7


solve.register_autograd(_backward, setup_context=_save)


def _require_unchanged(seen: Sequence[Tensor], used: Sequence[Tensor]) -> None:
    """A graph puts off its writes until its end, but the plan reads the tensors of `f` where they are."""
    for x, own in zip(seen, used, strict=True):
        if private.storage_id(x) != private.storage_id(own) and not torch.equal(x, own):
            raise RuntimeError(
                "the compiled function writes to a tensor that f uses, and the plan cannot see that write under "
                "fullgraph=True. Pass the tensor through args."
            )


def _require_known(parameters: Sequence[Tensor], known: Sequence[Tensor]) -> None:
    if not {*map(private.storage_id, parameters)} <= {*map(private.storage_id, known)}:
        raise RuntimeError(
            "f used a tensor that it did not use on the plan's example, so its gradient would be lost under "
            "fullgraph=True. Pass the tensor through args."
        )


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def _counts(solution: Solution, device: torch.device) -> Tensor:
    """The status, steps, rejected steps and evaluations, of shape (4, rows), without waiting for the device."""
    if isinstance(stats := solution.stats, LazyStats):
        most = Counters(*stats._summary[: len(Counters._fields)])
        entries = [*stats._rows[:3], stats._forward[0] + stats._forward[1] * most.attempts + most.evaluations]
    else:
        entries = [solution.status, stats.steps, stats.rejected, stats.f_evals]
    rows = [x.long() if isinstance(x, Tensor) else torch.full((1,), int(x), device=device) for x in entries]
    return torch.stack(torch.broadcast_tensors(*rows))


def _ticket(pending: _Pending) -> Tensor:
    ticket = torch.tensor([number := next(_ticket_numbers)], device="cpu")
    if pending.inputs:
        _pending[number] = pending
        weakref.finalize(ticket.untyped_storage(), _pending.pop, number, None)
    return ticket
