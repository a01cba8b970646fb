"""Class folders: `train/<class>/*` with `test/<class>/*` or `val/<class>/*`."""

import logging
import os
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from tqdm import tqdm

from maskconv.data.dataset import Dataset, Split, make_dataset
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

TEST_FOLDERS = ("test", "val", "valid", "validation")
SYSTEM_FILES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini", "icon\r"}
# Pillow registers these suffixes, but they are documents, videos or arrays.
NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "PDF", "WMF"}

Labelled = list[tuple[str, int]]


@dataclass(frozen=True)
class ClassFolders:
    classes: tuple[str, ...]
    train: Labelled
    test: Labelled

    @property
    def files(self) -> list[str]:
        return [path for path, _ in self.train + self.test]

    def decode(self, name: str, image_size: int) -> Dataset:
        log.info("Decoding %d images. Later runs read them from the cache.", len(self.train) + len(self.test))
        return make_dataset(name, _decode(self.train, image_size), _decode(self.test, image_size), self.classes)


def child(folder: Path, name: str) -> Path | None:
    """The entry of `folder` with this name, in any letter case."""
    matches = sorted(path for path in folder.iterdir() if _fold(path.name) == _fold(name))
    if len(matches) > 1:
        raise UserError(f"{folder} holds both {matches[0].name} and {matches[1].name}. Rename or remove one.")
    return matches[0] if matches else None


def subfolder(folder: Path, name: str) -> Path | None:
    path = child(folder, name)
    return path if path and path.is_dir() else None


def scan(train: Path) -> ClassFolders:
    """List the images of `train` and of the test folder beside it. Classes are numbered in alphabetical order."""
    train_classes = _class_folders(train)
    if len(train_classes) < 2:
        raise UserError(
            f"{train} has {len(train_classes)} class folders, and training needs at least 2. "
            "Put each class's images in a folder of its own, as in train/cat/001.png."
        )
    candidates = [folder for name in TEST_FOLDERS if (folder := subfolder(train.parent, name))]
    # Competition data often has an unlabelled test/ beside a labelled val/.
    test = next((folder for folder in candidates if _class_folders(folder)), None)
    if test is None:
        raise UserError(f"{train.parent} has no test/ or val/ with a folder for each class. Add one beside train/.")
    if len(candidates) > 1:
        log.info("Evaluating on %s.", test)
    test_classes = _class_folders(test)
    if unknown := [folder.name for key, folder in test_classes.items() if key not in train_classes]:
        raise UserError(f"{test} has classes that {train} lacks: {', '.join(unknown[:5])}. Rename or remove them.")

    labels = {key: label for label, key in enumerate(train_classes)}
    train_images, test_images = _list_images(train_classes, labels), _list_images(test_classes, labels)
    present = {label for _, label in train_images}
    if empty := [folder for key, folder in train_classes.items() if labels[key] not in present]:
        raise UserError(f"The class folder {empty[0]} holds no image that Pillow reads. Fill it or remove it.")
    if not test_images:
        raise UserError(f"{test} holds no image that Pillow reads. Put the test images in its class folders.")
    return ClassFolders(tuple(folder.name for folder in train_classes.values()), train_images, test_images)


def _fold(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _visible(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if entry.name[0] != "." and entry.name.lower() not in SYSTEM_FILES]
    return sorted(kept, key=lambda entry: (_fold(entry.name), entry.name))


def _class_folders(split: Path) -> dict[str, Path]:
    folders: dict[str, Path] = {}
    for entry in _visible(split):
        if entry.is_dir() and (first := folders.setdefault(_fold(entry.name), Path(entry))).name != entry.name:
            raise UserError(f"{split} holds both {first.name} and {entry.name}. Merge them or rename one.")
    return folders


def _walk(folder: str | Path) -> Iterator[str]:
    for entry in _visible(folder):
        yield from _walk(entry.path) if entry.is_dir() else [entry.path]


def _list_images(classes: dict[str, Path], labels: dict[str, int]) -> Labelled:
    suffixes = {suffix for suffix, kind in Image.registered_extensions().items() if kind not in NOT_PICTURES}
    images, skipped = [], []
    for key, folder in classes.items():
        for path in _walk(folder):
            if path[path.rfind(".") :].lower() in suffixes:
                images.append((path, labels[key]))
            else:
                skipped.append(path)
    if skipped:
        log.warning(
            "Skipping %d files without an image suffix that Pillow reads, such as %s.", len(skipped), skipped[0]
        )
    return images


def _decode(files: Labelled, size: int) -> Split:
    images = np.empty((len(files), 3, size, size), np.uint8)
    for index, (path, _) in enumerate(tqdm(files, "Decoding", unit="image", leave=False, disable=None)):
        try:
            images[index] = _read_image(path, size).transpose(2, 0, 1)
        except Exception as error:  # Each of Pillow's decoders has its own errors.
            raise UserError(f"{path} is not a readable image ({error}). Replace it or remove it.") from error
    return Split(torch.from_numpy(images), torch.tensor([label for _, label in files]))


def _read_image(path: str, size: int) -> np.ndarray:
    with Image.open(path) as file:
        ImageOps.exif_transpose(file, in_place=True)
        image: Image.Image = file
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white.
            image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
        elif image.mode == "F":
            raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
        elif image.mode == "P":  # Straight to RGB, a palette with transparency warns.
            image = image.convert("RGBA")
        image = image.convert("RGB")
        if image.size != (size, size):
            image = ImageOps.fit(image, (size, size), Image.Resampling.BICUBIC)
        return np.asarray(image)
