"""Loading of a problem from a file, with the lines that define its parts."""

import ast
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from odeadjoint.auditing.problem import AuditedProblem
from odeadjoint.auditing.python_file import CannotAudit, execute, existing_file, parse
from odeadjoint.auditing.recorder import AuditRecorder, describe
from odeadjoint.auditing.sites import Place
from odeadjoint.compat.sde_checks import is_sde
from odeadjoint.core.errors import a_type

_REQUIRED, _OPTIONAL = ("f", "y0", "t"), ("args", "loss", "options")
_SDE_NAMES = {"sde": "f", "ts": "t"}


def locate(spec: str) -> tuple[Path, str | None]:
    """Split `file[:name]` into the file and the name. A path may itself hold a colon."""
    file, colon, name = spec.rpartition(":")
    if colon and name.isidentifier() and not Path(spec).is_file():
        return existing_file(file), name
    return existing_file(spec), None


def load_problem(path: Path, name: str | None, recorder: AuditRecorder) -> AuditedProblem:
    tree = parse(path)
    with _reported(f"{path.name} cannot be imported", recorder):
        found: Any = vars(recorder.run(lambda: execute(path, tree, "__problem__"), setting_up=True))
    scopes: list[ast.AST] = [tree]
    if name is not None:
        if name not in found:
            raise CannotAudit(f"{path.name} does not define {name}")
        with _reported(f"{path.name}:{name} failed", recorder):
            found = recorder.run(found[name], setting_up=True) if callable(found[name]) else found[name]
        scopes += [node for node in tree.body if isinstance(node, ast.FunctionDef) and node.name == name]
    parts = _parts(found, path.name if name is None else f"the result of {path.name}:{name}")
    lines = {key: Place(str(path), line) for scope in scopes for key, line in _definitions(scope)}
    lines |= {name: lines[alias] for alias, name in _SDE_NAMES.items() if alias in lines and is_sde(parts["f"])}
    return AuditedProblem(**parts, lines=lines, source=Place(str(path), getattr(scopes[-1], "lineno", 1)))


@contextmanager
def _reported(what: str, recorder: AuditRecorder) -> Iterator[None]:
    """Turn any exception in the block into `CannotAudit`, with the user's line."""
    try:
        yield
    except (Exception, SystemExit) as error:
        place = recorder.locator.place_of(error)
        at = f" ({Path(place.file).name}, line {place.line})" if place else ""
        raise CannotAudit(f"{what}: {describe(error)}{at}") from error


def _parts(found: Any, owner: str) -> dict[str, Any]:
    """Return the problem's parts by name, from a sequence, a mapping or an object's attributes."""
    names = _REQUIRED + _OPTIONAL
    if isinstance(found, tuple | list) and not hasattr(found, "_fields"):
        found = dict(zip(names, found, strict=False))
    elif not isinstance(found, Mapping):
        found = {name: getattr(found, name, None) for name in (*names, *_SDE_NAMES)}
    if is_sde(found.get("sde")):
        found = {**found, **{name: found[alias] for alias, name in _SDE_NAMES.items() if found.get(alias) is not None}}
    parts = {name: found[name] for name in names if found.get(name) is not None}
    if missing := [name for name in _REQUIRED if name not in parts]:
        raise CannotAudit(f"{owner} lacks {', '.join(missing)}. A problem needs f, y0 and t. For a script, pass --run.")
    if not isinstance(parts.get("options", {}), Mapping):
        raise CannotAudit(f"options must be a dict, but in {owner} it is {a_type(parts['options'])}")
    return parts


def _definitions(scope: ast.AST) -> Iterator[tuple[str, int]]:
    """Each variable, keyword and dict key in the body of `scope`, with its line. Inner functions are left out."""
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id, node.lineno
        elif isinstance(node, ast.keyword) and node.arg and not _passes_on(node.value, node.arg):
            yield node.arg, node.lineno
        elif isinstance(node, ast.Dict):
            for key, value in zip(node.keys, node.values, strict=True):
                if isinstance(key, ast.Constant) and isinstance(key.value, str) and not _passes_on(value, key.value):
                    yield key.value, key.lineno
        if not isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.comprehension):
            yield from _definitions(node)


def _passes_on(value: ast.AST, name: str) -> bool:
    return isinstance(value, ast.Name) and value.id == name
