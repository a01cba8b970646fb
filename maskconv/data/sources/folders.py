"""Class folders: `train/<class>/*`, perhaps with `test/<class>/*` or `val/<class>/*`, or only `<class>/*`."""

import logging
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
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
    return path if (path := child(folder, name)) and path.is_dir() else None


def test_folder(root: Path) -> Path | None:
    candidates = [folder for name in TEST_FOLDERS if (folder := subfolder(root, name))]
    # Competition data often has an unlabelled test/ beside a labelled val/.
    test = next((folder for folder in candidates if class_folders(folder)), None)
    if test and len(candidates) > 1:
        log.info("Evaluating on %s.", test)
    return test


def scan_splits(root: Path, train: Path, training: bool = True, spelling: str | None = None) -> Listing:
    """`train` is a split, unless other folders of images beside it may be its fellow classes."""
    test = test_folder(root)
    beside = [folder for folder in class_folders(root) if not SPLIT_LIKE.search(fold(folder.name))]
    if others := [folder.name for folder in beside if image_files(folder)[0]]:
        if test is None:
            raise UserError(
                f"In {root}, {train.name}/ may be the training split, or a class as {others[0]}/ may be. "
                f"For the split, set data.root to {train}. For a class, move all classes into a new folder train/."
            )
        log.warning("Leaving out %s, beside %s/ and %s/.", ", ".join(others), train.name, test.name)
    return scan(train, test, training, spelling)


def scan_unsplit(root: Path, training: bool, spelling: str | None) -> Listing:
    found = class_folders(root)
    splits = [folder for folder in found if SPLIT_LIKE.search(fold(folder.name))]
    for folder in splits:
        # Among other classes, "train" and "test tube" are classes too.
        if fold(folder.name) in TEST_FOLDERS or class_folders(folder) or len(splits) == len(found):
            if not training and len(splits) == len(found) and (test := test_folder(root)):
                return scan(test, None, training, spelling)
            raise UserError(
                f"{root} holds no train/ with class folders, and {folder.name}/ looks like a split, not a class. "
                "Name the splits train/ and test/, or set data.root to a folder that holds the class folders."
            )
    return scan(root, None, training, spelling)


def scan(train: Path, test: Path | None, training: bool = True, spelling: str | None = None) -> Listing:
    """List the images in the class folders of both. Classes are numbered in alphabetical order."""
    key = (lambda name: name) if spelling == "keep" else fold
    train_classes, test_classes = (_by_key(split, key) if split else {} for split in (train, test))
    if training and len(train_classes) < 2:
        raise UserError(
            f"{train} has {len(train_classes)} class folders, and training needs at least 2. "
            "Put each class's images in a folder of its own, as in train/cat/001.png."
        )
    if unknown := [folder.name for key, folder in test_classes.items() if key not in train_classes]:
        raise UserError(f"{test} has classes that {train} lacks: {', '.join(unknown[:5])}. Rename or remove them.")
    if other := [key for key, folder in test_classes.items() if folder.name != train_classes[key].name]:
        log.warning("Taking %s for the class of %s.", test_classes[other[0]], train_classes[other[0]])

    labels = {key: label for label, key in enumerate(train_classes)}
    train_images, test_images = _list_images(train_classes, labels), _list_images(test_classes, labels)
    present = {label for _, label in train_images}
    if training and (empty := [folder for key, folder in train_classes.items() if labels[key] not in present]):
        raise UserError(f"The class folder {empty[0]} holds no image that Pillow reads. Fill it or remove it.")
    if not (test_images if test else train_images):
        raise UserError(f"{test or train} holds no image that Pillow reads. Put the images in its class folders.")
    return list_files([folder.name for folder in train_classes.values()], train_images, test_images)


def fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in SYSTEM_FILES]
    return sorted(kept, key=lambda entry: (fold(entry.name), entry.name))


def class_folders(split: Path) -> list[Path]:
    return [Path(entry) for entry in _visible(split) if entry.is_dir()]


def _by_key(split: Path, key: Callable[[str], str]) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for folder in class_folders(split):
        if (first := folders.setdefault(key(folder.name), folder)) != folder:
            raise UserError(
                f"{split} holds both {first.name} and {folder.name}. Merge them, or set data.spelling=keep."
            )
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
