"""The parameters of `f`: the tensors that it uses, that require grad, and that it did not make itself."""

from typing import Any

from torch import Tensor

from odeadjoint.core.backward_guard import BackwardGuard
from odeadjoint.core.discovery import Edge, Watcher, owner
from odeadjoint.core.errors import FieldChanged
from odeadjoint.core.history_check import HistoryCheck
from odeadjoint.core.torch_private import base_of


class ParameterSearch:
    """Collects parameters from the edges by which the autograd graph of a call leaves that call."""

    def __init__(self, guard: BackwardGuard) -> None:
        self._guard, self.history = guard, HistoryCheck()
        self.must_watch = False  # whether `f` makes leaves of its own, which look like parameters in an unwatched call
        self.reset([])

    def reset(self, tensors: list[Tensor]) -> None:
        self.tensors, self.edges = tensors, set[Edge]()

    @property
    def has_computed(self) -> bool:
        """Whether a parameter has an autograd history of its own."""
        return not all(x.is_leaf for x in self.tensors)

    def adopt(self, edges: list[Edge], watcher: Watcher, is_closed: bool) -> None:
        """Add the tensors that own `edges`. Once the forward pass `is_closed`, a new one is an error."""
        self.must_watch, candidates = False, watcher.captured()
        for edge in edges:
            if (tensor := owner(edge, candidates)) is None:
                raise ValueError(
                    f"f uses the result of {edge[0].name()} in a way that no PyTorch operator shows, so it cannot "
                    'get its gradient. Use adjoint="direct".'
                )
            if id(tensor) in watcher.made:
                self.must_watch = True
                continue
            if not any(tensor is x for x in self.tensors):
                self._add(tensor, is_closed)
            self.edges.add(edge)

    def _add(self, tensor: Tensor, is_closed: bool) -> None:
        if is_closed:
            raise FieldChanged(
                f"after the solve, f used {self._guard.name_of(tensor)}, which it did not use during it, "
                "so that gradient would be lost. If the steps passed over its branch, declare the times at which "
                f"that begins and ends. Otherwise: {self._guard.remedy}"
            )
        self.history.review(tensor)
        self.tensors.append(tensor)

    def frees_buffers(self, edges: list[Edge], nodes: set[Any], watcher: Watcher, needs_derivative: bool) -> bool:
        """Return whether `f` computes in tensors that an earlier call wrote to. Their history is removed."""
        candidates = watcher.captured()
        if all(owner(edge, candidates) is not None for edge in edges):
            return False
        buffers = [x for x in candidates if base_of(x).grad_fn in nodes and self._guard.outlives_calls(x)]
        for x in buffers:
            base_of(x).detach_()
        if buffers and (needs_derivative or any(owner(edge, candidates) is not None for edge in edges)):
            raise ValueError(
                f"f computes in {self._guard.name_of(buffers[0])}, which each call overwrites, so it cannot be "
                "differentiated. Make a new tensor in each call, as with torch.empty_like(y) or torch.stack."
            )
        return bool(buffers)
