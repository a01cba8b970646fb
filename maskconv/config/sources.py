"""The source files behind a user's part: which they are, their hash, and whether an error came from them."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

# Their versions are no part of a run's identity, also where one is a checkout.
LIBRARIES = ("maskconv", "torch", "torchvision", "timm")

# Each file's code as this process first read it, so that a hash describes what runs, whatever is edited meanwhile.
_read: dict[Path, str] = {}
_reached: dict[Path, list[Path]] = {}
# For each of the user's files, the other files that its code has opened, each with the digest that it had then.
opened: dict[Path, dict[Path, str]] = {}


def hash_source(path: Path) -> str:
    """A hash of the code in `path` and in the user's files that it imports, without comments, layout or places."""
    return hashlib.sha256("\0".join(_read[file] for file in reached_files(path)).encode()).hexdigest()[:16]


def code_of(file: Path) -> str:
    return _read[file] if file in _read else _code(file)


def file_digest(file: Path, code: str | None = None) -> str:
    """Empty for a file that cannot be read. Python's comments and layout do not count."""
    try:
        if not file.is_file():
            return ""
        if file.suffix == ".py":
            return hashlib.sha256((code or _code(file)).encode()).hexdigest()[:16]
        digest = hashlib.sha256()
        with file.open("rb") as contents:
            while part := contents.read(2**20):  # it may be a whole data set
                digest.update(part)
        return digest.hexdigest()[:16]
    except OSError:
        return ""


def reached_files(path: Path) -> list[Path]:
    if path not in _reached:
        files = _reached[path] = [path]
        for file in files:  # which grows
            code = _read.setdefault(file, _code(file))
            files.extend(other for other in dict.fromkeys(_imports(file, code)) if other not in files)
    return _reached[path]


def forget_edited() -> None:
    """Have the user's files imported anew if one of them has changed, as it may between the jobs of a process."""
    is_same = all(file_digest(file) == digest for files in opened.values() for file, digest in files.items())
    if is_same and all(_code(file) == code for file, code in _read.items()):
        return
    known = set(_read).union(*opened.values())  # a module that is imported by a computed name shows only as opened
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if name != "__main__" and isinstance(file, str) and Path(file).resolve() in known:
            del sys.modules[name]
            Path(importlib.util.cache_from_source(file)).unlink(missing_ok=True)  # it knows times only to the second
    _read.clear()
    _reached.clear()
    opened.clear()


def own_traceback(error: BaseException | None) -> str | None:
    """The traceback from where it enters the user's files, if `error` or one of its causes was raised in them."""
    if error is None:
        return None
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = dropwhile(lambda entry: Path(entry.filename).resolve() not in _read, report.stack)
    return "".join(report.format()) if report.stack else own_traceback(error.__cause__)


def module_files(name: str) -> list[Path]:
    """The source files that importing `name` runs, its packages' first. Nothing is imported to find them."""
    top, *rest = name.split(".")
    if top in LIBRARIES:
        return []
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # the script that is running
        file = getattr(sys.modules.get(top), "__file__", None)
        return [Path(file).resolve()] if file else []
    if spec is not None and spec.submodule_search_locations:
        return [file for folder in spec.submodule_search_locations for file in _files_under(Path(folder), rest)]
    return [Path(spec.origin).resolve()] if spec and spec.origin and spec.origin.endswith(".py") else []


def _files_under(package: Path, parts: list[str]) -> list[Path]:
    places = [package.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
    files = [file for place in places for file in (place / "__init__.py", place.with_name(f"{place.name}.py"))]
    return [file.resolve() for file in (package / "__init__.py", *files) if file.is_file()]


def _code(file: Path) -> str:
    try:
        return ast.unparse(ast.parse(file.read_bytes()))
    except (OSError, SyntaxError, ValueError):  # importing it says what is wrong
        return ""


def _imports(file: Path, code: str) -> Iterator[Path]:
    """Also those inside functions. Of an installed package, only its relative imports are followed."""
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            parent = f"{node.module}." if isinstance(node, ast.ImportFrom) and node.module else ""
            for name in (parent + alias.name for alias in node.names):
                if level := getattr(node, "level", 0):
                    yield from _files_under(file.joinpath(*[".."] * level).resolve(), name.split("."))
                else:
                    yield from (other for other in module_files(name) if not is_installed(other))


def is_installed(file: Path) -> bool:
    standard = Path(sysconfig.get_path("stdlib")).resolve()
    return file.is_relative_to(standard) or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)
