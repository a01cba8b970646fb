"""A comparison as one HTML page that needs no other file, and runs no script."""

from collections.abc import Mapping, Sequence

import jinja2

from maskconv.comparison import text
from maskconv.comparison.model import Comparison


def as_html(comparison: Comparison, charts: Sequence[Mapping[str, str]] = ()) -> str:
    """`charts` is what `render_charts` gives for the first studies."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html").render(comparison=comparison, charts=charts, text=text)
