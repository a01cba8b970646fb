"""A comparison as one HTML page that needs no other file, and runs no script."""

import jinja2

from maskconv.comparison import charts, text
from maskconv.comparison.model import Comparison


def as_html(comparison: Comparison) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html").render(comparison=comparison, charts=charts, text=text)
