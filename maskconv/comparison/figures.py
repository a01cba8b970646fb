"""The charts as PDF and PNG files, for a paper."""

import math
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from maskconv.comparison.charts import Chart, choose_pens, plan_charts
from maskconv.comparison.model import Study
from maskconv.utils.files import atomic_path
from maskconv.utils.text import printable

_OUR_FILES = re.compile(r"recipe\d+-[a-z_1]+\.(pdf|png)")
_LONGEST_LABEL = 80
_STYLE: dict[Any, Any] = {
    "font.family": "sans-serif",
    "font.size": 9,
    "text.usetex": False,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers refuse Matplotlib's Type 3 fonts
    "savefig.dpi": 200,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


def write_figures(studies: Sequence[Study], folder: Path) -> None:
    """Write `recipe1-sparsity.pdf` and so on. Those of an earlier comparison go, as they would pass for this one's."""
    written = set()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for number, study in enumerate(studies, 1):
            for chart in plan_charts(choose_pens(study)):
                figure = draw(chart, study)
                box = figure.get_tightbbox().padded(0.05)
                for suffix, metadata in (("pdf", {"CreationDate": None}), ("png", {})):
                    written.add(path := folder / f"recipe{number}-{chart.name}.{suffix}")
                    with atomic_path(path) as partial:
                        figure.savefig(partial, bbox_inches=box, metadata=metadata)
    for path in set(folder.glob("recipe*")) - written:
        if _OUR_FILES.fullmatch(path.name):
            path.unlink()


def draw(chart: Chart, study: Study) -> Figure:
    figure = Figure(figsize=(9, 2.8) if chart.is_wide else (4.2, 3))
    axes = figure.subplots()
    handles = []
    for line in chart.lines:
        colour, points = line.pen.colour, line.points
        if line.is_level:
            axes.axhline(points[0].y, color=colour, linewidth=0.7, linestyle=line.pen.style)
        handle = axes.errorbar(
            [point.x for point in points],
            [point.y if point.is_shown else math.nan for point in points],
            [point.error for point in points] if any(point.error for point in points) else None,
            color=colour,
            linestyle=line.pen.style,
            marker="o" if line.is_marked else "",
            markersize=3.5,
            markerfacecolor="white" if line.pen.style == "dashed" else colour,
            elinewidth=0.9,
            capsize=2.5,
        )
        handles.append(handle.lines[0])
    axes.set_xticks(list(chart.x.ticks), chart.x.ticks.values())
    if chart.is_wide:
        axes.tick_params("x", labelrotation=90, labelsize=7)
    axes.set_yticks(list(chart.y.ticks), chart.y.ticks.values())
    axes.set(
        xlabel=chart.x.label, xlim=(chart.x.low, chart.x.high), ylabel=chart.y.label, ylim=(chart.y.low, chart.y.high)
    )
    # A file travels alone, so it says what it shows, and that generated images are generated.
    axes.set_title(textwrap.fill(printable(study.title), 60, max_lines=4), fontsize=9, loc="left")
    # Before Matplotlib 3.10, a label that starts with an underscore is left out.
    labels = [re.sub("^_", " _", line.label[:_LONGEST_LABEL]) for line in chart.lines]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=1 + len(labels) // 25)
    return figure
