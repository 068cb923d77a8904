"""A program written for an earlier release keeps working, and what it stored opens whole."""

import dataclasses
import inspect
import io
import json
import pickle
import pickletools
import typing
import zipfile
from pathlib import Path

import pytest
import torch
from project.releases import models, surface, write
from support.helpers import assert_near

import odeadjoint as oa

FOLDER = Path(__file__).parent / "releases"
RELEASES = sorted(path.parent for path in FOLDER.glob("*/interface.json"))
EVERY_RELEASE = pytest.mark.parametrize("release", RELEASES, ids=lambda x: x.name)
EVERY_STORED_MODEL = pytest.mark.parametrize(
    "file", sorted(FOLDER.glob("*/models/*.pt")), ids=lambda x: f"{x.parents[1].name}-{x.stem}"
)


def load(file):
    return torch.load(file, weights_only=False)


def test_the_first_release_is_stored():
    """Without its files, the tests below would have no cases."""
    assert FOLDER / "32aa6ea" in RELEASES and len(list(FOLDER.glob("32aa6ea/models/*.pt"))) == 8


@pytest.fixture(scope="module")
def interface():
    return surface.describe()


@EVERY_RELEASE
def test_the_interface_has_only_grown(release, interface):
    assert list(surface.breaks(json.loads((release / "interface.json").read_text()), interface)) == []


@pytest.mark.parametrize(
    ("old", "new", "is_compatible"),
    [
        ("(a, b=1, *, c=2)", "(a, b=1, d=3, *, e=4, c=2, **more)", True),
        ("(a, /, *, b)", "(a=1, b=2)", True),
        ("(a, b=1)", "(a)", False),
        ("(a, *, b=1)", "(a, **more)", False),
        ("(a, *, b=1)", "(a, *, c=1)", False),
        ("(a, b)", "(b, a)", False),
        ("(a, b=1)", "(a, c=2, b=1)", False),
        ("(a, b=1)", "(a, *, b=1)", False),
        ("(a)", "(a, /)", False),
        ("(a=1)", "(a=2)", False),
        ("(*, a=None)", "(*, a)", False),
        ("(a)", "(a, *, b)", False),
        ("(a, *args)", "(a, b=1, *args)", False),
        ("(a, *args)", "(a)", False),
        ("(a, **options)", "(a)", False),
    ],
)
def test_what_counts_as_breaking_a_signature(old, new, is_compatible):
    assert (not list(surface.signature_breaks(old, new))) == is_compatible


def test_a_removal_counts_as_breaking():
    old = {"signatures": {"f": "()"}, "members": {"A": "x y", "B": "z"}}
    new = {"signatures": {"g": "()"}, "members": {"A": "w x"}}
    assert list(surface.breaks(old, new)) == ["A: y is gone", "B: z is gone", "f: it is gone"]


def leaf(values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def closed_form(name):
    """The output of the model `name`, and the tensors that it depends on, by the names of its parameters."""
    x = {"y0": leaf(models.Y0), "f.rates": leaf(models.RATES)}
    duration = 1 if name == "defaults" else models.TIMES[1] - models.TIMES[0]
    if name == "checkpoint":
        x |= {"t": leaf(models.TIMES), "args_0": leaf(models.GAIN)}
        duration = (x["t"][1] - x["t"][0]) * x["args_0"] * models.FACTOR
    if name == "event":
        x["event.low"] = leaf(models.LOW)
        duration = (x["y0"][0, 0] / x["event.low"]).log() / x["f.rates"][0]
    return x["y0"] * (-x["f.rates"] * duration).exp(), x


def solve_and_differentiate(model):
    y0 = torch.tensor(models.Y0, dtype=model.f.rates.dtype, requires_grad=True)
    y1 = model(y0)
    y1.sum().backward()
    return y1, {"y0": y0, **dict(model.named_parameters())}


def assert_solves_right(model, name):
    (found, inputs), (expected, exact_inputs) = solve_and_differentiate(model), closed_form(name)
    expected.sum().backward()
    tolerance = 1e-4 if found.dtype == torch.float32 else 1e-6
    assert_near(found, expected, tolerance)
    assert inputs.keys() == exact_inputs.keys()
    for key, x in inputs.items():
        assert_near(x.grad, exact_inputs[key].grad, tolerance)


@EVERY_STORED_MODEL
def test_a_stored_model_solves_and_differentiates(file):
    assert_solves_right(load(file), file.stem)


def times_of_calls(model):
    """These depend on the method, the tolerances, the controller and the adjoint."""
    times = []
    model.f.register_forward_pre_hook(lambda module, args: times.append(args[0].detach().sum().item()))
    solve_and_differentiate(model)
    return times


@EVERY_STORED_MODEL
def test_a_stored_model_has_the_options_that_it_was_made_with(file):
    stored, new = load(file), models.models()[file.stem]
    assert type(stored) is oa.NeuralODE and repr(stored) == repr(new)
    assert times_of_calls(stored) == pytest.approx(times_of_calls(new), rel=1e-6)


@EVERY_STORED_MODEL
def test_a_stored_state_dict_restores_every_parameter(file):
    state, model = torch.load(file.parents[1] / "state_dicts.pt", weights_only=True), models.models()[file.stem]
    for x in model.parameters():
        x.detach().fill_(torch.nan)
    model.load_state_dict(state[file.stem], strict=True)
    assert_solves_right(model, file.stem)


@EVERY_RELEASE
def test_stored_options_keep_their_values(release):
    x = load(release / "options.pt")
    assert x["checkpoint"] == oa.Checkpoint(checkpoints=3, refine=False)
    assert x["interpolate"] == oa.Interpolate(checkpoints=5, rtol=1e-9, atol=1e-10)
    assert x["backsolve"] == oa.Backsolve(checkpoints=2, rtol=1e-7, atol=1e-11)
    assert x["pid"] == oa.PID(p=0.25, i=0.5, d=0.0625)
    assert (type(x["event"]), x["event"].direction, x["event"].function.low.item()) == (oa.Event, 1, models.LOW)


@EVERY_RELEASE
def test_stored_tableaus_keep_their_coefficients_and_dense_output(release):
    x = load(release / "options.pt")
    assert x["adaptive_tableau"] in {models.adaptive_tableau()}  # equal, and with the same hash
    fixed = x["fixed_tableau"]
    assert fixed.a[:4] == ((), (1 / 3,), (-1 / 3, 1), (1, -1, 1)) and fixed.b[:4] == (1 / 8, 3 / 8, 3 / 8, 1 / 8)
    assert (fixed.order, fixed.dense_order, fixed.c[:4]) == (4, 3, pytest.approx((0, 1 / 3, 2 / 3, 1)))
    t = torch.tensor([0, 0.3, 0.8, 1], dtype=torch.float64)
    for method in (fixed, x["adaptive_tableau"]):  # each interpolates a cubic exactly
        assert_near(oa.solve(lambda t, y: 3 * t**2, t[0], t, method=method, dt=1, engine="eager").ys, t**3, 1e-12)


@EVERY_RELEASE
def test_stored_results_keep_their_values(release):
    x, (expected, inputs) = load(release / "results.pt"), closed_form("results")
    expected.sum().backward()
    solution = x["solution"]
    assert solution.status is oa.Status.SUCCESS and solution.ts.tolist() == models.TIMES
    assert solution.stats.engine == "eager" and solution.event_t is None
    assert_near(solution.ys[-1], expected, 1e-6)
    assert_near(x["gradient"].y0, inputs["y0"].grad, 1e-6)
    assert_near(x["gradient"].params["rates"], inputs["f.rates"].grad, 1e-6)


@EVERY_RELEASE
def test_every_public_name_loads_from_the_path_that_a_release_stored(release):
    stored = load(release / "names.pt")
    assert len(stored) >= 32 and [name for name, x in stored.items() if x is not getattr(oa, name)] == []


def test_an_old_path_can_be_allowed_for_a_weights_only_load():
    old_paths = [
        (oa.NeuralODE, "odeadjoint.api.layers.NeuralODE"),
        (oa.Checkpoint, "odeadjoint.sensitivity.adjoints.Checkpoint"),
    ]
    with torch.serialization.safe_globals([models.Decay, *old_paths]):
        model = torch.load(FOLDER / "32aa6ea/models/checkpoint.pt", weights_only=True)
    assert_solves_right(model, "checkpoint")


@EVERY_RELEASE
def test_stored_files_name_no_folder(release):
    files = [path for path in release.rglob("*") if path.is_file()]
    assert [x for x in files if any(part in x.read_bytes() for part in (b"/tmp/", b"/home/", b"/Users/"))] == []


def saved(value):
    torch.save(value, file := io.BytesIO())
    file.seek(0)
    return file


def our_modules_in(value):
    """The modules of ours that `torch.save` names."""
    arguments = [x for _, x, _ in pickletools.genops(zipfile.ZipFile(saved(value)).read("archive/data.pkl"))]
    return {x.split()[0] for x in arguments if isinstance(x, str) and x.startswith("odeadjoint")}


@pytest.mark.parametrize("name", models.models())
def test_a_newly_stored_model_names_no_private_module(name):
    model = models.models()[name]
    model(torch.tensor(models.Y0, dtype=model.f.rates.dtype)).sum().backward()
    assert our_modules_in(model) == {"odeadjoint"}
    assert_solves_right(load(saved(model)), name)


def test_nor_does_one_that_has_been_compiled():
    write.use(model := models.models()["used"])
    assert our_modules_in(model) == {"odeadjoint"}


@EVERY_STORED_MODEL
def test_nor_does_an_old_model_that_is_stored_again(file):
    assert our_modules_in(load(file)) == {"odeadjoint"}


def test_nor_do_options_and_results():
    assert our_modules_in([models.options(), models.results(), oa.StiffProblem("message")]) == {"odeadjoint"}


@pytest.mark.parametrize("name", oa.__all__)
def test_a_public_name_is_pickled_as_such(name):
    assert pickle.dumps(getattr(oa, name), protocol=0).startswith(f"codeadjoint\n{name}\n".encode())


@pytest.mark.parametrize("name", oa.__all__)
def test_a_public_name_can_still_be_inspected(name):
    """A class's annotations are looked up in its `__module__`, which lacks the imports of the file that defines it."""
    value = getattr(oa, name)
    hints = typing.get_type_hints(value)
    if dataclasses.is_dataclass(value):
        assert {x.name for x in dataclasses.fields(value)} == set(hints)
    assert inspect.getdoc(value) and inspect.getmodule(value) is oa
    for function in filter(inspect.isfunction, [value, *vars(value).values()]):
        if function.__name__[0] != "_":
            assert f"def {function.__name__}(" in inspect.getsource(function)
            assert "return" in typing.get_type_hints(function)


def test_a_warning_still_points_at_the_users_line():
    with pytest.warns(oa.AccuracyWarning) as caught:
        oa.NeuralODE(models.Decay(torch.float32), rtol=1e-12)(torch.ones(2))
    assert {x.filename for x in caught} == {__file__}
