"""The official CIFAR archives: the python and the binary version, packed or unpacked."""

import hashlib
import io
import logging
import pickle
import tarfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torchvision.datasets import CIFAR10, CIFAR100
from torchvision.datasets.utils import check_integrity, download_url

from maskconv.data.cache import cache_folder, sole_writer
from maskconv.data.dataset import Dataset, Split, make_dataset
from maskconv.data.sources.folders import child
from maskconv.utils.errors import UserError, first_line

log = logging.getLogger(__name__)

IMAGE_SIZE = 32
SPLIT_SIZES = (50_000, 10_000)
PIXELS = 3 * IMAGE_SIZE * IMAGE_SIZE


@dataclass(frozen=True)
class Version:
    """The names in one archive."""

    archive: str
    folder: str
    train: tuple[str, ...]
    test: str
    class_names: str

    @property
    def files(self) -> tuple[str, ...]:
        return (*self.train, self.test, self.class_names)


@dataclass(frozen=True)
class Hub:
    """The copy in Hugging Face's repository `uoft-cs/<name>`. `files` gives each file's SHA-256."""

    revision: str
    folder: str
    label_column: str
    files: dict[str, str]


@dataclass(frozen=True)
class Cifar:
    name: str
    classes: int
    url: str
    md5: str
    python: Version
    binary: Version
    hub: Hub
    labels_key: str
    names_key: str
    label_bytes: int

    @property
    def versions(self) -> tuple[Version, Version]:
        return self.python, self.binary


_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
CIFARS = {
    "cifar100": Cifar(
        name="cifar100",
        classes=100,
        url=CIFAR100.url,
        md5=CIFAR100.tgz_md5,
        python=Version("cifar-100-python.tar.gz", "cifar-100-python", ("train",), "test", "meta"),
        binary=Version(
            "cifar-100-binary.tar.gz", "cifar-100-binary", ("train.bin",), "test.bin", "fine_label_names.txt"
        ),
        hub=Hub(
            "aadb3af77e9048adbea6b47c21a81e47dd092ae5",
            "cifar100",
            "fine_label",
            {
                "train-00000-of-00001.parquet": "694865d6b990e234804f01268586c41e88bcbbb75e20858432c05ad4081aca23",
                "test-00000-of-00001.parquet": "98776c529bb146a9c791229df74a5cf076be9b43d82dbbd334b6a7788d73dc68",
            },
        ),
        labels_key="fine_labels",
        names_key="fine_label_names",
        label_bytes=2,
    ),
    "cifar10": Cifar(
        name="cifar10",
        classes=10,
        url=CIFAR10.url,
        md5=CIFAR10.tgz_md5,
        python=Version("cifar-10-python.tar.gz", "cifar-10-batches-py", _BATCHES, "test_batch", "batches.meta"),
        binary=Version(
            "cifar-10-binary.tar.gz",
            "cifar-10-batches-bin",
            tuple(f"{batch}.bin" for batch in _BATCHES),
            "test_batch.bin",
            "batches.meta.txt",
        ),
        hub=Hub(
            "0b2714987fa478483af9968de7c934580d0bb9a2",
            "plain_text",
            "label",
            {
                "train-00000-of-00001.parquet": "8428b53a88a11ac374111006708df51469e315a22ac6d66470afd9c78d2ae883",
                "test-00000-of-00001.parquet": "841389e6f2d64f28bf17310e430aebac20ec3ba611a3c5e231dc93c645ce84de",
            },
        ),
        labels_key="labels",
        names_key="label_names",
        label_bytes=1,
    ),
}


def fetch(cifar: Cifar) -> Path:
    """A copy in the cache: the folder of Hugging Face's Parquet files or, failing that, the university's archive."""
    folder, archive = cache_folder() / f"{cifar.name}-parquet", cache_folder() / cifar.python.archive
    with sole_writer(folder):
        if check_integrity(archive, cifar.md5):
            return archive
        try:
            for name, checksum in cifar.hub.files.items():
                if _sha256(folder / name) != checksum:
                    _download_from_hub(cifar, folder / name)
            return folder
        except Exception as error:  # The clients' errors have no common base.
            log.info("Hugging Face gave no %s (%s). Trying %s.", cifar.name, reason := first_line(error), cifar.url)
        try:
            download_url(cifar.url, archive.parent, archive.name, cifar.md5)
            return archive
        except Exception as error:
            raise UserError(
                f"Could not download {cifar.name} into {archive.parent} (MASKCONV_CACHE), from Hugging Face ({reason}) "
                f"or from {cifar.url} ({first_line(error)}). Point at a copy with data.root=PATH or MASKCONV_DATA, or "
                "run experiment=demo, which needs no data."
            ) from error


def _download_from_hub(cifar: Cifar, path: Path) -> None:
    from huggingface_hub import hf_hub_download  # slow to import

    log.info("Downloading %s from Hugging Face.", path)
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
        place = f"uoft-cs/{cifar.name}", f"{cifar.hub.folder}/{path.name}"
        file = Path(hf_hub_download(*place, repo_type="dataset", revision=cifar.hub.revision, local_dir=scratch))
        if _sha256(file) != cifar.hub.files[path.name]:
            raise ValueError(f"{path.name} has the wrong SHA-256")
        file.replace(path)


def _sha256(path: Path) -> str | None:
    return hashlib.sha256(path.read_bytes()).hexdigest() if path.is_file() else None


def unpacked_files(cifar: Cifar, folder: Path) -> list[Path]:
    """The files of the archive that was unpacked into `folder`. Empty if there is none."""
    lacking = None
    for version in cifar.versions:
        found = {name: path for name in version.files if (path := child(folder, name)) and path.is_file()}
        if len(found) == len(version.files):
            return list(found.values())
        if found.keys() & {*version.train, version.test}:
            lacking = ", ".join(name for name in version.files if name not in found)
    if lacking:
        raise UserError(f"The copy of {cifar.name} in {folder} lacks {lacking}. Unpack the archive again.")
    return []


def read_unpacked(cifar: Cifar, files: list[Path]) -> Dataset:
    return _parse(cifar, {path.name.lower(): path.read_bytes() for path in files}, files[0].parent)


def read_packed(cifar: Cifar, path: Path) -> Dataset:
    """Read the archive in memory. Nothing is extracted."""
    wanted = {name for version in cifar.versions for name in version.files}
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name.lower()
                if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                    contents[name] = file.read()
            # gzip verifies its checksum only at the end of the stream.
            while archive.fileobj and archive.fileobj.read(1 << 20):
                pass
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        raise UserError(
            f"{path} is not a whole tar archive ({str(error).splitlines()[0].rstrip(':')}). "
            f"Download it again from {cifar.url}, or unpack it and set data.root to the folder."
        ) from error
    return _parse(cifar, contents, path)


def _parse(cifar: Cifar, contents: dict[str, bytes], source: Path) -> Dataset:
    version = next((version for version in cifar.versions if contents.keys() >= set(version.files)), None)
    if version is None:
        raise UserError(
            f"{source} is not the {cifar.name} archive, which holds {', '.join(cifar.python.files)}. "
            "Choose the matching data=..., or unpack it if it holds class folders."
        )
    pickled = version is cifar.python

    def read(name: str, parser: Callable[[Cifar, bytes], Any]) -> Any:
        try:
            return parser(cifar, contents[name])
        except Exception as error:  # A damaged pickle can raise anything.
            raise UserError(
                f"The file {name} in {source} is not the official one ({error}). Download it again from {cifar.url}."
            ) from error

    def split(*names: str) -> Split:
        batches = [read(name, _pickled_batch if pickled else _binary_batch) for name in names]
        return Split(torch.cat([batch.images for batch in batches]), torch.cat([batch.labels for batch in batches]))

    classes = read(version.class_names, _pickled_names if pickled else _text_names)
    return make_dataset(cifar.name, split(*version.train), split(version.test), classes)


def _pickled_batch(cifar: Cifar, contents: bytes) -> Split:
    batch = _unpickle(contents)
    return checked_split(cifar, batch["data"], np.asarray(batch[cifar.labels_key]))


def _binary_batch(cifar: Cifar, contents: bytes) -> Split:
    record = cifar.label_bytes + PIXELS
    if len(contents) % record:
        raise ValueError(f"{len(contents)} bytes are not a whole number of {record}-byte records")
    records = np.frombuffer(contents, np.uint8).reshape(-1, record)
    # CIFAR-100 gives the coarse label first, then the fine one.
    return checked_split(cifar, records[:, cifar.label_bytes :], records[:, cifar.label_bytes - 1])


def checked_split(cifar: Cifar, pixels: np.ndarray, labels: np.ndarray) -> Split:
    if not len(labels) or pixels.dtype != np.uint8 or pixels.shape != (len(labels), PIXELS):
        raise ValueError(f"it has {len(labels)} labels and {pixels.dtype} pixels of shape {pixels.shape}")
    if labels.min() < 0 or labels.max() >= cifar.classes:
        raise ValueError(f"its labels run from {labels.min()} to {labels.max()}")
    return Split(torch.tensor(pixels).reshape(-1, 3, IMAGE_SIZE, IMAGE_SIZE), torch.tensor(labels, dtype=torch.int64))


def _pickled_names(cifar: Cifar, contents: bytes) -> list[str]:
    return _counted(cifar, [_text(name) for name in _unpickle(contents)[cifar.names_key]])


def _text_names(cifar: Cifar, contents: bytes) -> list[str]:
    lines = contents.decode("utf-8-sig").splitlines()
    return _counted(cifar, [line.strip() for line in lines if line.strip()])


def _counted(cifar: Cifar, names: list[str]) -> list[str]:
    if len(names) != cifar.classes:
        raise ValueError(f"it names {len(names)} classes instead of {cifar.classes}")
    return names


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value


class _ArrayUnpickler(pickle.Unpickler):
    """Builds NumPy arrays and plain containers, and calls nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        # Asking an array for its constructors finds them wherever this version of NumPy keeps them.
        array = np.empty(0, np.uint8)
        allowed = {
            ("numpy", "ndarray"): np.ndarray,
            ("numpy", "dtype"): np.dtype,
            ("numpy.core.multiarray", "_reconstruct"): array.__reduce__()[0],
            ("numpy.core.numeric", "_frombuffer"): array.__reduce_ex__(5)[0],
            ("_codecs", "encode"): str.encode,
        }
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in allowed:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return allowed[key]


def _unpickle(contents: bytes) -> dict[str, Any]:
    # The official files were written by Python 2, whose byte strings latin-1 carries over unchanged.
    loaded = _ArrayUnpickler(io.BytesIO(contents), encoding="latin1").load()
    return {_text(key): value for key, value in loaded.items()}
