"""The user's own parts, named as `package.module:name` or `file.py:name`."""

import functools
import importlib
import importlib.machinery
import importlib.util
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from maskconv.utils.errors import UserError


def resolve(target: str) -> Any:
    source, _, name = target.rpartition(":")
    if not source or not all(part.isidentifier() for part in name.split(".")):
        raise UserError(f"{target!r} names nothing. Write it as my_file.py:name or my.module:name.")
    module = _import(source)
    try:
        return functools.reduce(getattr, name.split("."), module)
    except AttributeError as error:
        own = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise UserError(f"{source} has no {name!r}. It defines: {', '.join(own) or 'no function or class'}.") from error


def _import(source: str) -> ModuleType:
    path = Path(source).expanduser()
    is_file = path.suffix.lower() == ".py" or not all(part.isidentifier() for part in source.split("."))
    if is_file and not path.is_file():
        raise UserError(f"{path} is not a file. Give the path of the Python file that defines it.")
    # As under `python FILE` and `python -m`, the user's other modules can be imported, also later in a call.
    sys.path[:0] = [str(path.resolve().parent), str(Path.cwd())] if is_file else [str(Path.cwd())]
    try:
        return _import_file(path.resolve()) if is_file else importlib.import_module(source)
    except SystemExit as error:
        raise UserError(f"{source} exits when imported. Put its script under `if __name__ == '__main__':`.") from error
    except Exception as error:
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path.resolve())]
        line = f" at line {frames[-1].lineno}" if frames else ""
        raise UserError(f"Importing {source} failed{line} with {type(error).__name__}: {error}") from error


def _import_file(path: Path) -> ModuleType:
    packages = [folder for folder in path.parents if (folder / "__init__.py").is_file()]
    depth = next((index for index, folder in enumerate(path.parents) if folder not in packages), 0)
    name = f"_audited_{path.stem.replace('.', '_')}"
    if depth:  # a file in a package may use relative imports
        root = path.parents[depth]
        sys.path.insert(0, str(root))
        name = ".".join((*path.parent.relative_to(root).parts, name))
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module
