"""What is audited: a field, a state, times and a loss, with the lines that define them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from itertools import cycle
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from odeadjoint.api.options import read_event, read_jumps
from odeadjoint.api.solution import Stats
from odeadjoint.auditing.sites import Place, definition_of
from odeadjoint.compat.sde_checks import is_sde, read_equation
from odeadjoint.core.closure import ClosureSnapshot
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import fixed_noise, widened
from odeadjoint.core.jumps import named_parts
from odeadjoint.core.layout import Layout
from odeadjoint.core.timeline import make_timeline
from odeadjoint.core.torch_private import tree_flatten, tree_unflatten


def arbitrary_loss(ys: Any) -> Tensor:
    """Every output gets a weight of its own, so that no symmetry of the problem cancels a gradient."""
    reals = [widened(torch.view_as_real(x) if x.is_complex() else x) for x in leaves_of(ys)]
    return torch.stack([(x * fixed_noise(x)).sum() for x in reals]).sum()


class Solved(NamedTuple):
    ys: Any
    stats: Stats


class CallCounter:
    """`Stats` for a solve that returns none."""

    def __init__(self) -> None:
        self.stats, self.is_forward = Stats(0, 0, 0, 0, "eager", ""), True

    def counted(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            self.stats.f_evals += self.is_forward
            self.stats.backward_f_evals += not self.is_forward
            return function(*args)

        return call


@dataclass(frozen=True, eq=False)
class AuditedProblem:
    """`f` is a field or an SDE. For an SDE, `args` are its functions, so that what they can see is found.

    `lines` says where a file defines a name, such as "t" or "rtol". `source` stands in for the others.
    """

    f: Any
    y0: Any
    t: Any
    args: tuple[Any, ...] = ()
    loss: Callable[[Any], Tensor] = arbitrary_loss
    options: Mapping[str, Any] = field(default_factory=dict)
    lines: Mapping[str, Place] = field(default_factory=dict)
    source: Place | None = None

    @property
    def engine(self) -> str:
        """The one that was asked for."""
        return ((self.options.get("options") or {}) if is_sde(self.f) else self.options).get("engine", "auto")

    def line_of(self, *names: str) -> Place | None:
        """That of the first of `names` that has one."""
        lines = {
            **self.lines,
            "f": definition_of(self.args[0] if is_sde(self.f) and self.args else self.f) or self.lines.get("f"),
        }
        return next(filter(None, map(lines.get, names)), self.source)

    def closure(self) -> ClosureSnapshot:
        """The variables that `f`, the jumps and the event can see."""
        parts = named_parts(read_jumps(self.options.get("jumps")), read_event(self.options.get("event")))
        return ClosureSnapshot(self.f, self.args, parts)

    def modules(self) -> list[nn.Module]:
        """Those that `f` can see."""
        seen: list[Any] = [self.f, getattr(self.f, "__self__", None), *self.closure().values()]
        return list({id(x): x for x in seen if issubclass(type(x), nn.Module)}.values())

    def registered_parameters(self) -> list[Tensor]:
        """Those of `f`, if it is a module."""
        return list(self.f.parameters()) if isinstance(self.f, nn.Module) else []

    def trainable(self) -> dict[str, Tensor]:
        """The tensors that `f` can see and that require grad, by name."""
        scope = self.closure()
        names = scope.tensor_names()
        tensors = {id(x): x for x in scope.values() if id(x) in names and x.requires_grad}
        paths = [names[key] for key in tensors]
        return {
            path if paths.count(path) == 1 else f"{path}#{index}": x
            for index, (path, x) in enumerate(zip(paths, tensors.values(), strict=True))
        }

    def start(self) -> tuple[EagerField, Tensor, Tensor]:
        """`f` on the solver's terms, the start and a later time, and the state matrix."""
        layout = Layout(self.y0, bool(self.options.get("per_sample")))
        y0 = layout.flatten(layout.split(self.y0, "y0")).detach().clone()
        times = make_timeline(self.t, self.options.get("stops"), layout).probe_times(y0)
        return EagerField(self.f, self.args, layout, state_requires_grad=True), times, y0

    def uses_torchscript(self) -> bool:
        seen = [self.f, *self.closure().values()]
        return any(issubclass(type(x), torch.jit.ScriptModule | torch.jit.ScriptFunction) for x in seen)

    def under(self, context: Callable[[], AbstractContextManager[Any]]) -> "AuditedProblem":
        """The same problem, with `f` and the loss running in a context."""

        def in_context(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(*args: Any) -> Any:
                with context():
                    return function(*args)

            return call

        return replace(self.wrapped(in_context), loss=in_context(self.loss))

    def wrapped(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "AuditedProblem":
        """The same problem, with `f` or each function of an SDE replaced."""
        if not is_sde(self.f):
            return replace(self, f=wrap(self.f))
        equation = read_equation(self.f, self.options.get("names"))
        functions = {name: wrap(function) for name, function in equation.functions.items()}
        sde = SimpleNamespace(sde_type=equation.sde_type, noise_type=equation.noise_type, **functions)
        return replace(self, f=sde, options={**self.options, "names": None})

    def with_slopes_cast(self) -> "AuditedProblem":
        """The same problem, with the result of `f` cast to the state's dtype."""

        def with_cast(f: Callable[..., Any]) -> Callable[..., Any]:
            def call(t: Tensor, y: Any, *args: Any) -> Any:
                slopes, structure = tree_flatten(f(t, y, *args))
                return tree_unflatten([x.to(like.dtype) for x, like in zip(slopes, cycle(leaves_of(y)))], structure)

            return call

        return self.wrapped(with_cast)


def leaves_of(tree: Any) -> list[Tensor]:
    return tensors_in(tree_flatten(tree)[0])
