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
_CPU_PRICES: Work = {
    "dense product": 0.7 if LANES == 8 else 0.6,  # the first is from a Zen 3
    "dense element": 1.3,
    "dense weight": 4.0,
    "packed call": 40_000,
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
    "sparse call": 350_000,
}
# Estimates from the data sheet of a large GPU, where copies and launches are dear beside arithmetic.
_ACCELERATOR_PRICES: Work = {
    "dense product": 2e-5 * LANES,
    "dense element": 3e-3,
    "dense weight": 1e-2,
    "compact element": 1e-2,
    "compact weight": 2e-2,
    "compact call": 150_000,
}
_PRODUCTS_PER_COMPACT_CALL = _ACCELERATOR_PRICES["compact call"] / _ACCELERATOR_PRICES["dense product"] * LANES


def is_small(input: Tensor, weight: Tensor) -> bool:
    """Whether the dense kernel is done before another has started. It needs no look at the mask."""
    weights = weight.numel()
    products = input.numel() // (input.shape[1] or 1) * weights
    return (products < 8e6 and weights < 1e5) if input.is_cpu else products < _PRODUCTS_PER_COMPACT_CALL


def nanoseconds(work: Work, input: Tensor, shares: float = math.inf) -> float:
    """The time of `work` on the device of `input`, if it can keep `shares` threads busy."""
    prices, busy = (_CPU_PRICES, min(torch.get_num_threads(), shares)) if input.is_cpu else (_ACCELERATOR_PRICES, 1)
    return sum(prices.get(item, 0) * count / (1 if "call" in item else busy) for item, count in work.items())
