"""The key by which solves count as those of one model, for compiling and for checking gradients."""

import functools
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

from torch import nn

from odeadjoint.core.closure import names_used
from odeadjoint.core.split import Split

_serials: dict[int, object] = {}


def site_of(f: Callable[..., Any]) -> Hashable:
    """Return a key for `f`: its code or its class, and the networks that it refers to.

    The key is the same for a lambda or a wrapper that is made anew for each batch, around new data.
    """
    if type(f) is Split:
        return site_of(f.stiff), site_of(f.nonstiff)
    if isinstance(f, functools.partial):
        return site_of(f.func), *_networks([*f.args, *f.keywords.values()])
    if (code := getattr(f, "__code__", None)) is None:
        return type(f), *_networks([f] if isinstance(f, nn.Module) else list(getattr(f, "__dict__", {}).values()))
    names = getattr(f, "__globals__", {})
    return code, *_networks(owners_of(f) + [names[x] for x in names_used(code) if x in names])


def owners_of(f: Callable[..., Any]) -> list[Any]:
    """Return the object of a method, and what a function closes over."""
    owners = [f.__self__] if hasattr(f, "__self__") else []
    for cell in getattr(f, "__closure__", None) or ():
        with suppress(ValueError):  # a name that is not yet bound
            owners.append(cell.cell_contents)
    return owners


def _networks(values: list[Any]) -> list[Hashable]:
    layers = [_first_layer(x) for x in values if issubclass(type(x), nn.Module)]
    return [_serial_of(x) for x in layers if x is not None]


def _first_layer(module: nn.Module | None) -> nn.Module | None:
    """Return the first module within `module` that has parameters of its own."""
    if module is None or (attributes := vars(module)).get("_parameters"):
        return module
    layers = map(_first_layer, attributes.get("_modules", {}).values())
    return next((x for x in layers if x is not None), None)


def _serial_of(module: nn.Module) -> Hashable:
    """Unlike its id, this key does not pass to a later object."""
    if (serial := _serials.get(key := id(module))) is None:
        weakref.finalize(module, _serials.pop, key, None).atexit = False
        serial = _serials.setdefault(key, object())
    return serial
