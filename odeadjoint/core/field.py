"""The user's `f`, called on the solver's terms. This is the one place where it is differentiated."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from odeadjoint.core.backward_guard import BackwardGuard, Evaluation
from odeadjoint.core.closure import ClosureSnapshot
from odeadjoint.core.cpu_kernels import OneDnnKernels, onednn_pays
from odeadjoint.core.discovery import Watcher, needs_tracking, walk_graph
from odeadjoint.core.field_views import SecondField, UnderAutograd
from odeadjoint.core.flat_function import Adapter, FlatFunction, Mode, Tracing, autocast_off
from odeadjoint.core.host import unit_of, widened
from odeadjoint.core.inference import CopiesOfInferenceTensors
from odeadjoint.core.interrupts import allow_interrupt
from odeadjoint.core.isolation import isolated
from odeadjoint.core.jacobians import DenseJacobians, Product, transposed
from odeadjoint.core.layout import Layout
from odeadjoint.core.parameters import ParameterSearch
from odeadjoint.core.randomness import Randomness
from odeadjoint.core.switches.watch import NO_SWITCHES, SwitchOptions
from odeadjoint.core.torch_private import (
    hooks_registered,
    is_compiled_node,
    is_custom_node,
    next_node_number,
    vector_jacobian,
)
from odeadjoint.core.vector_field import Mispredicted, Usage

Activations = tuple[list[Tensor], list[Tensor]]  # the inputs and outputs of one call, joined by its autograd graph
W = TypeVar("W", bound=Watcher)

_REFUSES_GRAD = ("numpy()", "out=")  # in the errors of functions that take no tracked tensor


class EagerField:
    """The `VectorField` that runs `f` itself, and collects its parameters from every call until `close`."""

    may_read_time = True  # a later branch may, whatever `reads_time` says

    def __init__(
        self,
        f: Callable[..., Any],
        args: tuple[Any, ...],
        layout: Layout,
        state_requires_grad: bool,
        adapt: Adapter | None = None,
        needs_jacobian: bool = False,
        closure: ClosureSnapshot | None = None,
        switches: SwitchOptions = NO_SWITCHES,
        second: Callable[..., Any] | None = None,
    ) -> None:
        self.function = FlatFunction(f, args, layout, adapt, switches, second)
        self.watch = self.function.watch
        others = other_functions(switches, second)
        self.guard = BackwardGuard(lambda: closure or ClosureSnapshot(f, args, others), self.function.eps)
        self.randomness = Randomness(self.function)
        self.usage = Usage()
        self._search = ParameterSearch(self.guard)
        self.collecting = torch.is_grad_enabled()
        self.retain_activations = False
        self.activation_bytes = 0
        self.probed = False
        self.reads_time = False
        self.first_slope: Tensor | None = None  # at the start, if a call of `f` has shown it. Readings may follow it.
        self.time_dtype = layout.time_dtype  # the coarsest in which `f` holds the time
        self.is_compiled = False
        self.custom_backward = False  # whether hooks or custom Functions have a say in the derivative
        self.state_requires_grad = state_requires_grad and self.collecting
        self.needs_jacobian = needs_jacobian  # and so needs autograd even if nothing needs a gradient
        self._packs_activations = False
        self._jacobians = DenseJacobians()
        self._kernels: Callable[[], Any] = nullcontext
        self._wants_onednn = False
        self._calls_autograd = False
        self._closed = False
        self._latest: tuple[Tensor, Tensor] | None = None  # where `f` was last called in the forward pass
        self._first: tuple[Tensor, Activations | None] | None = None  # a result that the next call takes as its own
        self._first_probe: tuple[Tensor, Activations | None] | None = None  # while nothing else has used `f`
        self.second_probe: tuple[Tensor, Activations | None] | None = None  # the second function's, in the last probe

    @property
    def has_second(self) -> bool:
        return self.function.second is not None

    @property
    def second(self) -> SecondField:
        return SecondField(self)

    @property
    def under_autograd(self) -> UnderAutograd:
        return UnderAutograd(self, self.function)

    @property
    def parameters(self) -> list[Tensor]:
        return self._search.tensors

    @property
    def differentiable(self) -> bool:
        """Whether anything seen so far needs a gradient."""
        return self.state_requires_grad or bool(self.parameters)

    @property
    def has_terms(self) -> bool:
        """Whether crossings of switches add terms to a gradient that may be asked for."""
        return self.collecting and self.watch.table is not None and self.watch.table.needs_terms

    @property
    def gradient_eps(self) -> float:
        """The precision of a vector-Jacobian product. A parameter may be narrower than the state."""
        return max([self.function.eps, *(torch.finfo(x.dtype).eps for x in self.parameters)])

    def probe(self, t: Tensor, y: Tensor, new_watcher: Callable[[], W]) -> tuple[W, Tensor, Activations | None]:
        """Call `f` under a watcher, to learn what it uses. Returns the watcher of the call that succeeded."""
        self.guard.before_first_call()
        is_first, self._kernels = not self.probed, nullcontext  # a trace must see PyTorch's own operators
        result = self._probe(t, y, new_watcher)
        if self.randomness.hold(result[0].draws):
            result = self._probe(t, y, new_watcher)
            self.randomness.review(result[0].draws)
        self.first_slope = result[1] if self.first_slope is None else self.first_slope
        self.watch.look(result[0], t, y, result[1], lambda t, y: self._probe(t, y, Watcher)[1])
        self.second_probe = self._probe_second(t, y, result[0], result[2] is not None) if self.has_second else None
        if self.watch.slots and t.shape[1] == 1:  # a held call finds them again, in the order that a guard's will
            self._search.reset([])
        self._first_probe = result[1:] if is_first and not self.watch.slots else None
        return result

    def _probe_second(self, t: Tensor, y: Tensor, watcher: Watcher, track: bool) -> tuple[Tensor, Activations | None]:
        """Call the second function under the watcher that has just seen `f`, so that one record covers both."""
        paths, self.function.paths = self.function.paths, []
        with self.calling_second():
            result = self._call_watched(t, y, watcher, track)
        self.function.paths = paths + self.function.paths
        return result

    @contextmanager
    def calling_second(self) -> Iterator[None]:
        """The context in which the second function takes the place of `f`. Its calls are not counted."""
        own = self.usage, self._first, self._first_probe
        self.usage, self._first = copy.copy(self.usage), None
        try:
            with self.function.calling_second():
                yield
        finally:
            self.usage, self._first, self._first_probe = own

    def probe_once(self, t: Tensor, y: Tensor) -> None:
        """Probe at the start, unless a trace has. The solve's first evaluation then need not call `f` again."""
        if not self.watch.has_looked:
            self.probe(t, y, Watcher)
            if self.watch.slots:  # whose margins may use further parameters
                self.probe(self.watch.widened(t), y, Watcher)
        self._kernels = OneDnnKernels if self._wants_onednn else nullcontext
        if probe := self._first_probe:
            self._first, self._first_probe = (self._result(t, y, probe[0]), probe[1]), None

    @contextmanager
    def trial_calls(self, written: list[Tensor]) -> Iterator[None]:
        """The context of further probes after one that has `written` to these tensors, or changed variables.

        If it ends with an error, what they did is undone. So an eager solve goes on as if it had made only the first.
        """
        closure, first, counts = self.guard.closure, self._first_probe, (copy.copy(self.usage), self.function.calls)
        after = self.guard.take_snapshot() if closure.first_change() else None
        copies = [x.detach().clone() for x in written]
        try:
            yield
        except Exception:
            if after and self.function.calls > counts[1]:
                after.rewind()
            for x, values in zip(written, copies, strict=True):
                x.data.copy_(values)
            self.guard.closure, self._first_probe, self.function.calls = closure, first, counts[1]
            vars(self.usage).update(vars(counts[0]))
            raise

    def start_over(self, closure: ClosureSnapshot, counters: list[tuple[Tensor, Tensor]]) -> None:
        """Take back all calls so far, given the `closure` and the values of `counters` from before them."""
        closure.rewind()
        for x, values in counters:
            x.detach().copy_(values)
        self.function.counters.forget(closure)
        self.watch.forget()
        self.guard.closure, self.probed, self.first_slope = closure, False, None
        self.usage.slopes = self.usage.linearizations = self.function.calls = 0

    def dry_run(self, t: Tensor, y: Tensor, mode: Mode, tracing: Tracing) -> list[Tensor]:
        """Call `f` as `probe` would, but learn nothing from it."""
        self.guard.before_first_call()
        self.usage.slopes += 1
        leaves = [x.detach().requires_grad_(self.collecting) for x in self.function.layout.leaves_of(_lent(y))]
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.set_grad_enabled(self.collecting),
            self.function.traced(tracing),
        ):
            return self.function.on_leaves(t, leaves, mode)

    def advance_counters(self) -> None:
        """Add to the counters of `f` the evaluations that compiled code has made."""
        if self.function.counters:
            self.guard.release([x for x, _ in self.function.counters.tensors])
            self.function.counters.advance_to(self.usage.slopes + self.usage.linearizations - self.function.calls)

    def assume(
        self,
        parameters: list[Tensor],
        captured: list[Tensor],
        time_dtype: torch.dtype | None,
        spot_check: Evaluation | None,
    ) -> None:
        """Take what an earlier solve's probe found, in place of probing. `time_dtype` is None unless `f` reads t."""
        self._search.reset(parameters)
        self.probed = True
        self.reads_time, self.time_dtype = time_dtype is not None, time_dtype or self.time_dtype
        self.first_slope = spot_check and spot_check.slope
        self.guard.note(captured)
        self.guard.spot_checks = [spot_check] if spot_check and self.collecting else []

    def end_stepping(self) -> None:
        self._first = self._first_probe = self.second_probe = None
        self.randomness.stop_looking()

    def found_late_draws(self) -> bool:
        """Whether `f` has turned out to be random in a branch that the start did not take."""
        if self._latest is None or not self.randomness.generators_moved():
            return False
        spot_checks = self.guard.spot_checks
        self.probe(*self._latest, Watcher)
        self.guard.spot_checks = [] if self.function.draws else spot_checks
        return self.function.draws is not None

    def _probe(self, t: Tensor, y: Tensor, new_watcher: Callable[[], W]) -> tuple[W, Tensor, Activations | None]:
        track = self.collecting or self._calls_autograd or self.needs_jacobian
        try:
            return self._watch(t, y, new_watcher(), track)
        except RuntimeError as error:
            if self.needs_jacobian and "numpy()" in str(error):
                raise ValueError("an implicit method takes the Jacobian by autograd, so f cannot use NumPy") from error
            is_spoilt = "inference tensor" in str(error).lower() and self.function.inference is nullcontext
            if is_spoilt and not self.collecting and (self.needs_jacobian or not track):
                self.function.inference = CopiesOfInferenceTensors if track else torch.inference_mode
                return self._probe(t, y, new_watcher)
            if not track and needs_tracking(error):
                self._calls_autograd = True
            elif not track or self.differentiable or not any(x in str(error) for x in _REFUSES_GRAD):
                raise
        # Either `f` differentiates with respect to `y`, or it uses NumPy or `out=` and nothing needs its gradient.
        return self._watch(t, y, new_watcher(), not track)

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        first, self._first = self._first, None
        if first:
            return first[0]
        self.usage.slopes += 1
        # An implicit step is linearized anyway, which finds the parameters. Its many other calls need not.
        is_searching = self.collecting and not self.needs_jacobian
        if not (self._calls_autograd or (is_searching and self.differentiable)):
            slope = self._call_untracked(t, y, is_searching)
            if slope is not None:
                return slope
        return self._linearize(t, y)[0]

    def slope_with_history(self, t: Tensor, y: Tensor, function: FlatFunction) -> Tensor:
        """The slope, with its autograd history. `function` may be another view of the same `f`."""
        self.usage.slopes += 1
        if self.watch.has_looked or self.probed or not self.watch.options.finds:
            return function(t, y.clone()).clone()
        with Watcher() as watcher:
            slope = self.function(t, y.clone()).clone()
        self.watch.look(watcher, t, y, slope, lambda t, y: self.function(t, y.clone()))
        if self.watch.slots:
            raise Mispredicted
        return slope

    def linearize(self, t: Tensor, y: Tensor) -> tuple[Tensor, Activations]:
        first, self._first = self._first, None
        if first and first[1]:
            return first[0], first[1]
        self.usage.linearizations += 1
        return self._linearize(t, y)

    def vjp(
        self, activations: Activations, cotangent: Tensor, parameters: bool
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        """Call within `isolated(self.parameters)`."""
        allow_interrupt()
        self.usage.vjps += 1
        self._first_probe = None
        if not self.function.uses_float16:
            return self._vjp(activations, cotangent, parameters)
        # Float16's range is narrow. At this size no entry underflows, and no sum over a batch overflows.
        scale = unit_of(cotangent) * max(cotangent.numel(), 1) ** -0.5
        pulled, grads = self._vjp(activations, cotangent * scale, parameters)
        return pulled / scale, [None if x is None else widened(x) / scale.to(x.device) for x in grads]

    def jacobian(self, activations: Activations, like: Tensor) -> Tensor:
        return self._jacobians(lambda v: self.vjp(activations, v, False)[0], like, self.activation_bytes)

    def jvp(self, activations: Activations, like: Tensor) -> Product | None:
        return transposed(lambda v: self._vjp(activations, v, False, create_graph=True)[0], like, self.usage)

    def skips(self, finished: Tensor) -> bool:
        return bool(finished.all())

    def _vjp(
        self, activations: Activations, cotangent: Tensor, parameters: bool, create_graph: bool = False
    ) -> tuple[Tensor, Sequence[Tensor | None]]:
        (leaves, slopes), layout = activations, self.function.layout
        inputs = [*leaves, *self.parameters] if parameters else leaves
        pairs = self.function.paired(slopes, cotangent)
        seeds = [(x, v.real if v.is_complex() and not x.is_complex() else v) for x, v in pairs if x.requires_grad]
        # Nodes behind a computed parameter belong to the caller's graph, which must survive.
        retain = self.retain_activations or self._search.has_computed or self.needs_jacobian
        retain |= len(slopes) > len(leaves)  # a crossing takes a second product
        with self._kernels():
            grads = vector_jacobian(seeds, inputs, retain, create_graph)
        pulled = [torch.zeros_like(x) if grad is None else grad for x, grad in zip(leaves, grads, strict=False)]
        return layout.flatten(pulled), grads[len(leaves) :]

    def close(self) -> None:
        """End the forward pass. From here on, `f` must stay what it was."""
        if self.watch.table:
            self.watch.table.is_frozen = True
        self._closed = self.collecting
        self.collecting, self._latest = False, None
        self.guard.settle()

    @contextmanager
    def reopened(self) -> Iterator[None]:
        """The context in which a compiled plan may take the forward pass again, to store it."""
        self.collecting = True
        try:
            yield
        finally:
            self.collecting = False

    @contextmanager
    def differentiating(self) -> Iterator[None]:
        """The context of a backward pass."""
        restored = self.guard.restored(rebind=self.custom_backward or self._packs_activations)
        with restored, isolated(self.parameters), autocast_off(self.function.layout.device):
            yield

    def _watch(self, t: Tensor, y: Tensor, watcher: W, track: bool) -> tuple[W, Tensor, Activations | None]:
        slope, activations = self._call_watched(t, y, watcher, track)
        self.activation_bytes = watcher.made_bytes()
        self.reads_time |= id(self.function.last_time) in watcher.read
        self.function.set_inner_dtype(watcher.half_precision_between([t, y], slope))
        half = self.function.autocast or self.function.inner_dtype
        if half and half in watcher.dtypes_of_copies(self.function.last_time):
            self.time_dtype = half
        self.probed, self.guard.spot_checks = True, []
        self._wants_onednn = y.is_cpu and onednn_pays(watcher.calls)
        return watcher, slope, activations

    def _call_watched(self, t: Tensor, y: Tensor, watcher: Watcher, track: bool) -> tuple[Tensor, Activations | None]:
        if track:
            self.usage.linearizations += 1
            return self._linearize(t, y, watcher)
        self.usage.slopes += 1
        with watcher, torch.no_grad():
            slope = self.function(t, _lent(y)).detach().clone()
        self._note_captured(watcher, t, y)
        return slope, None

    def _call_untracked(self, t: Tensor, y: Tensor, is_searching: bool) -> Tensor | None:
        """The slope, or None if `f` turns out to need autograd."""
        try:
            with torch.set_grad_enabled(is_searching), self._kernels():
                slope = self.function(t, _lent(y))
        except RuntimeError as error:
            if not needs_tracking(error):
                raise
            self._calls_autograd = True
            return None
        return None if slope.requires_grad and is_searching else self._result(t, y, slope.detach())

    def _linearize(self, t: Tensor, y: Tensor, watcher: Watcher | None = None) -> tuple[Tensor, Activations]:
        if watcher is None and self._search.must_watch:
            watcher = Watcher()
        # Nodes are numbered by thread, so any gradient that `f` takes must be taken on this one.
        one_thread = torch.autograd.set_multithreading_enabled(False)
        with one_thread, torch.enable_grad(), self._kernels(), watcher or nullcontext():
            first_node, hooks = next_node_number(), hooks_registered()
            leaves = [self._search.history.marked(x) for x in self.function.layout.leaves_of(_lent(y))]
            # A leaf that `f` returns as it is has no node from which to walk.
            slopes = [x if x.grad_fn else x.view_as(x) for x in self.function.on_leaves(t, leaves)]
            inside = range(first_node, next_node_number())
            result = self._result(t, y, self.function.flatten([x.detach() for x in slopes]))
        if self.collecting or self._closed:
            nodes, exits = walk_graph(slopes, inside, self._search.edges)
            given = {id(x) for x in (*leaves, self.function.last_time)}  # `f` may ask for the gradient of `t` too
            edges = [edge for edge in exits if id(getattr(edge[0], "variable", None)) not in given]
            if self.usage.slopes + self.usage.linearizations <= 4:  # a watched call is never compiled
                self.is_compiled |= any(map(is_compiled_node, nodes))
            if watcher is not None:
                self.custom_backward |= hooks_registered() != hooks or any(map(is_custom_node, nodes))
                self._packs_activations |= watcher.packs_activations
                if not self._search.frees_buffers(edges, nodes, watcher, self.differentiable or self.needs_jacobian):
                    self._search.adopt(edges, watcher, self._closed)
                self._note_captured(watcher, t, y)
            elif edges:
                # Only a watched call can tell which tensors these edges belong to.
                return self._linearize(t, y, Watcher())
        return result, (leaves, slopes)

    def _note_captured(self, watcher: Watcher, *own: Tensor) -> None:
        layout = self.function.layout
        if layout.rows > 1 and layout.rows in watcher.normalized_batches:
            raise ValueError(
                "per_sample=True needs independent rows, but f has a BatchNorm in training mode, which mixes them. "
                "Use LayerNorm or GroupNorm, call eval() on it, or share the steps."
            )
        if not self._closed:
            self.guard.note(x for x in watcher.captured() if not any(x is y for y in own))
            self.guard.note_written(x for x in watcher.statistics if id(x) not in watcher.made)

    def _result(self, t: Tensor, y: Tensor, slope: Tensor) -> Tensor:
        # A copy, because `f` may return a buffer that its next call overwrites.
        result = slope.clone()
        if self.function.is_second:
            return result
        self._latest = None if self._closed else (t, y)
        calls = self.usage.slopes + self.usage.linearizations
        # The first call is kept, and the last whose number is a power of two: one from the solve's later half.
        if self.collecting and (not self.guard.spot_checks or calls & (calls - 1) == 0):
            self.guard.spot_checks[1:] = [Evaluation(t, y, result)]
        return result


def other_functions(switches: SwitchOptions, second: Callable[..., Any] | None) -> dict[str, Any]:
    """Return the functions of a solve beside `f`, by name. Their variables count as those of `f`."""
    return (switches.hybrid.functions() if switches.hybrid else {}) | ({} if second is None else {"second": second})


def _lent(y: Tensor) -> Tensor:
    """A copy for `f`, because a write through NumPy or `.data` would change the solver's state unseen."""
    return y.detach().clone()
