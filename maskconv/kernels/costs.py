"""A model of each kernel's time for the three passes of a training step, from which `auto` chooses.

It is a formula and not a trial, so that the same layer, mask and batch get the same kernel in every run. Each kernel
counts its work, and a table prices it.
"""

import math

import torch
from torch import Tensor

from maskconv.kernels.cpu.machine import LANES

Work = dict[str, float]

# Nanoseconds on one core, fitted to timings of random layers on an AMD Zen 5.
_PRICES: Work = {
    "dense product": 0.7 if LANES == 8 else 0.6,  # the first is from a Zen 3
    "dense wide product": 0.15 if LANES == 8 else 0,  # on top, for the weight gradient of a filter over a wide map
    "dense scalar product": 0.4,
    "dense image": 2.0,
    "dense element": 1.3,
    "dense weight": 4.0,
    "packed call": 120_000,  # from a Zen 3, between other layers
    "compact element": 2.5,
    "compact check": 0.1,
    "compact weight": 3.0,
    "compact call": 400_000,
    "sparse product": 2.7,
    "sparse row": 11.0,
    "sparse panel": 0.24,
    "sparse element": 0.35,
    "sparse single": 0.85,
    "sparse weight": 4.3,
    "sparse call": 150_000 if LANES == 16 else 350_000,
}


def is_small(input: Tensor, weight: Tensor, learns: bool) -> bool:
    """Whether the dense kernel is done before another has started. It needs no look at the mask."""
    weights = weight.numel()
    products = input.numel() // (input.shape[1] or 1) * weights
    is_depthwise = weight.shape[1:2] == (1,)
    return products < (1e6 if learns and is_depthwise else 8e6) and weights < 1e5


def nanoseconds(work: Work, shares: float = math.inf) -> float:
    """The time of `work` on a CPU, if it can keep `shares` threads busy."""
    busy = min(torch.get_num_threads(), shares)
    return sum(_PRICES[item] * count / (1 if "call" in item else busy) for item, count in work.items())
