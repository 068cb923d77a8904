"""Finding the tensors that a call of `f` uses, and differentiating with respect to them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from odeadjoint.core.torch_private import DispatchMode, Operator, hooks_suspended, is_view, node_number, version

Edge = tuple[Any, int]  # an autograd node and which of its inputs a gradient goes to


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            if isinstance(item, Tensor | list | tuple):
                yield from tensors_in(item)


class Watcher(DispatchMode):
    """Sorts the tensors that operators touch into those made under this mode and those that predate it."""

    def __init__(self) -> None:
        super().__init__()
        self.made: dict[int, Tensor] = {}
        self.read: dict[int, Tensor] = {}
        self.versions: dict[int, int] = {}  # of the tensors that predate it, when first read

    def __torch_dispatch__(
        self, func: Operator, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in tensors_in((args, tuple(kwargs.values())) if kwargs else args):
            if id(tensor) not in self.made and id(tensor) not in self.read:
                self.versions[id(tensor)] = version(tensor)
            self.read[id(tensor)] = tensor
        result = self.execute(func, args, kwargs)
        for tensor in tensors_in(result):
            if id(tensor) not in self.read:
                self.made[id(tensor)] = tensor
        return result

    def execute(self, func: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)

    def captured(self) -> list[Tensor]:
        return [tensor for key, tensor in self.read.items() if key not in self.made]

    def made_bytes(self) -> int:
        """An upper bound on the activations of what was watched."""
        return sum(x.numel() * x.element_size() for x in self.made.values() if not is_view(x))


def outside_edges(result: Tensor, inside: range, known: set[Edge]) -> list[Edge]:
    """The edges, other than `known`, by which the graph of `result` leaves the nodes numbered `inside`."""
    found: list[Edge] = []
    seen = set()
    pending = [(result.grad_fn, result.output_nr)]
    while pending:
        edge = pending.pop()
        node = edge[0]
        if node is None or node in seen or edge in known:
            continue
        if node_number(node) in inside:
            seen.add(node)
            pending.extend(node.next_functions)
        elif edge not in found:
            found.append(edge)
    return found


def owner(edge: Edge, candidates: Sequence[Tensor]) -> Tensor | None:
    """The tensor whose gradient goes to `edge`."""
    node, index = edge
    if node.name() == "torch::autograd::AccumulateGrad":
        return node.variable
    return next((x for x in candidates if x.grad_fn is node and x.output_nr == index), None)


@contextmanager
def isolated(parameters: Sequence[Tensor]) -> Iterator[None]:
    """Make `autograd.grad` treat `parameters` as independent leaves that nobody observes.

    The outer backward pass will carry their gradients on, run their hooks and fill retained
    gradients. Doing any of that here as well would count it twice.
    """
    computed = [x for x in parameters if x.grad_fn is not None]
    retained = [(x, x.grad) for x in computed if x.retains_grad]
    with ExitStack() as stack:
        stack.enter_context(hooks_suspended(parameters))
        for node in {x.grad_fn for x in computed if x.grad_fn is not None}:
            stack.enter_context(node.register_prehook(lambda grads: (None,) * len(grads)))
        try:
            yield
        finally:
            for tensor, grad in retained:
                tensor.grad = grad
