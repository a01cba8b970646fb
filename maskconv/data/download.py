"""Checked downloads that go on where they were cut."""

import hashlib
import logging
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO
from urllib.request import Request, urlopen

from tqdm import tqdm

from maskconv.data.cache import cache_folder, sole_writer
from maskconv.data.cifar import Cifar
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

TIMEOUT_SECONDS = 8.0


class _Unavailable(Exception):
    """The fault lies with the server or the network, so another source may do."""


@dataclass(frozen=True)
class _File:
    url: str
    path: Path
    algorithm: str
    checksum: str

    def matches(self, path: Path) -> bool:
        if not path.is_file():
            return False
        return hashlib.new(self.algorithm, path.read_bytes(), usedforsecurity=False).hexdigest() == self.checksum


def fetch(cifar: Cifar) -> Path:
    """A copy in the cache: the folder of Hugging Face's Parquet files or, failing that, the university's archive."""
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    address = f"{endpoint}/datasets/uoft-cs/{cifar.name}/resolve/{cifar.hub.revision}/{cifar.hub.folder}"
    folder, archive = cache_folder() / f"{cifar.name}-parquet", cache_folder() / cifar.python.archive
    sources = {
        folder: [_File(f"{address}/{name}", folder / name, "sha256", sha) for name, sha in cifar.hub.files.items()],
        archive: [_File(cifar.url, archive, "md5", cifar.md5)],
    }
    for path, files in sources.items():
        if all(file.matches(file.path) for file in files):
            return path
    failures = []
    for path, files in sources.items():
        try:
            for file in files:
                _download(file)
            return path
        except _Unavailable as error:
            failures.append(f"{file.url} ({error})")
            log.info("Could not download %s.", failures[-1])
        except OSError as error:
            raise UserError(
                f"Cannot save {cifar.name} as {path} ({error.strerror or error}). "
                "Set MASKCONV_CACHE to a writable folder with 400 MB free, or data.root to a copy of the data."
            ) from error
    raise UserError(
        f"Found no copy of {cifar.name} and could not download {' or '.join(failures)}. The same command goes on "
        "from what has arrived. Or point at a copy with data.root=PATH or MASKCONV_DATA, or run experiment=demo, "
        "which needs no data."
    )


def _download(file: _File) -> None:
    partial = file.path.with_name(f"{file.path.name}.part")
    with sole_writer(file.path):
        if file.matches(file.path):
            return
        log.info("Downloading %s to %s.", file.url, file.path)
        with partial.open("ab") as saved:
            while True:
                before = saved.tell()
                try:
                    saved.writelines(_rest(file.url, saved))
                    break
                except _Unavailable:
                    if saved.tell() <= before:  # a cut is worth another try only if it got further
                        raise
        if not file.matches(partial):
            partial.unlink()
            raise _Unavailable(f"the file is altered: its {file.algorithm.upper()} is not {file.checksum}")
        partial.replace(file.path)


def _rest(url: str, saved: BinaryIO) -> Iterator[bytes]:
    """What `saved` lacks. As a generator, it tells the network's errors from those of the disk."""
    try:
        with urlopen(Request(url, headers={"Range": f"bytes={saved.tell()}-"}), timeout=TIMEOUT_SECONDS) as response:
            if response.status != HTTPStatus.PARTIAL_CONTENT:
                saved.truncate(saved.seek(0))
            total = response.length and saved.tell() + response.length
            pause = 0.2 if sys.stderr.isatty() else 30
            with tqdm(initial=saved.tell(), total=total, unit="B", unit_scale=True, mininterval=pause) as bar:
                while chunk := response.read1(1 << 16):
                    bar.update(len(chunk))
                    yield chunk
            if response.length:
                raise _Unavailable("the file was cut short")
    except (OSError, HTTPException) as error:
        if getattr(error, "code", None) != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # which means: nothing is left
            raise _Unavailable(error) from error
