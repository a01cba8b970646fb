"""Reading PyTorch, NumPy and safetensors files alike, without running code from them."""

import argparse
import math
import re
import threading
import zipfile
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, serialization
from torch.sparse import check_sparse_tensor_invariants

# A file's tensors may take this much memory, and so many times the file's size besides. Masks compress very well.
_FREE_BYTES, _MOST_GROWTH = 2**30, 100
_LOCK = threading.Lock()  # what torch allows is the state of the whole process


class PassedOver:
    """What stands where a file has a Python object. The subclass has the name of that object's class."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


class _Refused(ValueError):
    """Its message follows the file's name."""


def read_tensor_file(path: Path) -> Any:
    """The contents of `path` on the CPU. Its first bytes decide the format, as suffixes are often wrong.

    Python objects in it come back as `PassedOver`.
    """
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
            return _read_safetensors(path)  # which checks its header against the file
        if head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                _check_size(path, sum(_unpacked_size(archive, member) for member in archive.infolist()))
                if any(name.endswith(".npy") for name in archive.namelist()):
                    return _read_npz(path)
        contents = _read_checkpoint(path, zipped=head.startswith(b"PK"))
        _check_size(path, _dense_size(contents, {}))
        return contents
    except Exception as error:  # a damaged file fails in a different way in each reader
        raise ValueError(f"{path} {_explain(error)}") from error


def read_own_file(path: Path) -> Any:
    """What `torch.save` wrote for us, on the CPU and within the same limit of size. The caller explains any error."""
    with zipfile.ZipFile(path) as archive:
        _check_size(path, sum(member.file_size for member in archive.infolist()))
    contents = torch.load(path, map_location="cpu", weights_only=True)
    _check_size(path, _dense_size(contents, {}))
    return contents


def holds_objects(name: str = "") -> str:
    """What to say, after its name, of a file whose tensors are inside Python objects."""
    return (
        f"holds Python objects{f' ({name})' if name else ''}, and loading them could run code. "
        "If you trust the file, load it yourself and save only its tensors, such as model.state_dict()."
    )


def check_version(contents: Mapping[str, Any], newest: int, path: Path) -> None:
    """Refuse one of our files if a later maskconv wrote it."""
    version = str(contents.get("format_version"))
    if not version.isdecimal():
        raise ValueError(f"{path} is damaged: its format version is {version!r}. Save it again.")
    if int(version) > newest:
        raise ValueError(f"{path} has format version {version}, but {newest} is the newest known. Upgrade maskconv.")


def _check_size(path: Path, claimed: int) -> None:
    size = path.stat().st_size
    if claimed > _FREE_BYTES + _MOST_GROWTH * size:
        raise _Refused(
            f"has {size:,} bytes but claims {claimed:,} bytes of tensors, and the limit is {_FREE_BYTES >> 30} GiB "
            f"plus {_MOST_GROWTH} times a file's size. If it is not damaged, save it with dense, contiguous tensors "
            "and without compression."
        )


def _unpacked_size(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """NumPy allocates what an array's header claims before it reads the values."""
    from numpy.lib import format as npy

    with archive.open(member) as file:
        if file.read(len(npy.MAGIC_PREFIX)) != npy.MAGIC_PREFIX:
            return member.file_size
        read_header = npy.read_array_header_1_0 if file.read(2)[0] == 1 else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
    return max(member.file_size, math.prod(shape) * dtype.itemsize)


def _dense_size(value: Any, sizes: dict[int, int]) -> int:
    """A sparse or expanded tensor loads at no cost whatever its shape, and so does one object under many names."""
    if isinstance(value, Tensor):
        if value.is_meta:
            raise _Refused("holds tensors of the meta device, which have no values. Save a model that has weights.")
        return math.prod(value.shape) * value.element_size()
    if isinstance(value, Mapping | list | tuple):
        if id(value) not in sizes:
            items = value.values() if isinstance(value, Mapping) else value
            sizes[id(value)] = sum(8 + _dense_size(item, sizes) for item in items)
        return sizes[id(value)]
    return value.nbytes if hasattr(type(value), "__array_interface__") else 0


def _read_checkpoint(path: Path, zipped: bool) -> Any:
    """Frameworks store their settings and logs beside the tensors, so each class that torch refuses gets a stand-in."""
    with _LOCK:
        known = _plain_data()
        # Torch cannot list the names in its format from before 1.6, so such a file gets no stand-ins.
        unknown = set(serialization.get_unsafe_globals_in_checkpoint(path) if zipped else ()) - known.keys()
        stand_ins = {name: type(name, (PassedOver,), {}) for name in unknown}
        while True:
            ours = {(item, name) for name, item in (stand_ins | known).items()} - {*serialization.get_safe_globals()}
            try:
                with serialization.safe_globals([*ours]), check_sparse_tensor_invariants(), path.open("rb") as file:
                    return torch.load(file, map_location="cpu", weights_only=True)
            except Exception as error:
                if not unknown or isinstance(error, MemoryError):
                    raise
                # Torch puts items only into plain containers, and names the stand-in that has to be one.
                name = next((name for name in stand_ins.keys() - known.keys() if f"{name}'" in str(error)), None)
                if name is None:
                    raise _Refused(holds_objects(", ".join(sorted(unknown)))) from error
                plain = list if "append" in str(error) else OrderedDict
                known[name] = type(name, (), {"__new__": lambda *_, plain=plain: plain()})


def _plain_data() -> dict[str, Any]:
    """A script's arguments, and NumPy's arrays and scalars, since masks and weights are also stored so."""
    import numpy as np

    dtypes = (type(np.dtype(code)) for code in "?bBhHiIlLqQefdFDSU")
    classes = (PassedOver, argparse.Namespace, np.ndarray, np.dtype, *dtypes)
    data: dict[str, Any] = {f"{item.__module__}.{item.__qualname__}": item for item in classes}
    rebuilders: list[Any] = [value.__reduce__()[0] for value in (np.zeros(1), np.float64(0))]
    # NumPy 2 renamed the module, and a file may come from either side of that.
    data |= {f"numpy.{core}.multiarray.{item.__name__}": item for item in rebuilders for core in ("core", "_core")}
    # An empty array's values are pickled as a call of bytes, and methods and nested classes as calls of getattr.
    return data | {"builtins.bytes": lambda: b"", "builtins.getattr": lambda *_: PassedOver}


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


def _explain(error: Exception) -> str:
    text = str(error)
    if isinstance(error, _Refused):
        return text
    if isinstance(error, MemoryError):
        return "claims more memory than is free. If it is not damaged, close other programs or save only the model."
    if "Unsupported operand 149" in text:  # the instruction that every such pickle starts with
        return (
            "is a pickle of protocol 4 or later, which cannot be read without the risk of running code. "
            "If you trust the file, load it yourself and save it with torch.save and its default protocol."
        )
    pickled = re.search(r"GLOBAL (\S+)", text)
    if pickled or "allow_pickle" in text or "torchscript" in text.lower():
        return holds_objects(pickled[1] if pickled else "")
    return "is not a PyTorch, .npz or .safetensors file, or it is damaged or cut short. Save or copy it again."
