"""A comparison as Markdown, and its headline."""

import re
from typing import get_args

from maskconv.comparison.model import COLUMNS, Comparison, Status, printable


def as_markdown(comparison: Comparison) -> str:
    lines = [f"# Comparison of runs: {headline(comparison)}"]
    for study in comparison.studies:
        rule = ("---", *("---:",) * (len(COLUMNS) - 2), "---")
        table = [COLUMNS, rule, *(tuple(map(_escape, row.cells())) for row in study.rows)]
        lines += ["", f"## {_escape(printable(study.title))}", "", *(f"| {' | '.join(line)} |" for line in table), ""]
        for heading, points in study.note_lines():
            lines += [f"- {_escape(heading)}", *(f"  - {_escape(point)}" for point in points)]
    return "\n".join(lines).rstrip() + "\n"


def headline(comparison: Comparison) -> str:
    statuses = [row.status for row in comparison.rows]
    counts = (f"{statuses.count(status)} {status}" for status in get_args(Status) if status in statuses)
    return ", ".join(counts) or "no masked runs"


def _escape(text: str) -> str:
    """An underscore within a word means nothing to Markdown, and stays readable."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
