"""What a comparison consists of, and how it prints."""

import statistics
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from maskconv.checks import Verdict
from maskconv.comparison.series import Series
from maskconv.utils.text import duration, printable, table

Status = Literal["failed", "inconclusive", "passed", "not judged"]
_COLUMNS = ("run", "seeds", "top-1", "top-5", "validation", "difference", "sparsity", "live MACs", "time", "verdict")
# The columns that are shown only if some run has this figure.
_OPTIONAL = {"top-5": "top5", "validation": "validation_top1", "live MACs": "macs"}
_UNITS = (("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1))
_WIDTH = 110


@dataclass(frozen=True)
class Row:
    """One line of the table.

    Attributes:
        series: The runs. If any could be paired, only those.
        difference: Points of top-1 against the baseline, over the paired seeds.
        verdict: Against the baseline. None for the baseline, the third arm, and runs that could not be paired.
        implementation: Against the third arm, if there is one.
        notes: The verdict in words, and the diagnosis.
    """

    label: str
    series: Series
    difference: float | None = None
    verdict: Verdict | None = None
    implementation: Verdict | None = None
    notes: tuple[str, ...] = ()
    ok: bool = True

    @property
    def status(self) -> Status | None:
        """None for the baseline and the third arm, which are not on trial."""
        if self.series.first.arm != "masked":
            return None
        if not self.ok:
            return "failed"
        if self.verdict is None:
            return "not judged"
        return "passed" if self.verdict.outcome == "PASS" else "inconclusive"

    def cells(self, columns: Sequence[str]) -> tuple[str, ...]:
        """One for each column. With several seeds, accuracies are the mean and the standard deviation."""
        series, verdict = self.series, self.verdict
        outcome: str = (self.status or "") if verdict is None else verdict.outcome
        if not self.ok and outcome in ("PASS", "INCONCLUSIVE"):
            outcome += " (fails: baseline at chance)" if verdict and verdict.baseline_at_chance else " (fails)"
        cells = {
            "run": printable(self.label),
            "seeds": str(len(series.runs)),
            "top-1": _spread(series.measured("top1")),
            "top-5": _spread(series.measured("top5")),
            "validation": _spread(series.measured("validation_top1")),
            "difference": "" if self.difference is None else f"{self.difference:+.2f}",
            "sparsity": f"{series.mean('sparsity'):.1%}",
            "live MACs": abbreviated(series.mean("macs")) if series.measured("macs") else "",
            "time": duration(seconds) if (seconds := series.mean("seconds")) > 0 else "",
            "verdict": outcome,
        }
        return tuple(cells[column] for column in columns)


@dataclass(frozen=True)
class Study:
    """The runs of one recipe."""

    title: str
    recipe: dict[str, Any]
    rows: tuple[Row, ...]
    recipe_problem: str | None = None
    recipe_signs: tuple[str, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        absent = {name for name, key in _OPTIONAL.items() if not any(row.series.measured(key) for row in self.rows)}
        return tuple(name for name in _COLUMNS if name not in absent)

    def note_lines(self) -> list[tuple[str, list[str]]]:
        """The notes as headings, each with its points."""
        groups = [
            (printable(f"{row.label}: {row.notes[0]}"), list(map(printable, row.notes[1:])))
            for row in self.rows
            if row.notes
        ]
        if self.recipe_problem is not None:
            groups.append((printable(self.recipe_problem), list(map(printable, self.recipe_signs))))
        return groups

    def __str__(self) -> str:
        columns = self.columns
        cells = [columns, *(row.cells(columns) for row in self.rows)]
        lines = [printable(self.title), table(cells, f"<{'>' * (len(columns) - 2)}<")]
        for heading, points in self.note_lines():
            lines += ["", _wrap(heading, ""), *(_wrap(point, "  - ") for point in points)]
        return "\n".join(lines)


@dataclass(frozen=True)
class Comparison:
    studies: tuple[Study, ...]

    @property
    def rows(self) -> list[Row]:
        return [row for study in self.studies for row in study.rows]

    @property
    def ok(self) -> bool:
        """Whether the exit status is 0 rather than 3."""
        return all(row.ok for row in self.rows)

    def __str__(self) -> str:
        return "\n\n".join(map(str, self.studies))


def abbreviated(number: float) -> str:
    """Three digits, as in 40.8M."""
    number = float(f"{number:.3g}")
    unit, size = next((unit, size) for unit, size in _UNITS if number >= size or size == 1)
    return f"{number / size:g}{unit}"


def _spread(values: list[float]) -> str:
    if not values:
        return ""
    mean = f"{statistics.fmean(values):.2f}"
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):.2f}"


def _wrap(text: str, bullet: str) -> str:
    indent = " " * max(len(bullet), 2)
    return textwrap.fill(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
