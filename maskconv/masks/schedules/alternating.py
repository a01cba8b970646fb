"""A schedule that alternates between sparse and dense training."""

from typing import Any

import torch
from torch import nn

from maskconv.masks.schedules.base import Optimizers, Schedule
from maskconv.utils.arguments import check_count, check_share

_MOMENTA = ("momentum_buffer", "exp_avg")  # as torch's optimizers name them


class ACDCSchedule(Schedule):
    """Peste et al. 2021: after a dense warm-up until `start`, sparse and dense phases alternate until `end`.

    Each sparse phase chooses its masks anew. In a dense one the pruned weights return as zeros, and all momentum starts
    from zero. The last dense phase takes the steps that are left over, and the masks chosen at `end` stay.
    The defaults are the authors' for ImageNet.

    Args:
        every: The steps in one phase, by default a twentieth of all.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        *,
        start: float = 0.1,
        end: float = 0.85,
        every: int | None = None,
        **keywords: Any,
    ) -> None:
        start, end = check_share("start", start), check_share("end", end, whole=True)
        super().__init__(model, optimizer, **keywords)
        self.every = max(1, round(self.steps / 20)) if every is None else check_count("every", every)
        first, self.end_step = round(start * self.steps), round(end * self.steps)
        self._cycles = range(first, self.end_step - 2 * self.every + 1, 2 * self.every)
        if not self._cycles:
            raise ValueError(
                f"A sparse and a dense phase of every={self.every} steps do not fit between start (step {first}) and "
                f"end (step {self.end_step}). Lower every, or train for longer."
            )
        self.begin(start=start, end=end, every=self.every)

    def update(self) -> None:
        if self.steps_done in self._cycles or self.steps_done == self.end_step:
            self.apply(self.method.masks())
        elif self.steps_done - self.every in self._cycles:
            self.apply({name: torch.ones_like(layer.weight, dtype=torch.bool) for name, layer in self.layers.items()})
            for state in (state for optimizer in self.optimizers for state in optimizer.state.values()):
                for momentum in (state[key] for key in _MOMENTA if state.get(key) is not None):
                    momentum.zero_()
