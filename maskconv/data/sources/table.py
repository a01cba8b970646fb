"""A folder of images with a CSV of their labels, as spreadsheets save it."""

import csv
import io
import logging
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

from maskconv.data.sources.base import Listing, list_files
from maskconv.data.sources.folders import TEST_FOLDERS, child, fold, image_files, subfolder
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

_SEPARATORS = ",;\t|"
# Headers, without letter case, spaces and punctuation. An earlier pattern comes before a later one.
_FILE_HEADERS = (
    "(image|img|photo|picture)?(file|path|filepath|filename|fname)s?",
    "(image|img|photo|picture)(name)?s?",
    "(image|img|photo|picture|file)id",
    "name",
    "id",
)
_LABEL_HEADERS = ("labels?", "(class|label|category)(name)?|target|species|breed", "(class|label|category)(id|index)")
_SPLIT_HEADERS = ("split|subset|set|partition",)
_SPLIT_NAMES = {"train": "train", "training": "train", "testing": "test"} | {name: name for name in TEST_FOLDERS}
_NUMBER = re.compile(r"-?\d+")
_GROUPED = re.compile(r"-?[1-9]\d{0,2}([,. ']\d{3})+")
_MISSING = re.compile(r"|#?n/a|nan|null|#(div/0|name|null|num|ref|value)[!?]")

Lines = Iterator[tuple[int, int, list[str]]]
"""Each row's first and last line, and its cells."""


class Row(NamedTuple):
    place: str
    file: str
    label: str
    split: str
    table: Path


def named_tables(folder: Path) -> dict[Path, str]:
    """The tables whose names say what they are, each with the split of its rows."""
    if table := child(folder, "labels.csv"):
        return {table: "train"}
    tables = {}
    for split in ("train", *TEST_FOLDERS):
        inner = subfolder(folder, split)
        places = [(folder, f"{split}.csv"), (folder, f"{split}_labels.csv")]
        places += [(inner, name) for name in ("labels.csv", "metadata.csv") if inner]
        if table := next(filter(None, (child(*place) for place in places)), None):
            tables[table] = split
        elif split == "train":
            break
    return tables


def split_of(table: Path) -> str:
    return _SPLIT_NAMES.get(fold(table.stem).removesuffix("_labels"), "train")


def only_table(folder: Path) -> Path | None:
    tables = sorted(path for path in folder.iterdir() if path.suffix.lower() == ".csv" and path.name[0] not in ".~")
    if len(tables) > 1:
        raise UserError(f"{folder} holds {tables[0].name} and {tables[1].name}. Set data.root to the one with labels.")
    return next(iter(tables), None)


def list_tables(folder: Path, tables: dict[Path, str], training: bool, spelling: str | None) -> Listing:
    """Classes and images are ordered as in class folders, so sorting the table changes nothing."""
    label_headers: set[str] = set()
    rows = [row for table, split in tables.items() for row in _rows(table, split, label_headers)]
    test = next((name for name in TEST_FOLDERS if any(row.split == name and row.label for row in rows)), None)
    rows = _spelt([row for row in rows if row.split in ("train", test)], spelling)
    labelled: dict[str, Row] = {}
    for path, row in find_files(folder, rows):
        if not row.label:
            raise UserError(f"{row.place} has no label for {row.file}. Fill it in, or remove the row.")
        first = labelled.setdefault(path, row)
        if (first.label, first.split, _name(first)) != (row.label, row.split, _name(row)):
            raise UserError(
                f"{row.place} gives {row.file} as {row.label!r} for {row.split}, but {first.place} gives {first.file} "
                f"as {first.label!r} for {first.split}, and only {path} fits them. Keep one of the rows."
            )

    _check_strays(list(labelled.values()))
    names = {row.label for row in labelled.values() if row.split == "train" or not training}
    if not names or (training and len(names) < 2):
        raise UserError(f"{next(iter(tables))} has {len(names)} training classes, and training needs at least 2.")
    ordered = sorted(sorted(names), key=int if all(map(_NUMBER.fullmatch, names)) else fold)
    labels = {name: label for label, name in enumerate(ordered)}
    splits: dict[str | None, list[tuple[str, int]]] = defaultdict(list)
    for path, row in sorted(labelled.items()):
        if row.label not in labels:
            raise UserError(f"{row.place} has the class {row.label!r}, which no training image has. Correct it.")
        splits[row.split].append((path, labels[row.label]))
    train, held = (sorted(splits[name], key=lambda image: (image[1], fold(image[0]))) for name in ("train", test))
    return list_files(ordered, train, held)


def _spelt(rows: list[Row], spelling: str | None) -> list[Row]:
    """The rows as `data.spelling` has them. Merged labels get their commonest spelling in the training rows."""
    plain = {label: _class_name(unicodedata.normalize("NFKC", label)) for label in {row.label for row in rows}}
    if spelling == "merge":
        counts = Counter(plain[row.label] for row in rows if row.split == "train")
        names = {fold(name): name for name in sorted(plain.values(), key=lambda name: (counts[name], name))}
        return [row._replace(label=names[fold(plain[row.label])]) for row in rows]
    words = [row for row in rows if not _NUMBER.fullmatch(row.label)]
    if spelling is None and 0 < len(words) < len(rows) and all(_GROUPED.fullmatch(row.label) for row in words):
        raise UserError(
            f"{words[0].place} has the label {words[0].label!r} among whole numbers. If that is a thousands separator, "
            "save the column without it. If not, set data.spelling=keep."
        )
    firsts: dict[str, Row] = {}
    for row in rows if spelling is None else ():
        if (first := firsts.setdefault(fold(plain[row.label]), row)).label != row.label:
            raise UserError(
                f"{row.place} has the label {row.label!a}, and {first.place} {first.label!a}. They differ only in "
                "letter case or Unicode form. Set data.spelling=keep for two classes, or data.spelling=merge for one."
            )
    return rows


def _rows(table: Path, split: str, label_headers: set[str]) -> Iterator[Row]:
    """`label_headers` are those of the tables before, and gain this one's."""
    try:
        text = table.read_text(encoding="utf-8-sig") + "\n\n"  # only an open quote reaches the last, empty line
        # A title such as "Photos, 2024" would pass for a header with an unusual name for its labels, so those are last.
        tries = ((mark, named) for named in (True, False) for mark in _SEPARATORS)
        found = next(filter(None, (_below_header(table, text, *each, label_headers) for each in tries)), None)
    except (UnicodeError, csv.Error) as error:
        raise UserError(f'{table} is not CSV in UTF-8 ({error}). Save it as "CSV UTF-8".') from error
    if found is None:
        if label_headers:  # a competition's test images have no labels
            log.info("Leaving out %s, which has no column of labels.", table)
            return
        raise UserError(
            f"{table} has no header that names a column of files (file, filename, path, image or id) and one of labels "
            "(label, class, category or target). Add such a row above the first image."
        )
    header, lines, columns = found
    log.info("%s: files from the column %r, labels from %r.", table, header[columns[0]], header[columns[1]])
    label_headers.add(fold(header[columns[1]]))
    last = text.count("\n")
    for number, end, cells in lines:
        if not any(cells) or cells == header:
            continue
        place = f"Line {number} of {table}"
        if end == last:
            raise UserError(f"{place} opens a quote that is never closed. Close it, or remove it.")
        if any(cells[len(header) :]):
            raise UserError(f"{place} has more cells than the header. Put quotes around a cell that holds a separator.")
        file, label, part = ((cells[column : column + 1] or [""])[0] for column in columns)
        if columns[2] < len(header) and fold(part) not in _SPLIT_NAMES:
            raise UserError(f"{place} has the split {part!r}. Write train, val or test.")
        yield Row(place, file, _class_name(label), _SPLIT_NAMES.get(fold(part), split), table)


def _below_header(
    table: Path, text: str, separator: str, named: bool, label_headers: set[str]
) -> tuple[list[str], Lines, tuple[int, int, int]] | None:
    """The header, the numbered lines after it, and the columns of file, label and split. Titles are passed over."""
    lines = _lines(text, separator)
    for number, _, header in lines:
        if number > 50:
            break
        file, label, part = (_column(table, header, names) for names in (_FILE_HEADERS, _LABEL_HEADERS, _SPLIT_HEADERS))
        others = [column for column, name in enumerate(header) if name and column not in (file, part)]
        is_last_resort = not named and label is None and len(others) == 1
        if is_last_resort and (not label_headers or fold(header[others[0]]) in label_headers):
            label = others[0]  # such as "diagnosis"
        if file is not None and label is not None:
            return header, lines, (file, label, len(header) if part is None else part)
    return None


def _lines(text: str, separator: str) -> Lines:
    reader, start = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True), 1
    for cells in reader:
        yield start, reader.line_num, [cell.strip() for cell in cells]
        start = reader.line_num + 1


def _column(table: Path, header: list[str], patterns: tuple[str, ...]) -> int | None:
    for pattern in patterns:
        found = [
            column for column, name in enumerate(header) if re.fullmatch(pattern, re.sub(r"[\W_]", "", fold(name)))
        ]
        if len(found) > 1:
            raise UserError(f"{table} has both columns {header[found[0]]!r} and {header[found[1]]!r}. Rename one.")
        if found:
            return found[0]
    return None


def _class_name(cell: str) -> str:
    text = " ".join(cell.replace("\0", "").split())
    if re.fullmatch(r"-?\d([.,]\d+)?E\+\d\d", text):  # a cell in scientific format
        text = f"{float(text.replace(',', '.')):.15g}"
    return "" if _MISSING.fullmatch(fold(text)) else whole_number(text)


def _check_strays(rows: list[Row]) -> None:
    """Labels that are more often a slip than a class."""
    if unclear := next((row for row in rows if row.label == "NA"), None):
        raise UserError(
            f"{unclear.place} has the label 'NA', which is how R writes a missing one. "
            "Label or remove such rows, or give that class another name."
        )
    sizes = Counter(row.label for row in rows)
    words = [row for row in rows if not _NUMBER.fullmatch(row.label)]
    if len(words) == 1 and len(sizes) > 2:
        raise UserError(f"{words[0].place} has the label {words[0].label!r}, and all others are numbers. Correct it.")
    if alone := next((row for row in rows if sizes[row.label] == 1), None):
        log.warning("%s is the only one of the class %r. Check its spelling.", alone.place, alone.label)


def whole_number(text: str) -> str:
    """One spelling of a whole number: spreadsheets drop leading zeros, and may add decimals."""
    return match[1] + match[2] if (match := re.fullmatch(r"(-?)0*(\d+)([.,]0{1,2})?", text)) else text


def find_files(folder: Path, rows: list[Row]) -> Iterator[tuple[str, Row]]:
    """Each row's image. An exact path is taken at its word. The others must be found where their fellows are."""
    exact = {row: path for row in rows if (path := _exact(folder, row))}
    index = _Index(folder) if len(exact) < len(rows) else None
    for split in dict.fromkeys(row.split for row in rows):
        fits = {row: index.find(row) if index else {} for row in rows if row.split == split}
        chosen = {row: exact.get(row) or _choose(folder, row, paths) for row, paths in fits.items()}
        ways = {row: None if row in exact else fits[row][path] for row, path in chosen.items()}
        passed_over = {way for row, paths in fits.items() for path, way in paths.items() if path != chosen[row]}
        counts, named = Counter(ways.values()), {Path(exact[row]).parent for row in fits if row in exact}
        usual = max(counts.values())
        for row, path in chosen.items():
            is_rare = None in counts or (2 * usual > len(ways) and 4 * counts[ways[row]] <= usual)
            is_stray = is_rare or (ways[row] in passed_over and counts[ways[row]] < usual)
            # A bare name, or a path from another machine, names no folder here that could contradict the place.
            is_free = "/" not in _written(row) or bool(PureWindowsPath(row.file).anchor)
            is_at_home = fold(Path(path).parent.name) == fold(row.label) or Path(path).parent in named
            if row not in exact and is_stray and ways[row] != "/" and not (is_free and is_at_home):
                raise UserError(
                    f"{row.place} names {row.file!r}, which is not where the other rows' images are. "
                    f"If it means {path}, give that path. If not, correct or remove it."
                )
            yield path, row


def _written(row: Row) -> str:
    return str(PurePosixPath(row.file.replace("\\", "/")))


def _name(row: Row) -> str:
    return _written(row).rpartition("/")[2]


def _exact(folder: Path, row: Row) -> str | None:
    paths = (os.path.normpath(base / _written(row)) for base in (row.table.parent, folder))
    return next(filter(os.path.isfile, paths), None)


def _choose(folder: Path, row: Row, fits: dict[str, str]) -> str:
    paths = list(fits)
    for is_closer in (
        lambda path: fits[path] == row.table.parent.relative_to(folder).as_posix().strip(".") + "/",
        lambda path: row.split in fold(fits[path]).rstrip("/").rpartition("/")[2],  # as in train_images/
        lambda path: _name(row) in (Path(path).name, Path(path).stem),
    ):
        paths = list(filter(is_closer, paths)) or paths
    if not paths:
        raise UserError(f"{row.place} names {row.file!r}, which is no image in {folder}. Correct or remove it.")
    if len(paths) > 1:
        raise UserError(f"{row.place} names {row.file!r}, which may be {paths[0]} or {paths[1]}. Give its path.")
    return paths[0]


class _Index:
    """The images under a folder, by each ending of their paths, in any letter case, with and without the suffix."""

    def __init__(self, folder: Path) -> None:
        self._paths: dict[str, dict[str, str]] = defaultdict(dict)
        self._folders = {""}
        for path in image_files(folder)[0]:
            *folders, name = Path(path).relative_to(folder).parts
            self._folders.add(fold("/".join(folders)))
            for key in {name, stem := name.rpartition(".")[0], whole_number(stem)}:
                for start in range(len(folders) + 1):
                    ending = fold("/".join([*folders[start:], key]))
                    self._paths[ending][os.path.normpath(path)] = "/".join(folders[:start]) + "/"

    def find(self, row: Row) -> dict[str, str]:
        """The images that fit, each with its way: the folders that the row lacks, or those that it has too many."""
        *folders, name = fold(_written(row)).split("/")
        if found := self._paths.get("/".join([*folders, name])) or self._paths.get(whole_number(_written(row))):
            return found
        # A path from a folder above, or from another machine, ends in the longest path that is a folder here.
        start = next(start for start in range(len(folders) + 1) if "/".join(folders[start:]) in self._folders)
        found = self._paths.get("/".join([*folders[start:], name]), {})
        return {path: "/".join(["..", *folders[:start]]) for path, way in found.items() if way == "/"}
