"""`solve` as an autograd Function and as a module."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from odeadjoint.api.options import read_args, read_event, read_jumps
from odeadjoint.api.solve import solve
from odeadjoint.core.event_function import Event
from odeadjoint.core.jumps import Jumps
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


class NeuralODE(nn.Module):
    """A layer that integrates `f` from `t[0]` to `t[-1]`, and returns the final state.

    `options` are keyword arguments of `solve`. The state dict holds that of `f` under the prefix
    `f.`, `t` and `mass` if they are a `Parameter`, as `args_0`, `args_1`, ... any parameters and modules in `args`,
    and any among the event function, its reset and the parts of `jumps`, as `event`, `reset`, `jump_times`,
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
            self.jump_times, self.jump_add, self.jump_update = jumps.times, jumps.add, jumps.update
        self.mass = options.pop("mass", None)
        self._arg_count = len(args)
        for index, value in enumerate(args):
            setattr(self, f"args_{index}", value)

    def forward(self, y0: Any, *args: Any) -> Any:
        """Arguments after `y0` go to `f`, after any that were given as the option `args`."""
        own = [getattr(self, f"args_{index}") for index in range(self._arg_count)]
        # A pickle from an earlier release has no reset and no mass.
        event = None if self.event is None else Event(self.event, self._direction, getattr(self, "reset", None))
        jumps = (
            Jumps(self.jump_times, add=self.jump_add, update=self.jump_update) if hasattr(self, "jump_times") else None
        )
        mass = getattr(self, "mass", None)
        ys = solve(self.f, y0, self.t, args=(*own, *args), event=event, jumps=jumps, mass=mass, **self._options).ys
        return map_tensors(lambda x: x[-1], ys)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in {"t": self.t, **self._options}.items())
