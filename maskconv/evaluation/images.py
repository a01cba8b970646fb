"""Finding the labelled images that a model is evaluated on, apart from those that it was trained on."""

import logging
import os
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from maskconv.config.data import DataConfig
from maskconv.config.names import is_own
from maskconv.data import DATASETS, Dataset, Split, load_data
from maskconv.data.dataset import Roster, Stream, balanced_sample
from maskconv.data.sources import folders
from maskconv.data.sources.base import Labelled, Listing
from maskconv.data.sources.cifar import CIFARS, IMAGE_SIZE
from maskconv.data.sources.layouts import list_images
from maskconv.export.trained import TrainedRun
from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath

log = logging.getLogger(__name__)

_TRAINING_IMAGES = 256  # of a user's Dataset, which is loaded as a pair; enough to meet more than one class


@dataclass(frozen=True)
class LabelledImages:
    """The labels of `split` are places in `classes`. `origin` says in words which images they are."""

    split: Split
    classes: tuple[str, ...]
    origin: str
    generated: bool = False


def labelled_images(
    run: TrainedRun, name: StrPath | None, root: StrPath | None, limit: int | None, run_code: bool
) -> LabelledImages:
    """The run's own test set, or that of `name`, which is a data set's name or a path.

    Training images are left out. Only if `name` holds nothing else are they given, and `origin` then says so.
    """
    if name is None:
        data = own_data(run, run_code)
    elif name in DATASETS or (isinstance(name, str) and is_own(name) and not Path(name).exists()):
        known = run.data if run.data and run.data.name == name else None
        data = known or DataConfig(str(name), None, None, None, IMAGE_SIZE, None, pixel_range=None, fit=None)
        data = replace(data, test_limit=None)
    elif root is not None:
        raise UserError("--data PATH and --root both say where the images are. Give only one of them.")
    else:
        return _from_path(run, Path(name).expanduser(), limit)
    data = replace(data, root=os.fspath(root) if root else data.root)
    if data.name != "folder":
        return _from_name(run, data, limit, is_test_set=name is None)
    if not (location := data.root or os.environ.get("MASKCONV_DATA")):
        raise UserError("It is not known where this model's images are. Give --root PATH, or --data PATH for others.")
    path, limit = Path(location).expanduser(), limit or data.test_limit
    return _own_folder(run, data, path, limit) if name is None else _from_path(run, path, limit)


def own_data(run: TrainedRun, run_code: bool) -> DataConfig:
    if run.data is None:
        raise UserError("This file is away from its run, so its test set is not known. Give --data, as a name or path.")
    if is_own(run.data.name) and not run_code:
        raise UserError(
            f"This model's data is loaded by running {run.data.name}. If you trust that code, add --run-code. "
            "Or give other images with --data."
        )
    return run.data


def _from_name(run: TrainedRun, data: DataConfig, limit: int | None, is_test_set: bool) -> LabelledImages:
    steps, is_its_own = run.preprocessing, run.data is not None and run.data.name == data.name
    # Without a roster, only all of the data tells whether a Dataset is still what it was.
    whole = _as_trained(run, data) if is_own(data.name) and is_its_own and run.roster is None else None
    roster = whole.roster if whole else run.roster
    data = replace(
        data,
        image_size=IMAGE_SIZE if data.name in CIFARS else steps.decoded_size,
        train_limit=min(data.train_limit or _TRAINING_IMAGES, _TRAINING_IMAGES),
        validation=0.0,
        stream=None if is_own(data.name) else False,
        background=data.background if is_its_own else steps.background,
        pixel_range=(whole.decoder if whole else steps).pixel_range or ("full" if is_its_own else None),
    )
    dataset = None
    if is_test_set and is_own(data.name):
        dataset = load_data(data)
        if not (roster and dataset.roster and torch.equal(dataset.roster.tested, roster.tested)):
            raise UserError(
                f"The test set of {data.name} is no longer the one that this run was tested on, and may hold training "
                f"images. Put the data back as it was, or give --data {data.name} for the images that are new to it."
            )
    if dataset is None or limit:
        dataset = load_data(replace(data, test_limit=limit or data.test_limit))
    split = dataset.test
    if not (is_own(data.name) and is_its_own):
        run.require_files()
        if not dataset.is_pixels:
            raise UserError(f"This model takes pixels, and {data.name} gives other values. Let it give pixels in 0..1.")
        if steps.steps and not is_own(data.name):
            split = Split(torch.stack([steps.pixels(to_pil_image(image)) for image in split.images]), split.labels)
    images = LabelledImages(split, dataset.classes, f"the test set of {data.name}", dataset.generated)
    return (
        images if dataset.roster is None or roster is None else _untrained(images, dataset.roster.tested, roster, run)
    )


def _own_folder(run: TrainedRun, data: DataConfig, path: Path, limit: int | None) -> LabelledImages:
    """The test set in `path`, or the very images that the run held out of it."""
    only_tests = path.is_dir() and not folders.subfolder(path, "train") and folders.test_folder(path)
    listing, roster = _list(run, path, not only_tests, data.spelling), run.roster
    # Training has judged the depth of these images.
    run = run.with_steps(pixel_range=run.preprocessing.pixel_range or "full")
    if roster is None and not (listing.test or only_tests):
        dataset = _as_trained(run, replace(data, root=str(path)))
        if (roster := dataset.roster if dataset else None) is None:
            raise UserError(
                f"{path} has changed since this run, whose release did not store which images it held out. Put the "
                "folder back as it was, or give other images with --data."
            )
    if roster and roster.held_out:
        split = stream_of(run, listing.train)
        rows = _tested_rows(split.digests(), split.labels, listing.classes, roster, run)
        if missing := len(roster.tested) - len(rows):
            raise UserError(
                f"{missing} of the {len(roster.tested)} images that this run held out are edited or missing in {path}. "
                f"Put them back, or give --data {path} for all images there that it was not trained on."
            )
        images = LabelledImages(split.take(torch.tensor(rows)), listing.classes, f"the held-out part of {path}")
    else:
        split = stream_of(run, listing.test or listing.train)
        images = LabelledImages(split, listing.classes, f"the test set in {path}")
        if roster and (images := _untrained(images, split.digests(), roster, run)).origin.startswith("the training"):
            raise UserError(f"{path} holds only this run's training images. Say with --root where its test set is.")
    return replace(images, split=balanced_sample(images.split, limit))


def _from_path(run: TrainedRun, path: Path, limit: int | None) -> LabelledImages:
    """The test set in `path`, or all of it if it has none."""
    listing = _list(run, path, False, "merge" if run.data and run.data.spelling == "merge" else "keep")
    split = stream_of(run, listing.test or listing.train)
    images = LabelledImages(split, listing.classes, f"the test set in {path}" if listing.test else f"all of {path}")
    if roster := run.roster or (None if listing.test else _earlier_roster(run, path, split)):
        images = _untrained(images, split.digests(), roster, run)
    return replace(images, split=balanced_sample(images.split, limit))


def _list(run: TrainedRun, path: Path, training: bool, spelling: str | None) -> Listing:
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Say where the run's data is now with --root, or give --data a path or one of "
            f"{', '.join(CIFARS)}."
        )
    names = [folder.name for folder in folders.class_folders(path)] if path.is_dir() else []
    splits = [name for name in names if folders.fold(name) in ("train", *folders.TEST_FOLDERS)]
    if 0 < len(splits) < len(names) and set(names) <= set(run.classes):  # the model says that they are all classes
        return folders.scan(path, None, False, spelling)
    if (listing := list_images(path, training, spelling)) is None:
        raise UserError(
            f"{path} holds no labelled images. Give class folders, a CSV of labels or a Parquet file. For a copy of "
            "CIFAR, write --data cifar100 --root PATH. For images without labels, use `maskconv predict`."
        )
    return listing


def stream_of(run: TrainedRun, images: Labelled) -> Stream:
    run.require_files()
    return Stream.of(images.source.decoded_by(run.preprocessing.pixels), images.labels, run.preprocessing.image_size)


def _untrained(images: LabelledImages, digests: Tensor, roster: Roster, run: TrainedRun) -> LabelledImages:
    """A copy of a training image stays only where the run's own test set had it."""
    kept = ~torch.isin(digests, roster.trained)
    kept[_tested_rows(digests, images.split.labels, images.classes, roster, run)] = True
    if kept.all():
        return images
    if not kept.any():
        return replace(images, origin=f"the training images in {images.origin.removeprefix('all of ')}")
    origin = f"{images.origin}, without {int((~kept).sum())} training images"
    return replace(images, split=images.split.take(kept.nonzero()[:, 0]), origin=origin)


def _tested_rows(
    digests: Tensor, labels: Tensor, classes: tuple[str, ...], roster: Roster, run: TrainedRun
) -> list[int]:
    """A row for each of the run's test images that is there, in the run's order. Of copies, one of its class."""
    copies, names, rows = defaultdict(list), [classes[label] for label in labels.tolist()], []
    for row, digest in enumerate(digests.tolist()):
        copies[digest].append(row)
    for digest, label in zip(roster.tested.tolist(), roster.test_labels.tolist(), strict=True):
        if alike := copies[digest]:
            rows.append(next((row for row in alike if names[row] == run.classes[label]), alike[0]))
            alike.remove(rows[-1])
    return rows


def _as_trained(run: TrainedRun, data: DataConfig) -> Dataset | None:
    """For a run without a roster: its data, if that still has the run's statistics and fingerprint."""
    assert run.data is not None
    dataset = load_data(replace(run.data, root=data.root))
    is_same = run.fingerprint in (None, dataset.fingerprint, dataset.sampled_fingerprint)
    return dataset if is_same and (dataset.mean, dataset.std) == (run.mean, run.std) else None


def _earlier_roster(run: TrainedRun, path: Path, split: Stream) -> Roster | None:
    """For a run on a folder that stored none: that of its folder, or of `path` if this is a true copy."""
    if run.data is None or run.data.name != "folder":
        return None
    for root in filter(None, (run.data.root, str(path))):
        with suppress(UserError):
            if dataset := _as_trained(run, replace(run.data, root=root)):
                return dataset.roster
    own = Path(run.data.root).expanduser() if run.data.root else None
    listing = list_images(own, False, run.data.spelling) if own and own.exists() else None
    if listing and torch.isin(split.digests(), stream_of(run, listing.train).digests()).any():
        raise UserError(
            f"{path} shares images with {own}, which has changed since this run. Its release did not store which of "
            "them it trained on. Put that folder back as it was, or give only other images."
        )
    return None
