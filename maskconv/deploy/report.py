"""The outcome of a search as one HTML page that needs no other file, and runs no script."""

import io
import math
import re
from typing import Any

from maskconv.deploy.outcome import Optimized

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#666666"  # Okabe and Ito's, which colour-blind readers can tell apart
STYLE: dict[Any, Any] = {
    "font.size": 10,
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "maskconv",
    "axes.formatter.useoffset": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#ececec",
}
_SHOWN_BUDGETS = 4  # a ruined candidate would leave no room for the others


def as_html(result: Optimized) -> str:
    import jinja2

    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template("report.html").render(result=result, chart=_chart(result))


def _chart(result: Optimized) -> str:
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure((7.5, 4.2), layout="constrained")
        _draw(figure.add_subplot(xlabel="speed against the dense float file", ylabel="points lost"), result)
        figure.legend(loc="outside upper center", ncols=5, frameon=False)
        text = io.StringIO()
        figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return re.sub(r"\A.*?(?=<svg)", "", text.getvalue(), flags=re.DOTALL)


def _draw(axes: Any, result: Optimized) -> None:
    floor = _SHOWN_BUDGETS * result.max_loss
    for int8, label, colour, marker in ((False, "float", BLUE, "o"), (True, "int8", ORANGE, "s")):
        for index, each in enumerate(each for each in result.candidates if each.int8 == int8):
            text, loss = f"{each.cut}%" if each.cut else "dense", min(each.loss, floor)
            if each.loss > floor:
                text += f": {each.loss:.3g}" if math.isfinite(each.loss) else ": fails"
            elif each.interval:
                axes.vlines(each.speedup, *each.interval, colour, linewidth=1)
            pen = {"color": colour, "marker": "v" if each.loss > floor else marker, "label": None if index else label}
            axes.plot(each.speedup, loss, linestyle="none", **pen)
            axes.annotate(text, (each.speedup, loss), (9, 3), textcoords="offset points", color=colour, size=9)
            if int8 and not each.cut:
                axes.axvline(each.speedup, color=colour, linestyle="dotted", linewidth=1, label="dense int8")
    axes.axhline(result.max_loss, color=GREY, linestyle="dashed", linewidth=1, label=f"budget of {result.max_loss:g}")
    ring = {"marker": "o", "markersize": 14, "markerfacecolor": "none", "color": "black", "linestyle": "none"}
    axes.plot(result.speedup, result.winner.loss, label="chosen", **ring)
    axes.margins(0.12)
    axes.invert_yaxis()
    axes.xaxis.set_major_formatter("{x:.3g}×")
