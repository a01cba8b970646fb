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
from maskconv.data.sources.folders import TEST_FOLDERS, class_folders, fold, subfolder
from maskconv.data.sources.layouts import list_images
from maskconv.deploy.inputs import samples_wanted
from maskconv.deploy.loss import beats_chance
from maskconv.evaluation import find_images
from maskconv.evaluation.accuracy import input_batches, model_labels
from maskconv.evaluation.images import LabelledImages, own_data, stream_of
from maskconv.export.trained import TrainedRun
from maskconv.optimization.subjects import numbered
from maskconv.utils.errors import UserError
from maskconv.utils.examples import outputs_on
from maskconv.utils.text import printable

log = logging.getLogger(__name__)

_BATCH = 64
_TO_CHECK_NAMES = 512  # images


def sample_batches(
    run: TrainedRun, path: Path | None, max_loss: float, samples: int | None, run_code: bool
) -> tuple[TrainedRun, Iterator[Any]]:
    """`run` with the class names that the images give it, and their batches. No test split is used."""
    images = _sample(run, path, samples or samples_wanted(max_loss, 4 * math.prod(run.input_size)), run_code)
    run = _named(run, images)
    if images.classes and _has_models_classes(images, run):
        return run, input_batches(run, images, _BATCH)
    if images.classes:
        log.info("Their classes are not the model's, so the loss is estimated without labels.")
    return run, _without_labels(run, images)


def sample_inputs(run: TrainedRun, path: Path | None, samples: int, run_code: bool) -> Tensor:
    """As `sample_batches`, without labels, as one shuffled batch."""
    inputs = torch.cat(list(_without_labels(run, _sample(run, path, samples, run_code))))
    return inputs[_shuffled(len(inputs))]


def _shuffled(count: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def _some_of(images: LabelledImages, count: int) -> LabelledImages:
    return replace(images, split=images.split.take(_shuffled(len(images.split))[:count].sort().values))


def _sample(run: TrainedRun, path: Path | None, samples: int, run_code: bool) -> LabelledImages:
    images = _some_of(_of_run(run, samples, run_code) if path is None else _in_folder(run, path), samples)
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
        if path.is_file():
            raise
        log.info("The images are taken without labels, which cannot be read: %s", error)
        listing = None
    if listing is not None:
        origin = f"the training set in {path}" if listing.test else str(path)
        images = LabelledImages(stream_of(run, listing.train), listing.classes, origin)
        if not _are_albums(images, run, path):
            return images
        log.info("The folders are not the model's classes, so the images are taken without labels.")
    if path.is_dir() and any(subfolder(path, name) for name in TEST_FOLDERS):
        path = subfolder(path, "train") or path
    files = find_images([path])
    return LabelledImages(stream_of(run, Labelled(Files(files), [0] * len(files))), (), str(path))


def _are_albums(images: LabelledImages, run: TrainedRun, path: Path) -> bool:
    """Folders that cannot be the model's classes only sort the images, and more may lie beside them."""
    are_folders = path.is_dir() and {folder.name for folder in class_folders(path)} == set(images.classes)
    return are_folders and len(images.classes) != len(run.classes) and not _has_models_classes(images, run)


def _named(run: TrainedRun, images: LabelledImages) -> TrainedRun:
    """A model without names gets them if there is one for each output, and its answers bear out their order."""
    names = images.classes
    unnamed = run.data is None and run.classes == numbered(len(names)) and set(names) != set(run.classes)
    if not unnamed or sorted(names) != sorted(names, key=fold):
        return run
    named = replace(run, classes=tuple(sorted(names)))
    some = _some_of(images, _TO_CHECK_NAMES)
    pairs = [(outputs_on(run.model, [input])[0], labels) for input, labels in input_batches(named, some, _BATCH)]
    if not beats_chance(*map(torch.cat, zip(*pairs, strict=True))):
        log.warning("With the classes in alphabetical order the model does no better than chance, so it keeps numbers.")
        return run
    log.info("The model's outputs are taken to be the %d classes in alphabetical order.", len(names))
    return named


def _has_models_classes(images: LabelledImages, run: TrainedRun) -> bool:
    try:
        model_labels(images, run.classes)
    except UserError:
        return False
    return True
