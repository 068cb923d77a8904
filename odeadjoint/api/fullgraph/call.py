"""A call of a plan, as Dynamo traces it. Functions marked as constant run for real, once for each trace."""

from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.fullgraph import operators
from odeadjoint.api.fullgraph.used_tensors import used_tensors
from odeadjoint.api.prepare import PreparedSolve, plans_by_key
from odeadjoint.api.solution import Solution, Stats
from odeadjoint.core import torch_private as private

F = TypeVar("F")
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)


def _constant(function: F) -> F:
    return torch.compiler.assume_constant_result(function)


@_constant
def needs_operator() -> bool:
    """Whether the graph must not break. Elsewhere it does, so that a plan keeps all of its features."""
    return private.is_tracing_one_graph() and not torch.compiler.is_exporting()


def call_as_operator(plan: PreparedSolve, y0: Any, t: Any, args: tuple[Any, ...]) -> Solution:
    """The result's status and counts are tensors."""
    t = torch.as_tensor(t) if isinstance(t, np.ndarray) else t
    leaves, structure = private.tree_flatten((y0, t, args))
    if cause := _why_no_operator(plan._options, leaves):
        private.break_graph(f"This plan cannot run under fullgraph=True, because {cause}.")
    if not _is_prepared(plan._key):
        _prepare(plan._key, private.tree_unflatten(_without_tensors(leaves), structure), *_tensors(leaves))
    call = _register(plan._key, private.tree_unflatten(_without_tensors(leaves), structure))
    states, nesting = private.tree_flatten(y0)
    ts, device = _output_times(t, states), states[0].device.type
    given, used, per_sample = _tensors(leaves), plan._used_tensors, bool(plan._options.get("per_sample"))
    tracked = [torch.is_grad_enabled() and x.requires_grad for x in [*given, *used]]
    autocast = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    *ys, counts, _ = operators.solve(
        [*given, *used], tracked, plan._key, call, len(states), ts.shape[0], per_sample, autocast
    )
    status, steps, rejected, evaluations = (counts if per_sample else counts[:, 0]).unbind()
    stats = Stats(steps, rejected, evaluations.amax(), 0, "operator", "the plan runs inside a graph of torch.compile")  # type: ignore[arg-type]
    return Solution(ts, private.tree_unflatten(ys, nesting), status == 0, status, stats, None, ())


def _why_no_operator(options: dict[str, Any], leaves: list[Any]) -> str:
    if options.get("event") is not None:
        return "it has an event"
    if options.get("dense"):
        return "a dense solution is a Python function. Pass the times that you need as t"
    if not all(isinstance(x, (Tensor, *_PLAIN)) for x in leaves):
        return "its arguments hold an object that is not a tensor, a number or a string. Let f close over it"
    return ""


def _tensors(leaves: list[Any]) -> list[Tensor]:
    return [x for x in leaves if isinstance(x, Tensor)]


def _without_tensors(leaves: list[Any]) -> list[Any]:
    return [operators.TENSOR if isinstance(x, Tensor) else private.specialized(x) for x in leaves]


def _output_times(t: Any, states: list[Tensor]) -> Tensor:
    if isinstance(t, Tensor):
        return t
    is_double = any(x.dtype in (torch.float64, torch.complex128) for x in states)
    dtype, device = torch.float64 if is_double else torch.float32, states[0].device
    if _tensors(list(t)):
        return torch.stack([torch.as_tensor(x).detach().to(device, dtype) for x in t])
    return torch.tensor(t, dtype=dtype, device=device)


@_constant
def _is_prepared(key: str) -> bool:
    """A copy of a plan is not, until it is called."""
    return plans_by_key[key]._watch is not None


@_constant
def _prepare(key: str, outline: Any, *tensors: Tensor) -> bool:
    plans_by_key[key]._prepare(*operators.filled(outline, tensors))
    return True


@_constant
def _register(key: str, outline: Any) -> int:
    """Keep the arguments of a call that are not tensors, and return their number."""
    plan = plans_by_key[key]
    if not plan._outlines:
        assert plan._watch is not None
        plan._used_tensors = used_tensors(plan._watch)
    plan._outlines.append(outline)
    return len(plan._outlines) - 1
