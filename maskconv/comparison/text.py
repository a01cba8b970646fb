"""A comparison as Markdown or LaTeX, and its headline."""

import re
from typing import get_args

from maskconv.comparison.model import Comparison, Status
from maskconv.utils.text import printable

_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    | {letter: f"{{{letter}}}" for letter in "[]*"}  # which the line break before a row would take as its own
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "`": r"\textasciigrave{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\texttt{\char34}", "±": r"$\pm$"}
)


def as_markdown(comparison: Comparison) -> str:
    lines = [f"# Comparison of runs: {headline(comparison)}"]
    for study in comparison.studies:
        columns = study.columns
        rule = ("---", *("---:",) * (len(columns) - 2), "---")
        table = [columns, rule, *(tuple(map(_escape, row.cells(columns))) for row in study.rows)]
        lines += ["", f"## {_escape(printable(study.title))}", "", *(f"| {' | '.join(line)} |" for line in table), ""]
        for heading, points in study.note_lines():
            lines += [f"- {_escape(heading)}", *(f"  - {_escape(point)}" for point in points)]
    return "\n".join(lines).rstrip() + "\n"


def as_latex(comparison: Comparison) -> str:
    """A table for each recipe, with the columns that a paper has."""
    lines = [r"% Needs \usepackage{booktabs, graphicx}."]
    for study in comparison.studies:
        columns = [name for name in study.columns if name not in ("time", "verdict")]
        lines += [
            r"\begin{table}[htbp]",
            r"\centering\footnotesize\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_latex(study.title)}. Accuracies are in percent, as mean $\pm$ standard deviation.}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",  # only a table that is too wide
            rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
            r"\toprule",
            " & ".join(columns) + r" \\",
            r"\midrule",
        ]
        for row in study.rows:
            label, *numbers = map(_latex, row.cells(columns))
            lines.append(" & ".join([label, *(number.replace("-", "$-$") for number in numbers)]) + r" \\")
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""]
    return "\n".join(lines)


def headline(comparison: Comparison) -> str:
    statuses = [row.status for row in comparison.rows]
    counts = (f"{statuses.count(status)} {status}" for status in get_args(Status) if status in statuses)
    return ", ".join(counts) or "no masked runs"


def _latex(text: str) -> str:
    # Empty braces keep two letters from becoming one, as -- would become a dash.
    return re.sub(r"(?<=-)(?=-)|(?<=')(?=')|(?<=,)(?=,)", "{}", printable(text).translate(_LATEX))


def _escape(text: str) -> str:
    """An underscore within a word means nothing to Markdown, and stays readable."""
    return re.sub(r"[\\`*\[\]<>|&~$#!]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)
