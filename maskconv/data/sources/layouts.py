"""`data=folder`: which layout a path has, and decoding only the images that are asked for."""

import logging
from dataclasses import replace
from pathlib import Path

from maskconv.data.dataset import Dataset, Request, Roster, Stream, balanced_sample, hold_out
from maskconv.data.decoding.splits import cached, in_memory, streamed, streams
from maskconv.data.sources import folders, parquet, table
from maskconv.data.sources.base import Listing

log = logging.getLogger(__name__)

TEST_SHARE = 0.2  # of data that comes without a test set


def list_images(path: Path, training: bool = True, spelling: str | None = None) -> Listing | None:
    """For `training`, a split's file brings the other splits beside it, and two classes with images are needed."""
    if path.is_file():
        if path.suffix.lower() == ".parquet":
            beside = parquet.find_shards(path.parent) if training else {}
            is_split = len(beside) > 1 and path not in beside.get("", ())
            return parquet.list_shards(beside if is_split else {"train": [path]}, training)
        if path.suffix.lower() not in (".csv", ".tsv"):
            return None
        tables = table.named_tables(path.parent) if training else {path: table.split_of(path)}
        return table.list_tables(path.parent, tables if path in tables else {path: "train"}, training, spelling)
    train, subfolders = folders.subfolder(path, "train"), folders.class_folders(path)
    if train and len(folders.class_folders(train)) > 1:
        return folders.scan_splits(path, train, training, spelling)
    if tables := table.named_tables(path):
        return table.list_tables(path, tables, training, spelling)
    if splits := parquet.find_shards(path, training):
        return parquet.list_shards(splits, training)
    names = [folders.fold(folder.name) for folder in subfolders]
    has_classes = "images" not in names and sum(not folders.SPLIT_LIKE.search(name) for name in names) > 1
    if not has_classes and (only := table.only_table(path)):
        return list_images(only, training, spelling)
    if train and (folders.class_folders(train) or len(subfolders) == 1 or folders.test_folder(path)):
        return folders.scan_splits(path, train, training, spelling)
    return folders.scan_unsplit(path, training, spelling) if len(subfolders) > int(training) else None


def splits_of(listing: Listing, request: Request) -> tuple[Stream, Stream]:
    found = filter(None, (listing.train, listing.test))
    train, *test = (Stream.of(each.decoded_by(request.decoder.read), labels, request.side) for each, labels in found)
    if test:
        return train, test[0]
    log.info("The data has no labelled test set, so %.0f%% of each class is held out as one.", 100 * TEST_SHARE)
    return hold_out(train, TEST_SHARE)


def load_listed(path: Path, listing: Listing, request: Request) -> Dataset:
    whole = splits_of(listing, request)
    train, test = map(balanced_sample, whole, request.limits)
    decoder, classes = request.decoder, listing.classes
    if streams(train, test, request.stream, floats=isinstance(decoder.pixel_range, tuple)):
        dataset = streamed("folder", train, test, classes, decoder)
    else:
        # A table's labels and splits change without its images' files changing.
        chosen = [bytes(values.numpy()) for split in (train, test) for values in (split.rows, split.labels)]
        key = f"{path} {request.side} {request.limits} {decoder}"
        selection = b"".join([repr(classes).encode(), *chosen])
        dataset = cached(key, listing.files, lambda: in_memory("folder", train, test, classes), selection)
    roster = Roster(train.digests(), whole[1].digests(), whole[1].labels, held_out=listing.test is None)
    return replace(dataset, decoder=decoder, roster=roster, files=listing.files)
