"""A paired non-inferiority test of accuracies, with the noise of the seeds and of the test set."""

import math
import statistics
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import torch

from maskconv.checks.report import count
from maskconv.checks.sampling import NO_ERROR, SamplingError, error_from_counts

Outcome = Literal["PASS", "REGRESSION", "INCONCLUSIVE"]

ASSUMED_NOISE = 0.5
"""Points of standard deviation between seeds, assumed when one seed leaves nothing to measure it from."""

MOST_SEEDS = 1000
_QUANTILE = 0.975  # of a two-sided 95% interval
_POWER = 0.8
_FALSE_ALARMS = 0.01
_LEAST_LEARNT = 1.0  # points over chance; less shows nothing, however large the test set
_ENOUGH_IMAGES = 20_000  # with more, luck is worth less than that point


@dataclass(frozen=True)
class Verdict:
    """All figures are in the accuracies' unit.

    Attributes:
        difference: The mean of candidate minus baseline. A loss is negative.
        interval: The 95% confidence interval of `difference`.
        seeds_needed: How many seeds in all would settle the matter four times in five, if the difference and
            the noise stay as they are. None if a thousand would not, or if `limited_by_images`.
        assumed_noise: With one seed, the standard deviation between seeds that was assumed. Otherwise None.
        baseline_at_chance: With some seed the baseline learnt nothing, so the difference shows nothing.
        limited_by_images: The test set's own noise is larger than that of the seeds, or could explain the whole loss.
    """

    outcome: Outcome
    difference: float
    interval: tuple[float, float]
    tolerance: float
    seeds: int
    seeds_needed: int | None
    assumed_noise: float | None = None
    strict: bool = False
    baseline_at_chance: bool = False
    limited_by_images: bool = False

    @property
    def ok(self) -> bool:
        undecided = self.outcome == "INCONCLUSIVE" and not self.baseline_at_chance
        return self.outcome == "PASS" or (undecided and not self.strict)

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        if self.baseline_at_chance:
            which = " with at least one seed" if self.seeds > 1 else ""
            return (
                f"{self.outcome}: the baseline learnt nothing{which}. Its accuracy is not clearly above chance, so "
                "nothing can pass against it. Train for longer, test on more images, or mend the recipe."
            )
        low, high = self.interval
        text = (
            f"{self.outcome}: {self.difference:+.2f} points (95% interval {low:+.2f} to {high:+.2f}) "
            f"over {count(self.seeds, 'seed')}, with a tolerance of {self.tolerance:g}."
        )
        if self.limited_by_images and self.outcome == "INCONCLUSIVE":
            return text + " The test set's own noise is too large to tell: it takes more test images."
        if self.assumed_noise and not self.limited_by_images:
            text += f" One seed cannot measure noise: this assumes {self.assumed_noise:g} points between seeds."
        if self.outcome == "INCONCLUSIVE" and self.seeds_needed is None:
            text += f" The loss is so near the tolerance that {MOST_SEEDS} seeds would not settle it."
        elif self.outcome == "INCONCLUSIVE":
            text += f" About {self.seeds_needed} seeds would settle it."
        return text


def verdict(
    baseline: Iterable[float] | float,
    candidate: Iterable[float] | float,
    tolerance: float = 1.0,
    *,
    noise: float = ASSUMED_NOISE,
    strict: bool = False,
    chance: float | None = None,
    test_images: int | None = None,
) -> Verdict:
    """Decide whether `candidate` loses more than `tolerance` points of accuracy against `baseline`.

    The outcome is PASS when the 95% interval of the paired difference lies above `-tolerance`, REGRESSION when
    it lies below and luck is ruled out at the 1% level, and INCONCLUSIVE otherwise.

    Args:
        baseline: Accuracies in percent, one for each seed.
        candidate: Accuracies for the same seeds, in the same order.
        noise: The standard deviation between seeds to assume when there is only one.
        strict: Make `ok` false on INCONCLUSIVE too.
        chance: The accuracy of always naming the commonest class: 1 for CIFAR-100. Unless the baseline is over a
            point above it with every seed, the outcome is INCONCLUSIVE and `ok` is false.
        test_images: The size of the test set. Give it: the interval then counts that set's own noise, and the
            baseline must be above `chance` by more than luck.
    """
    before, after = _accuracies(baseline, "baseline"), _accuracies(candidate, "candidate")
    if len(before) != len(after):
        raise ValueError(
            f"The baseline has {count(len(before), 'seed')} and the candidate {len(after)}. "
            "The test is paired: give one accuracy for each seed, in the same order."
        )
    for name, value in (("tolerance", tolerance), ("noise", noise)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be zero or more points of accuracy, not {value}.")
    if chance is not None and not 0 <= chance <= 100:
        raise ValueError(f"chance must be an accuracy from 0 to 100 percent, not {chance}.")
    if test_images is not None and not 1 <= test_images < math.inf:
        raise ValueError(f"test_images={test_images} must be at least 1.")
    if test_images is not None and not all(0 <= accuracy <= 100 for accuracy in before + after):
        raise ValueError(f"With test_images, the accuracies must be from 0 to 100 percent, not {before} and {after}.")
    if 0 < max(before + after) <= 1 and tolerance >= 0.25:
        warnings.warn(
            f"The accuracies look like fractions, so tolerance={tolerance:g} allows nearly any loss. Give percent.",
            stacklevel=2,
        )
    floor = -math.inf if chance is None else chance_ceiling(chance, test_images)
    sampling = NO_ERROR if test_images is None else error_from_counts(before, after, test_images)
    return paired_test(before, after, tolerance, noise, strict, floor, sampling)


def chance_ceiling(chance: float, test_images: int | None) -> float:
    """The highest accuracy that is no proof of learning: a guesser exceeds it at most once in a hundred times."""
    from scipy import stats

    if test_images is None or test_images > _ENOUGH_IMAGES:
        return chance + _LEAST_LEARNT
    lucky = stats.binom.isf(_FALSE_ALARMS, test_images, chance / 100)
    return max(chance + _LEAST_LEARNT, 100 * float(lucky) / test_images)


def paired_test(
    baseline: list[float],
    candidate: list[float],
    tolerance: float,
    noise: float = ASSUMED_NOISE,
    strict: bool = False,
    floor: float = -math.inf,
    sampling: SamplingError = NO_ERROR,
) -> Verdict:
    """`verdict`, for arguments that are known to be sound. A baseline at or under `floor` learnt nothing."""
    differences = [after - before for before, after in zip(baseline, candidate, strict=True)]
    seeds, mean = len(differences), statistics.fmean(differences)
    spread = statistics.stdev(differences) if seeds > 1 else noise * math.sqrt(2)
    by_seeds = _student(_QUANTILE, seeds - 1 or math.inf) * spread / math.sqrt(seeds)
    by_images = _student(_QUANTILE, math.inf) * sampling.typical
    # Not their sum: what seeds differ by already holds the luck that each had with the test images.
    margin, limited = max(by_seeds, by_images), by_images > by_seeds
    # Rounded, so that 76.1 - 77.1 is neither more nor less than one point.
    low, high = round(mean - margin, 10), round(mean + margin, 10)
    assumed = noise if seeds == 1 else None
    # Seeds share their test images, so each is judged alone. The slack is for accuracies computed in float32.
    if min(baseline) <= floor + 1e-4:
        return Verdict("INCONCLUSIVE", mean, (low, high), tolerance, seeds, None, assumed, strict, True, limited)
    outcome: Outcome = "INCONCLUSIVE"
    if low > -tolerance or low >= 0:
        outcome = "PASS"
    elif high < -tolerance and not exceeds_luck(-mean, seeds, 0, sampling):
        limited = True
    elif high < -tolerance and (
        exceeds_luck(-mean, 1, noise, sampling) if seeds == 1 else _is_surely_worse(baseline, candidate, mean, spread)
    ):
        outcome = "REGRESSION"
    needed: int | None = seeds
    if outcome == "INCONCLUSIVE":
        needed = None if limited else _seeds_needed(abs(round(mean + tolerance, 10)), spread, seeds)
    return Verdict(outcome, mean, (low, high), tolerance, seeds, needed, assumed, strict, False, limited)


def exceeds_luck(loss: float, seeds: int, noise: float, sampling: SamplingError) -> bool:
    """Whether equally good models would be `loss` apart under once in a hundred times, with `noise` between seeds."""
    by_seeds = 2 * noise**2 / seeds
    # On a large test set, about half of the variance between seeds is that set's own, which must not count twice.
    variance = max(by_seeds, by_seeds / 2 + sampling.largest**2)
    return loss > _student(1 - _FALSE_ALARMS, math.inf) * math.sqrt(variance)


def _is_surely_worse(baseline: list[float], candidate: list[float], mean: float, spread: float) -> bool:
    """Whether two or more seeds show any loss, at a level that holds however large the noise is beside the tolerance.

    With three seeds the paired test alone would miss a five-point loss too often at this level. So it shares the
    level with Welch's test, which has up to twice the degrees of freedom.
    """
    seeds = len(baseline)
    quantile = 1 - _FALSE_ALARMS / 2
    if -mean > _student(quantile, seeds - 1) * spread / math.sqrt(seeds):
        return True
    first, second = statistics.variance(baseline), statistics.variance(candidate)
    freedom = (seeds - 1) * (first + second) ** 2 / (first**2 + second**2)
    return -mean > _student(quantile, freedom) * math.sqrt((first + second) / seeds)


def _seeds_needed(distance: float, spread: float, seeds: int) -> int | None:
    """The fewest seeds that tell a mean from a boundary at `distance` from it."""
    if distance == 0:
        return None
    # The normal approximation is a lower bound, and never more than a few seeds short.
    fewest = ((_student(_QUANTILE, math.inf) + _student(_POWER, math.inf)) * spread / distance) ** 2
    for total in range(max(seeds + 1, int(fewest)), MOST_SEEDS + 1):
        if (_student(_QUANTILE, total - 1) + _student(_POWER, total - 1)) * spread / math.sqrt(total) < distance:
            return total
    return None


def _student(quantile: float, freedom: float) -> float:
    from scipy import special

    return float(special.ndtri(quantile) if freedom == math.inf else special.stdtrit(freedom, quantile))


def _accuracies(values: Iterable[float] | float, name: str) -> list[float]:
    try:
        if isinstance(values, (dict, set, str)):
            raise TypeError("it has no order of seeds")
        listed = values if hasattr(values, "shape") or not isinstance(values, Iterable) else list(values)
        numbers = torch.atleast_1d(torch.as_tensor(getattr(listed, "tolist", lambda: listed)(), dtype=torch.float64))
    except (TypeError, ValueError) as error:
        raise TypeError(f"The {name} must be a sequence of accuracies, one for each seed ({error}).") from error
    if numbers.dim() != 1 or numbers.numel() == 0:
        raise ValueError(f"The {name} has shape {tuple(numbers.shape)}. Give one accuracy for each seed.")
    if not numbers.isfinite().all():
        raise ValueError(f"The {name}'s accuracies are not all finite: {numbers.tolist()}. Repeat the failed run.")
    return numbers.tolist()
