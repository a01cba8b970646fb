"""Timing models against each other."""

import statistics
from collections.abc import Sequence
from time import perf_counter
from typing import Any

from torch import nn

from maskconv.utils.calling import call

_TURN_SECONDS = 0.05


def time_interleaved(models: Sequence[nn.Module], input: Any, rounds: int = 7) -> list[float]:
    """The median seconds of each model. They take turns, so that a busy moment of the machine slows them all."""

    def turn(model: nn.Module) -> float:
        times: list[float] = []
        while sum(times) < _TURN_SECONDS:
            start = perf_counter()
            call(model, input)
            times.append(perf_counter() - start)
        return min(times)

    for model in models:
        call(model, input)
    return [statistics.median(times) for times in zip(*([*map(turn, models)] for _ in range(rounds)), strict=True)]
