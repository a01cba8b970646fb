"""A comparison as one HTML page that needs no other file, and runs no script."""

from importlib import resources

import jinja2

from maskconv.comparison import charts, text
from maskconv.comparison.model import Comparison


def as_html(comparison: Comparison) -> str:
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string(source).render(comparison=comparison, charts=charts, text=text)
