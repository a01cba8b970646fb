"""Finding the results under the folders that the user names."""

import os
from collections.abc import Iterable
from pathlib import Path

from maskconv.comparison.chance import with_chance
from maskconv.runs.results import RESULT_FILE, RunResult, load_result
from maskconv.utils.errors import UserError

_SIGNS_OF_A_RUN = ("config.yaml", ".lock")


def find_results(paths: Iterable[Path]) -> tuple[list[RunResult], list[Path]]:
    """The results in `paths`, which are result files or folders of any depth, and the folders of unfinished runs."""
    files: dict[Path, Path] = {}
    unfinished: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give a folder of runs, such as the `output` of train.py.")
        found, pending = ([path], []) if path.is_file() else _search(path, set())
        if not found and not pending:
            raise UserError(f"{path} holds no {RESULT_FILE}. Give a folder of runs, such as the `output` of train.py.")
        files |= {file.resolve(): file for file in found}
        unfinished |= {folder.resolve(): folder for folder in pending}
    if not files:
        first = next(iter(unfinished.values()))
        raise UserError(f"No run has finished yet, such as {first}. Repeat its command to resume it.")
    return [with_chance(load_result(file), file.parent) for file in files.values()], list(unfinished.values())


def _search(folder: Path, visited: set[Path]) -> tuple[list[Path], list[Path]]:
    """Follows links, as runs are often gathered by linking them, and passes over hidden folders."""
    if folder.resolve() in visited:
        return [], []
    visited.add(folder.resolve())
    entries = sorted(folder.iterdir())
    found = [entry for entry in entries if entry.name.lower() == RESULT_FILE and entry.is_file()]
    pending = [folder] if not found and all((folder / name).exists() for name in _SIGNS_OF_A_RUN) else []
    for entry in entries:
        if entry.is_dir() and not entry.name.startswith(".") and os.access(entry, os.R_OK | os.X_OK):
            more_found, more_pending = _search(entry, visited)
            found += more_found
            pending += more_pending
    return found, pending
