"""Finding a data set, and loading it through the cache."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from maskconv.config.bounds import share
from maskconv.config.schema import Config
from maskconv.data.cache import cached
from maskconv.data.dataset import Dataset, Split, Stream, balanced_sample, fingerprint, hold_out, refined
from maskconv.data.decoding.images import scaled
from maskconv.data.decoding.splits import check_memory
from maskconv.data.preprocessing import Channels
from maskconv.data.sources import folders, synthetic
from maskconv.data.sources.base import Tensors
from maskconv.data.sources.cifar import (
    CIFARS,
    IMAGE_SIZE,
    SPLIT_SIZES,
    Cifar,
    fetch,
    read_packed,
    read_unpacked,
    unpacked_files,
)
from maskconv.data.sources.cifar_parquet import parquet_files, read_parquet
from maskconv.data.sources.layouts import Limits, list_images, load_listed, load_whole
from maskconv.data.sources.own import load_own
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

DATASETS = (*CIFARS, "folder", "synthetic")

Statistics = tuple[Channels, Channels]

_LAYOUTS = "a folder of class folders, with or without train/ and test/; images with a CSV of labels; or Parquet files"


def load_data(config: Config, statistics: Statistics | None = None) -> Dataset:
    """The data that a run of `config` trains on."""
    data = config.data
    return load_dataset(
        data.name,
        data.root,
        image_size=data.image_size,
        train_limit=data.train_limit,
        test_limit=data.test_limit,
        validation=data.validation,
        stream=data.stream,
        statistics=statistics,
    )


def load_dataset(
    name: str,
    root: str | None = None,
    *,
    image_size: int = 32,
    train_limit: int | None = None,
    test_limit: int | None = None,
    validation: float = 0.0,
    stream: bool | None = False,
    statistics: Statistics | None = None,
) -> Dataset:
    """Load one of `DATASETS` from `root`, else from `MASKCONV_DATA`, else from the cache or a download.

    `name` may also be `module:function` or `file.py:function`, which returns a training and a test Dataset.

    A limit takes a class-balanced sample, the same every time. For "synthetic", it is the number of images to generate.
    `validation` is the share of that sample to hold out. `stream=None` streams what is large. `statistics` are a mean
    and a standard deviation for images in memory, in place of their own.
    """
    if name not in DATASETS and ":" not in name:
        raise UserError(
            f"There is no data set {name!r}. Choose from {', '.join(DATASETS)}, or name your own as my_file.py:load."
        )
    for key, value in {"image_size": image_size, "train_limit": train_limit, "test_limit": test_limit}.items():
        if value is not None and value < 1:
            raise UserError(f"data.{key} must be at least 1, not {value}.")
    share("data.validation", validation)
    limits = train_limit, test_limit
    try:
        if name == "synthetic":
            dataset = synthetic.generate(image_size, *limits)
            dataset = _streamed(dataset, image_size) if stream else dataset
        elif name == "folder":
            dataset = _load_folder(root, image_size, limits, stream)
        elif name in CIFARS:
            dataset = _sample(_load_cifar(CIFARS[name], root), limits)
            dataset = _streamed(dataset, image_size) if stream else _resized(dataset, image_size)
        else:
            dataset = load_own(name, root, image_size, limits, stream)
    except OSError as error:
        raise UserError(f"Cannot read the data ({error}). Check the path, its permissions and its links.") from error
    except MemoryError as error:
        raise UserError(f"The data does not fit in memory ({error}). Lower data.image_size.") from error
    if statistics is not None:
        identity = fingerprint(dataset.train, dataset.test, dataset.classes, *statistics)
        dataset = replace(dataset, mean=statistics[0], std=statistics[1], fingerprint=identity)
    if not validation:
        return dataset
    train, held = hold_out(dataset.train, validation)
    return replace(dataset, train=train, validation=held, fingerprint=refined(dataset.fingerprint, b"%d" % len(held)))


def _location(root: str | None) -> tuple[str, Path | None]:
    setting, location = ("data.root", root) if root else ("MASKCONV_DATA", os.environ.get("MASKCONV_DATA"))
    return setting, Path(location).expanduser().resolve() if location else None


def _load_folder(root: str | None, side: int, limits: Limits, stream: bool | None) -> Dataset:
    setting, path = _location(root)
    if path is None:
        raise UserError(f"data=folder needs data.root=PATH: {_LAYOUTS}.")
    if not path.exists():
        raise UserError(f"{setting} is {path}, which does not exist. Give {_LAYOUTS}.")
    if (listing := list_images(path)) is None:
        raise UserError(f"{setting} is {path}, which holds no train/ folder or other labelled images. Give {_LAYOUTS}.")
    return load_listed("folder", path, listing, side, limits, stream)


def _load_cifar(cifar: Cifar, root: str | None) -> Dataset:
    setting, path = _location(root)
    path = path or fetch(cifar).resolve()
    if not path.exists() or (whole := _find_cifar(cifar, path)) is None:
        raise UserError(
            f"{setting} is {path}, which {f'holds no {cifar.name}' if path.exists() else 'does not exist'}. "
            f"Give {cifar.python.archive}, packed or unpacked, its Parquet files, or a folder that holds train/ and "
            "test/ or val/, each with a folder for each class. Unset it to download the data."
        )
    if (sizes := (len(whole.train), len(whole.test))) != SPLIT_SIZES:
        log.warning(
            "This copy of %s has %d training and %d test images, not %d and %d.", cifar.name, *sizes, *SPLIT_SIZES
        )
    return whole


def _find_cifar(cifar: Cifar, path: Path) -> Dataset | None:
    if path.is_file():
        if path.suffix.lower() == ".parquet":
            return _load_parquet(cifar, path.parent)
        return cached(cifar.name, IMAGE_SIZE, path, [path], lambda: read_packed(cifar, path))
    # What bears the data set's own name comes before a train/ folder, which could be any data set's.
    unpacked = [version.folder for version in cifar.versions]
    packed = [version.archive.removesuffix(suffix) for version in cifar.versions for suffix in ("", ".gz")]
    for name in (*unpacked, *packed, cifar.name, f"cifar-{cifar.classes}", cifar.hub.folder):
        if (inner := folders.child(path, name)) and (dataset := _find_cifar(cifar, inner)):
            return dataset
    if files := unpacked_files(cifar, path):
        return cached(cifar.name, IMAGE_SIZE, path, files, lambda: read_unpacked(cifar, files))
    return _load_folders(cifar, path) or _load_parquet(cifar, path)


def _load_parquet(cifar: Cifar, folder: Path) -> Dataset | None:
    train, test = parquet_files(folder, "train"), parquet_files(folder, "test")
    if not train and not test:
        return None
    if not train or not test:
        lacking = "test" if train else "train"
        raise UserError(f"{folder} lacks {lacking}-00000-of-00001.parquet. Download it from uoft-cs/{cifar.name}.")
    return cached(cifar.name, IMAGE_SIZE, folder, train + test, lambda: read_parquet(cifar, train, test))


def _load_folders(cifar: Cifar, path: Path) -> Dataset | None:
    if (train := folders.subfolder(path, "train")) is None:
        return None
    listing = folders.scan(train, folders.test_folder(path))
    if listing.test is None:
        raise UserError(f"{path} has no test/ or val/ with a folder for each class. Add one beside train/.")
    if len(listing.classes) != cifar.classes:
        raise UserError(
            f"{train} has {len(listing.classes)} classes, but {cifar.name} has {cifar.classes}. "
            f"Use data=folder for these images, or set data.root to a copy of {cifar.name}."
        )
    return load_whole(cifar.name, path, listing, IMAGE_SIZE)


def _sample(whole: Dataset, limits: Limits) -> Dataset:
    return _with(whole, balanced_sample(whole.train, limits[0]), balanced_sample(whole.test, limits[1]))


def _resized(dataset: Dataset, side: int) -> Dataset:
    if side == IMAGE_SIZE:
        return dataset
    check_memory(len(dataset.train) + len(dataset.test), side, "scale the batches with data.resize")
    train, test = (Split(scaled(split.images, side), split.labels) for split in (dataset.train, dataset.test))
    return replace(_with(dataset, train, test), stored_size=IMAGE_SIZE)


def _with(whole: Dataset, train: Split, test: Split) -> Dataset:
    if train is whole.train and test is whole.test:
        return whole
    identity = fingerprint(train, test, whole.classes, whole.mean, whole.std)
    return replace(whole, train=train, test=test, fingerprint=identity)


def _streamed(dataset: Dataset, side: int) -> Dataset:
    """For images that are in memory anyway, streaming means random resized crops, and no copy at `side`."""
    train, test = (Stream.of(Tensors(split.images), split.labels, side) for split in (dataset.train, dataset.test))
    identity = refined(dataset.fingerprint, b"streamed at %d" % side)
    return replace(dataset, train=train, test=test, fingerprint=identity)
