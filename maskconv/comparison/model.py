"""What a comparison consists of."""

from dataclasses import dataclass
from typing import Any, Literal

from maskconv.checks import Verdict
from maskconv.comparison.series import Series

Status = Literal["failed", "inconclusive", "passed", "not judged"]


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


@dataclass(frozen=True)
class Study:
    """The runs of one recipe."""

    title: str
    recipe: dict[str, Any]
    rows: tuple[Row, ...]
    recipe_problem: str | None = None
    recipe_signs: tuple[str, ...] = ()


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
        from maskconv.comparison.text import as_text  # which imports this module

        return as_text(self)
