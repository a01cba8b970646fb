"""Any images as Hugging Face keeps them: Parquet files with a column of encoded images and one of labels."""

import hashlib
import io
import json
import logging
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from maskconv.data.cache import cache_folder, remembered_digests, sole_writer, stamp
from maskconv.data.decoding.images import Picture
from maskconv.data.sources.base import Labelled, Listing, Source
from maskconv.data.sources.folders import TEST_FOLDERS
from maskconv.utils.errors import UserError, first_line
from maskconv.utils.files import atomic_path

log = logging.getLogger(__name__)

_LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "category", "target")
_SPLIT = re.compile(rf"(?<![a-z])({'|'.join(('train', *TEST_FOLDERS))})(?:ing)?(?![a-z])")


class Shards(Source):
    """Parquet is read a group of rows at a time, so this is quick only while the rows rise."""

    def __init__(self, files: list[Path], column: str, counts: list[int]) -> None:
        self._files, self._column, self._starts = files, column, np.cumsum([0, *counts])
        self.stamp = hashlib.sha256(b"".join(map(stamp, files))).digest()
        self._cells: Iterator[tuple[int, Any]] = iter(())
        self._last = self._end = 0

    def name(self, row: int) -> str:
        shard = int(self._starts.searchsorted(row, "right")) - 1
        return f"Row {row - self._starts[shard]} of {self._files[shard]}"

    def read(self, row: int) -> Picture:
        return self.decode(io.BytesIO(self.encoded(row)), self.name(row))

    def encoded(self, row: int) -> bytes:
        shard = int(self._starts.searchsorted(row, "right")) - 1
        with _reading(self._files[shard]):
            if not self._last < row < self._end:
                self._open_group(shard, row)
            self._last = row
            cell = next(cell for number, cell in self._cells if number == row).as_py()
        if not (contents := cell and cell["bytes"]):
            raise UserError(f"{self.name(row)} holds no image. Write the file with its images embedded.")
        return contents

    def for_any_order(self, rows: Tensor) -> Source:
        return Unpacked(self, rows.numpy()).decoded_by(self.decode)

    def digests(self, rows: Tensor) -> np.ndarray:
        stamps = (b"%s %d" % (self.stamp, row) for row in rows.tolist())
        return remembered_digests(str(self._files[0]), stamps, lambda index: self.encoded(int(rows[index])))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cells": iter(()), "_end": 0}

    def _open_group(self, shard: int, row: int) -> None:
        file, start = _open(self._files[shard]), int(self._starts[shard])
        for group in range(file.num_row_groups):
            self._end = start + file.metadata.row_group(group).num_rows
            if row < self._end:
                batches = file.iter_batches(64, row_groups=[group], columns=[self._column], use_threads=False)
                self._cells = enumerate((cell for batch in batches for cell in batch.column(0)), start)
                return
            start = self._end


class Unpacked(Source):
    """Some rows' images, still encoded, in one file of the cache. Their offsets follow them."""

    def __init__(self, shards: Shards, rows: np.ndarray) -> None:
        self._shards, self._rows = shards, rows
        self._path = cache_folder() / f"images-{hashlib.sha256(shards.stamp + bytes(rows)).hexdigest()[:16]}.bin"
        with sole_writer(self._path):
            if (offsets := self._read_offsets()) is None:
                offsets = self._write()
        self._offsets = offsets

    def name(self, row: int) -> str:
        return self._shards.name(row)

    def read(self, row: int) -> Picture:
        start, end = self._offsets[self._rows.searchsorted(row) :][:2]
        with self._path.open("rb") as file:
            file.seek(start)
            return self.decode(io.BytesIO(file.read(end - start)), f"{self.name(row)}, as copied to {self._path},")

    def sizes(self, rows: Tensor) -> np.ndarray:
        return np.diff(self._offsets)[self._rows.searchsorted(rows.numpy())]

    def _read_offsets(self) -> np.ndarray | None:
        count = len(self._rows) + 1
        if not self._path.exists() or (end := self._path.stat().st_size - 8 * count) < 0:
            return None
        offsets = np.fromfile(self._path, "<i8", count, offset=end)
        return offsets if (offsets[0], offsets[-1]) == (0, end) else None

    def _write(self) -> np.ndarray:
        log.info("Copying %d encoded images to %s, so that they can be read in any order.", len(self._rows), self._path)
        rows = tqdm(self._rows.tolist(), "Copying", unit="image", leave=False, disable=None)
        try:
            with atomic_path(self._path) as partial, partial.open("wb") as file:
                offsets = np.cumsum([0, *(file.write(self._shards.encoded(row)) for row in rows)], dtype="<i8")
                file.write(offsets.tobytes())
        except OSError as error:
            raise UserError(
                f"Cannot write {self._path} ({error.strerror or error}). Streaming Parquet needs as much space as "
                "its files take. Set MASKCONV_CACHE to a writable folder with that space."
            ) from error
        return offsets


def find_shards(root: Path, training: bool = True, depth: int = 2) -> dict[str, list[Path]]:
    """The Parquet files in `root` or up to `depth` folders below it, by the split that their paths name."""
    splits = defaultdict(list)
    for path in sorted(path for level in range(depth + 1) for path in root.glob("*/" * level + "*.[pP][aA][rR][qQ]*")):
        parts = path.relative_to(root).parts
        if path.suffix.lower() == ".parquet" and not any(part[0] == "." for part in parts):
            names = _SPLIT.findall("/".join(parts).lower())
            splits[names[-1] if names else ""].append(path)
    if list(splits) == [""]:
        return {"train": splits[""]}
    if "train" in splits:
        return splits
    return {} if training else next(({"train": splits[name]} for name in TEST_FOLDERS if name in splits), {})


def list_shards(splits: dict[str, list[Path]], training: bool, known: tuple[str, list[str]] | None = None) -> Listing:
    """A `known` data set has a certain column of labels, and names for them."""
    files = splits["train"]
    if files[0].parent != files[-1].parent:
        raise UserError(f"{files[0].parent} and {files[-1].parent} both hold training files. Set data.root to one.")
    source, values, names = _read_labels(files, known)
    if unlabelled := [row for row, value in enumerate(values) if value in (None, -1)]:
        raise UserError(f"{source.name(unlabelled[0])} has no label. Give it one, or remove it.")
    labels = {value: label for label, value in enumerate(range(len(names)) if names else sorted(set(values)))}
    if not labels or (training and len(labels) < 2):
        raise UserError(f"{files[0]} has {len(labels)} classes, and training needs at least 2.")

    def labelled(source: Shards, values: list[Any]) -> Labelled:
        for row, value in enumerate(values):
            if value not in labels:
                raise UserError(f"{source.name(row)} has the label {value!r}, which is none of the training classes.")
        return Labelled(source, [labels[value] for value in values])

    train, test = labelled(source, values), None
    for split in (splits[name] for name in TEST_FOLDERS if name in splits):
        source, values, its_names = _read_labels(split, known)
        if set(values) - {None, -1}:  # ImageNet's test images are published without their labels
            if its_names and names and its_names != names:
                raise UserError(f"{split[0]} and {files[0]} name other classes. Write both with the same ClassLabel.")
            test, files = labelled(source, values), files + split
            break
    return Listing(tuple(map(str, names or labels)), train, test, list(map(str, files)))


def _read_labels(files: list[Path], known: tuple[str, list[str]] | None) -> tuple[Shards, list[Any], list[str]]:
    """The images, their labels, and the classes' names if the files give them."""
    if (count := re.search(r"-\d+-of-(\d+)", files[0].name)) and int(count[1]) != len(files):
        log.warning("%s is one of %d files, but %d are there.", files[0], int(count[1]), len(files))
    with _reading(files[0]):
        schema = _open(files[0]).schema_arrow
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
        named = {name: feature["names"] for name, feature in features.items() if "names" in feature}
    images = [field.name for field in schema if str(field.type).startswith("struct") and "bytes:" in str(field.type)]
    labels = [name for wanted in _LABEL_COLUMNS for name in schema.names if name.lower() == wanted][:1] or list(named)
    if known:
        labels, named = [name for name in schema.names if name == known[0]], dict([known])
    if len(images) != 1 or len(labels) != 1:
        raise UserError(
            f"{files[0]} has the columns {', '.join(schema.names)}. It needs one column of images, as Hugging Face's "
            f"`Image` feature writes it, and one called {known[0] if known else 'label'}."
        )
    columns = []
    for file in files:
        with _reading(file):
            columns.append(_open(file).read(labels).column(labels[0]).to_pylist())
        if odd := [value for value in columns[-1] if not isinstance(value, int | str | None)]:
            raise UserError(f"{file} has the label {odd[0]!r}. Give each image one class number or name.")
    return Shards(files, images[0], list(map(len, columns))), list(chain(*columns)), named.get(labels[0], [])


def _open(path: Path) -> Any:
    from pyarrow.parquet import ParquetFile  # slow to import

    # Without a buffer, Arrow holds a whole group of rows, which may be the whole file.
    return ParquetFile(path, buffer_size=2**20, pre_buffer=False)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Arrow has errors of its own.
        raise UserError(f"{path} is not a whole Parquet file ({first_line(error)}). Download it again.") from error
