"""Pairing each masked series with its baseline, and judging it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from maskconv.checks import Verdict
from maskconv.checks.accuracy import ASSUMED_NOISE, chance_ceiling, exceeds_luck, paired_test
from maskconv.checks.sampling import NO_ERROR, SamplingError, error_from_counts, error_from_pairs
from maskconv.comparison.chance import chance_of
from maskconv.comparison.diagnosis import diagnose_loss, diagnose_recipe
from maskconv.comparison.model import Comparison, Row, Study
from maskconv.comparison.series import Series, Settings, differing_keys, frozen, group_by_recipe, masking_of, recipe_of
from maskconv.config.schema import later_keys
from maskconv.runs.results import RunResult
from maskconv.utils.errors import UserError

_CHANCE_UNKNOWN = (
    "The results do not say what guessing scores on this data. To check that the baseline learnt something, "
    "repeat its command (finished runs are not trained again), or give data.chance in the recipe of save_result."
)
_IMAGES_UNKNOWN = (
    "The results do not say how many test images there are, so the verdict leaves out their noise. "
    "Repeat the baseline's command, or give save_result `correct`."
)


@dataclass(frozen=True)
class _TestSet:
    """`floor` is the highest top-1 that guessing could reach on it."""

    images: int | None
    floor: float


@dataclass(frozen=True)
class _Pair:
    """Two series over the seeds that both have, and the noise between them."""

    before: Series
    after: Series
    noise: float
    sampling: SamplingError
    floor: float

    def test(self, tolerance: float, strict: bool) -> Verdict:
        before, after = self.before.values("top1"), self.after.values("top1")
        return paired_test(before, after, tolerance, self.noise, strict, self.floor, self.sampling)


def compare(results: Sequence[RunResult], *, tolerance: float | None = None, strict: bool = False) -> Comparison:
    """Judge each mask against the baseline with the same recipe and seeds.

    Args:
        tolerance: Points of top-1 that a mask may lose. By default each mask's own.
        strict: Fail on INCONCLUSIVE too.
    """
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise UserError(f"The tolerance is {tolerance}. Give zero or more points of top-1.")
    if not results:
        raise UserError("There are no runs to compare.")
    groups = group_by_recipe(results)
    recipes = [recipe_of(group[0].first) for group in groups]
    baselines = {
        frozen(recipe): recipe for group, recipe in zip(groups, recipes, strict=True) if group[0].first.arm == "stock"
    }
    titles = _distinguish([_title(group[0].first) for group in groups], recipes)
    studies = []
    for group, title, recipe in zip(groups, titles, recipes, strict=True):
        baseline = group[0] if group[0].first.arm == "stock" else None
        labels = _distinguish([_label(series.first) for series in group], [series.first.treatment for series in group])
        chance, images = chance_of(group)
        test_set = _TestSet(images, chance_ceiling(chance or 0, images))
        gaps = [note for note, fact in ((_CHANCE_UNKNOWN, chance), (_IMAGES_UNKNOWN, images)) if fact is None]
        third_arms = {frozen(masking_of(one.first)): one for one in reversed(group) if one.first.arm == "reference"}
        rows = []
        for label, series in zip(labels, group, strict=True):
            row = Row(label, series)
            if series.first.arm == "masked":
                allowed = min(series.values("tolerance")) if tolerance is None else tolerance
                row = _judge(row, baseline, third_arms.get(frozen(masking_of(series.first))), allowed, strict, test_set)
                if row.verdict is None:
                    row = replace(row, notes=(_why_unpaired(series, baseline, baselines), *row.notes))
                else:
                    row = replace(row, notes=(*row.notes, *gaps))
            elif series.first.arm == "reference" and (pair := _pair(baseline, series, test_set)):
                row = replace(row, series=pair.after, difference=pair.test(0, strict).difference)
            rows.append(row)
        problem, signs = (None, ()) if baseline is None else diagnose_recipe(baseline)
        studies.append(Study(title, recipe, tuple(rows), problem, signs))
    return Comparison(tuple(studies))


def _judge(
    row: Row, baseline: Series | None, reference: Series | None, tolerance: float, strict: bool, test_set: _TestSet
) -> Row:
    series, floor = row.series, test_set.floor
    implementation = third.test(tolerance, strict) if (third := _pair(reference, series, test_set)) else None
    ok = implementation is None or implementation.outcome != "REGRESSION"
    if baseline is None or (pair := _pair(baseline, series, test_set)) is None:
        notes = diagnose_loss(series, None, reference, None, implementation)
        return replace(row, implementation=implementation, notes=tuple(notes), ok=ok)
    paired, verdict = pair.after, pair.test(tolerance, strict)
    notes = [str(verdict)]
    if verdict.assumed_noise == 0:
        notes.append("It equals the baseline at every epoch.")
    if verdict.baseline_at_chance:
        worst = min(pair.before.runs.values(), key=lambda run: run.top1)
        notes.append(f"The baseline has {worst.top1:.2f}% with seed {worst.seed}, and needs more than {floor:.2f}%.")
        return Row(row.label, paired, verdict.difference, verdict, implementation, tuple(notes), ok=False)
    if baseline.mean("top1") - tolerance <= floor:
        notes.append("The tolerance is so wide that a mask at chance could pass. Lower it, or train for longer.")
    # With few seeds the interval can be too wide to convict a run that lost far more than it may.
    losses = (baseline.runs[seed].top1 - run.top1 for seed, run in paired.runs.items())
    noise = ASSUMED_NOISE if paired.first.epochs else 0  # which comes from training
    is_no_luck = exceeds_luck(-verdict.difference, verdict.seeds, noise, pair.sampling)
    always_behind = is_no_luck and all(round(loss, 10) > tolerance for loss in losses)
    if always_behind and verdict.outcome == "INCONCLUSIVE":
        which = "its only seed" if verdict.seeds == 1 else "every seed"
        notes.append(f"It fails all the same, because {which} is further behind than the tolerance, and than luck.")
    elif not verdict.ok and verdict.outcome == "INCONCLUSIVE":
        notes.append("It fails because strict is set.")
    if left_out := [str(seed) for seed in series.seeds if seed not in paired.runs]:
        notes.append(f"Left out for want of a baseline: seed {', '.join(left_out)}.")
    notes += diagnose_loss(paired, pair.before, reference, verdict, implementation)
    ok = ok and verdict.ok and not always_behind
    return Row(row.label, paired, verdict.difference, verdict, implementation, tuple(notes), ok)


def _pair(baseline: Series | None, candidate: Series, test_set: _TestSet) -> _Pair | None:
    """None if they share no seed."""
    if baseline is None or not (before := baseline.shared_with(candidate)).runs:
        return None
    after = candidate.shared_with(baseline)
    # A run that repeats the baseline's losses to the last bit is the same run, and no noise lies between them.
    losses = before.curve("train_loss")
    if before.first.epochs == 0:
        alike = all(before.values(name) == after.values(name) for name in ("top5", "sparsity"))
    else:
        alike = bool(losses) and losses == after.curve("train_loss")
    if alike and before.values("top1") == after.values("top1"):
        return _Pair(before, after, 0.0, NO_ERROR, test_set.floor)
    return _Pair(before, after, ASSUMED_NOISE, _sampling_error(before, after, test_set), test_set.floor)


def _sampling_error(before: Series, after: Series, test_set: _TestSet) -> SamplingError:
    """Image by image if every run kept its answers, and else from the counts."""
    first, second = ([run.correct or "" for run in series.runs.values()] for series in (before, after))
    if all(len(answers) == test_set.images for answers in first + second):
        return error_from_pairs(first, second)
    if test_set.images is None:
        return NO_ERROR
    return error_from_counts(before.values("top1"), after.values("top1"), test_set.images)


def _why_unpaired(series: Series, baseline: Series | None, baselines: dict[Settings, dict[str, Any]]) -> str:
    if baseline is not None:
        return (
            f"Not judged: it has seeds {series.seeds}, and the baseline has {baseline.seeds}. "
            f"Train the baseline with seeds=[{','.join(map(str, series.seeds))}]."
        )
    if not baselines:
        return "Not judged: there is no baseline. Train one with baseline=true."
    ours = recipe_of(series.first)
    settings = frozen(ours)
    theirs = baselines[min(baselines, key=lambda other: len(dict(settings ^ other)))]
    differences = (
        f"{key} is {_value(ours, key)} here and {_value(theirs, key)} there" for key in differing_keys([ours, theirs])
    )
    return (
        f"Not judged: the nearest baseline has other data or another recipe ({'; '.join(differences)}). "
        "Repeat this run's command with baseline=true."
    )


def _title(result: RunResult) -> str:
    model = result.recipe.get("model.name")
    data = result.dataset + (" (generated images)" if result.generated_data else "")
    return f"{f'{model} on ' if model else ''}{data}, {result.epochs} epoch{'' if result.epochs == 1 else 's'}"


def _label(result: RunResult) -> str:
    return result.mask + (" (torch prune)" if result.arm == "reference" else "")


def _distinguish(names: list[str], settings: list[dict[str, Any]]) -> list[str]:
    """Add to each name that occurs twice the settings that set it apart."""
    namesakes: dict[str, list[dict[str, Any]]] = {}
    for name, own in zip(names, settings, strict=True):
        namesakes.setdefault(name, []).append(own)
    keys = {name: differing_keys(all_settings) for name, all_settings in namesakes.items()}
    return [
        ", ".join([name, *(f"{key}={_value(own, key)}" for key in keys[name])])
        for name, own in zip(names, settings, strict=True)
    ]


def _value(settings: dict[str, Any], key: str) -> Any:
    """A later key is not stored while it leaves the run as it was."""
    return settings[key] if key in settings else later_keys().get(key)
