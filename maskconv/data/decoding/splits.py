"""From chosen images to a data set: all of them decoded into memory, or streamed."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from tqdm import tqdm

from maskconv.data.dataset import Dataset, Split, Stream, make_dataset, refined
from maskconv.data.decoding.images import check_depths, depth, square
from maskconv.data.seeds import seed_all
from maskconv.utils.calling import kept_random_state
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

# Fixed, and no share of the machine's memory, so that a command trains the same way on every machine.
STREAM_ABOVE = 2**30
# A stream's statistics and fingerprint come from this many training and test images.
_SAMPLED = 256, 32


def memory_limit() -> float:
    """Half of the machine's memory, since batches are made from a second copy with the pixels last."""
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 if hasattr(os, "sysconf") else float("inf")


def check_memory(count: int, side: int, remedy: str, value_bytes: int = 1) -> None:
    if (needed := 3 * side**2 * count * value_bytes) > memory_limit():
        raise UserError(
            f"{count:,} images of {side} pixels take {needed / 1e9:,.1f} GB, and the limit is half of this machine's "
            f"memory, {memory_limit() / 1e9:.1f} GB. Lower data.image_size or data.train_limit, or {remedy}."
        )


def streams(train: Stream, test: Stream, choice: bool | None, value_bytes: int = 1) -> bool:
    """Whether to stream, given `data.stream`."""
    count, side = len(train) + len(test), train.images.shape[-1]
    if choice is None:
        return 3 * side**2 * count * value_bytes > STREAM_ABOVE
    if not choice:
        check_memory(count, side, "set data.stream=true", value_bytes)
    return choice


def decode(*splits: Stream) -> list[Split]:
    depths: dict[tuple[int, int], str] = {}
    with kept_random_state():
        decoded = [_decode(split, depths) for split in splits]
    check_depths(depths)
    return decoded


def streamed(name: str, train: Stream, test: Stream, classes: Sequence[str]) -> Dataset:
    log.info("Streaming %d images. Memory holds only the next few batches.", len(train) + len(test))
    train, test = (replace(split, source=split.source.for_any_order(split.rows)) for split in (train, test))
    details = [part for split in (train, test) for part in (split.source.identity(split.rows), split.labels.numpy())]
    seen_train, seen_test = decode(_some(train, _SAMPLED[0]), _some(test, _SAMPLED[1]))
    sample = make_dataset(name, seen_train, seen_test, classes)
    return replace(sample, train=train, test=test, fingerprint=refined(sample.fingerprint, *map(bytes, details)))


def _some(split: Stream, count: int) -> Stream:
    return split.take(torch.from_numpy(np.sort(np.random.RandomState(0).permutation(len(split))[:count])))


def _decode(split: Stream, depths: dict[tuple[int, int], str]) -> Split:
    images = torch.from_numpy(np.empty(split.images.shape, np.uint8))
    for index, row in enumerate(tqdm(split.rows.tolist(), "Decoding", unit="image", leave=False, disable=None)):
        seed_all(row)
        picture = split.source.read(row)
        if kind := depth(picture):
            depths.setdefault(kind, split.source.name(row))
        pixels = square(picture, images.shape[-1])
        if pixels.is_floating_point() and not images.is_floating_point():
            # Floats that ToTensor made of 8-bit pixels go back into a quarter of the memory.
            levels = pixels.round().clamp(0, 255)
            if (pixels - levels).abs().max() < 1e-3:
                pixels = levels
            else:
                images = images.float()
        images[index] = pixels
    return Split(images, split.labels)
