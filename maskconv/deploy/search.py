"""The order in which candidates are tried, and the choice among them."""

import math
import sys
import time
from dataclasses import asdict
from typing import Any

from maskconv.compression.goals import OutOfReach
from maskconv.deploy.cuts import next_cut
from maskconv.deploy.judges import Judge
from maskconv.deploy.outcome import Candidate, Measure, name_of
from maskconv.deploy.release import Release
from maskconv.deploy.runtimes import OnnxModel
from maskconv.deploy.timing import time_interleaved
from maskconv.deploy.workshop import DENSE, DENSE_INT8, Recipe, Workshop
from maskconv.utils.errors import first_line
from maskconv.utils.text import duration

_ALIKE = 1.03  # a file that is faster by less is not worth a change to the model
_USUAL_FILES = 6  # dense float and int8, three cuts, and one of those in int8


class Search:
    """Cuts are tried in float. Only the deepest that should still fit is also rounded to int8, which takes as long."""

    def __init__(
        self, workshop: Workshop, release: Release, judge: Judge, runtime: str, timed: Any, max_loss: float, shown: bool
    ) -> None:
        self._workshop, self._release, self._judge = workshop, release, judge
        self._runtime, self._timed, self._max_loss, self._shown = runtime, timed, max_loss, shown
        self._chosen_by: dict[Recipe, Measure] = {DENSE: Measure(0.0, (0.0, 0.0) if judge.repeats else None)}
        self._confirmed: dict[Recipe, Measure] = {}
        self._failed: set[Recipe] = set()
        self._durations: list[float] = []
        self.notes: list[str] = []

    def run(self) -> dict[Recipe, Candidate]:
        """Every file, in the order of their recipes. Afterwards `winner` is the one to take."""
        for recipe in sorted({*self._workshop.finished(), DENSE_INT8} - {DENSE}):
            self._try(recipe, DENSE)
        seconds = self._time([recipe for recipe in (DENSE, DENSE_INT8) if self._fits(recipe)])
        while True:
            int8 = self._fits(DENSE_INT8) and _ALIKE * seconds[DENSE_INT8] < seconds[DENSE]
            if untried := self._next(int8):
                self._try(untried, Recipe(0, int8))
                continue
            if seconds.keys() != self._chosen_by.keys():
                seconds = self._time(sorted(self._chosen_by))
            fitting = [recipe for recipe in seconds if self._fits(recipe)]
            fastest = min(seconds[recipe] for recipe in fitting)
            self.winner = min(recipe for recipe in fitting if seconds[recipe] <= _ALIKE * fastest)
            if self.winner != DENSE and self._judge.confirms:
                self._confirmed[self.winner] = self._measure(self.winner, confirming=True)
                self._say(f"{name_of(*self.winner)}, on other inputs: loses {self._confirmed[self.winner]}.")
            if self._fits(self.winner):
                return {recipe: self._candidate(recipe, seconds) for recipe in sorted(seconds)}

    def _next(self, int8: bool) -> Recipe | None:
        def expected(cut: int) -> float:
            if not int8 or self._is_tried(Recipe(cut, True)):
                return self._loss(Recipe(cut, int8))
            return self._loss(Recipe(cut, False)) + max(self._loss(DENSE_INT8), 0)

        losses = {recipe.cut: expected(recipe.cut) for recipe in (*self._chosen_by, *self._failed) if not recipe.int8}
        if (cut := next_cut(losses, self._max_loss)) is not None:
            return Recipe(cut, False)
        deepest = Recipe(max(cut for cut, loss in losses.items() if loss <= self._max_loss), int8)
        return None if self._is_tried(deepest) else deepest

    def _is_tried(self, recipe: Recipe) -> bool:
        return recipe in self._chosen_by or recipe in self._failed

    def _loss(self, recipe: Recipe) -> float:
        """The confirming inputs can only speak against a file."""
        return max(
            (each[recipe].loss for each in (self._chosen_by, self._confirmed) if recipe in each), default=math.inf
        )

    def _fits(self, recipe: Recipe) -> bool:
        return self._loss(recipe) <= self._max_loss

    def _try(self, recipe: Recipe, priced_by: Recipe) -> None:
        start, is_new = time.monotonic(), not self._workshop.path(recipe).exists()
        if is_new:
            self._say(f"Making {name_of(*recipe)}.{self._time_left()}")
        try:
            self._workshop.make(recipe, priced_by)
        except ValueError as error:
            self._failed.add(recipe)
            too_deep = isinstance(error, OutOfReach)
            reason = "the layers that can lose channels take less time" if too_deep else first_line(error)
            self.notes.append(f"Not made: {name_of(*recipe)}: {reason}")
            self._say(self.notes[-1])
            return
        self._chosen_by[recipe] = self._measure(recipe, confirming=False)
        self._say(f"{name_of(*recipe)}: loses {self._chosen_by[recipe]}.")
        if is_new:
            self._durations.append(time.monotonic() - start)

    def _measure(self, recipe: Recipe, confirming: bool) -> Measure:
        stored = self._release.losses.setdefault(recipe.file, {}) if self._judge.repeats else {}
        if (key := "confirming" if confirming else "choosing") not in stored:
            stored[key] = asdict(self._judge.measure(self._workshop.path(recipe), confirming))
            self._release.save()
        return Measure(stored[key]["loss"], stored[key]["interval"] and tuple(stored[key]["interval"]))

    def _time(self, recipes: list[Recipe]) -> dict[Recipe, float]:
        models = [OnnxModel(self._workshop.path(recipe), self._runtime) for recipe in recipes]
        return dict(zip(recipes, time_interleaved(models, self._timed), strict=True))

    def _candidate(self, recipe: Recipe, seconds: dict[Recipe, float]) -> Candidate:
        path, found = self._workshop.path(recipe), self._chosen_by[recipe]
        timing = seconds[recipe], seconds[DENSE] / seconds[recipe]
        confirmed = self._confirmed.get(recipe)
        return Candidate(path, *recipe, found.loss, found.interval, confirmed, *timing, path.stat().st_size)

    def _time_left(self) -> str:
        if not self._durations:
            return ""
        files = max(_USUAL_FILES - len(self._chosen_by), 1)
        return f" About {duration(files * sum(self._durations) / len(self._durations))} left."

    def _say(self, text: str) -> None:
        if self._shown:
            print(text, file=sys.stderr, flush=True)
