"""The official CIFAR archives: the python and the binary version, packed or unpacked.

torchvision gives their names. Its reader takes only the unpacked python version, and unpickles it unrestricted.
"""

import io
import pickle
import tarfile
import zlib
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import torch
from torchvision.datasets import CIFAR10, CIFAR100

from maskconv.data.dataset import Dataset, Split, make_dataset
from maskconv.data.sources.folders import child
from maskconv.utils.errors import UserError, first_line

_SHAPE = (3, 32, 32)


def _versions(cifar: type[CIFAR10]) -> tuple[list[str], list[str]]:
    """The files of the python and of the binary version: the training batches, the test batch, the class names."""
    batches = [name for name, _ in (*cifar.train_list, *cifar.test_list)]
    names = "fine_label_names.txt" if cifar is CIFAR100 else "batches.meta.txt"
    return [*batches, cifar.meta["filename"]], [*(f"{name}.bin" for name in batches), names]


def unpacked_files(cifar: type[CIFAR10], folder: Path) -> list[Path]:
    """The archive's files in `folder`. Empty if it holds no batch."""
    python, binary = _versions(cifar)
    found = {name: path for name in python + binary if (path := child(folder, name)) and path.is_file()}
    return list(found.values()) if found.keys() - {python[-1], binary[-1]} else []


def read(cifar: type[CIFAR10], count: int, source: Path, files: list[Path]) -> Dataset:
    """`source` is a packed archive, or the folder of `files`. `count` is the number of classes."""
    python, binary = _versions(cifar)
    contents = _untar(source, python + binary) if source.is_file() else {f.name.lower(): f.read_bytes() for f in files}
    names = min(python, binary, key=lambda version: len(set(version) - contents.keys()))
    if lacking := [name for name in names if name not in contents]:
        raise UserError(
            f"{source} is not the cifar{count} archive, as it lacks {', '.join(lacking)}. "
            "Choose the matching data=..., or unpack it anew."
        )
    parts = []
    try:
        for name in names[:-1]:
            parts.append(_batch(contents[name], names is python, count))
        text = contents[name := names[-1]]
        classes = _unpickle(text)[cifar.meta["key"]] if names is python else text.decode("utf-8-sig").split()
        if len(classes) != count:
            raise ValueError(f"it names {len(classes)} classes instead of {count}")
    except Exception as error:  # A damaged pickle can raise anything.
        raise UserError(f"The file {name} in {source} is not the official one ({error}). Download it again.") from error
    train = Split(torch.cat([part.images for part in parts[:-1]]), torch.cat([part.labels for part in parts[:-1]]))
    return make_dataset(f"cifar{count}", train, parts[-1], list(map(_text, classes)))


def _untar(path: Path, wanted: list[str]) -> dict[str, bytes]:
    """In memory. Nothing is extracted."""
    contents = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                name = PurePosixPath(member.name).name.lower()
                if name in wanted and member.isfile() and (file := archive.extractfile(member)):
                    contents[name] = file.read()
            while archive.fileobj and archive.fileobj.read(1 << 20):  # gzip verifies its checksum only at the end
                pass
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        reason = first_line(error).rstrip(":")
        raise UserError(f"{path} is not a whole tar archive ({reason}). Download it again, or unpack it.") from error
    return contents


def _batch(contents: bytes, pickled: bool, count: int) -> Split:
    if pickled:
        batch = _unpickle(contents)
        pixels, labels = batch["data"], np.asarray(batch["fine_labels" if count == 100 else "labels"])
    else:
        start = 2 if count == 100 else 1  # CIFAR-100 gives the coarse label first, then the fine one.
        records = np.frombuffer(contents, np.uint8).reshape(-1, start + np.prod(_SHAPE))
        pixels, labels = records[:, start:], records[:, start - 1]
    if pixels.dtype != np.uint8 or labels.min() < 0 or labels.max() >= count:
        raise ValueError(f"it has {pixels.dtype} pixels, and labels from {labels.min()} to {labels.max()}")
    return Split(torch.tensor(pixels).reshape(len(labels), *_SHAPE), torch.tensor(labels, dtype=torch.int64))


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
