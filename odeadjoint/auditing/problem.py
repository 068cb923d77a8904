"""What is audited: a field, a state, times and a loss, with the lines that define them."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from odeadjoint.auditing.sites import Place, definition_of
from odeadjoint.core.discovery import tensors_in
from odeadjoint.core.field import Field
from odeadjoint.core.host import fixed_noise, widened
from odeadjoint.core.layout import Layout
from odeadjoint.core.scope import Scope
from odeadjoint.core.timeline import make_timeline
from odeadjoint.core.torch_private import tree_flatten, tree_unflatten


def arbitrary_loss(ys: Any) -> Tensor:
    """Every output gets a weight of its own, so that no symmetry of the problem cancels a gradient."""
    reals = [widened(torch.view_as_real(x) if x.is_complex() else x) for x in leaves_of(ys)]
    return torch.stack([(x * fixed_noise(x)).sum() for x in reals]).sum()


@dataclass(frozen=True, eq=False)
class Problem:
    """`lines` says where a file defines a name, such as "t" or "rtol". `source` stands in for the others."""

    f: Callable[..., Any]
    y0: Any
    t: Any
    args: tuple[Any, ...] = ()
    loss: Callable[[Any], Tensor] = arbitrary_loss
    options: Mapping[str, Any] = field(default_factory=dict)
    lines: Mapping[str, Place] = field(default_factory=dict)
    source: Place | None = None

    def line_of(self, *names: str) -> Place | None:
        """That of the first of `names` that has one."""
        lines = {**self.lines, "f": definition_of(self.f) or self.lines.get("f")}
        return next(filter(None, map(lines.get, names)), self.source)

    def modules(self) -> list[nn.Module]:
        """Those that `f` can see."""
        seen: list[Any] = [self.f, getattr(self.f, "__self__", None), *Scope(self.f, self.args).values()]
        return list({id(x): x for x in seen if issubclass(type(x), nn.Module)}.values())

    def trainable(self) -> dict[str, Tensor]:
        """The tensors that `f` can see and that require grad, by name."""
        scope = Scope(self.f, self.args)
        names = scope.tensor_names()
        tensors = {id(x): x for x in scope.values() if id(x) in names and x.requires_grad}
        paths = [names[key] for key in tensors]
        return {
            path if paths.count(path) == 1 else f"{path}#{index}": x
            for index, (path, x) in enumerate(zip(paths, tensors.values(), strict=True))
        }

    def start(self) -> tuple[Field, Tensor, Tensor]:
        """`f` on the solver's terms, the start and a later time, and the state matrix."""
        layout = Layout(self.y0, bool(self.options.get("per_sample")))
        y0 = layout.flatten(layout.split(self.y0, "y0")).detach().clone()
        times = make_timeline(self.t, self.options.get("stops"), layout).probe_times(y0)
        return Field(self.f, self.args, layout, state_requires_grad=True), times, y0

    def uses_torchscript(self) -> bool:
        seen = [self.f, *Scope(self.f, self.args).values()]
        return any(issubclass(type(x), torch.jit.ScriptModule | torch.jit.ScriptFunction) for x in seen)

    def under(self, context: Callable[[], AbstractContextManager[Any]]) -> "Problem":
        """The same problem, with `f` and the loss running in a context."""
        f, loss = self.f, self.loss

        def f_in_context(*args: Any) -> Any:
            with context():
                return f(*args)

        def loss_in_context(ys: Any) -> Tensor:
            with context():
                return loss(ys)

        return replace(self, f=f_in_context, loss=loss_in_context)

    def with_slopes_cast(self) -> "Problem":
        """The same problem, with the result of `f` cast to the state's dtype."""
        f = self.f

        def f_with_cast(t: Tensor, y: Any, *args: Any) -> Any:
            slopes, structure = tree_flatten(f(t, y, *args))
            return tree_unflatten([x.to(like.dtype) for x, like in zip(slopes, leaves_of(y), strict=True)], structure)

        return replace(self, f=f_with_cast)


def leaves_of(tree: Any) -> list[Tensor]:
    return tensors_in(tree_flatten(tree)[0])


def map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    leaves, structure = tree_flatten(tree)
    return tree_unflatten([change(x) if isinstance(x, Tensor) else x for x in leaves], structure)
