"""Class folders: `train/<class>/*`, perhaps with `test/<class>/*` or `val/<class>/*`, or only `<class>/*`."""

import logging
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from maskconv.data.sources.base import Listing, list_files
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

TEST_FOLDERS = ("test", "val", "valid", "validation")
SPLIT_LIKE = re.compile(r"(?<![a-z])(train(ing)?|test(ing)?|val|valid|validation)(set|data)?(?![a-z])")
SYSTEM_FILES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "icon\r"}
# Pillow registers these suffixes, but they are documents, videos or arrays.
NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF", "WMF"}


def child(folder: Path, name: str) -> Path | None:
    """The entry of `folder` with this name, in any letter case."""
    matches = sorted(path for path in folder.iterdir() if fold(path.name) == fold(name))
    if len(matches) > 1:
        raise UserError(f"{folder} holds both {matches[0].name} and {matches[1].name}. Rename or remove one.")
    return matches[0] if matches else None


def subfolder(folder: Path, name: str) -> Path | None:
    path = child(folder, name)
    return path if path and path.is_dir() else None


def test_folder(root: Path) -> Path | None:
    candidates = [folder for name in TEST_FOLDERS if (folder := subfolder(root, name))]
    # Competition data often has an unlabelled test/ beside a labelled val/.
    test = next((folder for folder in candidates if class_folders(folder)), None)
    if test and len(candidates) > 1:
        log.info("Evaluating on %s.", test)
    return test


def scan_unsplit(root: Path) -> Listing:
    found = class_folders(root)
    splits = {key: folder for key, folder in found.items() if SPLIT_LIKE.search(key)}
    for key, folder in splits.items():
        # Among other classes, "train" and "test tube" are classes too.
        if key in TEST_FOLDERS or class_folders(folder) or len(splits) == len(found):
            raise UserError(
                f"{root} holds no train/ with class folders, and {folder.name}/ looks like a split, not a class. "
                "Name the splits train/ and test/, or set data.root to a folder that holds the class folders."
            )
    return scan(root, None)


def scan(train: Path, test: Path | None) -> Listing:
    """List the images in the class folders of both. Classes are numbered in alphabetical order."""
    train_classes = class_folders(train)
    if len(train_classes) < 2:
        raise UserError(
            f"{train} has {len(train_classes)} class folders, and training needs at least 2. "
            "Put each class's images in a folder of its own, as in train/cat/001.png."
        )
    test_classes = class_folders(test) if test else {}
    if unknown := [folder.name for key, folder in test_classes.items() if key not in train_classes]:
        raise UserError(f"{test} has classes that {train} lacks: {', '.join(unknown[:5])}. Rename or remove them.")

    labels = {key: label for label, key in enumerate(train_classes)}
    train_images, test_images = _list_images(train_classes, labels), _list_images(test_classes, labels)
    present = {label for _, label in train_images}
    if empty := [folder for key, folder in train_classes.items() if labels[key] not in present]:
        raise UserError(f"The class folder {empty[0]} holds no image that Pillow reads. Fill it or remove it.")
    if test and not test_images:
        raise UserError(f"{test} holds no image that Pillow reads. Put the test images in its class folders.")
    return list_files([folder.name for folder in train_classes.values()], train_images, test_images)


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in SYSTEM_FILES]
    return sorted(kept, key=lambda entry: (fold(entry.name), entry.name))


def class_folders(split: Path) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for entry in _visible(split):
        if entry.is_dir() and (first := folders.setdefault(fold(entry.name), Path(entry))).name != entry.name:
            raise UserError(f"{split} holds both {first.name} and {entry.name}. Merge them or rename one.")
    return folders


def _walk(folder: str | Path) -> Iterator[str]:
    for entry in _visible(folder):
        yield from _walk(entry.path) if entry.is_dir() else [entry.path]


def image_files(folder: Path) -> tuple[list[str], list[str]]:
    """The files under `folder` that have a picture's suffix, and the others."""
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind not in NOT_PICTURES}
    images: list[str] = []
    others: list[str] = []
    for path in _walk(folder):
        (images if path[path.rfind(".") :].lower() in suffixes else others).append(path)
    return images, others


def _list_images(classes: dict[str, Path], labels: dict[str, int]) -> list[tuple[str, int]]:
    images, skipped = [], []
    for key, folder in classes.items():
        paths, others = image_files(folder)
        images += [(path, labels[key]) for path in paths]
        skipped += others
    if skipped:
        log.warning(
            "Skipping %d files without an image suffix that Pillow reads, such as %s.", len(skipped), skipped[0]
        )
    return images
