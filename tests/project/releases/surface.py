"""The public interface of the odeadjoint that is imported, as plain data, and what counts as breaking it."""

import ast
import enum
import inspect
import typing
from contextlib import suppress

import torch
import typer
from project.releases import models
from torch import nn

import odeadjoint as oa
from odeadjoint.cli import app

RESULTS = ("Solution", "Stats", "Gradient", "Report", "Finding", "AdjointResult")  # their constructors are private
METHODS = ("Solution.__call__", "NeuralODE.forward", "ODEFunction.apply", "Report.to_dict")
CHOICES = {
    "method": ("tsit5", "dopri5", "kvaerno5", "dopri8", "bosh3", "heun", "rk4", "midpoint", "euler"),
    "adjoint": ("checkpoint", "interpolate", "backsolve", "direct"),
}


def describe():
    """`signatures` holds parameter lists. `members` holds lists to which a later release may only add."""
    report = oa.audit(lambda t, y: -y * t.item(), torch.ones(1), [0, 0.1], rtol=1e-3)
    members = {"odeadjoint": oa.__all__, "Status values": [f"{x.name}={x.value}" for x in oa.Status]}
    members |= attributes(report) | bases() | json_keys(report) | accepted_choices() | command_choices()
    return {
        "signatures": signatures() | command_signatures(),
        "members": {name: " ".join(values) for name, values in members.items()},
    }


def signatures():
    public = {name: getattr(oa, name) for name in oa.__all__ if name not in (*RESULTS, "Status", "ODEFunction")}
    public = {name: x for name, x in public.items() if not (inspect.isclass(x) and issubclass(x, Exception))}
    public |= {name: getattr(getattr(oa, name.split(".")[0]), name.split(".")[1]) for name in METHODS}
    return {name: parameter_list(inspect.signature(x).parameters.values()) for name, x in public.items()}


class Name(str):
    """Stands for a default that is a function, whose repr would hold an address."""

    __repr__ = str.__str__


def parameter_list(parameters):
    def plain(x):
        return x.replace(
            annotation=x.empty, default=Name(x.default.__name__) if inspect.isfunction(x.default) else x.default
        )

    return str(inspect.Signature([plain(x) for x in parameters]))


def attributes(report):
    results, layer = models.results(), models.models()["checkpoint"]
    examples = [*models.options().values(), *results.values(), results["solution"].stats]
    examples += [layer, report, report.findings[0], report.adjoints[0]]
    inherited = set(dir(nn.Module())) | {"extra_repr"}
    return {
        f"{type(x).__name__} attributes": [name for name in dir(x) if name[0] != "_" and name not in inherited]
        for x in examples
    }


def bases():
    known = [getattr(oa, name) for name in oa.__all__]
    known += [RuntimeError, UserWarning, int, nn.Module, torch.autograd.Function]
    found = {name: getattr(getattr(oa, name), "__mro__", ())[1:] for name in oa.__all__}
    found = {f"{name} bases": [x.__name__ for x in classes if x in known] for name, classes in found.items()}
    return {name: classes for name, classes in found.items() if classes}


def json_keys(report):
    data = report.to_dict()
    nested = {f"audit JSON {name}": list(data[name][0]) for name in ("findings", "adjoints")}
    return {"audit JSON": list(data), "audit JSON version": [str(data["version"])], **nested}


def accepted_choices():
    def is_accepted(**option):
        with suppress(ValueError):
            return oa.solve(lambda t, y: -y, torch.ones(1), [0, 0.1], dt=0.1, engine="eager", **option).success

    return {f"solve {name}": [x for x in values if is_accepted(**{name: x})] for name, values in CHOICES.items()}


def commands():
    return {f"odeadjoint {name}": command.params for name, command in typer.main.get_command(app).commands.items()}


def command_signatures():
    """A command's arguments are written as positional parameters, and its flags as keyword-only ones."""

    def parameter(x):
        kind = inspect.Parameter.KEYWORD_ONLY if x.opts[0][0] == "-" else inspect.Parameter.POSITIONAL_ONLY
        default = inspect.Parameter.empty if x.required else getattr(x.default, "value", x.default)
        return inspect.Parameter(x.opts[0].lstrip("-").replace("-", "_"), kind, default=default)

    return {name: parameter_list(map(parameter, parameters)) for name, parameters in commands().items()}


def command_choices():
    """The values that a flag takes, from the enumeration in its annotation."""
    return {
        f"odeadjoint {command.callback.__name__} --{name}": [x.value for x in kind]
        for command in app.registered_commands
        for name, hint in typing.get_type_hints(command.callback).items()
        for kind in typing.get_args(hint) or [hint]
        if isinstance(kind, enum.EnumType)
    }


def breaks(old, new):
    """Every way in which the description `new` would break a program that was written for `old`."""
    for name, members in old["members"].items():
        kept = new["members"].get(name, "").split()
        yield from (f"{name}: {member} is gone" for member in members.split() if member not in kept)
    for name, signature in old["signatures"].items():
        faults = signature_breaks(signature, new["signatures"][name]) if name in new["signatures"] else ["it is gone"]
        yield from (f"{name}: {fault}" for fault in faults)


class Parameters:
    """A parsed parameter list. `defaults` holds source text, or None for a required parameter."""

    def __init__(self, text):
        tree = ast.parse(f"def f{text}: pass").body[0].args
        self.positional = [x.arg for x in tree.posonlyargs + tree.args]
        self.keywords = [x.arg for x in tree.args + tree.kwonlyargs]
        self.variadic = {stars for stars, x in (("*args", tree.vararg), ("**kwargs", tree.kwarg)) if x}
        defaults = [None] * (len(self.positional) - len(tree.defaults)) + tree.defaults + tree.kw_defaults
        names = self.positional + [x.arg for x in tree.kwonlyargs]
        self.defaults = {name: x and ast.unparse(x) for name, x in zip(names, defaults, strict=True)}


def signature_breaks(old_text, new_text):
    old, new = Parameters(old_text), Parameters(new_text)
    # A new positional parameter would take the first of *args.
    if old.positional != (new.positional if "*args" in old.variadic else new.positional[: len(old.positional)]):
        yield f"the positional parameters were {old.positional}, and are {new.positional}"
    yield from (f"{name} is no longer a keyword" for name in old.keywords if name not in new.keywords)
    yield from (f"{stars} is gone" for stars in old.variadic - new.variadic)
    for name, default in new.defaults.items():
        if name not in old.defaults and default is None:
            yield f"{name} is new and required"
        elif old.defaults.get(name) not in (None, default):
            yield f"the default of {name} was {old.defaults[name]}, and is {default or 'gone'}"
