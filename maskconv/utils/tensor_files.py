"""Reading PyTorch, NumPy and safetensors files alike, without running code from them."""

import argparse
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch


def read_tensor_file(path: Path) -> Any:
    """The contents of `path` on the CPU. Its first bytes decide the format, as suffixes are often wrong."""
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}. Check the path; a relative one starts at {Path.cwd()}.")
    if path.is_dir():
        raise ValueError(f"{path} is a folder. Give the path of a file in it.")
    with path.open("rb") as file:
        head = file.read(64)
    if head.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is only a Git LFS pointer. Fetch the file with `git lfs pull`.")
    try:
        if head[8:9] == b"{":
            return _read_safetensors(path)
        if head.startswith(b"PK") and _is_npz(path):
            return _read_npz(path)
        return _read_torch(path)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file fails in a different way in each reader
        raise ValueError(_explain(path, error)) from error


def check_version(contents: Mapping[str, Any], newest: int, path: Path) -> None:
    """Refuse one of our files if a later maskconv wrote it."""
    version = str(contents.get("format_version"))
    if not version.isdecimal():
        raise ValueError(f"{path} is damaged: its format version is {version!r}. Save it again.")
    if int(version) > newest:
        raise ValueError(f"{path} has format version {version}, but {newest} is the newest known. Upgrade maskconv.")


def _is_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def _read_safetensors(path: Path) -> dict[str, Any]:
    from safetensors import safe_open

    with safe_open(path, "pt") as file:
        names = file.keys()
        return {**(file.metadata() or {}), **{name: file.get_tensor(name) for name in names}}


def _read_npz(path: Path) -> dict[str, Any]:
    import numpy as np

    with np.load(path, allow_pickle=False) as archive:
        # An archive that was zipped again may hold stray files, which come back as bytes.
        arrays = {name: archive[name] for name in archive.files if not name.startswith("__MACOSX/")}
    return {name: array if array.ndim else array.item() for name, array in arrays.items() if hasattr(array, "ndim")}


def _read_torch(path: Path) -> Any:
    import numpy as np

    # Plain data that training scripts keep beside the weights: their arguments, and NumPy's scalars and arrays.
    harmless: list[Any] = [argparse.Namespace, np.ndarray, np.dtype]
    rebuilders: list[Any] = [value.__reduce__()[0] for value in (np.zeros(1), np.float64(0))]
    for rebuild in rebuilders:
        # NumPy 2 renamed the module, and a file may come from either side of that.
        harmless += [(rebuild, f"numpy.{core}.multiarray.{rebuild.__name__}") for core in ("core", "_core")]
    harmless += {type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}
    # Leaving the block withdraws what it names, so it must not name what the user has allowed.
    allowed = torch.serialization.get_safe_globals()
    with torch.serialization.safe_globals([item for item in harmless if item not in allowed]), path.open("rb") as file:
        return torch.load(file, map_location="cpu", weights_only=True)


def _explain(path: Path, error: Exception) -> str:
    text = str(error)
    pickled = re.search(r"GLOBAL (\S+)", text) if isinstance(error, pickle.UnpicklingError) else None
    if pickled or "allow_pickle" in text or "TorchScript" in text:
        return (
            f"{path} holds Python objects{f' ({pickled[1]})' if pickled else ''}, and loading them could run code. "
            "If you trust the file, load it yourself and save only its tensors, such as model.state_dict()."
        )
    return f"{path} is not a PyTorch, .npz or .safetensors file, or it is damaged or cut short. Save or copy it again."
