"""Saving the charts: as SVG for the page, and as PDF and PNG files for a paper."""

import io
import re
import textwrap
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib

from maskconv.comparison.charts import Chart, draw_charts
from maskconv.comparison.model import Study
from maskconv.utils.files import atomic_path
from maskconv.utils.text import printable

_OUR_FILES = re.compile(r"recipe\d+-[a-z_1]+\.(pdf|png)")
_STYLE: dict[Any, Any] = {
    "figure.figsize": (4.2, 3),
    "font.family": "sans-serif",
    "font.size": 9,
    "text.usetex": False,
    "text.parse_math": False,
    "pdf.fonttype": 42,  # publishers refuse Matplotlib's Type 3 fonts
    "svg.fonttype": "none",  # text stays text, in any script that the browser has a font for
    "svg.hashsalt": "maskconv",  # or each page would get new random ids
    "savefig.dpi": 200,
    "lines.markersize": 3.5,
    "axes.formatter.useoffset": False,
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#e6e6e6",
}


def render_charts(studies: Sequence[Study], folder: Path, files: int) -> list[dict[str, str]]:
    """Each study's charts as SVG, by caption. Those of the first `files` studies are also written to `folder`."""
    pictures: list[dict[str, str]] = [{} for _ in studies]
    written = set()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for index, study in enumerate(studies):
            for chart in draw_charts(study.rows):
                pictures[index][chart.caption] = _svg(chart)
                if index < files:
                    written |= _write(chart, study.title, folder / f"recipe{index + 1}-{chart.name}")
    for path in set(folder.glob("recipe*")) - written:
        if _OUR_FILES.fullmatch(path.name):  # an earlier comparison's, which would pass for this one's
            path.unlink()
    return pictures


def _svg(chart: Chart) -> str:
    text = io.StringIO()
    unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    chart.figure.savefig(text, format="svg", bbox_inches="tight", metadata=unsigned)
    # Without the prologue of a file, and the names of groups, which every chart of the page would repeat.
    return re.sub(r'\A.*?(?=<svg)|(?<=<g) id="[^"]*"', "", text.getvalue(), flags=re.DOTALL)


def _write(chart: Chart, title: str, stem: Path) -> set[Path]:
    # A file travels alone, so it says what it shows, and that generated images are generated.
    chart.figure.axes[0].set_title(textwrap.fill(printable(title), 60, max_lines=4), fontsize=9, loc="left")
    box = chart.figure.get_tightbbox().padded(0.05)
    paths = {stem.with_suffix(".pdf"): {"CreationDate": None}, stem.with_suffix(".png"): {}}
    for path, metadata in paths.items():
        with atomic_path(path) as partial:
            chart.figure.savefig(partial, bbox_inches=box, metadata=metadata)
    return set(paths)
