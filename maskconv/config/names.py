"""The user's own parts, named as `package.module:name` or `file.py:name`."""

import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType
from typing import Any

from maskconv.config.reads import MAIN, inputs_of, reads_of
from maskconv.config.sources import hash_source, module_files, reached_files
from maskconv.utils.errors import UserError


def is_own(name: str | None) -> bool:
    """Whether `name` points to code, and is no registered name, as `2:4` is."""
    return name is not None and ":" in name and not name.rpartition(":")[2][:1].isdigit()


def resolve(target: str) -> Any:
    """The object that `target` names. Its file is run once, as a module that other processes can import too."""
    source, _, name = target.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{target!r} names nothing. Write it as my_file.py:name or my.module:name.")
    module = _import(source)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"{source} has no {name!r}. It defines: {', '.join(own) or 'no function or class'}.") from error


def resolve_callable(key: str, target: str) -> Callable[..., Any]:
    """`resolve` for the value of a config key, which its messages name."""
    try:
        found = resolve(target)
    except UserError as error:
        raise UserError(f"{key}={target}: {error}") from error
    if not callable(found):
        raise UserError(f"{key}={target} is of type {type(found).__name__}. Name a function or a class.")
    return found


def check_call(setting: str, function: Callable[..., Any], *args: str, **kwargs: Any) -> None:
    """Raise a `UserError` unless `function` takes these arguments. `args` are what to call the positional ones."""
    try:
        signature = inspect.signature(function)
    except ValueError:  # compiled code has none
        return
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        given = ", ".join([*args, *(f"{name}=..." for name in kwargs)])
        taken = [str(each.replace(annotation=each.empty)) for each in signature.parameters.values()]
        raise UserError(f"{setting} is called with ({given}), but takes ({', '.join(taken)}): {error}.") from error


def takes(function: Callable[..., Any], parameter: str) -> bool:
    try:
        return parameter in inspect.signature(function).parameters
    except ValueError:
        return False


def source_hash(target: str) -> str | None:
    """A hash of the code that `target` runs. None for a part of torch, torchvision, timm or maskconv."""
    resolve(target)
    files = _files(target.rpartition(":")[0])
    return hash_source(files[-1]) if files else None


def inputs_of_part(target: str, later: bool = False) -> dict[str, str]:
    """What `target` depends on that `source_hash` does not cover."""
    part, files = resolve(target), _files(target.rpartition(":")[0])
    is_librarys = not files and not target.startswith("__main__:")
    return {} if is_librarys else inputs_of(reached_files(files[-1]) if files else [], part, later)


def reading_for(*names: str | None) -> AbstractContextManager[list[str]]:
    """The files that the block opens are inputs of those of `names` that are the user's parts."""
    sources = [name.rpartition(":")[0] for name in names if name and is_own(name)]
    return reads_of([file for source in sources for file in _files(source)[-1:] or [MAIN] * (source == "__main__")])


def last_edit(target: str) -> float:
    """When a file of those that `source_hash` covers was last written."""
    return max(file.stat().st_mtime for file in reached_files(_files(target.rpartition(":")[0])[-1]))


def _is_file(source: str) -> bool:
    return source.lower().endswith(".py") or not all(part.isidentifier() for part in source.split("."))


def _files(source: str) -> list[Path]:
    return [Path(source).expanduser().resolve()] if _is_file(source) else module_files(source)


def _import(source: str) -> ModuleType:
    path = Path(source).expanduser()
    if _is_file(source) and not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of the Python file that defines it.")
    # As under `python FILE` and `python -m`, the user's other modules can be imported, also later in a call.
    path = path.resolve()
    for folder in (Path.cwd(), path.parent, _import_root(path)) if _is_file(source) else (Path.cwd(),):
        if str(folder) not in sys.path:
            sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    files = _files(source)
    for file in files[-1:]:
        hash_source(file)  # as it is now, when it is run
    try:
        with reads_of(reached_files(files[-1]) if files else []):
            return _import_file(path) if _is_file(source) else importlib.import_module(source)
    except SystemExit as error:
        raise UserError(f"{source} exits when imported. Put its script under `if __name__ == '__main__':`.") from error
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) in files]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise UserError(f"Importing {source} failed{line} with {type(error).__name__}: {error}") from error


def _import_root(path: Path) -> Path:
    """The folder above the file's packages, so that it may use relative imports."""
    return next((folder for folder in path.parents if not (folder / "__init__.py").is_file()), path.parent)


def _import_file(path: Path) -> ModuleType:
    packages = path.parent.relative_to(_import_root(path)).parts
    name = ".".join((*packages, path.stem))
    if module_files(name)[-1:] == [path]:
        return importlib.import_module(name)
    # Another module has its name, or `import` cannot spell it.
    name = ".".join((*packages, f"_file_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"))
    if name not in sys.modules:
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
