"""From chosen images to a data set: all of them decoded into memory and cached, or streamed."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from tqdm import tqdm

from maskconv.data.cache import cache_folder, sole_writer, stamp
from maskconv.data.dataset import Dataset, Split, Stream, fingerprint, make_dataset, random_sample, refined
from maskconv.data.decoding.images import Depth, check_depths, depth, square
from maskconv.data.seeds import seed_all
from maskconv.utils.calling import kept_random_state
from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath, save_tensors
from maskconv.utils.tensor_files import read_own_file

log = logging.getLogger(__name__)

# Fixed, and no share of the machine's memory, so that a command trains the same way on every machine.
STREAM_ABOVE = 2**30
# Part of a cached file's name, so that two versions of maskconv never read or overwrite each other's.
CACHE_VERSION = 2
_CACHED = ("name", "classes", "mean", "std", "fingerprint", "has_deep_images")
# A stream's statistics come from this many training images, and its depth also from this many test images.
_SAMPLED = 256, 32


def check_memory(count: int, side: int, remedy: str, value_bytes: int = 1) -> None:
    """The limit is half of the machine's memory, since batches are made from a second copy with the pixels last."""
    limit = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2 if hasattr(os, "sysconf") else float("inf")
    if (needed := 3 * side**2 * count * value_bytes) > limit:
        raise UserError(
            f"{count:,} images of {side} pixels take {needed / 1e9:,.1f} GB, and the limit is half of this machine's "
            f"memory, {limit / 1e9:.1f} GB. Lower data.image_size or data.train_limit, or {remedy}."
        )


def streams(train: Stream, test: Stream, choice: bool | None, floats: bool) -> bool:
    """Whether to stream, given `data.stream`."""
    count, side, value_bytes = len(train) + len(test), train.images.shape[-1], 4 if floats else 1
    if choice is None:
        return 3 * side**2 * count * value_bytes > STREAM_ABOVE
    if not choice:
        check_memory(count, side, "set data.stream=true", value_bytes)
    return choice


def decode(*splits: Stream) -> tuple[list[Split], bool]:
    """The splits in memory, and whether they hold deep images that are read over their type's whole range."""
    depths: dict[str, Depth] = {}
    with kept_random_state():
        decoded = [_decode(split, depths) for split in splits]
    if depths:
        check_depths(depths)
    return decoded, bool(depths)


def in_memory(name: str, train: Stream, test: Stream, classes: Sequence[str]) -> Dataset:
    log.info("Decoding %d images.", len(train) + len(test))
    (first, second), is_deep = decode(train, test)
    return replace(make_dataset(name, first, second, classes), has_deep_images=is_deep)


def streamed(name: str, train: Stream, test: Stream, classes: Sequence[str], decoding: object) -> Dataset:
    """`decoding` has a `repr` that tells all ways to make pixels of the same contents apart."""
    log.info("Streaming %d images. Memory holds only the next few batches.", len(train) + len(test))
    splits = [replace(split, source=split.source.for_any_order(split.rows)) for split in (train, test)]
    sizes = [bytes(part) for split in splits for part in (split.source.sizes(split.rows), split.labels.numpy())]
    (first, second), is_deep = decode(*map(random_sample, splits, _SAMPLED))
    sample = make_dataset(name, first, second, classes)
    sampled = refined(sample.fingerprint, *sizes)
    whole = refined(sampled, repr(decoding).encode(), *(bytes(split.digests().numpy()) for split in (train, test)))
    dataset = replace(sample, train=splits[0], test=splits[1], has_deep_images=is_deep)
    return replace(dataset, fingerprint=whole, sampled_fingerprint=sampled)


def cached(key: str, files: Sequence[StrPath], make: Callable[[], Dataset], selection: bytes = b"") -> Dataset:
    """What `make` gives, from the cache unless one of `files` has changed, come or gone, or `selection` has."""
    path = cache_folder() / f"decoded-{hashlib.sha256(os.fsencode(key)).hexdigest()[:16]}-v{CACHE_VERSION}.pt"
    signature = hashlib.sha256(b"".join([selection, *map(stamp, files)])).hexdigest()
    with sole_writer(path):
        if dataset := _read(path, signature):
            return dataset
        dataset = make()
        contents = {"signature": signature, "splits": [vars(dataset.train), vars(dataset.test)]}
        try:
            save_tensors(path, contents | {key: getattr(dataset, key) for key in _CACHED})
        except OSError as error:
            remedy = "Set MASKCONV_CACHE to a writable folder with free space, or each run will decode again."
            log.warning("Cannot write the cache %s (%s). %s", path, error.strerror or error, remedy)
    return dataset


def _read(path: Path, signature: str) -> Dataset | None:
    problem = "is damaged"
    with suppress(Exception):  # A damaged file can fail anywhere in the reader.
        stored = read_own_file(path)
        train, test = (Split(**split) for split in stored["splits"])
        if stored["signature"] != signature:
            problem = "is out of date, because the files have changed"
        elif stored["fingerprint"] == fingerprint(train, test, stored["classes"], stored["mean"], stored["std"]):
            return Dataset(train=train, test=test, **{key: stored[key] for key in _CACHED})
    if os.access(path, os.R_OK):
        log.warning("The cache %s %s. Rebuilding it.", path, problem)
    return None


def _decode(split: Stream, depths: dict[str, Depth]) -> Split:
    images = torch.from_numpy(np.empty(split.images.shape, np.uint8))
    for index, row in enumerate(tqdm(split.rows.tolist(), "Decoding", unit="image", leave=False, disable=None)):
        seed_all(row)
        picture = split.source.read(row)
        if found := depth(picture):
            depths[split.source.name(row)] = found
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
