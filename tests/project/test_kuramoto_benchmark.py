"""What the Kuramoto-Sivashinsky benchmark computes and prints. Nothing here depends on how long anything takes."""

import math
from types import SimpleNamespace

from benchmarks import kuramoto


def runs(library, variant, *points):
    return [SimpleNamespace(library=library, variant=variant, error=e, milliseconds=ms) for e, ms in points]


def test_times_are_interpolated_to_equal_error():
    curve = runs("any", "any", (1e-3, 10), (1e-5, 40), (math.nan, 1))
    assert math.isclose(kuramoto.milliseconds_at(1e-4, curve), 20)
    assert kuramoto.milliseconds_at(1e-2, curve) == 10 and kuramoto.milliseconds_at(1e-6, curve) == math.inf


def test_the_summary_takes_the_peers_fastest_variant_at_each_error(capsys):
    ours, rough = runs(kuramoto.OURS, "default", (1e-8, 10)), runs("diffrax", "rough", (1e-5, 20))
    kuramoto.print_summary([*ours, *rough, *runs("diffrax", "fine", (1e-8, 50))])
    assert [x.split("|")[-2].strip() for x in capsys.readouterr().out.splitlines()[2:]] == ["2x", "2x", "5x", "5x"]
