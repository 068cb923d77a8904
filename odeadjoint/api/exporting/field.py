"""The user's `f` during an export: checked, traced once, and then run from that trace."""

import torch
from torch import Tensor

from odeadjoint.api.exporting import graphs, refusals
from odeadjoint.api.request import Request
from odeadjoint.api.signature import blame_signature
from odeadjoint.core import torch_private as private
from odeadjoint.core.discovery import Watcher, needs_tracking
from odeadjoint.core.flat_function import FlatFunction
from odeadjoint.core.layout import Layout
from odeadjoint.core.switches.finding import find_switches
from odeadjoint.core.switches.watch import NO_SWITCHES


class ExportedField:
    """`f` from (rows, 1) times and a (rows, width) state to a slope, with no autograd history.

    Attributes:
        used: The tensors that `f` reads, besides its time and state.
        calls: How often this object has been called.
    """

    def __init__(self, request: Request, layout: Layout, y0: Tensor) -> None:
        self.function = FlatFunction(request.f, request.args, layout, request.adapt, NO_SWITCHES)
        self.calls, self._calls_autograd = 0, False
        try:
            with private.recording_suspended():
                t, leaves = y0.new_zeros(layout.rows, 1), [x.clone() for x in layout.leaves_of(y0)]
                known = self._probe(t, leaves, finds_switches=request.switches and not request.forward.is_fixed)
            self._graph, self.used = graphs.trace(self._slopes, [t, *leaves], known)
        except Exception as error:
            refusals.explain(error)
            if isinstance(error, TypeError):
                blame_signature(request.f, request.args, error)
            raise
        self._detached = [x.detach() for x in self.used]

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        self.calls += 1
        layout = self.function.layout
        return layout.flatten(self._graph(t, *layout.leaves_of(y), *self._detached))

    def _slopes(self, t: Tensor, *leaves: Tensor) -> list[Tensor]:
        if not self._calls_autograd:
            return self.function.on_leaves(t, list(leaves))
        with torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            return [x.detach() for x in self.function.on_leaves(t, [x.detach().requires_grad_() for x in leaves])]

    def _probe(self, t: Tensor, leaves: list[Tensor], finds_switches: bool) -> list[Tensor]:
        """Watch one call, and refuse it if need be. Returns the tensors that it captured."""
        try:
            with Watcher() as watcher:
                slopes = self._slopes(t, *leaves)
        except RuntimeError as error:
            if self._calls_autograd or not needs_tracking(error):
                raise
            self._calls_autograd = True
            return self._probe(t, leaves, finds_switches)
        refusals.check_field(watcher, find_switches(watcher, t, leaves, slopes) if finds_switches else None)
        self.function.set_inner_dtype(watcher.half_precision_between([t, *leaves], slopes[0]))
        return [x for x in watcher.captured() if private.is_fake(x) and not any(x is y for y in (t, *leaves))]
