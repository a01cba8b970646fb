"""mixup (Zhang et al. 2018) and CutMix (Yun et al. 2019)."""

import math

import numpy as np
from torch import Tensor

from maskconv.config.schema import AugmentConfig


def mix(images: Tensor, partners: Tensor, config: AugmentConfig, seed: int) -> float:
    """Mix `partners` into the square N×H×W×C `images` in place, and return the partners' share.

    One draw on the host serves the whole batch, so nothing is copied to the device or read from it.
    """
    random = np.random.RandomState(seed % 2**32)  # NumPy promises that this stream never changes
    if not config.cutmix or (config.mixup and random.rand() < 0.5):
        share = random.beta(config.mixup, config.mixup)
        images.lerp_(partners, share)
        return share
    side = images.shape[1]
    length = round(side * math.sqrt(random.beta(config.cutmix, config.cutmix)))
    corner = random.randint(side, size=2) - length // 2
    (top, left), (bottom, right) = corner.clip(0).tolist(), (corner + length).clip(max=side).tolist()
    images[:, top:bottom, left:right] = partners[:, top:bottom, left:right]
    return (bottom - top) * (right - left) / side**2  # the edges may have cut the square
