"""What each chart shows. The page draws it from `chart.svg`, and `figures` as files."""

import math
import re
import statistics
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from matplotlib.colors import to_hex, to_rgb
from matplotlib.ticker import MaxNLocator

from maskconv.comparison.model import Row, Study, abbreviated
from maskconv.comparison.series import Settings, frozen, masking_of, method_of
from maskconv.utils.text import printable

# Okabe and Ito's colours, which colour-blind readers can tell apart.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_BASELINE_COLOUR = "#333333"
_PALEST = 0.6  # share of white
_MOST_LAYER_NAMES = 60
_MOST_MARKED_EPOCHS = 11
_LEAST_POINTS = 2  # of top-1 on an axis, so that noise does not look like a slope
_LARGEST_SHOWN = 1e30  # a diverging loss ends near the largest float, where no axis can be computed
_CURVES = (
    ("top1", "Learning curves: test top-1", "top-1 (%)"),
    ("validation_top1", "Learning curves: validation top-1", "validation top-1 (%)"),
    ("train_loss", "Learning curves: training loss", "loss"),
)


@dataclass(frozen=True)
class Pen:
    colour: str
    style: str  # a name that both Matplotlib and CSS know


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    error: float = 0.0

    @property
    def is_shown(self) -> bool:
        return abs(self.y) < _LARGEST_SHOWN


@dataclass(frozen=True)
class Line:
    """`is_level` continues the first point across the chart."""

    label: str
    pen: Pen
    points: list[Point]
    is_marked: bool = True
    is_level: bool = False

    def stretches(self) -> list[list[Point]]:
        """The parts between the values that cannot be shown, such as NaN."""
        return [list(points) for shown, points in groupby(self.points, lambda point: point.is_shown) if shown]


@dataclass(frozen=True)
class Axis:
    label: str
    low: float
    high: float
    ticks: dict[float, str]

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Chart:
    name: str
    caption: str
    x: Axis
    y: Axis
    lines: list[Line]
    is_wide: bool = False


Lines = list[tuple[Row, Pen]]
_TOLERANCE_PEN = Pen("#888888", "dashed")


def choose_pens(study: Study) -> Lines:
    """A method has a hue, which darkens with sparsity. A third arm is dashed, in the colour of its masked run."""
    pens: dict[int, Pen] = {}
    colours: dict[Settings, str] = {}
    methods = _by_method(row for row in study.rows if row.series.first.arm == "masked")
    for index, rows in enumerate(methods):
        for rank, row in enumerate(reversed(rows)):
            white = _PALEST * rank / max(len(rows) - 1, 1)
            red, green, blue = (part + white * (1 - part) for part in to_rgb(_COLOURS[index % len(_COLOURS)]))
            pens[id(row)] = Pen(to_hex((red, green, blue)), "solid" if index < len(_COLOURS) else "dotted")
            colours[frozen(masking_of(row.series.first))] = pens[id(row)].colour
    for row in study.rows:
        if (run := row.series.first).arm == "reference":
            spare = _COLOURS[len(methods) % len(_COLOURS)]
            pens[id(row)] = Pen(colours.get(frozen(masking_of(run)), spare), "dashed")
    return [(row, pens.get(id(row), Pen(_BASELINE_COLOUR, "solid"))) for row in study.rows]


def plan_charts(lines: Lines) -> Iterator[Chart]:
    """Those that the runs have figures for."""
    for name, caption, label in _CURVES:
        if curves := _curves(lines, name):
            epochs = _axis("epoch", (point.x for line in curves for point in line.points), integer=True)
            yield Chart(name, caption, epochs, _axis(label, _heights(curves)), curves)
    tradeoffs = _tradeoffs(lines, "sparsity")
    yield Chart("sparsity", "Accuracy against sparsity", _shares("sparsity"), _accuracy_axis(tradeoffs), tradeoffs)
    if tradeoffs := _tradeoffs(lines, "macs"):
        macs = _axis("live MACs", [0, *(point.x for line in tradeoffs for point in line.points)], abbreviated)
        yield Chart("macs", "Accuracy against live MACs", macs, _accuracy_axis(tradeoffs), tradeoffs)
    if masked := [(row, pen) for row, pen in lines if row.series.first.arm == "masked" and row.series.densities()]:
        yield _densities(masked)


def _by_method(rows: Iterable[Row]) -> list[list[Row]]:
    """Each method's rows, from the densest to the sparsest."""
    methods: dict[object, list[Row]] = {}
    for row in rows:
        methods.setdefault(method_of(row.series.first), []).append(row)
    return [sorted(members, key=lambda row: row.series.mean("sparsity")) for members in methods.values()]


def _curves(lines: Lines, name: str) -> list[Line]:
    curves = []
    for row, pen in lines:
        points = [Point(epoch, value) for epoch, value in row.series.curve(name).items()]
        if any(point.is_shown for point in points):
            curves.append(Line(printable(row.label), pen, points, len(points) <= _MOST_MARKED_EPOCHS))
    return curves


def _tradeoffs(lines: Lines, cost: str) -> list[Line]:
    """A line for each method, with the standard deviation over seeds at each point, and each tolerance."""
    pens = {id(row): pen for row, pen in lines}
    tradeoffs = []
    for rows in _by_method(row for row, _ in lines if row.series.measured(cost)):
        points = [
            Point(one.mean(cost), one.mean("top1"), statistics.stdev(one.values("top1")) if len(one.runs) > 1 else 0)
            for one in (row.series for row in rows)
        ]
        is_baseline = rows[0].series.first.arm == "stock"
        tradeoffs.append(Line(_method_label(rows), pens[id(rows[-1])], points, is_level=is_baseline))
    tolerances = sorted({row.verdict.tolerance for row, _ in lines if row.verdict is not None} - {0})
    return tradeoffs + [
        Line(f"tolerance of {tolerance:g}", _TOLERANCE_PEN, [Point(level.x, level.y - tolerance)], False, True)
        for level in (line.points[0] for line in tradeoffs if line.is_level)
        for tolerance in tolerances
    ]


def _method_label(rows: list[Row]) -> str:
    run, label = rows[0].series.first, rows[0].label
    if len(rows) > 1:
        label = method_of(run)[0] + re.sub(r", mask\.sparsity=[^,]*", "", label.removeprefix(run.mask))
    return printable(label)


def _densities(lines: Lines) -> Chart:
    densities = [row.series.densities() for row, _ in lines]
    places = {name: place for place, name in enumerate(dict.fromkeys(name for one in densities for name in one))}
    step = 1 + len(places) // _MOST_LAYER_NAMES
    ticks = {float(place): printable(name)[-28:] for name, place in places.items() if place % step == 0}
    drawn = [
        Line(printable(row.label), pen, [Point(places[name], density) for name, density in one.items()])
        for (row, pen), one in zip(lines, densities, strict=True)
    ]
    return Chart("density", "Density by layer", Axis("", -1, len(places), ticks), _shares("weights kept"), drawn, True)


def _shares(label: str) -> Axis:
    return Axis(label, -0.04, 1.04, {fifth / 5: f"{fifth / 5:.0%}" for fifth in range(6)})


def _heights(lines: list[Line]) -> list[float]:
    """Both ends of each error bar that can be shown."""
    points = [point for line in lines for point in line.points if point.is_shown]
    return [point.y + side * point.error for point in points for side in (-1, 1)]


def _accuracy_axis(lines: list[Line]) -> Axis:
    ends = _heights(lines)
    middle = (min(ends) + max(ends)) / 2
    return _axis("top-1 (%)", [*ends, middle - _LEAST_POINTS / 2, min(100, middle + _LEAST_POINTS / 2)])


def _axis(label: str, values: Iterable[float], text: Callable[[float], str] = "{:g}".format, **options: Any) -> Axis:
    low, high = min(values := list(values)), max(values)
    margin = 0.05 * (high - low) if not math.isclose(low, high, rel_tol=1e-4) else max(0.5, 0.05 * abs(low))
    low, high = low - margin, high + margin
    ticks = map(float, MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=1, **options).tick_values(low, high))
    return Axis(label, low, high, {tick: text(round(tick, 12) + 0.0) for tick in ticks if low <= tick <= high})
