"""The manual's code, the benchmark's plumbing and the packaging."""

import dataclasses
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.host_threads import COMPILER

from benchmarks import contestants, workloads

ROOT = Path(__file__).parents[2]
EVERY_PAGE = pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)


def run(*command, cwd, path):
    environment = {**os.environ, "PYTHONPATH": str(path)}
    return subprocess.check_output([sys.executable, *map(str, command)], cwd=cwd, env=environment, text=True)


@EVERY_PAGE
def test_the_manuals_code_runs(page):
    exec("\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)), {"__name__": "manual"})


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(link, page):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


@EVERY_PAGE
def test_the_manuals_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!http)([^)]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


@pytest.mark.parametrize("name", [*workloads.EXPLICIT, "robertson", "sde"])
@pytest.mark.slow
def test_a_slice_of_each_benchmark_workload_has_an_accurate_gradient(name):
    work = workloads.build(name)
    weights = [work.weights[0][:4]] if name in ("lorenz", "robertson") else work.weights
    work = dataclasses.replace(
        work, weights=weights, y0=work.y0[:4], probe=None if work.probe is None else work.probe[:4]
    )
    if name in workloads.EXPLICIT:
        work = dataclasses.replace(work, tol=work.tol / 10)  # so few rows do not average their errors out
    ours = next(iter(contestants.contestants_for(work).values()))
    found = contestants.as_vector(ours(work, "cpu")())
    expected = contestants.reference_gradient(work, "cpu")
    assert np.linalg.norm(found - expected) <= work.error_bound * np.linalg.norm(expected)


def kernel_sources_in(folder):
    return {path.relative_to(folder) for path in folder.glob("odeadjoint/**/*.h")}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder in which the wheel is installed."""
    tmp_path = tmp_path_factory.mktemp("wheel")
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "odeadjoint", source / "odeadjoint")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    run(
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--no-build-isolation",
        "--target",
        site,
        source,
        cwd=tmp_path,
        path="",
    )
    return site


def test_the_wheel_works_outside_the_checkout(site, tmp_path):
    script = """
import torch, odeadjoint as oa
print(oa.__file__, float(oa.solve(lambda t, y: y, torch.ones(()), [0, 1]).ys[1]))
"""
    location, value = run("-c", script, cwd=tmp_path, path=site).rsplit(maxsplit=1)
    assert Path(location).is_relative_to(site) and (site / "odeadjoint/py.typed").exists()
    assert kernel_sources_in(site) == kernel_sources_in(ROOT) != set()
    assert float(value) == pytest.approx(np.e, rel=1e-5)


@pytest.mark.slow
def test_the_wheels_command_passes_its_check_with_a_cold_cache(site, tmp_path, monkeypatch):
    monkeypatch.setenv("ODEADJOINT_CACHE_DIR", str(tmp_path / "cache"))
    report = json.loads(run(site / "bin/odeadjoint", "check", "--device", "cpu", "--json", cwd=tmp_path, path=site))
    engines = {engine["name"] for engine in report["devices"][0]["engines"] if engine["checks"]}
    assert report["ok"] and engines == ({"eager", "fused", "graph"} if COMPILER else {"eager"})
    assert any(tmp_path.glob("cache/*")) == bool(COMPILER)
