"""Schedules say when masks change. Each is used like a learning-rate scheduler."""

from collections.abc import Callable
from typing import Any

from torch import nn

from maskconv.masks.make import BudgetChoice, PatternChoice, resolve
from maskconv.masks.schedules.alternating import ACDCSchedule
from maskconv.masks.schedules.base import Optimizers, Schedule
from maskconv.masks.schedules.pruning import FixedSchedule, GradualSchedule, LotterySchedule
from maskconv.masks.schedules.regrowth import GraNetSchedule, RigLSchedule, SETSchedule
from maskconv.masks.schedules.thresholding import FeatherSchedule, ST3Schedule
from maskconv.masks.scores import Score
from maskconv.utils.arguments import look_up

SCHEDULES: dict[str, Callable[..., Schedule]] = {
    "fixed": FixedSchedule,
    "gradual": GradualSchedule,
    "set": SETSchedule,
    "rigl": RigLSchedule,
    "lottery": LotterySchedule,
    "acdc": ACDCSchedule,
    "granet": GraNetSchedule,
    "st3": ST3Schedule,
    "feather": FeatherSchedule,
}


def make_schedule(
    schedule: str | Callable[..., Schedule],
    model: nn.Module,
    optimizer: Optimizers,
    *,
    sparsity: float,
    steps: int,
    **keywords: Any,
) -> Schedule:
    """Build a schedule for a converted model, which sets its first masks.

    Args:
        schedule: A name in `SCHEDULES`, or a callable that takes the other arguments.
        sparsity: The final one.
        steps: The number of optimizer steps in one dense training.
        keywords: Those of `make_masks`, and the schedule's own.
    """
    return look_up("schedule", schedule, SCHEDULES)(model, optimizer, sparsity=sparsity, steps=steps, **keywords)


def check_method(
    sparsity: float,
    score: str | Score | None = None,
    budget: BudgetChoice = "global",
    pattern: PatternChoice = "unstructured",
    schedule: str | Callable[..., Schedule] = "fixed",
) -> None:
    """Raise the error that an unknown name or a refused combination would cause, without a model."""
    *_, found = resolve(sparsity, score, budget, pattern)
    build = look_up("schedule", schedule, SCHEDULES)
    if isinstance(build, type) and issubclass(build, Schedule):
        build.check_pattern(found)
