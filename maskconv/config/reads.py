"""What a user's part depends on beside its source files: files that it opens, packages, and code that has no file.

Which files it opens shows only when it runs. So a run records them, and is reused only while they are the same.
"""

import argparse
import ast
import functools
import hashlib
import importlib.metadata
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from types import CodeType, FunctionType
from typing import Any

import numpy as np
import torch

from maskconv.config.sources import (
    LIBRARIES,
    code_of,
    file_digest,
    is_installed,
    module_files,
    opened,
    reached_files,
)

MAIN = Path("__main__")  # stands for a notebook, which has no file
_OURS = Path(__file__).resolve().parents[1]
# The built-in parts depend on these just as much.
_EVERYONES = {*LIBRARIES, "numpy", "PIL", "pillow", *sys.stdlib_module_names}
# The readers of these files are compiled, so Python does not hear them open one.
_OPENED_UNHEARD = (".safetensors", ".h5", ".hdf5", ".onnx", ".pt", ".parquet", ".png", ".jpg", ".tif")

_written: set[Path] = set()
_blocks: list[tuple[Sequence[Path], list[str]]] = []


@contextmanager
def reads_of(owners: Sequence[Path]) -> Iterator[list[str]]:
    """The files that the block opens go to this list, and count for these source files. The innermost block wins."""
    _listen()
    _blocks.append((owners, []))
    try:
        yield _blocks[-1][1]
    finally:
        _blocks.pop()


def reads_aside() -> AbstractContextManager[list[str]]:
    """What the block opens counts for no part. Images have their own fingerprint."""
    return reads_of([])


def inputs_of(sources: list[Path], part: object, later: bool = False) -> dict[str, str]:
    """A digest of each thing that the part with these source files is so far known to depend on, by its name.

    `later` leaves out what was known before it ran.
    """
    files, found = list(sources) or [MAIN], {}
    if getattr(part, "__module__", None) == "__main__" and not later:
        found["code"] = _hash(*_contents(part, set()))
    for file in files:  # which grows
        names, loads_by_name = _named_modules(code_of(file))
        if not (later and file in sources):
            found |= {f"package {top}": _package_digest(top) for top in names if _is_package(top)}
        if not later:
            found |= named_files(code_of(file), file.parent)
        read = {path: digest for path, digest in opened.get(file, {}).items() if path not in _written}
        # A module that was loaded earlier is not opened again.
        for module in [path for path in read if path.suffix == ".py"] + (_loaded_beside(file) if loads_by_name else []):
            files += [other for other in reached_files(module) if other not in files]
            read |= {other: file_digest(other, code_of(other)) for other in reached_files(module)}
        found |= {f"file {_place(path)}": digest for path, digest in read.items() if path not in sources}
    return found


def named_files(code: str, folder: Path = Path()) -> dict[str, str]:
    """As `inputs_of`, for the files of compiled readers that a string in `code` names, from here or from `folder`."""
    texts = [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)]
    names = [text for text in texts if isinstance(text, str) and text.lower().endswith(_OPENED_UNHEARD)]
    paths = [base / os.path.expanduser(name) for name in names for base in (Path(), folder)]  # noqa: PTH111
    files = {path.resolve() for path in filter(os.path.isfile, paths)} - _written
    return {f"file {_place(file)}": file_digest(file) for file in files}


def digest_now(name: str, recorded: str) -> str:
    """For a name that `inputs_of` gave in another process."""
    kind, _, place = name.partition(" ")
    if kind == "package":
        return _package_digest(place) if _is_package(place) else ""
    # Outside the project, a missing file is a library's cache on another machine, and no edit.
    return file_digest(Path(place)) or (recorded if Path(place).is_absolute() else "")


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _blocks or event not in ("open", "os.rename") or isinstance(name := arguments[event == "os.rename"], int):
        return
    owners, names = _blocks[-1]
    names.append(os.fsdecode(name))
    if not owners:
        return
    with reads_aside(), suppress(OSError, ValueError):
        path = Path(os.fsdecode(name)).resolve()
        path = Path(importlib.util.source_from_cache(str(path))) if "__pycache__" in path.parts else path
        is_lasting = path.is_relative_to(Path.cwd()) or (path.is_file() and path.parts[1] not in ("proc", "sys"))
        if event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
            _written.add(path)
        elif is_lasting and _is_users(str(path)):
            for owner in owners:
                if path not in opened.setdefault(owner, {}):
                    opened[owner][path] = file_digest(path)


@functools.cache
def _is_users(file: str) -> bool:
    path = Path(file).resolve()
    return not is_installed(path) and not path.is_relative_to(_OURS)


def _place(path: Path) -> Path:
    """Relative where it can be, so that a project may move."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _named_modules(code: str) -> tuple[set[str], bool]:
    """The top-level modules that `code` may import, and whether it imports some by a name in a string."""
    nodes, by_name = list(ast.walk(ast.parse(code))), bool(re.search(r"\b(import_module|__import__)\b", code))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and not node.level]
    names += [node.value for node in nodes if by_name and isinstance(node, ast.Constant) and type(node.value) is str]
    return {name.partition(".")[0] for name in names}, by_name


def _loaded_beside(file: Path) -> list[Path]:
    modules = [module for name, module in list(sys.modules.items()) if name != "__main__"]
    files = [str(getattr(module, "__dict__", {}).get("__file__")) for module in modules]
    paths = [Path(each).resolve() for each in files if each.endswith(".py") and _is_users(each)]
    return [path for path in paths if path.is_relative_to(file.parent) or path.is_relative_to(Path.cwd())]


def _is_package(top: str) -> bool:
    if top in _EVERYONES or not top.isidentifier() or top == "__main__":
        return False
    places = _places(top)
    return bool(places) and all(map(is_installed, places))


def _places(top: str) -> list[Path]:
    with suppress(ValueError):
        if spec := importlib.util.find_spec(top):
            return [Path(place).resolve() for place in spec.submodule_search_locations or filter(None, [spec.origin])]
    return []


def _package_digest(top: str) -> str:
    """Its Python files, as a reinstall need not change the version, and the versions of it and of all it requires."""
    files = [file for place in _places(top) for file in (sorted(place.rglob("*.py")) if place.is_dir() else [place])]
    names, versions = [top, *_distributions().get(top, [])], set()
    for name in names:  # which grows
        with suppress(importlib.metadata.PackageNotFoundError):
            found = importlib.metadata.distribution(name)
            versions.add(f"{found.name} {found.version}")
            required = {re.split(r"[^\w.-]", each)[0].lower() for each in found.requires or () if "extra" not in each}
            names += required - _EVERYONES - set(names)
    return _hash(*sorted(versions), *(file.read_bytes() for file in files))


_distributions = functools.cache(importlib.metadata.packages_distributions)


def _contents(value: Any, seen: set[int]) -> Iterator[str | bytes]:
    """A notebook's or script's function or class, with all of that program's code and values that it names."""
    inner: Any = ()
    is_theirs = getattr(value, "__module__", None) == "__main__" and id(value) not in seen
    seen.add(id(value) if is_theirs else 0)
    if isinstance(value, str | bytes | int | float | Path | None):
        yield repr(value)
    elif isinstance(value, torch.Tensor | np.ndarray | np.generic):
        yield str(value.tolist()) if value.dtype == object else _bytes(value)
    elif isinstance(value, list | tuple | dict):
        inner = value.items() if isinstance(value, dict) else value
    elif isinstance(value, CodeType):
        inner = value.co_code, value.co_names, value.co_consts
    elif isinstance(value, staticmethod | classmethod | property | functools.partial):
        inner = [getattr(value, name, None) for name in ("__func__", "fget", "func", "args", "keywords")]
    elif is_theirs and isinstance(value, FunctionType):
        named = [value.__globals__.get(name) for name in _names(value.__code__)]
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        inner = value.__code__, value.__defaults__, value.__kwdefaults__, cells, named
    elif is_theirs or isinstance(value, argparse.Namespace):
        own = {key: item for key, item in getattr(value, "__dict__", {}).items() if key != "__firstlineno__"}
        inner = value.__bases__ if isinstance(value, type) else type(value), own
    else:
        yield (name := str(getattr(value, "__name__", type(value).__name__)))
        yield from _module_contents(str(getattr(value, "__module__", name if inspect.ismodule(value) else "")))
    for item in inner:
        yield from _contents(item, seen)


def _module_contents(name: str) -> list[str]:
    if (top := name.partition(".")[0]) in (*_EVERYONES, "__main__") or top not in sys.modules:
        return []
    if _is_package(top):
        return [_package_digest(top)]
    return [code_of(other) for file in module_files(name)[-1:] for other in reached_files(file)]


def _bytes(array: Any) -> bytes:
    return (array.detach().cpu().double().numpy() if isinstance(array, torch.Tensor) else array).tobytes()


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]


def _hash(*parts: str | bytes) -> str:
    return hashlib.sha256(b"\0".join(map(os.fsencode, parts))).hexdigest()[:16]
