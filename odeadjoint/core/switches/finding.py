"""Finding the switches in one recorded call of `f`, from the flow of values between its operators."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core import effects
from odeadjoint.core import torch_private as private
from odeadjoint.core.discovery import OperatorCall, Watcher, tensors_in
from odeadjoint.core.switches import operators
from odeadjoint.core.switches.continuity import Node, Ref, continuous_surfaces, surface_of
from odeadjoint.core.switches.sites import Site

_FILLS = {"zeros": 0, "zero": 0, "ones": 1, "full": None, "fill": None, "scalar_tensor": None}
# What the solver may do to a result of `f`, after it has detached it.
_PACKING = operators.names(
    "detach clone cat stack view _unsafe_view reshape flatten contiguous _to_copy to view_as_real _conj resolve_conj"
)


class Switch(NamedTuple):
    """A call of an operator at which `f` may jump."""

    site: Site
    operator: str
    size: int  # the elements of its result
    needs_term: bool  # whether its operand depends on the state or on a tensor that requires grad


class Findings(NamedTuple):
    switches: tuple[Switch, ...]  # in the order of their calls
    continuous: frozenset[Site]  # the other sites of switching operators, which need no holding
    has_kinks: bool


def find_switches(watcher: Watcher, time: Tensor, state: Sequence[Tensor], results: Sequence[Tensor]) -> Findings:
    """Find where `f` may jump. Its t and y derive from `time` and `state`, and `results` derive from its result."""
    if not watcher.may_switch:
        return Findings((), frozenset(), watcher.has_kinks)
    is_transformed = private.transform_is_active()
    with private.function_modes_suspended(), private.dispatch_modes_suspended(), private.transforms_suspended():
        flow = _Flow(time, state, is_transformed)
        for call in watcher.calls:
            flow.add(call)
        outputs = [flow.ref(private.innermost(x)) for x in results]
        counted = flow.counted(outputs)
        candidates = [(switch, surface_of(flow.nodes[ref.number])) for switch, ref in flow.candidates if ref in counted]
        proven = flow.continuous(outputs, frozenset(surface for _, surface in candidates if surface))
    held = _held_sites(candidates, proven)
    switches = tuple(switch for switch, _ in candidates if switch.site in held)
    jumps = [ref for x, ref in flow.candidates if x.site in held and x.operator not in operators.DERIVATIVES]
    switches += flow.kinks_behind(jumps + [x for x in flow.equalities if x in counted])
    return Findings(switches, frozenset(flow.sites - {x.site for x in switches}), watcher.has_kinks or bool(proven))


def _held_sites(candidates: list[tuple[Switch, Any]], proven: frozenset[Any]) -> set[Site]:
    """The sites that jump. A site is held in all its calls, and switches that cancel each other are held together."""
    held = {switch.site for switch, surface in candidates if surface not in proven}
    spoilt = proven & {surface for switch, surface in candidates if switch.site in held}
    return _held_sites(candidates, proven - spoilt) if spoilt else held


class _Flow:
    """The recorded calls as a graph without writes, in which equal computations are one node."""

    def __init__(self, time: Tensor, state: Sequence[Tensor], is_transformed: bool) -> None:
        self.nodes: list[Node] = []
        self.candidates: list[tuple[Switch, Ref]] = []
        self.equalities: list[Ref] = []
        self.sites: set[Site] = set()
        self._kinks: dict[Ref, list[Switch]] = {}
        self._is_transformed = is_transformed  # and so any tensor may be differentiated, without requiring grad
        self._seen_by_python: list[Ref] = []
        self._reads_moving_number = False
        self._refs: dict[Node, Ref] = {}
        self._contents: dict[int, list[Ref]] = {}  # for each storage, its first value and all that was written to it
        self._latest: dict[int, tuple[Ref, int]] = {}  # for each tensor, its node and how many contents that covers
        for x in (time, *state):
            source = Node("input", (len(self.nodes),), (), (), x.dtype, True, True, x is not time)
            self._bind(private.innermost(x), self._intern(source))

    def ref(self, x: Tensor) -> Ref:
        """The node for the present value of `x`."""
        contents = self._contents.get(private.storage_id(x), [])
        ref, covered = self._latest.get(id(x), (None, 0))
        if ref is not None and covered == len(contents):
            return ref
        node = self._node("memory", (len(self.nodes),), (), [*([ref] if ref else []), *contents[covered:]], x.dtype)
        if ref is None and (x.requires_grad or (self._is_transformed and x.is_floating_point())):
            node = node._replace(needs_term=True)
        return self._bind(x, self._intern(node))

    def add(self, call: OperatorCall) -> None:
        name, args, kwargs, inputs = self._described(call)
        written = _written(call)
        outputs = call.results + [x for x in written if not any(x is y for y in call.results)]
        switches = call.origin is not None and operators.is_switching(name, call.args, call.kwargs, call.results)
        for index, x in enumerate(outputs):
            node = self._node(name, args, (*kwargs, ("result", index)) if index else kwargs, inputs, x.dtype)
            if switches and node.moves:
                node = node._replace(moves=self._any_moves(operators.passed_on(name, args)))
            self._bind(x, self._intern(node), any(x is y for y in written))
        if call.origin and switches:
            result = call.results[-1]
            self._note_switch(call, name, operators.deciding(name, args), self.ref(result), result.numel())
        elif call.origin and name in operators.HELD_KINKS:
            self._note_kink(call, name, inputs)
        elif call.origin and operators.tests_equality(name, call.results):
            self.equalities += [self.ref(call.results[0])] * call.origin.counts
        elif call.origin:
            self._note_read(call, name, inputs)

    def kinks_behind(self, jumps: list[Ref]) -> tuple[Switch, ...]:
        """Those that shape the operands of `jumps`. Unless they are held too, a margin has corners and plateaus."""
        operands = [x for ref in jumps for x in self.nodes[ref.number].inputs]
        behind = self._behind(operands, lambda node: node.name in operators.ENTRYWISE)
        return tuple(switch for ref, switches in self._kinks.items() if ref in behind for switch in switches)

    def counted(self, outputs: list[Ref]) -> set[Ref]:
        """The nodes that reach `outputs` or Python, other than as the detached part of a straight-through estimator."""
        returned = self._behind(outputs, lambda node: node.name in _PACKING)
        return self._behind([*returned, *self._seen_by_python], lambda node: not (node.name == "detach" and node.moves))

    def continuous(self, outputs: list[Ref], surfaces: frozenset[Any]) -> frozenset[Any]:
        """Those of `surfaces` across which `f` is continuous."""
        if not surfaces or self._python_may_differ():
            return frozenset()
        ends = frozenset(outputs + self._seen_by_python)
        return continuous_surfaces(tuple(self.nodes), frozenset(self._behind(ends, lambda _: True)), ends, surfaces)

    def _python_may_differ(self) -> bool:
        """Whether Python saw a switch or a varying number, so that later calls may have other literals or uses."""
        seen = self._behind(self._seen_by_python, lambda _: True)
        return self._reads_moving_number or any(ref in seen for _, ref in self.candidates)

    def _described(self, call: OperatorCall) -> tuple[str, tuple[Any, ...], tuple[Any, ...], list[Ref]]:
        """The name, arguments, keyword arguments and inputs of the nodes for a call."""
        name = operators.plain_name(call.operator)
        if (value := _fill_value(name, call)) is not None:
            return "full", (value, self._frozen(call.results[0].shape)), (), []
        if name.endswith("_like") or name.startswith("new_") or not call.operands:
            return name, (len(self.nodes),), (), []
        args, inputs = self._frozen(call.args), [self.ref(x) for x in call.operands]
        kwargs = self._frozen([x for x in call.kwargs.items() if x[0] != "out"])
        if effects.may_have_effects(call.operator):
            kwargs += (("draw", len(self.nodes)),)
        if name == "index_put" and _fills_mask(*call.args):
            return "where", (args[1][0], args[2], args[0]), (), inputs
        if name == "masked_fill":
            return "where", (args[1], args[2], args[0]), (), inputs
        if name == "detach" and (saved := self.nodes[inputs[0].number]).name == "detach":
            return "alias", saved.args, (), list(saved.inputs)  # autograd saved a result, and has now unpacked it
        return name, args, kwargs, inputs

    def _note_switch(self, call: OperatorCall, name: str, operands: Sequence[Any], result: Ref, size: int) -> None:
        assert call.origin
        self.sites.add(call.origin.site)
        nodes = [self.nodes[x.number] for x in operands if isinstance(x, Ref)]
        if call.origin.counts and any(x.moves and x.dtype.is_floating_point for x in nodes):
            self.candidates.append((Switch(call.origin.site, name, size, any(x.needs_term for x in nodes)), result))

    def _note_kink(self, call: OperatorCall, name: str, inputs: list[Ref]) -> None:
        assert call.origin
        nodes, result = [self.nodes[x.number] for x in inputs], call.results[0]
        if call.origin.counts and any(x.moves for x in nodes):
            switch = Switch(call.origin.site, name, result.numel(), any(x.needs_term for x in nodes))
            self._kinks.setdefault(self.ref(result), []).append(switch)

    def _note_read(self, call: OperatorCall, name: str, inputs: list[Ref]) -> None:
        assert call.origin
        self._seen_by_python += inputs[1:] if name == "index" else inputs
        node = self.nodes[inputs[0].number]
        if name in operators.SCALAR_READS and node.dtype.is_floating_point:
            self._reads_moving_number |= node.varies
            if "int" in call.origin.site.code.co_names:
                self._note_switch(call, "int", inputs, inputs[0], 1)

    def _node(self, name: str, args: Any, kwargs: Any, inputs: list[Ref], dtype: torch.dtype) -> Node:
        varies = moves = needs_term = False
        for ref in inputs:
            x = self.nodes[ref.number]
            varies, moves, needs_term = varies or x.varies, moves or x.moves, needs_term or x.needs_term
        moves = moves and (dtype.is_floating_point or dtype.is_complex)
        return Node(name, args, kwargs, tuple(inputs), dtype, varies, moves, needs_term)

    def _intern(self, node: Node) -> Ref:
        ref = self._refs.setdefault(node, Ref(len(self.nodes)))
        if ref.number == len(self.nodes):
            self.nodes.append(node)
        return ref

    def _bind(self, x: Tensor, ref: Ref, is_write: bool = False) -> Ref:
        contents = self._contents.setdefault(private.storage_id(x), [])
        if is_write or not contents:
            contents.append(ref)
        self._latest[id(x)] = ref, len(contents)
        return ref

    def _frozen(self, x: Any) -> Any:
        if isinstance(x, (list, tuple)):
            return tuple([self._frozen(item) for item in x])
        return self.ref(x) if isinstance(x, Tensor) else x if isinstance(x, (int, float, str, type(None))) else repr(x)

    def _any_moves(self, args: Sequence[Any]) -> bool:
        return any(isinstance(x, Ref) and self.nodes[x.number].moves for x in args)

    def _behind(self, ends: Iterable[Ref], passes: Callable[[Node], bool]) -> set[Ref]:
        """`ends`, and the nodes that reach them through nodes that `passes` accepts."""
        found, pending = set(), list(ends)
        while pending:
            if (ref := pending.pop()) not in found:
                found.add(ref)
                pending += self.nodes[ref.number].inputs if passes(self.nodes[ref.number]) else ()
        return found


def _written(call: OperatorCall) -> list[Tensor]:
    if not private.writes_in_place(call.operator):
        return []
    arguments = private.named_arguments(*call[:3])
    return tensors_in(arguments[name] for name in private.written_arguments(call.operator))


def _fill_value(name: str, call: OperatorCall) -> Any:
    """The Python number with which a call fills its result, or None."""
    if name == "lift_fresh":
        x = call.results[0]
        return x.item() if x.numel() == 1 and type(x) is Tensor and not private.version(x) else None
    kind = name.removeprefix("new_").removesuffix("_like")
    if kind not in _FILLS or (_FILLS[kind] is None and isinstance(call.args[-1], Tensor)):
        return None
    value: Any = call.args[-1] if _FILLS[kind] is None else _FILLS[kind]
    return value if isinstance(value, complex) or call.results[0].is_floating_point() else int(value)


def _fills_mask(x: Tensor, indices: Sequence[Tensor | None], value: Tensor, accumulate: bool = False) -> bool:
    """Whether these arguments of `index_put` are those of `x[mask] = number`."""
    mask = indices[0]
    return mask is not None and (mask.dtype, mask.shape, value.dim(), accumulate) == (torch.bool, x.shape, 0, False)
