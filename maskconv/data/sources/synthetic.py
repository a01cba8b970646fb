"""Generated images, for the demo and for tests. Accuracy on them says nothing about real data."""

import math

import numpy as np
import torch
from torch.nn import functional as F

from maskconv.data.dataset import Dataset, Split, make_dataset
from maskconv.data.decoding.splits import check_memory

TRAIN_SIZE, TEST_SIZE = 2000, 500
HUES = ("red", "yellow", "green", "blue", "purple")
DIRECTIONS = ("horizontal", "vertical")  # Both survive a horizontal flip.
_PIXELS_AT_ONCE = 2**15  # the arithmetic is in float64, and takes some 50 times the memory of its result


def generate(image_size: int, train_size: int | None, test_size: int | None) -> Dataset:
    """Noisy stripes, whose class is their hue and direction. Neighbouring hues overlap, so no model reaches 100%."""
    train_size, test_size = train_size or TRAIN_SIZE, test_size or TEST_SIZE
    check_memory(train_size + test_size, image_size, "scale the batches with data.resize")
    train, test = _stripes(train_size, image_size, seed=0), _stripes(test_size, image_size, seed=1)
    classes = [f"{hue}_{direction}" for hue in HUES for direction in DIRECTIONS]
    return make_dataset("synthetic", train, test, classes)


def _stripes(count: int, size: int, seed: int) -> Split:
    random = np.random.RandomState(seed)
    labels = np.arange(count) % (len(HUES) * len(DIRECTIONS))
    hue_index, direction_index = np.divmod(labels.reshape(-1, 1, 1, 1), len(DIRECTIONS))
    each = (count, 1, 1, 1)

    hue = (hue_index + random.normal(0, 0.22, each)) / len(HUES)
    tint = np.cos(2 * math.pi * (hue - np.arange(3).reshape(3, 1, 1) / 3))

    angle = direction_index * math.pi / 2 + random.uniform(-0.3, 0.3, each)
    waves, phase = random.uniform(3, 6, each), random.uniform(0, 1, each)
    coarse = torch.from_numpy(random.normal(0, 1, (count, 3, 4, 4)))
    position = np.arange(size) / size

    pixels = np.empty((count, 3, size, size), np.uint8)
    step = max(1, _PIXELS_AT_ONCE // size**2)
    for part in (slice(start, start + step) for start in range(0, count, step)):
        across = np.cos(angle[part]) * position[:, None] + np.sin(angle[part]) * position
        stripes = np.sin(2 * math.pi * (waves[part] * across + phase[part]))
        blotches = F.interpolate(coarse[part], size, mode="bilinear").numpy()
        grain = random.normal(0, 1, blotches.shape)
        images = 0.5 + 0.16 * tint[part] + 0.2 * stripes + 0.04 * blotches + 0.05 * grain
        pixels[part] = (255 * images.clip(0, 1)).round()
    return Split(torch.from_numpy(pixels), torch.from_numpy(labels).long())
