"""Finding a data set, and loading it through the cache."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from torch.nn import functional as F

from maskconv.config.schema import Config
from maskconv.data import download, folders, synthetic
from maskconv.data.cache import cached
from maskconv.data.cifar import (
    CIFARS,
    IMAGE_SIZE,
    SPLIT_SIZES,
    Cifar,
    read_packed,
    read_unpacked,
    unpacked_files,
)
from maskconv.data.dataset import Dataset, Split, balanced_sample, fingerprint, hold_out, refined
from maskconv.data.parquet import parquet_files, read_parquet
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

DATASETS = (*CIFARS, "folder", "synthetic")


def load_dataset(
    name: str,
    root: str | None = None,
    *,
    image_size: int = 32,
    train_limit: int | None = None,
    test_limit: int | None = None,
    validation: float = 0.0,
    stream: bool | None = None,
) -> Dataset:
    """Load one of `DATASETS` from `root`, else from `MASKCONV_DATA`, else from the cache or a download.

    A limit takes a class-balanced sample, the same every time. For "synthetic", it is the number of images to generate.
    """
    if name not in DATASETS:
        raise UserError(f"There is no data set {name!r}. Choose from {', '.join(DATASETS)}.")
    for key, value in {"image_size": image_size, "train_limit": train_limit, "test_limit": test_limit}.items():
        if value is not None and value < 1:
            raise UserError(f"data.{key} must be at least 1, not {value}.")
    dataset = _load(name, root, image_size, train_limit, test_limit)
    if not validation:
        return dataset
    train, held = hold_out(dataset.train, validation)
    return replace(dataset, train=train, validation=held, fingerprint=refined(dataset.fingerprint, b"%d" % len(held)))


def load_data(config: Config) -> Dataset:
    """The data that a run of `config` trains on."""
    data = config.data
    limits = {"train_limit": data.train_limit, "test_limit": data.test_limit}
    return load_dataset(
        data.name, data.root, image_size=data.image_size, validation=data.validation, stream=data.stream, **limits
    )


def _load(name: str, root: str | None, image_size: int, train_limit: int | None, test_limit: int | None) -> Dataset:
    if name == "synthetic":
        return synthetic.generate(image_size, train_limit, test_limit)

    try:
        whole = _load_whole(name, root, image_size)
    except OSError as error:
        raise UserError(f"Cannot read the data ({error}). Check the path, its permissions and its links.") from error
    except MemoryError as error:
        raise UserError(f"The data does not fit in memory ({error}). Lower data.image_size.") from error
    if name in CIFARS and (sizes := (len(whole.train), len(whole.test))) != SPLIT_SIZES:
        log.warning("This copy of %s has %d training and %d test images, not %d and %d.", name, *sizes, *SPLIT_SIZES)
    train = _resized(balanced_sample(whole.train, train_limit), image_size)
    test = _resized(balanced_sample(whole.test, test_limit), image_size)
    if train is whole.train and test is whole.test:
        return whole
    identity = fingerprint(train, test, whole.classes, whole.mean, whole.std)
    return replace(whole, train=train, test=test, fingerprint=identity)


def _load_whole(name: str, root: str | None, image_size: int) -> Dataset:
    cifar = CIFARS.get(name)
    setting, location = ("data.root", root) if root else ("MASKCONV_DATA", os.environ.get("MASKCONV_DATA"))
    if not location:
        if cifar is None:
            raise UserError("data=folder needs data.root=PATH: a folder that holds train/ and test/ or val/.")
        location = str(download.fetch(cifar))

    path = Path(location).expanduser().resolve()
    if not path.exists():
        problem = "does not exist"
    elif dataset := _find_cifar(cifar, path) if cifar else _load_folders(name, path, image_size):
        return dataset
    else:
        problem = f"holds no {name}" if cifar else "holds no train/ folder"
    wanted = "a folder that holds train/ and test/ or val/, each with a folder for each class"
    if cifar:
        wanted = (
            f"{cifar.python.archive}, packed or unpacked, its Parquet files, or {wanted}. Unset it to download the data"
        )
    raise UserError(f"{setting} is {path}, which {problem}. Give {wanted}.")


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
    return _load_folders(cifar.name, path, IMAGE_SIZE) or _load_parquet(cifar, path)


def _load_parquet(cifar: Cifar, folder: Path) -> Dataset | None:
    train, test = parquet_files(folder, "train"), parquet_files(folder, "test")
    if not train and not test:
        return None
    if not train or not test:
        lacking = "test" if train else "train"
        raise UserError(f"{folder} lacks {lacking}-00000-of-00001.parquet. Download it from uoft-cs/{cifar.name}.")
    return cached(cifar.name, IMAGE_SIZE, folder, train + test, lambda: read_parquet(cifar, train, test))


def _load_folders(name: str, path: Path, image_size: int) -> Dataset | None:
    train = folders.subfolder(path, "train") if path.is_dir() else None
    if train is None:
        return None
    found = folders.scan(train)
    if name in CIFARS and len(found.classes) != CIFARS[name].classes:
        raise UserError(
            f"{train} has {len(found.classes)} classes, but {name} has {CIFARS[name].classes}. "
            f"Use data=folder for these images, or set data.root to a copy of {name}."
        )
    return cached(name, image_size, path, found.files, lambda: found.decode(name, image_size))


def _resized(split: Split, size: int) -> Split:
    if split.images.shape[-1] == size:
        return split
    return Split(F.interpolate(split.images, size, mode="bilinear", antialias=True).contiguous(), split.labels)
