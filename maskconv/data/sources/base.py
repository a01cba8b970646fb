"""Images that are read when they are asked for."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from maskconv.data.cache import remembered_digests, stamp
from maskconv.data.decoding.images import Decoder, File, Picture
from maskconv.utils.errors import UserError


class Source(ABC):
    """Numbered images. A source holds arrays and no list of objects, which each worker process would end up copying."""

    # Whether the images are already cut to what the model should see, and so get no random resized crop.
    framed = False
    decode: Callable[[File, str], Picture] = Decoder().read

    @abstractmethod
    def read(self, row: int) -> Picture: ...

    def name(self, row: int) -> str:
        return f"image {row}"

    def decoded_by(self, decode: Callable[[File, str], Picture]) -> "Source":
        source = copy.copy(self)
        source.decode = decode
        return source

    def digests(self, rows: Tensor) -> np.ndarray:
        """An int64 hash of each image's whole contents, the same wherever it lies."""
        raise NotImplementedError

    def sizes(self, rows: Tensor) -> np.ndarray:
        """What stands for `digests` in the fingerprint of a stream that an earlier release stored."""
        return rows.numpy()

    def for_any_order(self, rows: Tensor) -> "Source":
        """A source that reads `rows` quickly in any order. This one need do so only in rising order."""
        return self

    def unaugmented(self) -> "Source":
        return self


class Labelled(NamedTuple):
    source: Source
    labels: Sequence[int]


class Listing(NamedTuple):
    """A data set that has been found in `files`, and not yet decoded. It may lack a test set."""

    classes: tuple[str, ...]
    train: Labelled
    test: Labelled | None
    files: Sequence[str]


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
        return self.decode(self.name(row), self.name(row))

    def digests(self, rows: Tensor) -> np.ndarray:
        paths = [self.name(row) for row in rows.tolist()]
        return remembered_digests(paths[0], map(stamp, paths), lambda index: Path(paths[index]).read_bytes())

    def sizes(self, rows: Tensor) -> np.ndarray:
        sizes = np.fromiter((Path(self.name(row)).stat().st_size for row in rows.numpy()), np.int64)
        if not sizes.all():
            raise UserError(f"{self.name(int(rows[sizes.argmin()]))} is empty. Replace it or remove it.")
        return sizes


def list_files(classes: Sequence[str], train: list[tuple[str, int]], test: list[tuple[str, int]]) -> Listing:
    """From each image's path and label."""
    first, second = (Labelled(Files([path for path, _ in each]), [n for _, n in each]) for each in (train, test))
    return Listing(tuple(classes), first, second if test else None, [path for path, _ in train + test])
