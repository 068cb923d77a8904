"""Functions as graphs that take every tensor as an input, as the bodies of an exported loop must."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from odeadjoint.core import torch_private as private

Tree = TypeVar("Tree")


class Graph(NamedTuple):
    """A traced function, which `module` computes from its arguments followed by the tensors that it `captured`."""

    module: Any
    captured: list[Tensor]


def trace(function: Callable[..., Any], arguments: Sequence[Tensor], known: Sequence[Tensor]) -> Graph:
    """Trace `function(*arguments)`. It may use the dynamic sizes of those, and of the `known` tensors."""
    count, known = len(arguments), list({id(x): x for x in known}.values())
    module = private.aten_graph(lambda *inputs: function(*inputs[:count]), [*arguments, *known])
    module.graph.eliminate_dead_code()
    inputs = dict(zip(module.graph.find_nodes(op="placeholder")[count:], known, strict=True)) | _lift_constants(module)
    for node in [node for node in inputs if not node.users]:
        module.graph.erase_node(node)
        del inputs[node]
    module.recompile()
    return Graph(module, list(inputs.values()))


def _lift_constants(module: Any) -> dict[Any, Tensor]:
    """Turn the tensors that a graph holds into further inputs. Returns the tensor of each new node."""
    graph, lifted = module.graph, dict[str, Any]()
    for node in graph.find_nodes(op="get_attr"):
        if isinstance(getattr(module, node.target), Tensor):
            if node.target not in lifted:
                with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
                    lifted[node.target] = graph.placeholder(f"captured_{len(lifted)}")
            node.replace_all_uses_with(lifted[node.target])
            graph.erase_node(node)
    return {node: getattr(module, name) for name, node in lifted.items()}


def while_loop(
    condition: Callable[[Tree], Tensor], body: Callable[[Tree], Tree], start: Tree, known: Sequence[Tensor]
) -> Tree:
    """Repeat `body` while `condition` holds, as one operator. Only `body` may use tensors besides its argument."""
    leaves, structure = private.tree_flatten(start)

    def rebuilt(tensors: Sequence[Tensor]) -> Tree:
        given = iter(tensors)
        return private.tree_unflatten([next(given) if isinstance(x, Tensor) else x for x in leaves], structure)

    graph = trace(lambda *tensors: _copies(body(rebuilt(tensors))), carried := _copies(start), known)
    others = _unaliased([x.detach() for x in graph.captured])
    return rebuilt(private.while_loop_operator(lambda *xs: condition(rebuilt(xs)), graph.module, carried, others))


def _copies(tree: Any) -> tuple[Tensor, ...]:
    """The tensors of `tree`. What a loop carries must not share memory, or change its strides."""
    tensors = [x for x in private.tree_flatten(tree)[0] if isinstance(x, Tensor)]
    return tuple(x.clone(memory_format=torch.contiguous_format) for x in tensors)


def _unaliased(tensors: list[Tensor]) -> list[Tensor]:
    """The inputs of a loop must not share memory either. Most are weights, which need no copy."""
    storages = [private.storage_id(x) for x in tensors]
    return [x.clone() if storages.count(key) > 1 else x for x, key in zip(tensors, storages, strict=True)]
