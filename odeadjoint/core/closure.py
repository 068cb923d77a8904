"""A snapshot of the Python variables that `f` can see.

It covers attributes, closure cells, the globals that the code names, and the contents of small lists,
dicts and arrays. It serves to notice side effects, to put rebound variables back for the backward pass, and
to name parameters.
"""

import functools
import itertools
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from torch import Tensor, nn

from odeadjoint.core.host import Array
from odeadjoint.core.torch_private import hook_tables

_MISSING = object()
_NUMBERS = {int, float}
_MAX_DEPTH = 5  # links followed from `f`. A module's submodules count as none.
_MAX_ITEMS = 512  # larger containers and arrays are data, of which only the length is watched
_MAX_ITEMS_IN_ALL = 2048  # containers nearest to `f` come first
_OPAQUE = (Tensor, str, bytes, int, float, complex, types.ModuleType, type(None))
_LIBRARIES = ("torch", "numpy", "logging", "threading", "odeadjoint", "builtins", "typing", "abc")
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}

Variable = tuple[Any, Any]  # a dict and a key, a sequence and an index, or any other object and an attribute


class StandIn:
    """What a variable holds for the length of one call. To a snapshot, as in another thread, it is the `origin`."""

    origin: Any


class ClosureSnapshot:
    def __init__(self, f: Any, args: tuple[Any, ...], others: dict[str, Any] | None = None) -> None:
        """`others` are further functions and tensors of the solve, by name."""
        self._variables: list[tuple[Variable, str, Any]] = []
        self._lengths: list[tuple[Any, str, int]] = []
        self._arrays: list[tuple[Array, str, Array]] = []
        self._own: set[int] | None = None  # the ids of the variables that `f` rebinds, once that is known
        self._displaced: list[tuple[Variable, Any, Any]] | None = None  # in `restored`: the old and the present value
        self._ignored: list[Variable] = []  # whose changes `first_change` overlooks
        self._room = _MAX_ITEMS_IN_ALL
        self._beside_next: set[Any] = set()  # the names in functions that call `next`
        self._pending = deque([(f, "", 0), (args, "args", 0)])
        for name, value in (others := dict(others or {})).items():
            self._variables.append(((others, name), name, value))
            self._follow(value, "" if callable(value) and not isinstance(value, nn.Module) else name, 0)
        visited = {}
        while self._pending:
            value, path, depth = self._pending.popleft()
            if id(value) not in visited:
                visited[id(value)] = value
                try:
                    self._visit(value, path, depth)
                except Exception:
                    continue  # an object that resists inspection, such as a dead weak proxy, is left to other checks

    def first_change(self, of_numbers: bool = True) -> str | None:
        """The name of a variable that has changed since the snapshot, if any has."""
        for variable, path, value in self._changed():
            if not self._is_ignored(variable) and (
                of_numbers or not {type(value), type(value_of(variable))} <= _NUMBERS
            ):
                return path
        resized = (path for container, path, length in self._lengths if len(container) != length)
        rewritten = (path for array, path, copy in self._arrays if array.tobytes() != copy.tobytes())
        return next(itertools.chain(resized, rewritten), None)

    def has_grown(self) -> bool:
        """Whether a list or a set has another length, which `rewind` does not undo."""
        return any(len(x) != length and not isinstance(x, dict) for x, _, length in self._lengths)

    def iterator(self) -> str | None:
        """The name of an iterator that `f` may advance, which no snapshot shows."""
        if not self._beside_next:
            return None
        found = [path for _, path, value in self._variables if issubclass(type(value), Iterator)]
        return next((path for path in found if path.rpartition(".")[2] in self._beside_next), None)

    def _changed(self) -> list[tuple[Variable, str, Any]]:
        # Most variables are a dict's, and are asked for in every solve.
        suspects = [
            x for x in self._variables if type(x[0][0]) is not dict or x[0][0].get(x[0][1], _MISSING) is not x[2]
        ]
        return [x for x in suspects if value_of(x[0]) is not x[2]]

    def changed_numbers(self) -> dict[tuple[int, str], float]:
        """By how much each variable has changed that was and is a Python number, by its position and its name."""
        if not (changed := {(id(x[0][0]), x[0][1]): x for x in self._changed() if not self._is_ignored(x[0])}):
            return {}
        places = {id(x): place for place, x in enumerate(self._variables)}
        pairs = {(places[id(x)], x[1]): (value_of(x[0]), x[2]) for x in changed.values()}
        return {place: new - old for place, (new, old) in pairs.items() if {type(new), type(old)} <= _NUMBERS}

    def numbers_at(self, places: list[tuple[int, str]]) -> list[Variable]:
        """The variables that `changed_numbers` gave for an alike snapshot, or none unless all are found."""
        entries = [x for place, name in places for x in self._variables[place : place + 1] if x[1] == name]
        found = [variable for variable, _, _ in entries if type(value_of(variable)) in (int, float)]
        return found if len(found) == len(places) else []

    def ignore(self, variables: list[Variable]) -> None:
        self._ignored = variables

    def _is_ignored(self, variable: Variable) -> bool:
        return any(container is variable[0] and key == variable[1] for container, key in self._ignored)

    def refresh(self) -> None:
        """Take every variable's present value as the one to go back to."""
        self._variables = [(variable, path, value_of(variable)) for variable, path, _ in self._variables]
        self._arrays = [(array, path, array.copy()) for array, path, _ in self._arrays]

    def rewind(self) -> None:
        """Give every variable its value from the snapshot."""
        for variable, _, value in self._variables:
            if value_of(variable) is not value:
                set_value(variable, value)
        for array, _, copy in self._arrays:
            _overwrite(array, copy)

    def settle(self) -> None:
        """Accept the changes that `f` made. Numbers that it changed are counters, and are left to it from now on."""
        self._arrays, self._own = [entry for entry in self._arrays if entry[0].tobytes() == entry[2].tobytes()], set()
        if not self._changed():
            return
        current = [(variable, path, value_of(variable), value) for variable, path, value in self._variables]
        kept = [entry for entry in current if entry[2] is entry[3] or type(entry[2]) not in (int, float)]
        self._variables = [entry[:3] for entry in kept]
        self._own = {id(entry[0]) for entry in kept if entry[2] is not entry[3]}

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Give every variable its value from the snapshot for the duration of the block, and its present one after.

        What `f` writes to its own variables meanwhile is undone. Any other write, such as another thread's, stays.
        """
        was_restored = self._displaced is not None
        self._give_back()
        self._displace()
        try:
            with self.arrays_restored():
                yield
        finally:
            self._give_back()
            if was_restored:
                self._displace()

    @contextmanager
    def arrays_restored(self) -> Iterator[None]:
        """The same for the contents of NumPy arrays alone."""
        changed = [(array, copy, array.copy()) for array, _, copy in self._arrays if array.tobytes() != copy.tobytes()]
        for array, copy, _ in changed:
            _overwrite(array, copy)
        try:
            yield
        finally:
            for array, copy, present in changed:
                if array.tobytes() == copy.tobytes():
                    _overwrite(array, present)

    @contextmanager
    def released(self) -> Iterator[None]:
        """Within `restored`, run a callback on the present values. What it changes is left to it from now on."""
        self._give_back()
        before = [value_of(variable) for variable, _, _ in self._variables]
        arrays = [array.tobytes() for array, _, _ in self._arrays]
        try:
            yield
        finally:
            self._variables = [x for x, old in zip(self._variables, before, strict=True) if value_of(x[0]) is old]
            self._arrays = [x for x, old in zip(self._arrays, arrays, strict=True) if x[0].tobytes() == old]
            self._displace()

    def is_disturbed(self) -> bool:
        """Within `restored`, whether something other than `f` has rebound a variable."""
        return any(value_of(x) is not value and not self._is_own(x) for x, _, value in self._variables)

    def _is_own(self, variable: Variable) -> bool:
        return self._own is None or id(variable) in self._own

    def _displace(self) -> None:
        self._displaced = []
        for variable, _, value in self._variables:
            if (present := value_of(variable)) is not value or self._is_own(variable):
                self._displaced.append((variable, value, present))
            if present is not value:
                set_value(variable, value)

    def _give_back(self) -> None:
        displaced, self._displaced = self._displaced or [], None
        for variable, value, present in reversed(displaced):
            if (now := value_of(variable)) is not present and (now is value or self._is_own(variable)):
                set_value(variable, present)

    def tensor_names(self) -> dict[int, str]:
        """The shortest path from `f` to each tensor, by the tensor's id."""
        return {id(value): path for _, path, value in reversed(self._variables) if issubclass(type(value), Tensor)}

    def values(self) -> list[Any]:
        return [value for _, _, value in self._variables]

    def _follow(self, value: Any, path: str, depth: int) -> None:
        if depth <= _MAX_DEPTH and not issubclass(type(value), _OPAQUE):
            self._pending.append((value, path, depth))

    def _watch(self, container: Any, key: Any, path: str, depth: int) -> None:
        value = value_of((container, key))
        self._variables.append(((container, key), path, value))
        self._follow(value, path, depth)

    def _watch_all(self, entries: dict[str, Any], keys: Iterable[str], path: str, depth: int) -> None:
        """`_watch` for many entries of one dict."""
        prefix = path and f"{path}."
        for key in keys:
            value = entries[key]
            if issubclass(type(value), _OPAQUE):
                self._variables.append(((entries, key), f"{prefix}{key}", value))
            else:
                self._watch(entries, key, f"{prefix}{key}", depth)

    def _visit(self, value: Any, path: str, depth: int) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value, depth + 1)
        elif isinstance(value, types.MethodType):
            self._follow(value.__self__, path, depth)
            self._follow(value.__func__, path, depth)
        elif isinstance(value, functools.partial):
            self._follow(value.func, path, depth)
            self._follow(value.args, join_path(path, "args"), depth)
            self._follow(value.keywords, path, depth)
        elif isinstance(value, dict | list | tuple | set | deque):
            self._visit_container(value, path, depth + 1)
        elif isinstance(value, nn.Module):
            self._visit_module(value, path, depth)
        elif isinstance(value, np.ndarray):
            if value.size <= _MAX_ITEMS and value.flags.writeable and not value.dtype.hasobject:
                self._arrays.append((value, path, value.copy()))
        elif isinstance(value, type):
            self._visit_class(value, None, path, depth)
        elif not _is_library(type(value)):
            self._visit_container(getattr(value, "__dict__", ()), path, depth + 1)
            self._visit_class(type(value), value, path, depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            self._watch(cell, "cell_contents", name, depth)
        if _is_library(function):
            return
        used = names_used(function.__code__)
        if "next" in used:
            self._beside_next.update(used, function.__code__.co_freevars, function.__code__.co_consts)
        for name in filter(function.__globals__.__contains__, used):
            self._watch(function.__globals__, name, name, depth)
            module = function.__globals__[name]
            if isinstance(module, types.ModuleType) and module.__name__.split(".")[0] not in _LIBRARIES:
                for attribute in filter(vars(module).__contains__, used):
                    self._watch(vars(module), attribute, f"{name}.{attribute}", depth)
        if defaults := function.__defaults__:
            names = function.__code__.co_varnames[: function.__code__.co_argcount]
            self._visit_container(dict(zip(names[::-1], defaults[::-1], strict=False)), "", depth)
        self._visit_container(vars(function), function.__name__, depth)

    def _visit_container(self, container: Any, path: str, depth: int) -> None:
        self._lengths.append((container, path or "its attributes", len(container)))
        if len(container) > min(_MAX_ITEMS, self._room) or isinstance(container, set):
            return
        self._room -= len(container)
        for key in list(container) if isinstance(container, dict) else range(len(container)):
            self._watch(container, key, join_path(path, key), depth)

    def _visit_module(self, module: nn.Module, path: str, depth: int) -> None:
        attributes = vars(module)
        self._lengths.append((attributes, path or "its attributes", len(attributes)))
        for table in _MODULE_TABLES:
            if isinstance(entries := attributes.get(table), dict) and entries:
                self._watch_all(entries, entries, path, depth)
        self._watch_all(attributes, [key for key in attributes if key not in _MODULE_INTERNALS], path, depth + 1)
        self._visit_class(type(module), module, path, depth)
        for hooks in hook_tables(module):
            self._follow(hooks, path, depth)

    def _visit_class(self, kind: type, instance: Any, path: str, depth: int) -> None:
        for owner, name, member in _members(kind):
            if isinstance(member, types.FunctionType):
                self._follow(member, path, depth)
            elif not isinstance(member, types.MemberDescriptorType):
                self._watch(owner, name, join_path(path, name), depth + 1)
                # An instance may come to hide its class's value.
                if hasattr(instance, "__dict__") and name not in vars(instance):
                    self._watch(vars(instance), name, join_path(path, name), depth + 1)
            elif instance is not None:
                self._watch(instance, name, join_path(path, name), depth + 1)


@functools.lru_cache(maxsize=256)
def _members(kind: type) -> list[tuple[type, str, Any]]:
    """The data and slots of a user's class, and the methods that calling an instance can reach."""
    members = [(owner, *item) for owner in kind.__mro__ if not _is_library(owner) for item in vars(owner).items()]
    called = ["__call__", "forward"]
    for wanted in called:
        for _, name, member in members:
            if name == wanted and isinstance(member, types.FunctionType):
                called += [used for used in names_used(member.__code__) if used not in called]

    def matters(name: str, member: Any) -> bool:
        if isinstance(member, types.FunctionType):
            return name in called
        is_data = isinstance(member, types.MemberDescriptorType) or not hasattr(member, "__get__")
        return is_data and not name.startswith(("__", "_abc"))

    return [entry for entry in members if matters(*entry[1:])]


def _is_library(definition: Any) -> bool:
    return str(definition.__module__).split(".")[0] in _LIBRARIES


@functools.lru_cache(maxsize=1024)
def names_used(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that `code` names."""
    nested = [name for item in code.co_consts if isinstance(item, types.CodeType) for name in names_used(item)]
    return tuple(dict.fromkeys([*code.co_names, *nested]))


def join_path(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)


def _overwrite(array: Array, values: Array) -> None:
    if array.flags.writeable and array.shape == values.shape and array.tobytes() != values.tobytes():
        array[...] = values


def value_of(variable: Variable) -> Any:
    value = raw_value_of(variable)
    return value.origin if issubclass(type(value), StandIn) else value


def raw_value_of(variable: Variable) -> Any:
    container, key = variable
    if isinstance(container, dict):
        return dict.get(container, key, _MISSING)
    try:
        if isinstance(container, type):
            return vars(container).get(key, _MISSING)
        return object.__getattribute__(container, key) if isinstance(key, str) else container[key]
    except (AttributeError, ValueError, IndexError):
        return _MISSING


def set_value(variable: Variable, value: Any) -> None:
    container, key = variable
    if isinstance(container, dict):
        container[key] = value
        if value is _MISSING:
            del container[key]
    elif isinstance(key, str):
        # As the base types do it, which also works on a frozen dataclass.
        base: Any = type if isinstance(container, type) else object
        base.__setattr__(container, key, value)
        if value is _MISSING:
            base.__delattr__(container, key)
    elif key < len(container):
        container[key] = value
