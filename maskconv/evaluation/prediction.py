"""Labelling image files."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from maskconv.data.sources.folders import image_files
from maskconv.evaluation.classifier import Classifier
from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath
from maskconv.utils.text import printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prediction:
    """`classes` has names with their probabilities, the likeliest first."""

    file: str
    classes: list[tuple[str, float]]


@dataclass(frozen=True)
class Unreadable:
    file: str
    reason: str


def find_images(paths: Iterable[StrPath]) -> list[str]:
    """Each file, whatever its suffix, and the images at any depth of each folder."""
    files: list[str] = []
    for path in (Path(path).expanduser() for path in paths):
        if not path.exists():
            raise UserError(f"{path} does not exist. Give image files, or folders of them.")
        images, others = image_files(path) if path.is_dir() else ([str(path)], [])
        if not images:
            raise UserError(f"{path} holds no image that Pillow reads. Give image files, or folders of them.")
        if others:
            log.warning("Skipping %d files without an image suffix, such as %s.", len(others), printable(others[0]))
        files += images
    return files


def predict(
    classifier: Classifier, files: Sequence[StrPath], *, top: int = 1, batch_size: int = 64
) -> Iterator[Prediction | Unreadable]:
    """An outcome for each file, in their order. A damaged one does not stop the others."""
    preprocessing, classes = classifier.run.preprocessing, classifier.run.classes
    classifier.run.require_files()
    for start in range(0, len(files), batch_size):
        batch = [os.fspath(file) for file in files[start : start + batch_size]]
        squares: dict[str, Tensor] = {}
        outcomes: dict[str, Prediction | Unreadable] = {}
        for file in batch:
            try:
                squares[file] = preprocessing.pixels(file)
            except UserError as error:
                outcomes[file] = Unreadable(file, str(error))
        if squares:
            shares, labels = classifier(torch.stack(list(squares.values()))).softmax(1).topk(min(top, len(classes)))
            for file, its_labels, its_shares in zip(squares, labels.tolist(), shares.tolist(), strict=True):
                names = [classes[label] for label in its_labels]
                outcomes[file] = Prediction(file, list(zip(names, its_shares, strict=True)))
        yield from (outcomes[file] for file in batch)
