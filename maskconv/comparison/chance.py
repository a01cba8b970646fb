"""What guessing scores on a run's test set, also for results that do not say."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from maskconv.comparison.series import Series
from maskconv.runs.checkpoints import CHECKPOINT_FILE, read_checkpoint
from maskconv.runs.results import RunResult
from maskconv.utils.errors import UserError

# The first release's data sets, whose classes are balanced: chance in percent, and test images without a limit.
_RELEASED = {"cifar100": (1.0, 10_000), "cifar10": (10.0, 10_000), "synthetic": (10.0, 500)}


def chance_of(group: Sequence[Series]) -> tuple[float | None, int | None]:
    """Chance in percent and the number of test images, for the runs of one recipe. None for what is not known."""
    recipes = [run.recipe for series in group for run in series.runs.values()]
    recipe = max(recipes, key=lambda one: ("data.test_images" in one, "data.chance" in one))  # the best informed
    dataset = group[0].first.dataset
    chance, images = _RELEASED.get(dataset, (None, None))
    if isinstance(limit := recipe.get("data.test_limit"), int) and limit > 0:
        images = limit if images is None or dataset == "synthetic" else min(images, limit)
    return recipe.get("data.chance", chance), recipe.get("data.test_images", images)


def with_chance(result: RunResult, folder: Path) -> RunResult:
    """For a baseline on class folders, the first release stored the classes only in the checkpoint."""
    if result.arm == "stock" and result.dataset not in _RELEASED and "data.chance" not in result.recipe:
        with suppress(UserError, OSError, KeyError):  # results are often gathered without their checkpoints
            classes = read_checkpoint(folder / CHECKPOINT_FILE)["network"]["classes"]
            return replace(result, recipe={"data.chance": 100 / len(classes)} | result.recipe)
    return result
