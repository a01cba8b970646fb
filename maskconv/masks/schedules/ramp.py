"""The cubic along which gradual methods raise the sparsity."""

from maskconv.masks.make import Ramp
from maskconv.utils.arguments import check_count, check_share


class Cubic:
    """Zhu and Gupta 2017: from nothing at `start` to the final sparsity at `end`, both shares of `steps`."""

    def __init__(self, start: float, end: float, steps: int) -> None:
        self.start, self.end = check_share("start", start), check_share("end", end, whole=True)
        if self.end <= self.start:
            raise ValueError(f"end={end} must come after start={start}. To prune at once, use the fixed schedule.")
        self.end_step = max(1, round(self.end * check_count("steps", steps)))
        self.start_step = min(round(self.start * steps), self.end_step - 1)

    def is_due(self, step: int, every: int) -> bool:
        """Whether masks that change every `every` steps of the rise, and at its end, do so at `step`."""
        return step == self.end_step or step in range(self.start_step + every, self.end_step, every)

    def at(self, step: int) -> Ramp:
        """For a `step` from `start_step` on."""
        reached = 1 - (1 - min(1, (step - self.start_step) / (self.end_step - self.start_step))) ** 3
        return lambda sparsity: reached * sparsity
