"""Finding the labelled images that a model is evaluated on, without decoding a training set."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

from maskconv.config.data import DataConfig
from maskconv.config.names import is_own
from maskconv.data import DATASETS, Split, load_dataset
from maskconv.data.dataset import Stream, balanced_sample, hold_out
from maskconv.data.sources import folders
from maskconv.data.sources.base import Listing, list_files
from maskconv.data.sources.cifar import CIFARS, IMAGE_SIZE
from maskconv.data.sources.layouts import TEST_SHARE, list_images
from maskconv.export.trained import TrainedRun
from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath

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
    """The run's own test set, or that of `name`, which is a data set's name or a path."""
    if name is None:
        data = _own_data(run, run_code)
    elif name in DATASETS or (isinstance(name, str) and is_own(name) and not Path(name).exists()):
        known_root = run.data.root if run.data and run.data.name == name else None
        data = DataConfig(str(name), known_root, None, None, IMAGE_SIZE, None)
    elif root is not None:
        raise UserError("--data PATH and --root both say where the images are. Give only one of them.")
    else:
        path = Path(name).expanduser()
        trained_here = run.data and run.data.root and Path(run.data.root).expanduser().resolve() == path.resolve()
        return _from_path(run, path, limit, holds_out=bool(trained_here))
    data = replace(data, root=os.fspath(root) if root else data.root, test_limit=limit or data.test_limit)
    if data.name != "folder":
        return _from_name(run, data)
    if not (location := data.root or os.environ.get("MASKCONV_DATA")):
        raise UserError("It is not known where this model's images are. Give --root PATH, or --data PATH for others.")
    return _from_path(run, Path(location).expanduser(), data.test_limit, holds_out=True)


def _own_data(run: TrainedRun, run_code: bool) -> DataConfig:
    if run.data is None:
        raise UserError("This file is away from its run, so its test set is not known. Give --data, as a name or path.")
    if is_own(run.data.name) and not run_code:
        raise UserError(
            f"This model's data is loaded by running {run.data.name}. If you trust that code, add --run-code. "
            "Or give other images with --data."
        )
    return run.data


def _from_name(run: TrainedRun, data: DataConfig) -> LabelledImages:
    dataset = load_dataset(
        data.name,
        data.root,
        image_size=IMAGE_SIZE if data.name in CIFARS else run.preprocessing.decoded_size,
        train_limit=min(data.train_limit or _TRAINING_IMAGES, _TRAINING_IMAGES),
        test_limit=data.test_limit,
        stream=None if is_own(data.name) else False,
    )
    if dataset.from_files:
        run.preprocessing.require_files()
    elif run.preprocessing.from_files:
        raise UserError(f"This model takes pixels, and {data.name} gives other values. Let it give pixels in 0..1.")
    return LabelledImages(dataset.test, dataset.classes, f"the test set of {data.name}", dataset.generated)


def _from_path(run: TrainedRun, path: Path, limit: int | None, holds_out: bool) -> LabelledImages:
    """Images without a test set are all used, unless the model was trained on them and only some were held out."""
    run.preprocessing.require_files()
    if path.is_dir() and not folders.subfolder(path, "train") and (test := folders.test_folder(path)):
        path, holds_out = test, False
    listing = _list(path, holds_out)
    images = listing.test or listing.train
    split = Stream.of(images.source, images.labels, run.preprocessing.decoded_size)
    origin = f"the test set in {path}" if listing.test else f"all of {path}"
    if holds_out and not listing.test:
        split, origin = hold_out(split, TEST_SHARE)[1], f"the held-out part of {path}"
    return LabelledImages(balanced_sample(split, limit), listing.classes, origin)


def _list(path: Path, training: bool) -> Listing:
    if not path.exists():
        raise UserError(
            f"{path} does not exist. Say where the run's data is now with --root, or give --data a path or one of "
            f"{', '.join(CIFARS)}."
        )
    if (listing := list_images(path, training)) is not None:
        return listing
    # Training would refuse a single class.
    for folder in folders.class_folders(path).values() if path.is_dir() else ():
        if files := folders.image_files(folder)[0]:
            return list_files([folder.name], [(file, 0) for file in files], [])
    raise UserError(
        f"{path} holds no labelled images. Give class folders, a CSV of labels or a Parquet file. For a copy of "
        "CIFAR, write --data cifar100 --root PATH. For images without labels, use `maskconv predict`."
    )
