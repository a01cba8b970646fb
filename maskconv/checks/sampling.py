"""How far a difference in accuracy would move on another test set of the same size."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class SamplingError(NamedTuple):
    """The standard error, in points, of the mean difference over seeds.

    Accuracies alone do not tell whether the seeds err on the same images. `typical` takes them not to, and `largest`
    takes them to. With each image's outcome, the two are equal.
    """

    typical: float
    largest: float


NO_ERROR = SamplingError(0.0, 0.0)


def error_from_counts(baseline: Sequence[float], candidate: Sequence[float], images: int) -> SamplingError:
    """From each seed's accuracy in percent, as two independent proportions."""
    # One more right and one more wrong answer in each arm, so that 100% of few images is no certainty.
    shares = [(statistics.fmean(arm) / 100 * images + 1) / (images + 2) for arm in (baseline, candidate)]
    error = 100 * math.sqrt(sum(share * (1 - share) for share in shares) / (images + 2))
    return SamplingError(error / math.sqrt(len(baseline)), error)


def error_from_pairs(baseline: Sequence[str], candidate: Sequence[str]) -> SamplingError:
    """From each seed's `RunResult.correct`. Only images on which the arms differ add noise."""
    before, after = (
        np.mean([np.frombuffer(run.encode(), np.uint8) for run in arm], 0) for arm in (baseline, candidate)
    )
    # One more image won and one more lost, so that agreement on few images is no certainty.
    gains = np.append(after - before, [1, -1])
    error = 100 * float(gains.std()) / math.sqrt(len(gains))
    return SamplingError(error, error)
