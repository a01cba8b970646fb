"""Finding a data set, and loading it."""

import logging
import os
from dataclasses import replace
from pathlib import Path

import torch

from maskconv.config.bounds import share
from maskconv.config.data import READING_KEYS, DataConfig, check_reading
from maskconv.config.schema import Config
from maskconv.data.dataset import Dataset, Request, Split, Stream, balanced_sample, fingerprint, hold_out
from maskconv.data.decoding.images import Decoder, Range, scaled
from maskconv.data.decoding.splits import check_memory
from maskconv.data.preprocessing import Channels
from maskconv.data.sources import synthetic
from maskconv.data.sources.base import Tensors
from maskconv.data.sources.cifar import CIFARS, IMAGE_SIZE, load_cifar
from maskconv.data.sources.layouts import list_images, load_listed
from maskconv.data.sources.own import load_own
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

DATASETS = (*CIFARS, "folder", "synthetic")

Statistics = tuple[Channels, Channels]

_KEYS = ("image_size", "train_limit", "test_limit", "validation", "stream", *READING_KEYS)
_LAYOUTS = "a folder of class folders, with or without train/ and test/; images with a CSV of labels; or Parquet files"


def load_data(config: Config | DataConfig, statistics: Statistics | None = None) -> Dataset:
    """The data that a run of `config` trains on."""
    data = config.data if isinstance(config, Config) else config
    return load_dataset(data.name, data.root, **{key: getattr(data, key) for key in _KEYS}, statistics=statistics)


def load_dataset(
    name: str,
    root: str | None = None,
    *,
    image_size: int = 32,
    train_limit: int | None = None,
    test_limit: int | None = None,
    validation: float = 0.0,
    stream: bool | None = False,
    background: str | None = Decoder.background,
    pixel_range: Range = None,
    spelling: str | None = None,
    fit: str | None = None,
    statistics: Statistics | None = None,
) -> Dataset:
    """Load one of `DATASETS` from `root`, else from `MASKCONV_DATA`, else from the cache or a download.

    `name` may also be `module:function` or `file.py:function`, which returns a training and a test Dataset.

    The options are the `data` keys. For "synthetic", a limit is the number of images to generate. `stream=None` streams
    what is large. `statistics` are a mean and a standard deviation for images in memory, in place of their own.
    """
    if name not in DATASETS and ":" not in name:
        raise UserError(
            f"There is no data set {name!r}. Choose from {', '.join(DATASETS)}, or name your own as my_file.py:load."
        )
    for key, value in {"image_size": image_size, "train_limit": train_limit, "test_limit": test_limit}.items():
        if value is not None and value < 1:
            raise UserError(f"data.{key} must be at least 1, not {value}.")
    share("data.validation", validation)
    decoder = Decoder(background, check_reading(background, pixel_range, spelling, fit))
    request = Request(image_size, (train_limit, test_limit), stream, decoder, spelling, fit)
    try:
        dataset = _load(name, root, request)
    except OSError as error:
        raise UserError(f"Cannot read the data ({error}). Check the path, its permissions and its links.") from error
    except MemoryError as error:
        raise UserError(f"The data does not fit in memory ({error}). Lower data.image_size.") from error
    if (roster := dataset.roster) and (copies := int(torch.isin(roster.tested, roster.trained).sum())):
        log.warning("%d test images are exact copies of training images, which flatters the accuracy.", copies)
    if statistics is not None:
        dataset = _with(replace(dataset, mean=statistics[0], std=statistics[1]), dataset.train, dataset.test)
    if not validation:
        return dataset
    train, held = hold_out(dataset.train, validation)
    return replace(dataset.refined(b"%d" % len(held)), train=train, validation=held)


def _load(name: str, root: str | None, request: Request) -> Dataset:
    if name not in DATASETS:
        return load_own(name, root, request)
    setting, location = ("data.root", root) if root else ("MASKCONV_DATA", os.environ.get("MASKCONV_DATA"))
    path, side = Path(location).expanduser().resolve() if location else None, request.side
    if name == "folder":
        if path is None:
            raise UserError(f"data=folder needs data.root=PATH: {_LAYOUTS}.")
        if not path.exists() or (listing := list_images(path, spelling=request.spelling)) is None:
            fault = "holds no train/ folder or other labelled images" if path.exists() else "does not exist"
            raise UserError(f"{setting} is {path}, which {fault}. Give {_LAYOUTS}.")
        return load_listed(path, listing, request)
    if name == "synthetic":
        dataset = replace(synthetic.generate(side, *request.limits), generated=True)
    else:
        dataset = load_cifar(CIFARS[name], path, setting)
        if any(request.limits):
            dataset = _with(dataset, *map(balanced_sample, (dataset.train, dataset.test), request.limits))
    splits = dataset.train, dataset.test
    if request.stream:  # For images that are in memory anyway, that means random resized crops, and no copy at `side`.
        train, test = (Stream.of(Tensors(split.images), split.labels, side) for split in splits)
        return replace(dataset.refined(b"streamed at %d" % side), train=train, test=test)
    if dataset.train.images.shape[-1] == side:
        return dataset
    check_memory(sum(map(len, splits)), side, "scale the batches with data.resize")
    resized = (Split(scaled(split.images, side), split.labels) for split in splits)
    return replace(_with(dataset, *resized), stored_size=IMAGE_SIZE)


def _with(whole: Dataset, train: Split, test: Split) -> Dataset:
    identity = fingerprint(train, test, whole.classes, whole.mean, whole.std)
    return replace(whole, train=train, test=test, fingerprint=identity)
