"""The charts of the HTML page, as inline SVG."""

import io
import statistics
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from maskconv.comparison.model import Row, Study, printable
from maskconv.comparison.series import masking_of

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_BASELINE_COLOUR = "#333333"
_MOST_LAYER_NAMES = 60
_STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "font.family": "sans-serif",
    "font.size": 10,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e6e6e6",
}


@dataclass(frozen=True)
class Pen:
    colour: str
    style: str  # a name that both Matplotlib and CSS know


@dataclass(frozen=True)
class Chart:
    caption: str
    svg: str
    is_wide: bool


Lines = list[tuple[Row, Pen]]


def choose_pens(study: Study) -> Lines:
    """A third arm is dashed, in the colour of its masked run."""
    masked = [row.series.first for row in study.rows if row.series.first.arm == "masked"]
    lines = []
    for row in study.rows:
        run = row.series.first
        if run.arm == "stock":
            lines.append((row, Pen(_BASELINE_COLOUR, "solid")))
            continue
        partners = (index for index, other in enumerate(masked) if masking_of(other) == masking_of(run))
        index = masked.index(run) if run.arm == "masked" else next(partners, len(masked))
        style = "dashed" if run.arm == "reference" else "solid" if index < len(_COLOURS) else "dotted"
        lines.append((row, Pen(_COLOURS[index % len(_COLOURS)], style)))
    return lines


def draw_charts(lines: Lines) -> Iterator[Chart]:
    """Those that the runs have figures for."""
    if any(row.series.curve("top1") for row, _ in lines):
        yield _chart("Learning curves: test top-1", partial(_curves, lines, "top1", "top-1 (%)"))
        yield _chart("Learning curves: training loss", partial(_curves, lines, "train_loss", "loss"))
    yield _chart("Accuracy against sparsity", partial(_tradeoff, lines))
    masked = [(row, pen) for row, pen in lines if row.series.first.arm == "masked" and row.series.densities()]
    if masked:
        yield _chart("Density by layer", partial(_densities, masked), is_wide=True)


def _chart(caption: str, draw: Callable[[Axes], None], *, is_wide: bool = False) -> Chart:
    with matplotlib.rc_context({**_STYLE, "svg.hashsalt": caption}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, with its own fonts
        figure = Figure(figsize=(11.4, 3.8) if is_wide else (3.8, 3.0), layout="constrained")
        draw(figure.subplots())
        buffer = io.StringIO()
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = buffer.getvalue()
    return Chart(caption, svg[svg.index("<svg") :], is_wide)


def _curves(lines: Lines, name: str, label: str, axes: Axes) -> None:
    for row, pen in lines:
        curve = row.series.curve(name)
        marker = "o" if len(curve) < 12 else ""
        axes.plot(list(curve), list(curve.values()), color=pen.colour, linestyle=pen.style, marker=marker, markersize=3)
    axes.set(xlabel="epoch", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def _tradeoff(lines: Lines, axes: Axes) -> None:
    for row, pen in lines:
        series, arm = row.series, row.series.first.arm
        if arm == "stock":
            axes.axhline(series.mean("top1"), color=pen.colour, linewidth=0.7)
        spread = statistics.stdev(series.values("top1")) if len(series.runs) > 1 else None
        face = "none" if arm == "reference" else pen.colour
        point = series.mean("sparsity"), series.mean("top1")
        axes.errorbar(*point, yerr=spread, color=pen.colour, marker="o", markerfacecolor=face, capsize=3)
    axes.set(xlabel="sparsity", ylabel="top-1 (%)", xlim=(-0.04, 1.02))
    axes.xaxis.set_major_formatter(PercentFormatter(1))


def _densities(lines: Lines, axes: Axes) -> None:
    names = list(dict.fromkeys(name for row, _ in lines for name in row.series.densities()))
    for row, pen in lines:
        densities = row.series.densities()
        places = [names.index(name) for name in densities]
        axes.plot(places, list(densities.values()), color=pen.colour, linestyle=pen.style, marker="o", markersize=3)
    shown = range(0, len(names), 1 + len(names) // _MOST_LAYER_NAMES)
    axes.set_xticks(shown, [printable(names[index])[-28:] for index in shown], rotation=90, fontsize=8)
    axes.set(ylabel="weights kept", ylim=(-0.03, 1.03), xlim=(-1, len(names)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
