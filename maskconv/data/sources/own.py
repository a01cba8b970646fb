"""The user's own data: `data.name=mydata:load`, where `load()` returns a training and a test Dataset."""

import copy
import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from torchvision.datasets import DatasetFolder
from tqdm import tqdm

from maskconv.config.names import check_call, resolve_callable
from maskconv.config.reads import reads_aside
from maskconv.data.cache import digest
from maskconv.data.dataset import Dataset, Request, Roster, Split, Stream, balanced_sample, make_dataset
from maskconv.data.decoding.images import Decoder, Picture
from maskconv.data.decoding.splits import decode, streamed, streams
from maskconv.data.decoding.steps import GREY, TO_FLOATS, Step, describe, run_steps
from maskconv.data.seeds import peek, seed_all
from maskconv.data.sources.base import Files, Source
from maskconv.data.sources.folders import NOT_PICTURES
from maskconv.data.sources.scales import Scale, judge_scale, normalisation
from maskconv.data.user_code import as_picture, running
from maskconv.machine.workers import unshared_connections
from maskconv.utils.calling import kept_random_state
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

MAX_CLASSES = 1_000_000
_SPLITS = ("training", "test")
_DEFAULT_SIDE = 32
_TRIED = 8  # items that are read to learn what a Dataset gives
_UNREAD = -1
_ITEM_KEYS = ("image", "img", "pixel_values"), ("label", "labels", "target", "fine_label")


class Items(Source):
    """One of the two Datasets. `labels` starts as what it declares, and each item that is read must agree."""

    def __init__(self, target: str, root: str | None, split: int, dataset: Any, decoder: Decoder) -> None:
        self._target, self._root, self._split, self._dataset, self._decoder = target, root, split, dataset, decoder
        self.title, self.scale, self._augments = f"the {_SPLITS[split]} set of {target}", Scale(), True
        with running(f"len() of {self.title}"):
            count = len(dataset)
        if not count:
            raise UserError(f"{target} returns an empty {_SPLITS[split]} set. Check its paths and filters.")
        self.extremes: tuple[float, float] | None = None  # of the floats that have been read
        self._digests = np.zeros(count, np.int64)  # 0 until the item is read
        self._opened: list[str] = []  # by the last item
        self._files: dict[int, str] | None = {}  # of the items that opened one, until `identities` takes them
        self._rows = np.unique(np.random.RandomState(0).permutation(count)[:_TRIED]).tolist()
        self.tried, labels, self.random = self._try()
        if not all(map(np.array_equal, map(np.asarray, self._try()[0]), map(np.asarray, self.tried))):
            self.random = True
            log.warning(
                "The same seed gives other images in %s, so the arms will not see the same batches and a resumed run "
                "will differ. Draw from the global generators of torch, NumPy or random.",
                self.title,
            )
        sizes = {tuple(image.shape[1:]) if isinstance(image, Tensor) else None for image in self.tried}
        self.size = sizes.pop() if len(sizes) == 1 else None  # of tensors that all have one
        self.framed = self.random or self.size is not None

        self.labels, self.classes = np.full(count, _UNREAD), _class_names(dataset)
        declared = _declared_labels(dataset)
        if declared is not None and declared[self._rows].tolist() == list(labels):
            for row in (declared.argmin(), declared.argmax()):
                _as_label(declared[row], self.name(int(row)))
            self.labels = declared
        elif declared is not None:  # the items' labels are mapped, so the names may be those of other classes
            self.classes = None

    def name(self, row: int) -> str:
        return f"Item {row} in {self.title}"

    def read(self, row: int) -> Picture:
        image, label = self._item(row)
        if self.labels[row] not in (_UNREAD, label):
            raise UserError(
                f"{self.name(row)} has the label {label}, but its `targets` or an earlier reading said "
                f"{self.labels[row]}. Give each item one label. For mixed labels, use augment.mixup or augment.cutmix."
            )
        self.labels[row] = label
        if not self._digests[row]:
            self._digests[row] = digest((pixels := np.asarray(image)).tobytes())
            if self._files is not None and len(files := _pictures(self._opened)) == 1:
                self._files[row] = files[0]
            if _is_float(image):
                values = *(self.extremes or ()), float(np.min(pixels)), float(np.max(pixels))
                self.extremes = min(values), max(values)
        return self.scale.to_levels(image)

    def survey(self, rows: np.ndarray) -> None:
        """Read those of `rows` that have not been read yet."""
        for row in tqdm(rows[self._digests[rows] == 0].tolist(), "Reading", unit="image", leave=False, disable=None):
            seed_all(row)
            self.read(row)

    def digests(self, rows: Tensor) -> np.ndarray:
        """Reading all items is spared where the Dataset states a `data_version`, or is torchvision's over a folder."""
        inner, places = _innermost(self._dataset), _places(self._dataset)[rows.numpy()]
        if (version := getattr(inner, "data_version", None)) is not None:
            return np.array([digest(f"{version} {self._split} {place}".encode()) for place in places])
        if type(inner).__getitem__ is DatasetFolder.__getitem__:
            return Files([os.fspath(inner.samples[place][0]) for place in places]).digests(torch.arange(len(rows)))
        self.survey(rows.numpy())
        return self._digests[rows.numpy()]

    def identities(self, rows: Tensor) -> Tensor:
        """`digests`, but an item with a file of its own is known by that, in a folder and under any transform."""
        digests, files = torch.from_numpy(self.digests(rows)), self._files or {}
        self._files = None
        if getattr(_innermost(self._dataset), "data_version", None) is None:  # or not all items have been read
            paths = {place: files[row] for place, row in enumerate(rows.tolist()) if row in files}
            counts = Counter(paths.values())
            if own := {place: path for place, path in paths.items() if counts[path] == 1}:
                digests[list(own)] = torch.from_numpy(Files([*own.values()]).digests(torch.arange(len(own))))
        return digests

    def unaugmented(self) -> Source:
        """The same items under the test set's `transform`."""
        if not self.random:
            return self
        plain = copy.copy(self)
        plain._dataset, plain._augments = None, False
        with kept_random_state():
            if plain._try()[2]:
                raise UserError(
                    f"mask.compress needs images without augmentation, and {self.title} augments its own. Keep that "
                    "in its `transform` and give the test set a plain one, or use the augment keys."
                )
        return plain

    def steps(self, scale: Scale, decoder: Decoder) -> list[Step] | None:
        """What the Dataset does to a file. None unless these give its items, also for an image of another size."""
        inner = _innermost(self._dataset)
        transform: Any = getattr(inner, "transform", None)
        steps = [step for step in describe(transform) if step != TO_FLOATS or _is_float(self.tried[0])]
        noise = Image.fromarray(np.random.RandomState(0).randint(256, size=(5, 9, 3), dtype=np.uint8))
        given: list[Any] = []

        def watched(image: Any) -> Any:
            given.append(noise.resize((2 * image.width + 9, image.height + 4)).convert(image.mode) if probes else image)
            return transform(given[-1])

        with suppress(Exception), patch.object(inner, "transform", watched) if transform else nullcontext():
            for row, probes in [*((row, False) for row in self._rows), (self._rows[0], True)]:
                item = self._item(row)[0]
                image: Any = given[-1] if transform else item
                # Where it opened files, they also show what it did before its `transform`.
                with reads_aside():
                    starts = [] if probes else [decoder.read(file) for file in _pictures(self._opened)]
                its_steps, levels = [GREY] * (image.mode == "L") + steps, scale.to_levels(item)
                if not any(_are_alike(levels, run_steps(its_steps, each)) for each in starts or [image.convert("RGB")]):
                    return None
            return None if self.random else [GREY] * all(image.mode == "L" for image in given or [item]) + steps
        return None

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is not forked calls the user's function again, as a Dataset need not survive pickling."""
        return vars(self) | {"_dataset": None}

    def _try(self) -> tuple[Sequence[Picture], Sequence[int], bool]:
        """A few items' images and labels, and whether reading them drew random numbers."""
        self._item(self._rows[0])
        seed_all(0)
        untouched = peek()
        images, labels = zip(*map(self._item, self._rows), strict=True)
        return images, labels, peek() != untouched

    def _item(self, row: int) -> tuple[Picture, int]:
        if self._dataset is None:
            with kept_random_state():
                pair = _call(self._target, self._root)
            self._dataset = pair[self._split]
            if not self._augments and hasattr(inner := _innermost(self._dataset), "transform"):
                plain = copy.copy(inner)
                plain.transform = getattr(_innermost(pair[1]), "transform", inner.transform)
                self._dataset = Subset(plain, _places(self._dataset).tolist())
        with running(self.name(row)), reads_aside() as self._opened:
            item = self._dataset[row]
        if isinstance(item, Mapping):
            item = [next((item[key] for key in keys if key in item), None) for keys in _ITEM_KEYS]
        if not isinstance(item, tuple | list) or len(item) < 2 or item[0] is None or item[1] is None:
            raise UserError(f"{self.name(row)} is no pair. Give (image, label), or a dict with those two keys.")
        return as_picture(item[0], self.name(row), self._decoder), _as_label(item[1], self.name(row))


def load_own(target: str, root: str | None, request: Request) -> Dataset:
    with kept_random_state(), unshared_connections():
        datasets = _call(target, root)
        sources = [Items(target, root, split, dataset, request.decoder) for split, dataset in enumerate(datasets)]
        side = _side(sources[0], request)
        # Where the labels are not known yet, they are all alike, and the sample is a random one.
        splits = list(map(balanced_sample, (Stream.of(each, each.labels, side) for each in sources), request.limits))
        floats = [any(map(_is_float, source.tried)) for source in sources]
        scale = _stated_scale(target, datasets, floats, request.decoder)
        inner, decoder = _innermost(datasets[0]), request.decoder
        if isinstance(inner, DatasetFolder) or isinstance(sources[1].tried[0], Tensor):  # these have dropped the alpha
            decoder = replace(decoder, background=None)
        steps = sources[1].steps(scale or Scale(), decoder)
        if scale is None and any(floats):
            # Steps that give the items show the test set's scale, and a few training items then show a mistake.
            for source, split in zip(sources, splits, strict=True):
                source.survey(split.rows.numpy()[: None if steps is None else _TRIED])
            scale = judge_scale(target, [source.extremes for source in sources])
        sources[0].scale = sources[1].scale = scale = scale or Scale()

        if sources[0].random:
            log.info("%s augments its images, so they are read anew each epoch. The augment keys apply on top.", target)
        if sources[0].random or streams(splits[0], splits[1], request.stream, floats[0]):
            train, test = map(_with_labels, splits, sources)
            dataset = streamed(target, train, test, _classes(*sources), request.decoder)
        else:
            decoded, is_deep = decode(*splits)
            train, test = map(_with_labels, splits, sources)
            first, second = Split(decoded[0].images, train.labels), Split(decoded[1].images, test.labels)
            dataset = replace(make_dataset(target, first, second, _classes(*sources)), has_deep_images=is_deep)
        roster = Roster(sources[0].identities(train.rows), sources[1].identities(test.rows), test.labels, held_out=True)
    if scale.statistics:
        mean, std = scale.statistics
        dataset = replace(dataset.refined(repr(scale.statistics).encode()), mean=mean, std=std)
    if steps is None and any(floats) and scale.statistics is None:  # so that a part of the data gets the same scale
        decoder = replace(decoder, pixel_range=(scale.black, scale.white))
    dataset = replace(dataset, steps=steps if scale.is_pixels else None, is_pixels=scale.is_pixels, decoder=decoder)
    return replace(dataset, roster=roster, generated=getattr(inner, "generated", False) is True)


def _stated_scale(target: str, datasets: Sequence[Any], floats: list[bool], decoder: Decoder) -> Scale | None:
    found = [normalisation(getattr(_innermost(dataset), "transform", None)) for dataset in datasets]
    if all(found) and found[0] != found[1]:
        raise UserError(f"{target} normalises its training and test images with other figures. Use the same for both.")
    if all(found) and all(floats):
        return Scale(statistics=found[0])
    return Scale(*decoder.pixel_range) if isinstance(decoder.pixel_range, tuple) else None


def _is_float(image: Picture) -> bool:
    return isinstance(image, Tensor) and image.is_floating_point()


def _are_alike(first: Picture, second: Picture) -> bool:
    """To the rounding of 8 bits."""
    one, other = (np.asarray(each.permute(1, 2, 0) if isinstance(each, Tensor) else each) for each in (first, second))
    return one.shape == other.shape and np.abs(one.astype(float) - other).mean() < 1


def _pictures(paths: list[str]) -> list[str]:
    found = []
    for path in dict.fromkeys(paths):
        with suppress(Exception), reads_aside(), Image.open(path) as file:
            found += [path] * (file.format not in NOT_PICTURES)
    return found


def _call(target: str, root: str | None) -> Sequence[Any]:
    load = resolve_callable("data.name", target)
    arguments = {} if root is None else {"root": str(Path(root).expanduser())}
    check_call(f"data.name={target}, which gets `root` only if data.root is set,", load, **arguments)
    seed_all(0)  # so that a `random_split` is the same in every run and process
    with running(f"data.name={target}"), reads_aside():
        pair = load(**arguments)
    if isinstance(pair, Mapping) and "train" in pair:
        pair = [pair[key] for key in ("train", "test", "val", "valid", "validation") if key in pair][:2]
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        found = f"{len(pair)} values" if isinstance(pair, tuple | list) else f"a {type(pair).__name__}"
        raise UserError(f"data.name={target} returns {found}. Return two Datasets; data.validation makes a third.")
    for dataset in pair:
        if isinstance(dataset, DataLoader):
            raise UserError(f"data.name={target} returns a DataLoader. Return its `dataset`, without the batches.")
        indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset | Tensor | np.ndarray) or not indexed:
            raise UserError(
                f"data.name={target} returns a {type(dataset).__name__} as a data set. Give a Dataset with __len__ and "
                "a __getitem__ of (image, label), so that each arm and a resumed run can ask for the same images."
            )
    return pair


def _as_label(label: Any, what: str) -> int:
    if isinstance(label, Tensor | np.ndarray | np.generic):
        if np.prod(label.shape) != 1:
            raise UserError(f"{what} has a label of shape {tuple(label.shape)}. Give one class number, from 0.")
        label = label.item()
    if not isinstance(label, int | float) or not 0 <= label < MAX_CLASSES or label % 1:
        raise UserError(f"{what} has the label {label!r}. Give a class number from 0 to {MAX_CLASSES - 1:,}.")
    return int(label)


def _innermost(dataset: Any) -> Any:
    return _innermost(dataset.dataset) if isinstance(dataset, Subset) else dataset


def _places(dataset: Any) -> np.ndarray:
    """Each item's number in the innermost Dataset."""
    is_part = isinstance(dataset, Subset)
    return _places(dataset.dataset)[np.asarray(dataset.indices)] if is_part else np.arange(len(dataset))


def _declared_labels(outer: Any) -> np.ndarray | None:
    """The labels that a Dataset gives without decoding its images."""
    dataset = _innermost(outer)
    attributes = [getattr(dataset, name, None) for name in ("targets", "labels")]
    for values in dataset.tensors[1:2] if isinstance(dataset, TensorDataset) else attributes:
        try:
            labels = np.asarray(values)
        except (TypeError, ValueError):  # ragged, or on a GPU
            continue
        if labels.ndim == 1 and labels.dtype.kind in "biu" and len(labels) == len(dataset):
            return labels.astype(np.int64)[_places(outer)]
    return None


def _class_names(dataset: Any) -> tuple[str, ...] | None:
    dataset = _innermost(dataset)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple | np.ndarray) or getattr(dataset, "target_transform", None):
        return None
    return tuple(map(str, names))


def _side(train: Items, request: Request) -> int:
    """Tensors of one size keep it, unless `data.image_size` has been changed."""
    if train.size is None:
        return request.side
    if len(set(train.size)) > 1 and request.fit is None:
        raise UserError(
            f"The images in {train.title} are {train.size[0]}×{train.size[1]}, and a run takes squares. Resize or pad "
            "them in the Dataset, or set data.fit=crop to keep only the central square."
        )
    return min(train.size) if request.side == _DEFAULT_SIDE else request.side


def _with_labels(split: Stream, source: Items) -> Stream:
    rows = split.rows.numpy()
    source.survey(rows[source.labels[rows] == _UNREAD])
    return replace(split, labels=torch.from_numpy(source.labels[rows]))


def _classes(first: Items, second: Items) -> tuple[str, ...]:
    known = _UNREAD not in first.labels
    # A sample of the training set may lack the last class.
    highest = first.labels.max() if known else max(first.labels.max(), second.labels.max())
    count = len(first.classes) if first.classes else int(highest) + 1
    for source in (first, second):
        if (label := source.labels.max()) >= count:
            origin = "`classes`" if first.classes else "its labels"
            raise UserError(
                f"{source.name(int(source.labels.argmax()))} has the label {label}, but the training set has {count} "
                f"classes by {origin}. Number them from 0 to {count - 1} in both sets."
            )
    if first.classes and second.classes and first.classes[: len(second.classes)] != second.classes:
        raise UserError(f"`classes` differs in {first.title} and its test set. Give each class one number in both.")
    if count < 2:
        raise UserError(f"All labels are 0 in {first.title}, and training needs at least 2 classes.")
    if known and not first.classes and len(missing := np.setdiff1d(np.arange(count), first.labels)):
        gap = f"The labels in {first.title} run from {first.labels.min()} to {count - 1}, and none is {missing[0]}."
        # A small set may lack a class or two by chance. It does not start at 1, or lack most of them.
        if missing.tolist() == [0] or len(missing) > 0.75 * count:
            raise UserError(f"{gap} Number the classes from 0, or name them all in the Dataset's `classes`.")
        log.warning("%s The model gets %d outputs all the same.", gap, count)
    return first.classes or tuple(map(str, range(count)))
