"""`solve` as an autograd Function and as a module."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from odeadjoint.api.options import read_args, read_event, read_jumps
from odeadjoint.api.solve import solve
from odeadjoint.core.event_function import Event
from odeadjoint.core.jumps import Jumps
from odeadjoint.core.torch_private import tree_flatten
from odeadjoint.core.trees import map_tensors
from odeadjoint.sensitivity.function import AdjointFunction


class ODEFunction(AdjointFunction):
    """The `torch.autograd.Function` of a solve."""

    @classmethod
    def apply(cls, f: Callable[..., Any], y0: Any, t: Any, options: Mapping[str, Any] | None = None, *args: Any) -> Any:
        """The states at `t`. `options` holds keyword arguments of `solve`, and `args` go to `f`.

        Unlike other Functions, this one also gives gradients to tensors that are not among its arguments.
        """
        if not isinstance(options, Mapping | None):
            raise TypeError(f"options must be a dict, not {type(options).__name__}. The arguments of f come after it.")
        given: dict[str, Any] = {"args": args} if args else {}
        return solve(f, y0, t, **(options or {}), **given).ys


class TensorTree(nn.Module):
    """A tuple, list or dict whose tensors belong to a module, as `part_0` or `part_key`."""

    def __init__(self, tree: Any) -> None:
        super().__init__()
        self._is_dict = isinstance(tree, Mapping)
        parts = dict(tree if self._is_dict else enumerate(tree))
        self._names = {key: f"part_{key}".replace(".", "%2E") for key in parts}  # a module's names have no dots
        for key, name in self._names.items():
            _register(self, name, parts[key])

    def forward(self) -> Any:
        parts = {key: _registered(self, name) for key, name in self._names.items()}
        return parts if self._is_dict else tuple(parts.values())


def _register(module: nn.Module, name: str, value: Any) -> None:
    """Set an attribute so that all its tensors move with the module, and its parameters are trained and saved."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter | nn.Buffer):
        module.register_buffer(name, value, persistent=False)
    elif isinstance(value, Mapping | tuple | list) and any(isinstance(x, Tensor) for x in tree_flatten(value)[0]):
        module.add_module(name, TensorTree(value))
    else:
        setattr(module, name, value)


def _registered(module: nn.Module, name: str) -> Any:
    value = getattr(module, name, None)
    return value() if isinstance(value, TensorTree) else value


class NeuralODE(nn.Module):
    """A layer that integrates `f` from `t[0]` to `t[-1]`, and returns the final state.

    `options` are keyword arguments of `solve`. The state dict holds that of `f` under the prefix
    `f.`, `t` if it is a `Parameter`, as `args_0`, `args_1`, ... any parameters and modules in `args`, and any in
    `mass`, the event function, its reset and the parts of `jumps`, as `mass`, `event`, `reset`, `jump_times`,
    `jump_add` and `jump_update`.
    """

    def __init__(self, f: Callable[..., Any], t: Any = (0, 1), **options: Any) -> None:
        super().__init__()
        inspect.signature(solve).bind(f, None, t, **options)  # a misspelt option should fail here
        self.f, self.t, self._options = f, t, options
        args = read_args(options.pop("args", ()))
        event = read_event(options.pop("event", None))
        self.event: Callable[..., Any] | None = event.function if event else None
        self._direction: Any = event.direction if event else 0
        self.reset: Callable[..., Any] | None = event.reset if event else None
        if jumps := read_jumps(options.pop("jumps", None)):
            self.jump_times, self.jump_update = jumps.times, jumps.update
            _register(self, "jump_add", jumps.add)
        _register(self, "mass", options.pop("mass", None))
        self._arg_count = len(args)
        for index, value in enumerate(args):
            setattr(self, f"args_{index}", value)

    def forward(self, y0: Any, *args: Any) -> Any:
        """Arguments after `y0` go to `f`, after any that were given as the option `args`."""
        own = [getattr(self, f"args_{index}") for index in range(self._arg_count)]
        # A pickle from an earlier release has no reset and no mass.
        event = None if self.event is None else Event(self.event, self._direction, getattr(self, "reset", None))
        add, mass = _registered(self, "jump_add"), _registered(self, "mass")
        jumps = Jumps(self.jump_times, add=add, update=self.jump_update) if hasattr(self, "jump_times") else None
        ys = solve(self.f, y0, self.t, args=(*own, *args), event=event, jumps=jumps, mass=mass, **self._options).ys
        return map_tensors(lambda x: x[-1], ys)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in {"t": self.t, **self._options}.items())
