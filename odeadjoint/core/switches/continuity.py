"""A randomized test of whether `f` is continuous at a switch, whatever the values of all tensors.

Each tensor is one number in each of many trials, so only elementwise operators can take part. The switch's operand is
put on both sides of its threshold. The jump must have vanished before it reaches any other operator, or the result.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from odeadjoint.core.switches.operators import COMPARISONS, SIGNS, names


class Ref(NamedTuple):
    """The position of a node in its graph."""

    number: int


class Node(NamedTuple):
    """One value in a call of `f`, by how it was computed. It holds no tensors, so equal graphs get equal verdicts."""

    name: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    inputs: tuple[Ref, ...]
    dtype: torch.dtype
    varies: bool = False  # with the time or the state
    moves: bool = False  # varies, and is not piecewise constant
    needs_term: bool = False  # depends on the state, or on a tensor that requires grad


_COPIES = names("clone detach alias expand _to_copy")
# These are constant on no interval unless they are constant everywhere, so random operands cannot hide a jump.
_ALGEBRAIC = _COPIES | names(
    "add sub rsub mul div neg reciprocal pow sqrt rsqrt log log1p where "
    "bitwise_not bitwise_and bitwise_or bitwise_xor logical_not logical_and logical_or logical_xor"
)
# These may be flat around any random operand, so they are evaluated only where the threshold fixes their operands.
_ELEMENTWISE = (_ALGEBRAIC | COMPARISONS | SIGNS) | names(
    "abs relu leaky_relu threshold clamp clamp_min clamp_max hardtanh maximum minimum "
    "exp expm1 sin cos tan sinh cosh tanh atan erf sigmoid softplus silu gelu elu"
)
_TRIALS = 512
# Rounding can make a jump vanish at a small distance, as in (exp(x) - 1) / x, and a slope can hide it at a large one.
_DISTANCES = (1e-6, 1e-10, 1e-15, 1e-60)
_STRETCHES = (1, 32, 64)  # a gap is compared with those this much further out


def surface_of(node: Node) -> frozenset[Any] | None:
    """The two values that are equal where `node` switches. None for switches that are always taken to jump."""
    if node.name in SIGNS:
        return frozenset((node.args[0], 0))
    return frozenset(node.args[:2]) if node.name in COMPARISONS or node.name == "threshold" else None


@functools.lru_cache(maxsize=256)
def continuous_surfaces(
    graph: tuple[Node, ...], used: frozenset[Ref], ends: frozenset[Ref], surfaces: frozenset[frozenset[Any]]
) -> frozenset[frozenset[Any]]:
    """Those of `surfaces` across which all `ends` are continuous. `used` are the nodes from which the ends derive."""
    found = set()
    for surface in surfaces:
        try:
            if _Crossing(graph, surface).is_continuous(used, ends):
                found.add(surface)
        except (RuntimeError, TypeError, ValueError):  # an operator refused its stand-ins, or the recursion is too deep
            continue
    return frozenset(found)


class _Crossing:
    """The values of nodes next to one surface, with the dimensions (side, distance, stretch, trial)."""

    def __init__(self, graph: tuple[Node, ...], surface: frozenset[Any]) -> None:
        self._graph, self._surface = graph, surface
        self._generator = torch.Generator().manual_seed(0)
        self._values: dict[Ref, Tensor] = {}
        self._free: set[Ref] = set()  # the nodes whose values are random, or derive from such
        self._stretches = torch.tensor(_STRETCHES, dtype=torch.float64).view(1, 1, -1, 1)
        self._distances = torch.tensor(_DISTANCES, dtype=torch.float64).view(1, -1, 1, 1)
        self._bias = self._uniform()  # of random masks, so that many of them are often true at once
        other, operand = sorted(surface, key=lambda x: (graph[x.number].moves, x) if isinstance(x, Ref) else ())
        threshold = self._value(other)
        distance = torch.where(threshold == 0, self._distances, self._distances.clamp(min=1e-15) * threshold.abs())
        step = distance * self._stretches
        self._place(operand, torch.cat([threshold - step, threshold + step]), other in self._free)

    def is_continuous(self, used: frozenset[Ref], ends: frozenset[Ref]) -> bool:
        jumping: set[Ref] = set()
        for ref in sorted(used):
            node = self._graph[ref.number]
            arriving = sum(x in jumping for x in node.inputs)
            if not arriving and surface_of(node) != self._surface:
                continue
            if (value := self._computed(ref)) is None:
                return False
            self._values[ref] = value
            if not _closes(value):
                jumping.add(ref)
            elif arriving == 1 and node.name in ("add", "sub", "rsub"):
                return False  # a sum cannot remove a jump, so rounding did
        return jumping.isdisjoint(ends)

    def _place(self, ref: Ref, value: Tensor, is_free: bool) -> None:
        """Give a node this value, and the operand from which it derives the value that leads to it."""
        self._values[ref] = value
        if is_free:
            self._free.add(ref)
        node = self._graph[ref.number]
        moving = [i for i, x in enumerate(node.args[:2]) if isinstance(x, Ref) and self._graph[x.number].moves]
        if not moving or not (inverse := self._inverse(node, moving[0])):
            return
        source, others = node.args[moving[0]], [x for i, x in enumerate(node.args[:2]) if i != moving[0]]
        known = [] if node.name in _COPIES else [self._value(x) for x in others]
        if source not in self._values:
            self._place(source, inverse(value, *known), is_free or not self._free.isdisjoint(node.inputs))

    def _inverse(self, node: Node, position: int) -> Callable[..., Tensor] | None:
        """The map from the result and the other operand to the one at `position`. It must reach every solution."""
        if node.name in _COPIES:
            return lambda x: x
        if node.kwargs or len(node.args) > 2:
            return None
        if node.name in ("sub", "rsub"):
            return torch.add if (node.name == "sub") == (position == 0) else lambda x, other: other - x
        if node.name in ("mul", "div") and sum(self._graph[x.number].varies for x in node.inputs) == 1:
            return torch.div if node.name == "mul" else None if position else torch.mul
        if node.name == "pow" and node.args[1] == 2:
            return lambda x, _: x.sqrt() * self._signs()
        if node.name == "abs":
            return lambda x: x.where(x >= 0, torch.nan) * self._signs()
        return {"add": torch.sub, "neg": torch.neg}.get(node.name)  # type: ignore[return-value]

    def _value(self, x: Any) -> Tensor:
        """The value of a literal, or of a node that does not jump. A random one stands in for what is not computed."""
        if not isinstance(x, Ref):
            return torch.tensor(x, dtype=torch.float64)
        if x not in self._values:
            value = self._computed(x)
            self._values[x] = self._stand_in(x) if value is None else value
        return self._values[x]

    def _computed(self, ref: Ref) -> Tensor | None:
        node = self._graph[ref.number]
        if node.name == "full":
            return self._value(node.args[0]).bool() if node.dtype == torch.bool else self._value(node.args[0])
        if node.name not in _ELEMENTWISE or node.dtype.is_complex or dict(node.kwargs).get("rounding_mode"):
            return None
        args = [self._argument(node, i) for i in range(len(node.args))]
        is_own = surface_of(node) == self._surface
        if not self._free.isdisjoint(node.inputs):
            self._free.add(ref)
            if node.name not in _ALGEBRAIC and not is_own:
                return None
        if node.name in _COPIES:
            if not node.inputs:  # `vmap` passes on numbers as they are
                return self._value(node.args[0])
            is_exact = node.dtype.is_floating_point or self._graph[node.inputs[0].number].dtype == torch.bool
            return args[0] if is_exact else None
        value = torch.as_tensor(getattr(torch.ops.aten, node.name)(*args, **dict(node.kwargs)))
        if surface_of(node) and not is_own and not _closes(value):
            return None  # another switch, which flips here too but may be held
        return _snapped(value) if node.name == "where" else value

    def _argument(self, node: Node, position: int) -> Any:
        if not isinstance(x := node.args[position], Ref) and node.name != "where":
            return x
        stays_mask = node.dtype == torch.bool or (node.name, position) == ("where", 0)
        return self._value(x) if stays_mask else self._value(x).double()

    def _stand_in(self, ref: Ref) -> Tensor:
        self._free.add(ref)
        node = self._graph[ref.number]
        if node.dtype.is_complex:
            raise TypeError("a real number cannot stand in for a complex one")
        if node.dtype == torch.bool:
            return self._uniform() < self._bias
        value = self._signs() * 1e6 ** (2 * self._uniform() - 1)
        # What moves may vanish on the surface, as the norm does in x / norm(x).
        vanishes = self._uniform() < (0.2 if node.moves else 0)
        return torch.where(vanishes, value * self._distances * self._stretches, value)

    def _signs(self) -> Tensor:
        return (self._uniform() - 0.5).sign()

    def _uniform(self) -> Tensor:
        return torch.rand(_TRIALS, dtype=torch.float64, generator=self._generator)


def _sides(value: Tensor) -> tuple[Tensor, ...]:
    return value.expand(2, len(_DISTANCES), len(_STRETCHES), _TRIALS).unbind()


def _snapped(value: Tensor) -> Tensor:
    """Make the two sides equal in trials where they nearly meet, as an approximation and its formula do."""
    below, above = _sides(value)
    meet = torch.isclose(below[-1, 0], above[-1, 0], rtol=1e-6, atol=0)
    return torch.where(meet & torch.isclose(below, above, rtol=1e-6, atol=0), below, value)


def _closes(value: Tensor) -> bool:
    """Whether the gap between the sides shrinks with the distance, in all trials that give numbers. Some must."""
    below, above = _sides(value.double())
    gap = (above - below).abs()
    near, far = gap[:, 0], gap[:, 1:].amax(1)
    is_open = near.isinf() | (near > 0.8 * far + 1e-14 * below[:, 0].abs())
    return not is_open.any() and bool(gap.isfinite().flatten(0, 1).all(0).any())
