"""Reaching a goal with the least error: a sparsity for each layer."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import NamedTuple

from maskconv.compression.goals import Goal, Left
from maskconv.compression.study import Study
from maskconv.masks.patterns import Pattern

LEVELS = (0.15, 0.3, 0.45, 0.6, 0.7, 0.8, 0.86, 0.9, 0.93, 0.95, 0.97, 0.985, 0.995)
_MEASURED_LEVEL = 0.8
_FILTERS = 128  # that give the shape of a layer's curve


class Point(NamedTuple):
    sparsity: float
    price: float
    error: float


Curves = Mapping[str, Mapping[float, float]]


def choose_sparsities(
    present: Mapping[str, float], fittable: Container[str], goal: Goal, errors: Callable[[], Curves]
) -> dict[str, float]:
    """A sparsity for each layer, at least its `present` one. `errors` is called only if the goal can be reached."""
    saved = sum(goal.price(name, Left()) - goal.price(name, Left(1 - share)) for name, share in present.items())
    prices = {
        name: {level: goal.price(name, Left(1 - level)) for level in (sparsity, *LEVELS) if level >= sparsity}
        for name, sparsity in present.items()
        if name in fittable
    }
    goal.check(saved + sum(price[present[name]] - min(price.values()) for name, price in prices.items()))
    curves = {
        name: [Point(level, price, errors()[name].get(level, 0.0)) for level, price in by_level.items()]
        for name, by_level in prices.items()
    }
    return {**present, **allocate(curves, goal.share * goal.total - saved, goal.linear)}


def survey(study: Study, names: Iterable[str], pattern: Pattern) -> dict[str, dict[float, float]]:
    """The error of the model's output if one layer is pruned and fitted, by layer and for each of `LEVELS`.

    The layer's own error gives the curve's shape. It leaves out how errors add up across positions, so one run of the
    whole model gives the curve's height. That run has the filters' variances back, as the final fit will.
    """
    curves = {}
    for name, problem in study.problems(names, "Measuring layers"):
        errors, height = {}, 1.0
        for level, (weight, _) in zip(LEVELS, problem.path(study.selector(name, pattern), LEVELS), strict=True):
            errors[level] = problem.error(weight, step=max(1, weight.shape[1] // _FILTERS))
            if level == _MEASURED_LEVEL and errors[level] > 0:
                height = study.error_with(name, problem, problem.recalibrated(weight)) / errors[level]
        curves[name] = {level: height * error for level, error in errors.items()}
    return curves


def allocate(curves: Mapping[str, list[Point]], saving: float, interpolate: bool) -> dict[str, float]:
    """The sparsities that lower the price by `saving` from each curve's first point, by the cheapest steps in error.

    With `interpolate`, the last step is taken only as far as is needed. Without, what it saves beyond that is no gain.
    """
    reached = {name: curve[0] for name, curve in curves.items()}
    sparsities = {name: point.sparsity for name, point in reached.items()}

    def gain(here: Point, point: Point) -> float:
        return here.price - point.price if interpolate else min(here.price - point.price, saving)

    while saving > 0 and (
        steps := [
            ((point.error - here.error) / gain(here, point), name, point)
            for name, here in reached.items()
            for point in curves[name]
            if point.sparsity > here.sparsity and point.price < here.price
        ]
    ):
        _, name, point = min(steps)
        here, reached[name] = reached[name], point
        share = min(1, saving / (here.price - point.price)) if interpolate else 1
        sparsities[name] += share * (point.sparsity - here.sparsity)
        saving -= here.price - point.price
    return sparsities
