"""`f` and its Jacobian as NumPy arrays. The search analyses them on the host, whatever the device and the dtype."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from odeadjoint.api.request import Request
from odeadjoint.core.discovery import Watcher
from odeadjoint.core.field import EagerField
from odeadjoint.core.host import Array, upload
from odeadjoint.core.isolation import isolated
from odeadjoint.core.layout import Layout


class Point(NamedTuple):
    """States and slopes of shape (rows, width), and Jacobians of shape (rows, width, width)."""

    y: Array
    slope: Array
    jacobian: Array

    @property
    def is_finite(self) -> Array:
        return np.asarray(np.isfinite(self.y + self.slope + self.jacobian.sum(axis=2)).all(axis=1))

    @property
    def terms(self) -> Array:
        """The size of the terms that each slope sums, to which its rounding error is proportional."""
        return np.asarray(np.abs(self.slope) + times(np.abs(self.jacobian), np.abs(self.y)))

    def where(self, rows: Array, other: "Point") -> "Point":
        return Point(*(in_rows(rows, a, b) for a, b in zip(self, other, strict=True)))


class HostField:
    """An autonomous, deterministic `f`, for states like `y0`."""

    def __init__(self, request: Request, layout: Layout, y0: Tensor) -> None:
        self.field = EagerField(request.f, request.args, layout, y0.requires_grad, needs_jacobian=True)
        self.like, self.time = y0.detach(), y0.new_zeros(len(y0), 1)
        self.check(to_host(y0))
        self.eps = self.field.function.eps

    def check(self, y: Array) -> None:
        """Raise unless `f` is a function of the state alone at `y`, and precise enough for Newton's method."""
        field = self.field
        field.probe(self.time, upload(y, self.like), Watcher)
        if field.reads_time:
            raise ValueError(
                "f reads t, but an equilibrium needs an f that does not change with time. "
                "To hold the time fixed, pass `lambda t, y: f(t_fixed, y)`."
            )
        if field.function.draws:
            raise ValueError("f draws random numbers, so it has no equilibrium. Call eval(), or draw them beforehand.")
        if field.function.eps > torch.finfo(torch.float32).eps:
            raise TypeError("steady_state needs float32 or float64. Turn autocast off, and widen y0 and f.")

    def at(self, y: Array) -> Point:
        state = upload(y, self.like)
        with torch.no_grad():
            slope, activations = self.field.linearize(self.time, state)
            with isolated(self.field.parameters):
                return Point(*map(to_host, (state, slope, self.field.jacobian(activations, state))))


def to_host(x: Tensor) -> Array:
    return x.numpy(force=True).astype(np.float64)


def times(matrices: Array, vectors: Array) -> Array:
    return np.asarray((matrices @ vectors[:, :, None])[:, :, 0])


def in_rows(rows: Array, chosen: Array, other: Array | float) -> Array:
    return np.where(rows.reshape(-1, *[1] * (chosen.ndim - 1)), chosen, other)


def finite(x: Array) -> Array:
    """`x` with zeros in place of NaN and infinity."""
    return np.where(np.isfinite(x), x, 0.0)


def spread(y: Array, seed: int) -> Array:
    """Arbitrary numbers in [0.25, 1], one for each column of `y`, so that a row's result is the same in any batch."""
    return np.asarray(np.random.default_rng(seed).uniform(0.25, 1.0, y.shape[1]))


def spectral_radius(matrices: Array, rows: Array) -> Array:
    """That of each matrix in these `rows`. It is infinite in the others, and where a matrix is not finite."""
    radius, rows = np.full(len(rows), np.inf), rows & np.isfinite(matrices).all(axis=(1, 2))
    radius[rows] = np.abs(np.linalg.eigvals(matrices[rows])).max(axis=1)
    return radius
