"""What keeps a recorded call from being replayed. Each fallback reason completes the sentence "f ..."."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from odeadjoint.core.discovery import OperatorCall, tensors_in
from odeadjoint.core.effects import is_random, may_have_effects, updated_statistics
from odeadjoint.core.switches.sites import Site, user_site
from odeadjoint.core.torch_private import (
    Operator,
    is_inside_compiled_code,
    named_arguments,
    operator_name,
    writes_in_place,
)

Check = Callable[[dict[str, Any]], bool]

MOVES_A_TENSOR = "moves a tensor to another device"
READS_A_VALUE = "reads the value of a tensor in Python, by .item() or a branch on it"
WRITES_OUTSIDE = "writes to a tensor that outlives the call"
SIDE_EFFECT = "has a side effect"
DIFFERS = "does not do the same in every call"
TOO_MANY_PATHS = "has too many ways through its branches on time"
_REWRITES = {  # by how a reason starts
    TOO_MANY_PATHS: "Use torch.where, or a table with searchsorted",
    MOVES_A_TENSOR: "Keep every tensor on the device of y0",
    READS_A_VALUE: "Use torch.where for a branch on the state, torch's functions for arithmetic, and u[k] with a 0-dim "
    "tensor k for a table",
    WRITES_OUTSIDE: "Write to a tensor that f makes itself, and log from the solution afterwards",
    SIDE_EFFECT: "Keep only counters that f does not read, as in `self.nfe += 1`, and log from the solution afterwards",
    DIFFERS: "Pass what changes as a tensor, and keep no state between calls",
    "draws random numbers": "Draw them before the solve, or call eval() on a model with dropout",
    "updates the running statistics": "Use LayerNorm or GroupNorm, or call eval() on it",
    "indexes with a mask": "Use torch.where or masked_fill",
    "uses a tensor outside": "Use torch's functions in place of NumPy's and Python's",
    "builds a tensor from": "Use torch.stack",
    "calls ": "Use operators whose results have a fixed shape and are not checked on the host",
    "uses a sparse": "Use dense, plain tensors",
}
_SOLVES = ("linalg.solve", "linalg.inv")  # whose results are not finite if they fail


def rewrite_for(fallback_reason: str) -> str:
    """Return what a user can do about it, or ""."""
    return next((rewrite for start, rewrite in _REWRITES.items() if fallback_reason.startswith(start)), "")


def is_needless(call: OperatorCall) -> bool:
    """Whether a trace can leave `call` out: it works on shapes alone, or checks for what the solver sees as NaN."""
    if operator_name(call.operator) == "_linalg_check_errors":
        return call.args[1].endswith(_SOLVES)
    return any(x.is_meta for x in call.results)  # as forward-mode differentiation makes


@functools.cache
def is_routine(operator: Operator) -> bool:
    """Whether no call of `operator` needs a closer look."""
    is_special = operator_name(operator) in ("lift_fresh", "_efficientzerotensor")
    return _rule(operator) is None and not (writes_in_place(operator) or is_special)


def operator_fallback_reason(call: OperatorCall, on_device: bool) -> str | None:
    """Why `call` cannot be replayed. `on_device` says whether any of its operands is on the solve's device."""
    rule = _rule(call.operator)
    if rule is None:
        return None
    fallback_reason, applies, also_on_host = rule
    return fallback_reason if (on_device or also_on_host) and applies(named_arguments(*call[:3])) else None


def waits_for_values(operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the host would have to wait for a device before this call returns."""
    rule = _rule(operator)
    if rule is None or rule[2] or operator.namespace != "aten":
        return False
    return rule[1](named_arguments(operator, args, kwargs))


@functools.cache
def _rule(operator: Operator) -> tuple[str, Check, bool] | None:
    name, tags = operator_name(operator), operator.tags
    if operator.namespace != "aten":
        return f"calls the custom operator {name}", lambda _: True, False
    if torch.Tag.nondeterministic_seeded in tags:
        return f"draws random numbers ({name})", functools.partial(is_random, operator), True
    if may_have_effects(operator):
        return "updates the running statistics of a BatchNorm", lambda x: bool(updated_statistics(operator, x)), True
    if name in ("index", "index_put", "index_put_", "_index_put_impl_"):
        return "indexes with a mask, which makes a shape depend on values", _has_mask, False
    if torch.Tag.data_dependent_output in tags:
        return READS_A_VALUE, lambda _: True, False
    if torch.Tag.dynamic_output_shape in tags or name == "_linalg_check_errors":
        return f"calls {name}, which waits for the values of a tensor", lambda _: True, False
    return None


def _has_mask(arguments: dict[str, Any]) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in tensors_in(arguments["indices"]))


class EscapeWatcher(TorchFunctionMode):
    """Notices values that leave PyTorch by ways that no operator shows."""

    _EXITS = ("tolist", "numpy", "__array__", "__dlpack__", "data_ptr", "__repr__", "__format__", "backward")
    _CONSTRUCTORS = ("tensor", "as_tensor", "new_tensor", "asarray")

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self.fallback_reason: str | None = None
        self.site: Site | None = None  # of that reason
        self.met_compiler = self.met_host_tensor = False

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        self.met_compiler |= is_inside_compiled_code()
        if name in self._EXITS and isinstance(args[0], Tensor):
            if args[0].device != self._device:
                self.met_host_tensor = True
            else:
                self.fallback_reason, self.site = f"uses a tensor outside PyTorch's operators ({name})", user_site()
        if name in self._CONSTRUCTORS and tensors_in(x for x in args if not isinstance(x, Tensor)):
            self.fallback_reason, self.site = f"builds a tensor from the values of others (torch.{name})", user_site()
        return func(*args, **(kwargs or {}))
