"""A snapshot of the Python variables that `f` can see.

It covers attributes, closure cells, the globals that the code names, and the contents of lists and
dicts. It serves to notice side effects, to put rebound variables back for the backward pass, and
to name parameters.
"""

import functools
import types
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

_MISSING = object()
_MAX_DEPTH = 5  # links followed from `f`. A module's submodules count as none.
_MAX_ITEMS = 1024  # larger containers are data, of which only the length is watched
_OPAQUE = (Tensor, np.ndarray, str, bytes, int, float, complex, type, types.ModuleType, type(None))
_LIBRARIES = ("torch", "numpy", "logging", "threading", "odeadjoint")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}

Variable = tuple[Any, Any]  # a dict and a key, a list and an index, or a closure cell and its name


class Scope:
    def __init__(self, f: Any, args: tuple[Any, ...]) -> None:
        self._variables: list[tuple[Variable, str, Any]] = []
        self._lengths: list[tuple[Any, str, int]] = []
        self._pending = deque([(f, "", 0), (args, "args", 0)])
        visited = {}
        while self._pending:
            value, path, depth = self._pending.popleft()
            if id(value) not in visited:
                visited[id(value)] = value
                self._visit(value, path, depth)

    def first_change(self) -> str | None:
        """The name of a variable that has changed since the snapshot, if any has."""
        for variable, path, value in self._variables:
            if _get(variable) is not value:
                return path
        return next((path for container, path, length in self._lengths if len(container) != length), None)

    def forget_changes(self) -> None:
        """Stop following variables that have changed. They are the field's own state, such as counters."""
        self._variables = [entry for entry in self._variables if _get(entry[0]) is entry[2]]

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give every variable its value from the snapshot, for the duration of the block."""
        swaps = [
            (variable, value, now) for variable, _, value in self._variables if (now := _get(variable)) is not value
        ]
        for variable, value, _ in swaps:
            _set(variable, value)
        try:
            yield
        finally:
            for variable, _, now in swaps:
                _set(variable, now)

    def tensor_names(self) -> dict[int, str]:
        """The shortest path from `f` to each tensor, by the tensor's id."""
        return {id(value): path for _, path, value in reversed(self._variables) if isinstance(value, Tensor)}

    def _follow(self, value: Any, path: str, depth: int) -> None:
        if depth <= _MAX_DEPTH and not isinstance(value, _OPAQUE):
            self._pending.append((value, path, depth))

    def _watch(self, container: Any, key: Any, path: str, depth: int) -> None:
        value = _get((container, key))
        self._variables.append(((container, key), path, value))
        self._follow(value, path, depth)

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value, depth + 1)
        elif isinstance(value, types.MethodType):
            self._follow(value.__self__, path, depth)
            self._follow(value.__func__, path, depth)
        elif isinstance(value, functools.partial):
            self._follow(value.func, path, depth)
            self._follow(value.args, _join(path, "args"), depth)
            self._follow(value.keywords, path, depth)
        elif isinstance(value, dict | list | tuple | set | deque):
            self._visit_container(value, path, depth + 1)
        elif isinstance(value, nn.Module):
            self._visit_module(value, path, depth)
        elif hasattr(value, "__dict__") and not _is_library(type(value)):
            self._visit_container(vars(value), path, depth + 1)
            self._follow(type(value).__call__ if callable(value) else None, path, depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(cell, name, name, depth)
        if _is_library(function):
            return
        for name in _names_used(function.__code__):
            if name in function.__globals__:
                self._watch(function.__globals__, name, name, depth)
        defaults = function.__defaults__ or ()
        names = function.__code__.co_varnames[: function.__code__.co_argcount]
        self._visit_container(dict(zip(names[::-1], defaults[::-1], strict=False)), "", depth)
        self._visit_container(vars(function), function.__name__, depth)

    def _visit_container(self, container: Any, path: str, depth: int) -> None:
        self._lengths.append((container, path or "its attributes", len(container)))
        if len(container) > _MAX_ITEMS or isinstance(container, set):
            return
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            self._watch(container, key, _join(path, key), depth)

    def _visit_module(self, module: nn.Module, path: str, depth: int) -> None:
        attributes = vars(module)
        self._lengths.append((attributes, path or "its attributes", len(attributes)))
        for table in _MODULE_TABLES:
            if isinstance(attributes[table], dict):
                for key in attributes[table]:
                    self._watch(attributes[table], key, _join(path, key), depth)
        for key in attributes:
            if key not in _MODULE_INTERNALS:
                self._watch(attributes, key, _join(path, key), depth + 1)
        if not _is_library(type(module)):
            self._follow(type(module).forward, path, depth)
        for hooks in (attributes["_forward_hooks"], attributes["_forward_pre_hooks"]):
            if hooks:
                self._follow(hooks, path, depth)


def _is_library(definition: Any) -> bool:
    return str(definition.__module__).split(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def _names_used(code: types.CodeType) -> tuple[str, ...]:
    nested = [name for item in code.co_consts if isinstance(item, types.CodeType) for name in _names_used(item)]
    return tuple(dict.fromkeys([*code.co_names, *nested]))


def _join(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _get(variable: Variable) -> Any:
    container, key = variable
    if isinstance(container, dict):
        return dict.get(container, key, _MISSING)
    try:
        return container.cell_contents if isinstance(container, types.CellType) else container[key]
    except (ValueError, IndexError):
        return _MISSING


def _set(variable: Variable, value: Any) -> None:
    container, key = variable
    if isinstance(container, types.CellType):
        if value is _MISSING:
            del container.cell_contents
        else:
            container.cell_contents = value
    elif isinstance(container, dict) and value is _MISSING:
        del container[key]
    elif isinstance(container, dict) or key < len(container):
        container[key] = value
