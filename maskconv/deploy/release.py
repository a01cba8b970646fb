"""The folder that `optimize` writes. It knows its own files by their hashes, and replaces no others."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskconv.utils.files import atomic_path, write_text
from maskconv.utils.tensor_files import check_version

MODEL, WEIGHTS, PAGE = "model.onnx", "shrunk.pt", "report.html"
RECORD, CANDIDATES = "search.json", "candidates"
_FORMAT, _FORMAT_VERSION = "maskconv-search", 1


class Release:
    """`model` and `search` are hashes: of the weights, and of all else that a candidate depends on.

    The folder of another model is refused. The candidates of another search are deleted, since the inputs that they
    were fitted on could now come to judge them.
    """

    def __init__(self, path: Path, model: str, search: str, other_files: Iterable[str] = ()) -> None:
        if path.exists() and not path.is_dir():
            raise FileExistsError(f"{path} is a file. Give a folder for the release.")
        self.path = path
        fresh = {"format": _FORMAT, "format_version": _FORMAT_VERSION, "model": model, "written": [], "losses": {}}
        self._record: dict[str, Any] = self._read() if (path / RECORD).exists() else fresh
        if self._record["model"] != model:
            raise FileExistsError(f"{path} holds the release of another model. Delete it, or choose another folder.")
        for name in (MODEL, WEIGHTS, PAGE, *other_files, *self.candidates()):
            self._refuse_if_foreign(name)
        if self._record.get("search") != search:
            self.restart()
        self._record["search"] = search

    def candidates(self) -> list[str]:
        return sorted(f"{CANDIDATES}/{file.name}" for file in (self.path / CANDIDATES).glob("cut-*"))

    def restart(self) -> None:
        for name in self.candidates():
            self.remove(name)
        self.losses.clear()

    def remove(self, name: str) -> None:
        self._refuse_if_foreign(name)
        (self.path / name).unlink(missing_ok=True)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield the path to write `name` to. Its hash is stored first, so that no interruption can disown it."""
        with atomic_path(self.path / name) as partial:
            yield partial
            self._refuse_if_foreign(name)
            self._record["written"].append(_signature(name, partial))
            self.losses.pop(name, None)
            self.save()

    def write(self, name: str, contents: bytes) -> None:
        with self.writing(name) as partial:
            partial.write_bytes(contents)

    @property
    def losses(self) -> dict[str, dict[str, Any]]:
        """What was measured, by file. `save` stores it."""
        return self._record["losses"]

    def save(self) -> None:
        write_text(self.path / RECORD, json.dumps(self._record, indent=2) + "\n")

    def _read(self) -> dict[str, Any]:
        path = self.path / RECORD
        try:
            record = json.loads(path.read_bytes())
        except ValueError:
            record = None
        if not isinstance(record, dict) or record.get("format") != _FORMAT:
            raise FileExistsError(f"{path} is not as maskconv wrote it. Move it, or choose another folder.")
        check_version(record, _FORMAT_VERSION, path)
        return record

    def _refuse_if_foreign(self, name: str) -> None:
        path = self.path / name
        if path.exists() and not (path.is_file() and _signature(name, path) in self._record["written"]):
            raise FileExistsError(f"{path} is not as this search wrote it. Move it, or choose another folder.")


def _signature(name: str, path: Path) -> str:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()} {name}"
