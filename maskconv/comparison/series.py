"""Sorting runs into series that differ only in the seed."""

import json
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from maskconv.runs.results import RunResult, settings_in
from maskconv.utils.errors import UserError

Settings = frozenset[tuple[str, str]]


@dataclass
class Series:
    """One arm of one recipe, by seed."""

    runs: dict[int, RunResult] = field(default_factory=dict)

    @property
    def first(self) -> RunResult:
        return self.runs[min(self.runs)]

    @property
    def seeds(self) -> list[int]:
        return sorted(self.runs)

    def values(self, name: str) -> list[float]:
        return [getattr(self.runs[seed], name) for seed in self.seeds]

    def measured(self, name: str) -> list[float]:
        """The values of a figure that a run may lack."""
        return [value for value in self.values(name) if value is not None]

    def mean(self, name: str) -> float:
        return statistics.fmean(self.measured(name))

    def shared_with(self, other: "Series") -> "Series":
        """The runs whose seed `other` has too."""
        return Series({seed: run for seed, run in self.runs.items() if seed in other.runs})

    def curve(self, name: str) -> dict[int, float]:
        """The mean over seeds of one figure of the history, by epoch."""
        by_epoch: dict[int, list[float]] = {}
        for run in self.runs.values():
            for record in run.history:
                if (value := getattr(record, name)) is not None:
                    by_epoch.setdefault(record.epoch, []).append(value)
        return {epoch: sum(values) / len(values) for epoch, values in sorted(by_epoch.items())}

    def densities(self) -> dict[str, float]:
        """The mean over seeds of each layer's share of live weights."""
        by_layer: dict[str, list[float]] = {}
        for run in self.runs.values():
            for layer in run.layers:
                by_layer.setdefault(layer.name, []).append(layer.live / max(layer.weights, 1))
        return {name: statistics.fmean(values) for name, values in by_layer.items()}


def recipe_of(result: RunResult) -> dict[str, Any]:
    """All that must be equal for two runs to be paired."""
    own = {"dataset": result.dataset, "epochs": result.epochs, "generated_data": result.generated_data}
    return settings_in(result.recipe) | own


def masking_of(result: RunResult) -> dict[str, Any]:
    """What a masked run and its third arm have in common."""
    return {"mask": result.mask} | {key: value for key, value in result.treatment.items() if key != "kernel"}


def method_of(result: RunResult) -> tuple[str, Settings]:
    """The name and settings that runs share if only their sparsity differs, as with `gradual_80` and `gradual_90`."""
    others = {key: value for key, value in result.treatment.items() if key != "mask.sparsity"}
    return re.sub(r"(?<=.)(?<!_\d)[-_ ][\d.]+%?$", "", result.mask), frozen(others | {"arm": result.arm})


def frozen(mapping: Mapping[str, Any]) -> Settings:
    """Hashable, and equal for two mappings that have no `differing_keys`."""
    return frozenset((key, json.dumps(value, sort_keys=True)) for key, value in _normal(mapping).items())


def group_by_recipe(results: Iterable[RunResult]) -> list[list[Series]]:
    """The series of each recipe: the baseline first, then by sparsity."""
    recipes: dict[Settings, dict[str, Series]] = {}
    for result in results:
        arms = recipes.setdefault(frozen(recipe_of(result)), {})
        key = json.dumps([result.arm, result.mask, result.treatment], sort_keys=True)
        series = arms.setdefault("stock" if result.arm == "stock" else key, Series())
        earlier = series.runs.setdefault(result.seed, result)
        if earlier.top1 != result.top1:  # an equal one is a copy
            raise UserError(
                f"There are two runs of {result.mask!r} with seed {result.seed} and the same recipe, at "
                f"{earlier.top1:.2f}% and {result.top1:.2f}% top-1. Name only one of their folders."
            )
        if earlier.correct is None and result.correct is not None:
            series.runs[result.seed] = result
    return [sorted(arms.values(), key=_place) for arms in recipes.values()]


def differing_keys(mappings: Sequence[Mapping[str, Any]]) -> list[str]:
    mappings = [_normal(mapping) for mapping in mappings]
    keys = dict.fromkeys(key for mapping in mappings for key in mapping)
    return [key for key in keys if any(mapping.get(key) != mappings[0].get(key) for mapping in mappings)]


def _normal(mapping: Mapping[str, Any]) -> dict[str, Any]:
    """As it would come back from a file, where a tuple is a list. None is as good as no key, and 1.0 as 1."""
    text = json.dumps({key: value for key, value in mapping.items() if value is not None})
    return json.loads(
        text, parse_float=lambda digits: int(number) if (number := float(digits)).is_integer() else number
    )


def _place(series: Series) -> tuple[bool, float, str, str]:
    return series.first.arm != "stock", round(series.mean("sparsity"), 2), series.first.mask, series.first.arm
