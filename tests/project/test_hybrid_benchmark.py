"""What the hybrid benchmark computes and prints. Nothing here depends on how long anything takes."""

from types import SimpleNamespace

import numpy as np
import pytest

from benchmarks import hybrid, hybrid_workloads

# Few rows do not average their errors out, so these have tighter tolerances than the benchmark.
SMALL = {
    "doses": hybrid_workloads.Doses(subjects=4, doses=3),
    "cde": hybrid_workloads.Cde(rows=4, knots=30, hidden=3, width=8, tol=1e-6),
    "jacobian": hybrid_workloads.Jacobian(subjects=3),
    "ode_rnn": hybrid_workloads.OdeRnn(),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "entry"),
    [pytest.param(name, x, id=f"{name}-{x.library}") for name, (_, xs) in hybrid.WORKLOADS.items() for x in xs],
)
def test_every_contestant_computes_what_the_reference_does(name, entry, monkeypatch):
    pytest.importorskip(entry.library.split(",")[0])
    monkeypatch.setattr(hybrid, "CALLS_UNTIL_STEADY", 2)
    truth = entry.expected(SMALL[name].reference())
    for variant, step in entry.variants(SMALL[name], "cpu").items():
        assert hybrid.Contestant(entry.library, variant, step, truth, "cpu").error < 1e-3, variant


@pytest.mark.parametrize("name", ["cde", "ode_rnn"])
def test_the_references_on_fixed_steps_have_converged(name, monkeypatch):
    coarse = SMALL[name].reference()
    monkeypatch.setattr(hybrid_workloads, "SUBSTEPS", 2 * hybrid_workloads.SUBSTEPS)
    assert np.linalg.norm(SMALL[name].reference() - coarse) < 1e-5 * np.linalg.norm(coarse)


def test_the_summary_sets_our_first_variant_against_each_peers_fastest(capsys):
    times = [(hybrid.OURS, 2), (hybrid.OURS, 1), ("diffrax", 30), ("diffrax", 10), ("torchcde", 50)]
    hybrid.print_summary({"cde": [SimpleNamespace(library=x, milliseconds=ms, error=0) for x, ms in times]})
    assert [row.split()[-2] for row in capsys.readouterr().out.splitlines()[2:]] == ["5x", "25x"]


def test_a_missing_library_is_a_row(monkeypatch, capsys):
    absent = hybrid.Entry("peer", lambda *_: __import__("no_such_library"))
    monkeypatch.setitem(hybrid.WORKLOADS, "doses", (None, [absent]))
    assert list(hybrid.contestants_for("doses", SMALL["doses"], "cpu")) == []
    assert "failed: No module named" in capsys.readouterr().out
