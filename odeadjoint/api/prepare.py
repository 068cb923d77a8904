"""`prepare`: compiling a solve once, to call it many times."""

import copy
import inspect
import itertools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from odeadjoint.api.autograd_inputs import AutogradInputs
from odeadjoint.api.changes import ChangeWatch
from odeadjoint.api.execution import check_not_traced, execute
from odeadjoint.api.mass import mass_tensors, with_mass
from odeadjoint.api.missing_times import filled_times, with_missing_times
from odeadjoint.api.request import Request, with_suitable_adjoint
from odeadjoint.api.solution import Solution
from odeadjoint.api.solve import make_request, solve
from odeadjoint.api.variant import PLAIN_VALUES, Variant, flattened
from odeadjoint.core.api_boundary import api_boundary
from odeadjoint.core.call_site import owners_of
from odeadjoint.core.capture import is_capturing
from odeadjoint.core.errors import warn_caller
from odeadjoint.core.flat_function import autocast_dtype
from odeadjoint.core.host import requires_grad
from odeadjoint.core.pinned_closure import PinnedClosure
from odeadjoint.core.torch_private import is_exporting, transform_is_active, tree_flatten, tree_unflatten
from odeadjoint.plans.lru import LRU

_MOST_LAYOUTS = 16
_NUMERIC = ("rtol", "atol", "dt", "stops")
_key_numbers = itertools.count()
plans_by_key: WeakValueDictionary[str, "PreparedSolve"] = WeakValueDictionary()  # a compiled graph holds only the key


def prepare(f: Callable[..., Any], y0: Any, t: Any, **options: Any) -> "PreparedSolve":
    """Compile `solve(f, y0, t, **options)`, and return it as a function of `(y0, t, *args)`.

    `y0`, `t` and the option `args` are examples. Each call reads the values of the tensors that `f` uses, so optimisers
    work. The Python that `f` reads, such as numbers, flags and which tensor a name refers to, is read only here.
    """
    inspect.signature(solve).bind(f, y0, t, **options)  # a misspelt option should fail here
    if requires_grad(options.get("stops")):
        raise ValueError("a plan reads stops once, so they cannot require grad. Compare t with that time in f instead.")
    kept = {name: _copied(x) if name in _NUMERIC else x for name, x in options.items() if name != "args"}
    plan = PreparedSolve(f, kept)
    plan._prepare(y0, t, make_request(f, y0, t, **options).args)
    return plan


class PreparedSolve:
    """What `prepare` returns. A copy or a pickle holds `f` and the options, and prepares again when it is called."""

    def __init__(self, f: Callable[..., Any], options: dict[str, Any]) -> None:
        self.__setstate__((f, options))

    def __getstate__(self) -> tuple[Any, ...]:
        return self._f, self._options

    def __deepcopy__(self, memo: dict[int, Any]) -> "PreparedSolve":
        if inspect.isfunction(self._f) and any(id(x) in memo for x in owners_of(self._f)):
            warn_caller(
                UserWarning(
                    "Python does not copy a function, so this copy of a plan still uses the original model. "
                    "Prepare a module or one of its methods, rather than a lambda."
                )
            )
        memo[id(self)] = twin = object.__new__(PreparedSolve)
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self._f, self._options = state
        self._template: Request | None = None
        self._watch: ChangeWatch | None = None
        self._variants: LRU[list[Variant]] = LRU(_MOST_LAYOUTS)
        # For `torch.compile(fullgraph=True)`: the tensors that `f` reads, and the outline of each traced call.
        self._key, self._used_tensors, self._outlines = str(next(_key_numbers)), list[Tensor](), list[Any]()
        plans_by_key[self._key] = self

    def __call__(self, y0: Any, t: Any, *args: Any) -> Solution:
        """Solve from `y0` at the times `t`. A new shape, dtype or number among the arguments is compiled first."""
        if torch.compiler.is_dynamo_compiling():
            from odeadjoint.api.fullgraph import call

            if call.needs_operator():
                return call.call_as_operator(self, y0, t, args)
        return self._call(y0, t, args)

    @api_boundary
    def _call(self, y0: Any, t: Any, args: tuple[Any, ...]) -> Solution:
        check_not_traced()
        request = self._request(y0, t, args)
        return execute(request) if is_exporting() else with_missing_times(self._solve, request)

    def _solve(self, request: Request) -> Solution:
        inputs, watch = self._begin(request)
        is_changed = watch.review()
        if transform_is_active():
            with watch.closure.pinned():
                return execute(request)
        variant = self._variant(request, inputs, watch.closure)
        with watch.closure.pinned() if is_changed or variant.calls_f else nullcontext():
            return variant.solve(request, inputs)

    @api_boundary
    def _prepare(self, y0: Any, t: Any, args: tuple[Any, ...]) -> None:
        if is_exporting():  # which records the solve itself, and needs nothing compiled
            return
        if transform_is_active():
            raise NotImplementedError("call prepare outside torch.func and forward mode. The plan then works inside.")
        request = self._request(y0, t, args)
        request = request.called_with(y0, filled_times(t)[0], args) if request.per_sample else request
        inputs, watch = self._begin(request)
        self._variant(request, inputs, watch.closure)

    def _request(self, y0: Any, t: Any, args: tuple[Any, ...]) -> Request:
        self._template = self._template or with_suitable_adjoint(make_request(self._f, None, None, **self._options))
        request = self._template.called_with(y0, t, args)
        return request if request.mass is None else with_mass(request)

    def _begin(self, request: Request) -> tuple[AutogradInputs, ChangeWatch]:
        inputs = AutogradInputs(request)
        self._watch = self._watch or ChangeWatch(request, inputs)
        return inputs, self._watch

    def _variant(self, request: Request, inputs: AutogradInputs, closure: PinnedClosure) -> Variant:
        """The compiled form that fits this call, which is built if there is none."""
        layout, (leaves, structure) = inputs.layout, flattened(request.args)
        key = (
            layout.signature,
            autocast_dtype(layout.device),
            structure,
            *map(_kind, [*leaves, *mass_tensors(request)]),
        )
        tensors = [x for x in leaves if isinstance(x, Tensor)] + mass_tensors(request)
        state_requires_grad = inputs.y0.requires_grad or requires_grad(request.t)
        variants = self._variants.get(key) or []
        if found := next((x for x in variants if x.fits(tensors, state_requires_grad)), None):
            return found
        if is_capturing(layout.device):
            raise RuntimeError(
                "the plan was not prepared for these shapes, dtypes and gradients, and cannot be during a CUDA "
                "graph capture. Run the same step once before the capture."
            )
        with closure.pinned():
            variant = Variant(request, closure)
            self._variants.put(key, [variant, *variants[:3]])
        return variant


def _kind(leaf: Any) -> object:
    """What a plan fixes of an argument."""
    if isinstance(leaf, Tensor):
        return leaf.dtype, leaf.shape, leaf.device, leaf.layout
    return repr(leaf) if isinstance(leaf, PLAIN_VALUES) else type(leaf)


def _copied(numbers: Any) -> Any:
    """Options that the caller could go on to change in place."""
    leaves, structure = tree_flatten(numbers)
    return tree_unflatten([x.clone() if isinstance(x, Tensor) else copy.copy(x) for x in leaves], structure)
