"""A data set: its splits, its statistics and its identity."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from maskconv.data.decoding.images import Decoder
from maskconv.data.decoding.steps import Step
from maskconv.data.preprocessing import Channels, Preprocessing
from maskconv.data.sources.base import Source
from maskconv.utils.errors import UserError

Kind = TypeVar("Kind", bound="Split")


@dataclass(frozen=True, eq=False)
class Split:
    """`images` is N×3×H×W with white at 255: uint8, or float32 where that would round them. `labels` is int64."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def take(self: Kind, chosen: Tensor) -> Kind:
        return replace(self, images=self.images[chosen], labels=self.labels[chosen])


@dataclass(frozen=True, eq=False)
class Stream(Split):
    """A split whose images are `rows` of `source`. `images` is on the meta device, and gives only their shape."""

    source: Source
    rows: Tensor

    @classmethod
    def of(cls, source: Source, labels: ArrayLike, side: int) -> "Stream":
        labels = torch.from_numpy(np.asarray(labels, np.int64).copy())
        images = torch.empty(len(labels), 3, side, side, dtype=torch.uint8, device="meta")
        return cls(images, labels, source, torch.arange(len(labels)))

    def take(self, chosen: Tensor) -> "Stream":
        return Stream(self.images[: len(chosen)], self.labels[chosen], self.source, self.rows[chosen])

    def digests(self) -> Tensor:
        return torch.from_numpy(self.source.digests(self.rows))


class Request(NamedTuple):
    """What the `data` keys ask of a source."""

    side: int
    limits: tuple[int | None, int | None] = (None, None)
    stream: bool | None = False
    decoder: Decoder = Decoder()
    spelling: str | None = None
    fit: str | None = None


class Roster(NamedTuple):
    """The digests of the images that a run trains and tests on. `held_out` says that one set was split into both."""

    trained: Tensor
    tested: Tensor
    test_labels: Tensor
    held_out: bool


@dataclass(frozen=True, eq=False)
class Dataset:
    """`mean` and `std` are those of the training images, in 0..1. `validation` is held out of `train`.

    `fingerprint` is a hash of the content, the same wherever the `files` lie. Earlier releases knew a stream by its
    `sampled_fingerprint`. `steps` is None where it is not known how the user's Dataset makes an image of a file.
    """

    name: str
    train: Split
    test: Split
    classes: tuple[str, ...]
    mean: Channels
    std: Channels
    fingerprint: str
    generated: bool = False
    validation: Split | None = None
    stored_size: int | None = None
    decoder: Decoder = field(default_factory=Decoder)
    has_deep_images: bool = False
    is_pixels: bool = True
    steps: Sequence[Step] | None = ()
    roster: Roster | None = None
    files: Sequence[str] = ()
    sampled_fingerprint: str | None = None

    def preprocessing(self, resize: int | None = None) -> Preprocessing:
        return Preprocessing(
            self.train.images.shape[-1],
            self.mean,
            self.std,
            resize,
            self.stored_size,
            from_files=self.steps is not None,
            from_pixels=self.is_pixels,
            background=self.decoder.background,
            pixel_range=self.decoder.pixel_range or ("full" if self.has_deep_images else None),
            steps=list(self.steps or ()),
        )

    def refined(self, detail: bytes) -> "Dataset":
        sampled = self.sampled_fingerprint and refined(self.sampled_fingerprint, detail)
        return replace(self, fingerprint=refined(self.fingerprint, detail), sampled_fingerprint=sampled)


def make_dataset(name: str, train: Split, test: Split, classes: Sequence[str]) -> Dataset:
    mean, std = channel_statistics(train.images)
    return Dataset(name, train, test, tuple(classes), mean, std, fingerprint(train, test, classes, mean, std))


def fingerprint(train: Split, test: Split, classes: Sequence[str], mean: Channels, std: Channels) -> str:
    digest = hashlib.sha256(json.dumps([classes, mean, std, train.images.shape, test.images.shape]).encode())
    for tensor in (train.images, train.labels, test.images, test.labels):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def refined(fingerprint: str, *details: bytes) -> str:
    return hashlib.sha256(b"".join([fingerprint.encode(), *details])).hexdigest()[:16]


def channel_statistics(images: Tensor) -> tuple[Channels, Channels]:
    # Histograms are exact, so the figures are the same on every machine, and need no float copy of the images.
    levels = np.arange(256) / 255
    means, stds = [], []
    for channel in images.unbind(1):
        if images.dtype == torch.uint8:
            counts = torch.bincount(channel.flatten(), minlength=256).numpy()
            mean = np.average(levels, weights=counts)
            std = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
        else:
            mean, std = (measure(channel.numpy(), dtype=np.float64) / 255 for measure in (np.mean, np.std))
        means.append(round(float(mean), 6))
        stds.append(round(float(std), 6) or 1.0)  # A constant channel must not be divided by zero.
    return (means[0], means[1], means[2]), (stds[0], stds[1], stds[2])


def balanced_sample(split: Kind, limit: int | None) -> Kind:
    """`limit` images, dealt from the classes in turn. A smaller sample is part of every larger one."""
    if limit is None or limit >= len(split):
        return split
    shuffled, labels, turn = _deal(split, seed=0)
    return split.take(torch.from_numpy(np.sort(shuffled[np.lexsort((labels, turn))[:limit]])))


def random_sample(split: Kind, count: int) -> Kind:
    return split.take(torch.from_numpy(np.sort(_deal(split, seed=0)[0][:count])))


def hold_out(split: Kind, share: float) -> tuple[Kind, Kind]:
    """The rest, and `share` of each class, the same every time. Every class keeps an image."""
    shuffled, labels, turn = _deal(split, seed=1)
    sizes = np.bincount(labels)[labels]
    order = np.argsort((turn + 0.5) / sizes, kind="stable")
    spare = order[(turn < sizes - 1)[order]]
    if not len(spare):
        raise UserError(
            f"No image can be held out of {len(split)} training images, as no class has two. "
            "Use more images, or a higher data.train_limit."
        )
    held = torch.zeros(len(split), dtype=torch.bool)
    held[shuffled[spare[: max(1, round(share * len(split)))]]] = True
    return split.take((~held).nonzero()[:, 0]), split.take(held.nonzero()[:, 0])


def _deal(split: Split, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The images in a random order, their labels, and how many of its class come before each."""
    # NumPy promises that the stream of RandomState never changes.
    shuffled = np.random.RandomState(seed).permutation(len(split))
    labels = split.labels.numpy()[shuffled]
    by_class = np.argsort(labels, kind="stable")
    turn = np.empty_like(labels)
    turn[by_class] = np.arange(len(labels)) - np.searchsorted(labels[by_class], labels[by_class])
    return shuffled, labels, turn
