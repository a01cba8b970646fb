"""The images that `optimize` works on: a random sample, with labels where they can be matched to the model's."""

import logging
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maskconv.data import load_data
from maskconv.data.sources.base import Files, Labelled
from maskconv.data.sources.folders import fold
from maskconv.data.sources.layouts import list_images
from maskconv.deploy.inputs import samples_wanted
from maskconv.evaluation import find_images
from maskconv.evaluation.accuracy import input_batches, model_labels
from maskconv.evaluation.images import LabelledImages, own_data, stream_of
from maskconv.export.trained import TrainedRun
from maskconv.optimization.subjects import numbered
from maskconv.utils.errors import UserError
from maskconv.utils.text import printable

log = logging.getLogger(__name__)

_BATCH = 64


def sample_batches(
    run: TrainedRun, path: Path | None, max_loss: float, samples: int | None, run_code: bool
) -> tuple[TrainedRun, Iterator[Any]]:
    """`run` with the class names that the images give it, and their batches. No test split is used."""
    images = _sample(run, path, samples or samples_wanted(max_loss, 4 * math.prod(run.input_size)), run_code)
    run = _named(run, images.classes)
    if images.classes and _has_models_classes(images, run):
        return run, input_batches(run, images, _BATCH)
    return run, _without_labels(run, images)


def sample_inputs(run: TrainedRun, path: Path | None, samples: int, run_code: bool) -> Tensor:
    """As `sample_batches`, without labels, as one shuffled batch."""
    inputs = torch.cat(list(_without_labels(run, _sample(run, path, samples, run_code))))
    return inputs[_shuffled(len(inputs))]


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _sample(run: TrainedRun, path: Path | None, samples: int, run_code: bool) -> LabelledImages:
    images = _of_run(run, samples, run_code) if path is None else _in_folder(run, path)
    images = replace(images, split=images.split.take(_shuffled(len(images.split))[:samples].sort().values))
    kind = "generated " * images.generated
    log.info("Reading %d %simages from %s.", len(images.split), kind, printable(images.origin))
    return images


def _without_labels(run: TrainedRun, images: LabelledImages) -> Iterator[Tensor]:
    unlabelled = replace(images.split, labels=torch.zeros_like(images.split.labels))
    return (input for input, _ in input_batches(run, LabelledImages(unlabelled, run.classes, ""), _BATCH))


def _of_run(run: TrainedRun, samples: int, run_code: bool) -> LabelledImages:
    if run.data is None:
        raise UserError("Give a folder of images like those that the model will meet. They need no labels.")
    data, side = own_data(run, run_code), run.preprocessing.decoded_size
    limit = min(data.train_limit or samples, samples)
    dataset = load_data(replace(data, image_size=side, train_limit=limit, test_limit=1, validation=0.0))
    return LabelledImages(dataset.train, dataset.classes, f"the training set of {data.name}", dataset.generated)


def _in_folder(run: TrainedRun, path: Path) -> LabelledImages:
    """Images without labels have no classes."""
    try:
        listing = list_images(path) if path.exists() else None
    except UserError as error:
        log.info("The images are taken without labels, which cannot be read: %s", error)
        listing = None
    if listing is None:
        files = find_images([path])
        return LabelledImages(stream_of(run, Labelled(Files(files), [0] * len(files))), (), str(path))
    origin = f"the training set in {path}" if listing.test else str(path)
    return LabelledImages(stream_of(run, listing.train), listing.classes, origin)


def _named(run: TrainedRun, names: tuple[str, ...]) -> TrainedRun:
    """A model without names gets them if there is one for each output, and letter case does not change their order."""
    unnamed = run.data is None and run.classes == numbered(len(names)) and set(names) != set(run.classes)
    if not unnamed or sorted(names) != sorted(names, key=fold):
        return run
    log.info("The model's outputs are taken to be the %d classes in alphabetical order.", len(names))
    return replace(run, classes=tuple(sorted(names)))


def _has_models_classes(images: LabelledImages, run: TrainedRun) -> bool:
    try:
        model_labels(images, run.classes)
    except UserError:
        log.info("Their classes are not the model's, so the loss is estimated without labels.")
        return False
    return True
