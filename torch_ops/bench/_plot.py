"""The speed-up over PyTorch against M, in a panel for each layer."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import ScalarFormatter

from torch_ops.bench._measure import BASELINE, Timing


def check_suffix(path: Path) -> None:
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"expected a plot's name to end in .png, .svg or .pdf, got {path}")


def plot(panels: Mapping[str, Sequence[Timing]], title: str, path: Path) -> None:
    columns = min(len(panels), 3 if len(panels) in (5, 6) else 4)
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(max(4 * columns, 7), 3 * rows + 1), layout="constrained")
    figure.suptitle(title, wrap=True)
    names = dict.fromkeys(name for timings in panels.values() for name in timings[0].us)
    del names[BASELINE]
    colours = {name: f"C{index}" for index, name in enumerate(names)}
    for index, (label, timings) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_title(textwrap.fill(label, 44), fontsize=10)
        _draw(axes, sorted(timings, key=lambda each: each.m), colours)
    lines = {line.get_label(): line for axes in figure.axes for line in axes.lines}
    legend = {name: lines[name] for name in (*names, "at the floor")}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=6)
    figure.savefig(path, dpi=90)


def _draw(axes: Axes, timings: Sequence[Timing], colours: Mapping[str, str]) -> None:
    sizes = [each.m for each in timings]
    axes.axhline(1, color="black", linewidth=0.8)
    for name in colours.keys() & timings[0].us.keys():
        width = 2 if name in timings[0].floor_us else 1
        speedups = [each.speedup(name) for each in timings]
        axes.plot(sizes, speedups, ".-", label=name, color=colours[name], linewidth=width)
    low, high = axes.get_ylim()  # A tiny layer's floor would flatten everything else.
    for name in timings[0].floor_us:
        limits = [each.us[BASELINE] / each.floor_us[name] for each in timings]
        axes.plot(sizes, limits, ":", label="at the floor", color=colours[name], linewidth=1)
    axes.axhspan(0, 1, color="red", alpha=0.07, linewidth=0)
    axes.set_ylim(low, min(axes.get_ylim()[1], 1.25 * high))
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.set(xlabel="M", ylabel="speed-up over PyTorch")
