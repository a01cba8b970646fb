"""`data=folder`: which layout a path has, and decoding only the images that are asked for."""

import logging
from pathlib import Path

from maskconv.data.cache import cached
from maskconv.data.dataset import Dataset, Stream, balanced_sample, hold_out, make_dataset
from maskconv.data.decoding.splits import decode, streamed, streams
from maskconv.data.sources import folders, parquet, table
from maskconv.data.sources.base import Listing

log = logging.getLogger(__name__)

TEST_SHARE = 0.2  # of data that comes without a test set

Limits = tuple[int | None, int | None]


def list_images(path: Path, training: bool = True) -> Listing | None:
    """For `training`, a split's file brings the other splits beside it, and two classes are needed."""
    if path.is_file():
        if path.suffix.lower() == ".parquet":
            beside = parquet.find_shards(path.parent) if training else {}
            is_split = len(beside) > 1 and path not in beside.get("", ())
            return parquet.list_shards(beside if is_split else {"train": [path]}, training)
        if path.suffix.lower() not in (".csv", ".tsv"):
            return None
        if not training:
            return table.list_tables(path.parent, {path: table.split_of(path)}, training)
        beside_it = table.named_tables(path.parent)
        return table.list_tables(path.parent, beside_it if path in beside_it else {path: "train"}, training)
    train = folders.subfolder(path, "train")
    if train and len(folders.class_folders(train)) > 1:
        return folders.scan(train, folders.test_folder(path))
    if tables := table.named_tables(path):
        return table.list_tables(path, tables, training)
    if splits := parquet.find_shards(path, training):
        return parquet.list_shards(splits, training)
    subfolders = folders.class_folders(path)
    has_classes = "images" not in subfolders and sum(not folders.SPLIT_LIKE.search(key) for key in subfolders) > 1
    if not has_classes and (only := table.only_table(path)):
        return list_images(only, training)
    if train and (folders.class_folders(train) or len(subfolders) == 1 or folders.test_folder(path)):
        return folders.scan(train, folders.test_folder(path))
    return folders.scan_unsplit(path) if len(subfolders) > 1 else None


def load_listed(name: str, path: Path, listing: Listing, side: int, limits: Limits, stream: bool | None) -> Dataset:
    train, test = _splits(listing, side)
    train, test = balanced_sample(train, limits[0]), balanced_sample(test, limits[1])
    if streams(train, test, stream):
        return streamed(name, train, test, listing.classes)
    # A table's labels and splits change without its images' files changing.
    chosen = b"".join(bytes(values.numpy()) for split in (train, test) for values in (split.rows, split.labels))
    selection = repr(listing.classes).encode() + chosen
    key = f"{name}-{limits[0] or 'all'}-{limits[1] or 'all'}"
    return cached(key, side, path, listing.files, lambda: _decoded(name, train, test, listing), selection)


def load_whole(name: str, path: Path, listing: Listing, side: int) -> Dataset:
    return cached(name, side, path, listing.files, lambda: _decoded(name, *_splits(listing, side), listing))


def _splits(listing: Listing, side: int) -> tuple[Stream, Stream]:
    train = Stream.of(listing.train.source, listing.train.labels, side)
    if listing.test is not None:
        return train, Stream.of(listing.test.source, listing.test.labels, side)
    log.info("The data has no labelled test set, so %.0f%% of each class is held out as one.", 100 * TEST_SHARE)
    return hold_out(train, TEST_SHARE)


def _decoded(name: str, train: Stream, test: Stream, listing: Listing) -> Dataset:
    log.info("Decoding %d images. Later runs read them from the cache.", len(train) + len(test))
    first, second = decode(train, test)
    return make_dataset(name, first, second, listing.classes)
