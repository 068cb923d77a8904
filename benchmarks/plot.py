"""Log-log plots for the documentation."""

from itertools import cycle
from pathlib import Path

from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter
from PIL import Image

Curve = list[tuple[float, float]]


def save_log_log(path: Path, curves: dict[str, Curve], title: str, x_label: str, y_label: str) -> None:
    """A PNG that is 800 pixels wide."""
    figure = Figure(figsize=(8, 5.2), dpi=100, layout="constrained")
    axes = figure.add_subplot(xscale="log", yscale="log", title=title, xlabel=x_label, ylabel=y_label)
    # Hollow markers of several shapes keep curves apart where they coincide, and without colour.
    for (label, points), marker in zip(curves.items(), cycle("os^Dvx")):
        if points:
            axes.plot(*zip(*points, strict=True), marker=marker, markersize=7, fillstyle="none", label=label)
    for axis in (axes.xaxis, axes.yaxis):
        _set_ticks(axis)
    axes.grid(color="0.9")
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _save_small(figure, path)


def _set_ticks(axis: Axis) -> None:
    """Plain numbers, and more than one in a decade where the axis is short."""
    low, high = axis.get_view_interval()
    if high > 10 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 1e3 * low else (1,)))
    else:
        axis.set_major_locator(LogLocator(subs="all"))
    axis.set_major_formatter(StrMethodFormatter("{x:g}" if low > 0.01 else "{x:.0e}"))
    axis.set_minor_formatter(NullFormatter())


def _save_small(figure: Figure, path: Path) -> None:
    """A palette makes the file a third of the size."""
    canvas = FigureCanvasAgg(figure)
    pixels, size = canvas.print_to_buffer()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.frombytes("RGBA", size, pixels).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE).save(path, "PNG")
