"""A data set in memory: its statistics, its identity and its samples."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

Channels = tuple[float, float, float]


@dataclass(frozen=True, eq=False)
class Split:
    """`images` is uint8, N×3×H×W. `labels` is int64."""

    images: Tensor
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)


@dataclass(frozen=True, eq=False)
class Dataset:
    """`mean` and `std` are those of the whole training set, in 0..1, even when `train` is a sample of it.

    `fingerprint` is a hash of the content, the same wherever the files lie.
    """

    name: str
    train: Split
    test: Split
    classes: tuple[str, ...]
    mean: Channels
    std: Channels
    fingerprint: str
    generated: bool = False


def make_dataset(name: str, train: Split, test: Split, classes: Sequence[str], generated: bool = False) -> Dataset:
    mean, std = _channel_statistics(train.images)
    return Dataset(
        name, train, test, tuple(classes), mean, std, fingerprint(train, test, classes, mean, std), generated
    )


def fingerprint(train: Split, test: Split, classes: Sequence[str], mean: Channels, std: Channels) -> str:
    digest = hashlib.sha256(json.dumps([classes, mean, std, train.images.shape, test.images.shape]).encode())
    for tensor in (train.images, train.labels, test.images, test.labels):
        digest.update(tensor.contiguous().numpy().data)
    return digest.hexdigest()[:16]


def _channel_statistics(images: Tensor) -> tuple[Channels, Channels]:
    # Histograms are exact, so the figures are the same on every machine, and need no float copy of the images.
    levels = np.arange(256) / 255
    means, stds = [], []
    for channel in images.unbind(1):
        counts = torch.bincount(channel.flatten(), minlength=256).numpy()
        mean = np.average(levels, weights=counts)
        std = np.sqrt(np.average((levels - mean) ** 2, weights=counts))
        means.append(round(float(mean), 6))
        stds.append(round(float(std), 6) or 1.0)  # A constant channel must not be divided by zero.
    return (means[0], means[1], means[2]), (stds[0], stds[1], stds[2])


def balanced_sample(split: Split, limit: int | None) -> Split:
    """`limit` images, dealt from the classes in turn. A smaller sample is part of every larger one."""
    if limit is None or limit >= len(split):
        return split
    # NumPy promises that the stream of RandomState never changes.
    shuffled = np.random.RandomState(0).permutation(len(split))
    labels = split.labels.numpy()[shuffled]
    turn = np.empty_like(labels)
    for label in np.unique(labels):
        members = np.flatnonzero(labels == label)
        turn[members] = np.arange(len(members))
    chosen = torch.from_numpy(np.sort(shuffled[np.lexsort((labels, turn))[:limit]]))
    return Split(split.images[chosen], split.labels[chosen])
