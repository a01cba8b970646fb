"""What a comparison consists of, and how it prints."""

import statistics
import textwrap
from dataclasses import dataclass
from typing import Any, Literal

from maskconv.checks import Verdict
from maskconv.comparison.series import Series
from maskconv.utils.text import duration, table

Status = Literal["failed", "inconclusive", "passed", "not judged"]
COLUMNS = ("run", "seeds", "top-1", "top-5", "difference", "sparsity", "time", "verdict")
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

    def cells(self) -> tuple[str, ...]:
        """One for each of `COLUMNS`. With several seeds, accuracies are the mean and the standard deviation."""
        series, verdict = self.series, self.verdict
        outcome: str = (self.status or "") if verdict is None else verdict.outcome
        if not self.ok and outcome in ("PASS", "INCONCLUSIVE"):
            outcome += " (fails: baseline at chance)" if verdict and verdict.baseline_at_chance else " (fails)"
        return (
            printable(self.label),
            str(len(series.runs)),
            _spread(series.values("top1")),
            _spread(series.values("top5")),
            "" if self.difference is None else f"{self.difference:+.2f}",
            f"{series.mean('sparsity'):.1%}",
            duration(seconds) if (seconds := series.mean("seconds")) > 0 else "",
            outcome,
        )


@dataclass(frozen=True)
class Study:
    """The runs of one recipe."""

    title: str
    recipe: dict[str, Any]
    rows: tuple[Row, ...]
    recipe_problem: str | None = None
    recipe_signs: tuple[str, ...] = ()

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
        lines = [printable(self.title), table([COLUMNS, *map(Row.cells, self.rows)], "<>>>>>><")]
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


def printable(text: str) -> str:
    """Escape what a terminal would obey, and XML would refuse."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _spread(values: list[float]) -> str:
    mean = f"{statistics.fmean(values):.2f}"
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):.2f}"


def _wrap(text: str, bullet: str) -> str:
    indent = " " * max(len(bullet), 2)
    return textwrap.fill(
        text, _WIDTH, initial_indent=bullet, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
