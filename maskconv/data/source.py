"""Images that are read when they are asked for."""

import os
import random
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from maskconv.data.images import Picture, read_image
from maskconv.utils.errors import UserError


class Source(ABC):
    """Numbered images. A source is sent to the worker processes, so it holds arrays and no list of objects."""

    # Whether the images have already been cut to what the model should see, and so get no random resized crop.
    framed = False

    @abstractmethod
    def read(self, row: int) -> Picture: ...

    def name(self, row: int) -> str:
        return f"image {row}"

    def identity(self, rows: Tensor) -> bytes:
        """What tells these images from others without decoding them, the same wherever they lie."""
        return rows.numpy().tobytes()

    def for_any_order(self, rows: Tensor) -> "Source":
        """A source that reads `rows` quickly in any order. This one need do so only in rising order."""
        return self


class Tensors(Source):
    def __init__(self, images: Tensor) -> None:
        self._images = images

    def read(self, row: int) -> Tensor:
        return self._images[row]


class Files(Source):
    def __init__(self, paths: Sequence[str]) -> None:
        encoded = [os.fsencode(path) for path in paths]
        self._paths = b"".join(encoded)
        self._starts = np.cumsum([0, *map(len, encoded)])

    def name(self, row: int) -> str:
        return os.fsdecode(self._paths[self._starts[row] : self._starts[row + 1]])

    def read(self, row: int) -> Picture:
        return read_image(self.name(row))

    def identity(self, rows: Tensor) -> bytes:
        sizes = np.fromiter((Path(self.name(row)).stat().st_size for row in rows.numpy()), np.int64)
        if not sizes.all():
            raise UserError(f"{self.name(int(rows[sizes.argmin()]))} is empty. Replace it or remove it.")
        return sizes.tobytes()


def seed_all(seed: int) -> None:
    """Seed the generators that transforms and users' Datasets draw from."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def borrowed_generators() -> Iterator[None]:
    """Leave those generators as they were, for dropout and for the caller."""
    states = torch.get_rng_state(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        random.setstate(states[1])
        np.random.set_state(states[2])
