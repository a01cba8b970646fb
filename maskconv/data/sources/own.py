"""The user's own data: `data.name=mydata:load`, where `load()` returns a training and a test Dataset."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset
from tqdm import tqdm

from maskconv.config.names import check_call, resolve_callable
from maskconv.data.dataset import Dataset, Split, Stream, balanced_sample, make_dataset, refined
from maskconv.data.decoding.images import Picture
from maskconv.data.decoding.splits import decode, streamed, streams
from maskconv.data.seeds import peek, seed_all
from maskconv.data.sources.base import Source
from maskconv.data.sources.scales import Scale, find_scale
from maskconv.data.user_code import as_picture, running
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

    def __init__(self, target: str, root: str | None, split: int, dataset: Any) -> None:
        self._target, self._root, self._split, self._dataset = target, root, split, dataset
        self.title = f"the {_SPLITS[split]} set of {target}"
        with running(f"len() of {self.title}"):
            count = len(dataset)
        if not count:
            raise UserError(f"{target} returns an empty {_SPLITS[split]} set. Check its paths and filters.")

        rows = np.unique(np.random.RandomState(0).permutation(count)[:_TRIED]).tolist()
        seed_all(0)
        untouched = peek()
        self.tried, labels = zip(*map(self._item, rows), strict=True)
        self.random = peek() != untouched
        seed_all(0)
        again = [np.asarray(self._item(row)[0]) for row in rows]
        if not all(map(np.array_equal, again, map(np.asarray, self.tried))):
            self.random = True
            log.warning(
                "The same seed gives other images in %s, so the arms will not see the same batches and a resumed run "
                "will differ. Draw from the global generators of torch, NumPy or random.",
                self.title,
            )
        self.framed = self.random or self.size is not None
        self.scale = Scale()

        self.labels, self.classes = np.full(count, _UNREAD), _class_names(dataset)
        declared = _declared_labels(dataset)
        if declared is not None and declared[rows].tolist() == list(labels):
            for row in (declared.argmin(), declared.argmax()):
                _as_label(declared[row], self.name(int(row)))
            self.labels = declared
        elif declared is not None:  # the items' labels are mapped, so the names may be those of other classes
            self.classes = None

    @property
    def size(self) -> tuple[int, ...] | None:
        """Height and width, if the images are tensors of one size."""
        sizes = {tuple(image.shape[1:]) if isinstance(image, Tensor) else None for image in self.tried}
        return sizes.pop() if len(sizes) == 1 else None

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
        return self.scale.to_levels(image)

    def __getstate__(self) -> dict[str, Any]:
        """A worker that is not forked calls the user's function again, as a Dataset need not survive pickling."""
        return vars(self) | {"_dataset": None}

    def _item(self, row: int) -> tuple[Picture, int]:
        if self._dataset is None:
            self._dataset = _call(self._target, self._root)[self._split]
        with running(self.name(row)):
            item = self._dataset[row]
        if isinstance(item, Mapping):
            item = [next((item[key] for key in keys if key in item), None) for keys in _ITEM_KEYS]
        if not isinstance(item, tuple | list) or len(item) < 2 or item[0] is None or item[1] is None:
            raise UserError(f"{self.name(row)} is no pair. Give (image, label), or a dict with those two keys.")
        return as_picture(item[0], self.name(row)), _as_label(item[1], self.name(row))


def load_own(
    target: str, root: str | None, image_size: int, limits: tuple[int | None, int | None], stream: bool | None
) -> Dataset:
    with kept_random_state():
        datasets = _call(target, root)
        sources = [Items(target, root, split, dataset) for split, dataset in enumerate(datasets)]
        scale = find_scale(target, [source.tried for source in sources], [_innermost(one) for one in datasets])
        side = _side(sources[0], image_size)
        for source in sources:
            source.scale = scale
        # Where the labels are not known yet, they are all alike, and the sample is a random one.
        train, test = (
            balanced_sample(Stream.of(source, source.labels, side), limit)
            for source, limit in zip(sources, limits, strict=True)
        )
        if sources[0].random:
            log.info("%s augments its images, so they are read anew each epoch. The augment keys apply on top.", target)
        floats = any(isinstance(image, Tensor) and image.is_floating_point() for image in sources[0].tried)
        if sources[0].random or streams(train, test, stream, 4 if floats else 1):
            train, test = _with_labels(train, sources[0]), _with_labels(test, sources[1])
            dataset = streamed(target, train, test, _classes(*sources))
        else:
            first, second = (
                Split(decoded.images, _with_labels(split, source).labels)
                for decoded, split, source in zip(decode(train, test), (train, test), sources, strict=True)
            )
            dataset = make_dataset(target, first, second, _classes(*sources))
    if scale.statistics:
        mean, std = scale.statistics
        identity = refined(dataset.fingerprint, repr(scale.statistics).encode())
        dataset = replace(dataset, mean=mean, std=std, fingerprint=identity)
    generated = getattr(_innermost(datasets[0]), "generated", False) is True
    return replace(dataset, from_files=scale.is_pixels, generated=generated)


def _call(target: str, root: str | None) -> Sequence[Any]:
    load = resolve_callable("data.name", target)
    wanted = "Name a function that returns a training and a test Dataset."
    arguments = {} if root is None else {"root": str(Path(root).expanduser())}
    check_call(f"data.name={target}, which gets `root` only if data.root is set,", load, **arguments)
    seed_all(0)  # so that a `random_split` is the same in every run and process
    with running(f"data.name={target}"):
        pair = load(**arguments)
    if isinstance(pair, Mapping) and "train" in pair:
        pair = [pair[key] for key in ("train", "test", "val", "valid", "validation") if key in pair][:2]
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        found = f"{len(pair)} values" if isinstance(pair, tuple | list) else f"a {type(pair).__name__}"
        raise UserError(f"data.name={target} returns {found}. {wanted} For a validation set, use data.validation.")
    for dataset in pair:
        if isinstance(dataset, DataLoader):
            raise UserError(
                f"data.name={target} returns a DataLoader. Return its `dataset`: the run makes the batches."
            )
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


def _declared_labels(dataset: Any) -> np.ndarray | None:
    """The labels that a Dataset gives without decoding its images."""
    if isinstance(dataset, Subset):
        labels = _declared_labels(dataset.dataset)
        return None if labels is None else labels[np.asarray(dataset.indices)]
    attributes = [getattr(dataset, name, None) for name in ("targets", "labels")]
    for values in dataset.tensors[1:2] if isinstance(dataset, TensorDataset) else attributes:
        try:
            labels = np.asarray(values)
        except (TypeError, ValueError):  # ragged, or on a GPU
            continue
        if labels.ndim == 1 and labels.dtype.kind in "biu" and len(labels) == len(dataset):
            return labels.astype(np.int64)
    return None


def _class_names(dataset: Any) -> tuple[str, ...] | None:
    dataset = _innermost(dataset)
    names = getattr(dataset, "classes", None)
    if not isinstance(names, list | tuple | np.ndarray) or getattr(dataset, "target_transform", None):
        return None
    return tuple(map(str, names))


def _side(train: Items, image_size: int) -> int:
    """Tensors of one size keep it, unless `data.image_size` has been changed."""
    if train.size is None:
        return image_size
    side = min(train.size) if image_size == _DEFAULT_SIDE else image_size
    if train.size != (side, side):
        log.warning("The images of %s are %d×%d. The central square is taken, at %d.", train.title, *train.size, side)
    return side


def _with_labels(split: Stream, source: Items) -> Stream:
    rows = split.rows.numpy()
    for row in tqdm(rows[source.labels[rows] == _UNREAD].tolist(), "Labels", unit="image", leave=False, disable=None):
        source.read(row)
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
