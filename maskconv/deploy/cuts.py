"""Which cut to try next. A cut is the percentage of the dense file's time that removing channels should save."""

import math
from collections.abc import Mapping

STEP, DEEPEST = 5, 90  # on a fixed grid, searches for several budgets meet the same candidates
_FIRST_CUT_PER_ROOT = 20  # a ResNet50 loses about one point at 20%, and four at 40%
_LONGEST_STRIDE = 40


def next_cut(losses: Mapping[int, float], max_loss: float) -> int | None:
    """The cut that should just use up `max_loss`, or None if that is one of those in `losses`.

    Losses grow about as the square of the cut, so the guess is linear in their root. `losses[0]` must be within the
    budget, and a cut that cannot be made has an infinite loss.
    """

    def root(loss: float) -> float:
        return math.sqrt(max(loss - losses[0], 1e-9))

    low = max(cut for cut, loss in losses.items() if loss <= max_loss)
    high = min((cut for cut in losses if cut > low), default=DEEPEST + STEP)
    if len(losses) == 1:
        guess = max(_FIRST_CUT_PER_ROOT * root(max_loss), 2 * STEP)
    elif high not in losses:
        guess = low * root(max_loss) / root(losses[low])
    elif math.isinf(losses[high]):
        guess = (low + high) / 2
    else:
        way = (root(max_loss) - root(losses[low])) / max(root(losses[high]) - root(losses[low]), 1e-9)
        guess = low + (high - low) * max(way, 0.2)  # a loss can also stay flat and then jump
    cut = min(STEP * round(guess / STEP), low + _LONGEST_STRIDE, high - STEP)
    return cut if cut > low else None
