"""What is public must keep working, so nothing may become public without being in the manual."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch

import odeadjoint as oa

DOCS = Path(__file__).parents[2] / "docs"
OF_THE_AUDIT = ("Report", "Finding", "AdjointResult")
OF_OTHER_LIBRARIES = ("odeint", "sdeint")


def words_in_code(page):
    prose = re.sub(r"```.*?```", "", (DOCS / page).read_text(), flags=re.DOTALL)
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]*)`", prose))))


def parts_of(name):
    value = getattr(oa, name)
    if name.startswith(OF_OTHER_LIBRARIES) or (inspect.isclass(value) and issubclass(value, Exception)):
        return []
    if value is oa.Status:
        return [x.name for x in value]
    parts = list(inspect.signature(value.apply if value is oa.ODEFunction else value).parameters)
    return parts + (list(vars(value)) if dataclasses.is_dataclass(value) else [])


def test_the_namespace_holds_only_what_it_lists():
    assert {name for name, x in vars(oa).items() if name[0] != "_" and not inspect.ismodule(x)} == set(oa.__all__)


@pytest.mark.parametrize("name", oa.__all__)
def test_each_name_argument_and_attribute_is_in_the_reference(name):
    documented = words_in_code("api.md") | (words_in_code("audit.md") if name in OF_THE_AUDIT else set())
    assert {x for x in (name, *parts_of(name)) if x[0] != "_"} <= documented


@pytest.mark.parametrize("adjoint", [oa.Checkpoint, oa.Interpolate, oa.Backsolve])
def test_the_order_of_an_adjoints_options_is_not_public(adjoint):
    assert {x.kind for x in inspect.signature(adjoint).parameters.values()} == {inspect.Parameter.KEYWORD_ONLY}


def test_odeint_dense_returns_only_a_function():
    function = oa.odeint_dense(lambda t, y: -y, torch.ones(()), 0.0, 1.0)
    assert not [x for x in dir(function) if x[0] != "_"]
