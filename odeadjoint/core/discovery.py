"""Discovery of the tensors that a call of `f` uses, from its operators and its autograd graph."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core import effects
from odeadjoint.core.switches import operators
from odeadjoint.core.switches.sites import Site, is_validating, user_site
from odeadjoint.core.torch_private import (
    DispatchMode,
    Operator,
    base_of,
    is_view,
    named_arguments,
    node_number,
    operator_name,
    running_node,
    saved_tensor_hooks,
    tangents_are_on,
)

Edge = tuple[Any, int]  # an autograd node and which of its inputs a gradient goes to

_COPYING = ("_to_copy", "_unsafe_view", "cat", "clone", "copy_", "fill_", "repeat", "stack")
_HALVES = (torch.bfloat16, torch.float16)


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors in nested lists and tuples."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found


class Origin(NamedTuple):
    """Where an operator that switches, or that hands a value to Python, was called."""

    site: Site
    counts: bool  # False where `f` hides it from autograd, in a custom Function or under `no_grad`


class OperatorCall(NamedTuple):
    """One recorded call of an operator. `operands` and `results` are the tensors in its arguments and result."""

    operator: Operator
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    operands: list[Tensor]
    results: list[Tensor]
    origin: Origin | None = None


class Watcher(DispatchMode):
    """Dispatch mode that records operator calls, and tells the tensors made under it from those that predate it."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[OperatorCall] = []
        self.made: dict[int, Tensor] = {}
        self.read: dict[int, Tensor] = {}
        self.draws = effects.Draws()
        self.packs_activations = False  # as `checkpoint` does, which runs the user's code again to unpack them
        self._outer_hooks = saved_tensor_hooks()
        self.statistics: list[Tensor] = []  # running statistics that a BatchNorm updated
        self.normalized_batches: set[int] = set()  # the batch sizes over which a BatchNorm averaged
        self.has_kinks = False
        self.may_switch = False  # whether `find_switches` has any call to look at
        self._had_tangents = tangents_are_on()
        self._had_grad: bool | None = None  # at the first operator, since the solver may set it after entering

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if effects.may_have_effects(func):
            with effects.drawing:
                self._note_effects(func, named_arguments(func, args, kwargs))
                result = func(*args, **kwargs)
        else:
            result = func(*args, **kwargs)
        self.packs_activations |= saved_tensor_hooks() != self._outer_hooks
        operands, results = tensors_in((*args, *kwargs.values()) if kwargs else args), tensors_in((result,))
        for tensor in operands:
            self.read[id(tensor)] = tensor
        for tensor in results:
            if id(tensor) not in self.read:
                self.made[id(tensor)] = tensor
        if self._had_grad is None:
            self._had_grad = torch.is_grad_enabled()
        call = OperatorCall(func, args, kwargs, result, operands, results)
        name = operators.notable_name(func)
        self.note(self._with_origin(name, call) if name else call)
        return result

    def note(self, call: OperatorCall) -> None:
        self.calls.append(call)

    def _with_origin(self, name: str, call: OperatorCall) -> OperatorCall:
        self.has_kinks |= name in operators.KINKS
        switches = operators.is_switching(name, call.args, call.kwargs, call.results)
        is_read = operators.reaches_python(name, call.operands) and not is_validating()
        is_level = self.has_kinks and operators.tests_equality(name, call.results)
        if not (switches or is_read or is_level or name in operators.HELD_KINKS) or (site := user_site()) is None:
            return call
        self.may_switch |= switches or is_level or (is_read and "int" in site.code.co_names)
        return call._replace(origin=Origin(site, not self._is_hidden_from_autograd()))

    def _is_hidden_from_autograd(self) -> bool:
        if running_node() is not None or torch.is_inference_mode_enabled():
            return False  # these turn autograd off without `f` asking for it
        return bool(self._had_grad and not torch.is_grad_enabled()) or (self._had_tangents and not tangents_are_on())

    def _note_effects(self, operator: Operator, arguments: dict[str, Any]) -> None:
        if effects.is_random(operator, arguments):
            self.draws.note(operator, arguments)
        elif effects.uses_batch_statistics(operator, arguments):
            self.statistics += effects.updated_statistics(operator, arguments)
            self.normalized_batches.add(len(arguments["input"]))

    def captured(self) -> list[Tensor]:
        """Return the tensors that were read under this mode but made before it."""
        return [tensor for key, tensor in self.read.items() if key not in self.made]

    def dtypes_of_copies(self, source: Tensor | None) -> set[torch.dtype]:
        """Return the dtypes to which the values of `source` were cast, directly or after broadcasting over a batch."""
        copies = {id(source)}
        dtypes: set[torch.dtype] = set()
        for call in self.calls:
            name = operator_name(call.operator)
            spreads = name in _COPYING or (name == "mul" and len(call.operands) == 2)
            if (spreads or call.operator.is_view) and any(id(x) in copies for x in call.operands):
                copies.update(map(id, call.results))
                dtypes.update(x.dtype for x in call.results)
        return dtypes

    def half_precision_between(self, sources: Sequence[Tensor], result: Tensor) -> torch.dtype | None:
        """Return the coarsest 16-bit dtype on the paths from `sources` to `result`, or None if a path has none."""
        if not any(x.dtype in _HALVES for x in self.made.values()):
            return None
        # For each base tensor, the dtype to which each path to it was rounded. None stands for full precision.
        paths: dict[int, set[torch.dtype | None]] = {id(base_of(x)): {None} for x in sources}
        for call in self.calls:
            arriving = {path for x in call.operands for path in paths.get(id(base_of(x)), ())}
            for x in call.results:
                if arriving and (x.is_floating_point() or x.is_complex()):
                    leaving = {path or x.dtype for path in arriving} if x.dtype in _HALVES else arriving
                    paths.setdefault(id(base_of(x)), set()).update(leaving)
        found = paths.get(id(base_of(result)), {None})
        return None if None in found else next(x for x in _HALVES if x in found)

    def made_bytes(self) -> int:
        """Return an upper bound on the bytes of the recorded calls' activations."""
        return sum(x.numel() * x.element_size() for x in self.made.values() if not is_view(x))


def needs_tracking(error: RuntimeError) -> bool:
    """Return whether `error` is what `autograd.grad` raises for a tensor that does not require grad."""
    return "not require grad" in str(error)


def walk_graph(results: Sequence[Tensor], inside: range, known: set[Edge]) -> tuple[set[Any], list[Edge]]:
    """Return the autograd nodes behind `results` numbered in `inside`, and their outgoing edges not in `known`."""
    nodes, exits = set(), dict[Edge, None]()
    pending = [(x.grad_fn, x.output_nr) for x in results]
    while pending:
        edge = pending.pop()
        node = edge[0]
        if node is None or node in nodes or edge in known:
            continue
        if node_number(node) in inside or node.name() == "torch::autograd::NotImplemented":  # which has no number
            nodes.add(node)
            pending += node.next_functions
        else:
            exits[edge] = None
    return nodes, list(exits)


def owner(edge: Edge, candidates: Sequence[Tensor]) -> Tensor | None:
    """Return the leaf or candidate whose gradient goes to `edge`, or None."""
    node, index = edge
    if node.name() == "torch::autograd::AccumulateGrad":
        return node.variable
    return next((x for x in candidates if x.grad_fn is node and x.output_nr == index), None)
