"""A comparison as a table for the terminal, and as Markdown."""

import re
import statistics
import textwrap
from typing import get_args

from maskconv.comparison.model import Comparison, Row, Status, Study

COLUMNS = ("run", "seeds", "top-1", "top-5", "difference", "sparsity", "time", "verdict")
_WIDTH = 110


def cells(row: Row) -> tuple[str, ...]:
    """One for each of `COLUMNS`. With several seeds, accuracies are the mean and the standard deviation."""
    series = row.series
    outcome: str = (row.status or "") if row.verdict is None else row.verdict.outcome
    if not row.ok and outcome in ("PASS", "INCONCLUSIVE"):
        outcome += " (fails: baseline at chance)" if row.verdict and row.verdict.baseline_at_chance else " (fails)"
    return (
        printable(row.label),
        str(len(series.runs)),
        _spread(series.values("top1")),
        _spread(series.values("top5")),
        "" if row.difference is None else f"{row.difference:+.2f}",
        f"{series.mean('sparsity'):.1%}",
        _duration(series.mean("seconds")),
        outcome,
    )


def printable(text: str) -> str:
    """Escape what a terminal would obey, and XML would refuse."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def note_lines(study: Study) -> list[tuple[str, list[str]]]:
    """The notes as headings, each with its points."""
    groups = [
        (printable(f"{row.label}: {row.notes[0]}"), list(map(printable, row.notes[1:])))
        for row in study.rows
        if row.notes
    ]
    if study.recipe_problem is not None:
        groups.append((printable(study.recipe_problem), list(map(printable, study.recipe_signs))))
    return groups


def as_text(comparison: Comparison) -> str:
    blocks = []
    for study in comparison.studies:
        table = [COLUMNS, *map(cells, study.rows)]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        aligns = ["<", *">" * (len(COLUMNS) - 2), "<"]
        lines = [printable(study.title)]
        for line in table:
            padded = (f"{cell:{align}{width}}" for cell, align, width in zip(line, aligns, widths, strict=True))
            lines.append("  ".join(padded).rstrip())
        for heading, points in note_lines(study):
            lines += ["", _wrap(heading, ""), *(_wrap(point, "  - ") for point in points)]
        blocks.append("\n".join(lines))
    return "\n\n".join(blocks)


def as_markdown(comparison: Comparison) -> str:
    lines = [f"# Comparison of runs: {headline(comparison)}"]
    for study in comparison.studies:
        rule = ("---", *("---:",) * (len(COLUMNS) - 2), "---")
        table = [COLUMNS, rule, *(tuple(map(_escape, cells(row))) for row in study.rows)]
        lines += ["", f"## {_escape(printable(study.title))}", "", *(f"| {' | '.join(line)} |" for line in table), ""]
        for heading, points in note_lines(study):
            lines += [f"- {_escape(heading)}", *(f"  - {_escape(point)}" for point in points)]
    return "\n".join(lines).rstrip() + "\n"


def headline(comparison: Comparison) -> str:
    statuses = [row.status for row in comparison.rows]
    counts = (f"{statuses.count(status)} {status}" for status in get_args(Status) if status in statuses)
    return ", ".join(counts) or "no masked runs"


def _spread(values: list[float]) -> str:
    mean = f"{statistics.fmean(values):.2f}"
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):.2f}"


def _duration(seconds: float) -> str:
    if seconds <= 0:
        return ""
    return (
        f"{seconds:.0f} s"
        if seconds < 120
        else f"{seconds / 60:.1f} min"
        if seconds < 7200
        else f"{seconds / 3600:.1f} h"
    )


def _wrap(text: str, bullet: str) -> str:
    indent = " " * max(len(bullet), 2)
    return textwrap.fill(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def _escape(text: str) -> str:
    """An underscore within a word means nothing to Markdown, and stays readable."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
