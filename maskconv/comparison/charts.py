"""What each chart shows."""

import math
import re
import statistics
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from maskconv.comparison.model import Row, abbreviated
from maskconv.comparison.series import frozen, masking_of, method_of
from maskconv.utils.text import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_PALEST = 0.6  # share of white
_MOST_LAYER_NAMES, _MOST_MARKED_EPOCHS, _LONGEST_LABEL = 60, 11, 80
_LEAST_POINTS = 2  # of top-1 on an axis, so that noise does not look like a slope
_LARGEST_SHOWN = 1e30  # a diverging loss ends near the largest float, where no axis can be computed
_SHARES = (-0.04, 1.04)
_CURVES = (
    ("top1", "Learning curves: test top-1", "top-1 (%)"),
    ("validation_top1", "Learning curves: validation top-1", "validation top-1 (%)"),
    ("train_loss", "Learning curves: training loss", "loss"),
)

Pens = dict[int, dict[str, Any]]  # by a row's id, the options of its line


class Chart(NamedTuple):
    name: str
    caption: str
    figure: Figure


def draw_charts(rows: Sequence[Row]) -> Iterator[Chart]:
    """Those that the runs have figures for."""
    pens = _choose_pens(rows)
    for name, caption, label in _CURVES:
        if drawn := [row for row in rows if any(abs(y) < _LARGEST_SHOWN for y in row.series.curve(name).values())]:
            yield _chart(name, caption, _curves(drawn, pens, name, label))
    axes = _tradeoffs(rows, pens, "sparsity")
    axes.set(xlabel="sparsity", xlim=_SHARES)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    yield _chart("sparsity", "Accuracy against sparsity", axes)
    if drawn := [row for row in rows if row.series.measured("macs")]:
        axes = _tradeoffs(drawn, pens, "macs")
        most = max(1, *(row.series.mean("macs") for row in drawn))
        axes.set(xlabel="live MACs", xlim=[most * share for share in _SHARES])
        axes.xaxis.set_major_formatter(lambda macs, _: abbreviated(macs))
        axes.locator_params("x", nbins=5)
        yield _chart("macs", "Accuracy against live MACs", axes)
    if drawn := [row for row in rows if row.series.first.arm == "masked" and row.series.densities()]:
        yield _chart("density", "Density by layer", _densities(drawn, pens))


def _chart(name: str, caption: str, axes: Axes) -> Chart:
    entries = len(axes.get_legend_handles_labels()[0])
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=1 + entries // 25)
    assert isinstance(axes.figure, Figure)
    return Chart(name, caption, axes.figure)


def _legend(label: str) -> str:
    return re.sub("^(?=_|$)", " ", printable(label)[:_LONGEST_LABEL])  # or Matplotlib would leave it out


def _choose_pens(rows: Sequence[Row]) -> Pens:
    """A method has a hue, which darkens with sparsity. A third arm is dashed, in the colour of its masked run."""
    pens: Pens = {id(row): {"color": "#333333"} for row in rows}
    colours = {}
    methods = _by_method(row for row in rows if row.series.first.arm == "masked")
    for index, members in enumerate(methods):
        for rank, row in enumerate(reversed(members)):
            white = _PALEST * rank / max(len(members) - 1, 1)
            colour = tuple(part + white * (1 - part) for part in to_rgb(_COLOURS[index % len(_COLOURS)]))
            pens[id(row)] = {"color": colour, "linestyle": "solid" if index < len(_COLOURS) else "dotted"}
            colours[frozen(masking_of(row.series.first))] = colour
    for row in rows:
        if (run := row.series.first).arm == "reference":
            shared = colours.get(frozen(masking_of(run)), _COLOURS[len(methods) % len(_COLOURS)])
            pens[id(row)] = {"color": shared, "linestyle": "dashed", "markerfacecolor": "white"}
    return pens


def _by_method(rows: Iterable[Row]) -> list[list[Row]]:
    """Each method's rows, from the densest to the sparsest."""
    methods: dict[object, list[Row]] = {}
    for row in rows:
        methods.setdefault(method_of(row.series.first), []).append(row)
    return [sorted(members, key=lambda row: row.series.mean("sparsity")) for members in methods.values()]


def _curves(rows: Sequence[Row], pens: Pens, name: str, label: str) -> Axes:
    axes = Figure().add_subplot(xlabel="epoch", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    for row in rows:
        curve = row.series.curve(name)
        values = [value if abs(value) < _LARGEST_SHOWN else math.nan for value in curve.values()]
        marker = "o" if sum(map(math.isfinite, values)) <= _MOST_MARKED_EPOCHS else ""
        axes.plot(list(curve), values, marker=marker, label=_legend(row.label), **pens[id(row)])
    return axes


def _tradeoffs(rows: Sequence[Row], pens: Pens, cost: str) -> Axes:
    """A line for each method, with the standard deviation over seeds at each point, and each tolerance."""
    axes = Figure().add_subplot(ylabel="top-1 (%)")
    tolerances = sorted({row.verdict.tolerance for row in rows if row.verdict is not None} - {0})
    for members in _by_method(rows):
        run, label, pen = members[0].series.first, members[0].label, pens[id(members[-1])]
        if len(members) > 1:
            label = method_of(run)[0] + re.sub(r", mask\.sparsity=[^,]*", "", label.removeprefix(run.mask))
        costs, means = ([row.series.mean(name) for row in members] for name in (cost, "top1"))
        spreads = [statistics.stdev(row.series.values("top1")) if row.series.seeds[1:] else math.nan for row in members]
        bars = axes.errorbar(costs, means, spreads, marker="o", elinewidth=0.9, capsize=2.5, **pen)
        bars.lines[0].set_label(_legend(label))
        if run.arm == "stock":
            axes.axhline(means[0], linewidth=0.7, **pen)
            for points in tolerances:
                axes.axhline(means[0] - points, color="#888888", lw=0.7, ls="dashed", label=f"tolerance of {points:g}")
    low, high = axes.dataLim.intervaly
    middle = min((low + high) / 2, 100 - _LEAST_POINTS / 2)
    axes.update_datalim([(0, middle - _LEAST_POINTS / 2), (0, middle + _LEAST_POINTS / 2)])
    axes.autoscale_view()
    return axes


def _densities(rows: Sequence[Row], pens: Pens) -> Axes:
    densities = [row.series.densities() for row in rows]
    names = list(dict.fromkeys(name for one in densities for name in one))
    axes = Figure((9, 2.8)).add_subplot(ylabel="weights kept", ylim=_SHARES, xlim=(-1, len(names)))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    for row, one in zip(rows, densities, strict=True):
        axes.plot([*map(names.index, one)], [*one.values()], marker="o", label=_legend(row.label), **pens[id(row)])
    named = range(0, len(names), 1 + len(names) // _MOST_LAYER_NAMES)
    axes.set_xticks(named, [printable(names[place])[-28:] for place in named], rotation=90, fontsize=7)
    return axes
