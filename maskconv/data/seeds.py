"""Random numbers that depend on the seed and the place alone, also in code that draws from the global generators."""

import random

import numpy as np
import torch

from maskconv.utils.calling import kept_random_state


def derive_seed(*parts: int) -> int:
    """A seed for each combination, with no overlap between seed 0's second epoch and seed 1's first."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0])


def seed_all(seed: int) -> None:
    """Seed the generators that transforms and users' Datasets draw from."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def peek() -> tuple[float, float, float]:
    """The next number of each of those generators, which is another after any draw."""
    with kept_random_state():
        return torch.rand((), dtype=torch.float64).item(), random.random(), np.random.rand()
