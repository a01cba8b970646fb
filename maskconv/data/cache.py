"""Doing things once: a cache that notices changed files and is shared by parallel jobs."""

import glob
import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import numpy as np
import platformdirs
from tqdm import tqdm

from maskconv.utils.files import StrPath, atomic_path

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("MASKCONV_CACHE") or platformdirs.user_cache_dir("maskconv")).expanduser()


@contextmanager
def sole_writer(path: Path) -> Iterator[None]:
    """Wait until no other process is making `path`. The system frees the lock of a process that dies."""
    lock = filelock.FileLock(path.with_name(f"{path.name}.lock"))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            log.info("Waiting for another process that is preparing %s.", path)
            lock.acquire()
        for leftover in path.parent.glob(f".{glob.escape(path.stem)}.partial-*"):
            leftover.unlink()
    except (OSError, NotImplementedError) as error:
        # Writes are atomic, so the worst that can happen without the lock is work done twice.
        log.debug("Going on without a lock on %s: %s", path, error)
    try:
        yield
    finally:
        lock.release()


def stamp(file: StrPath) -> bytes:
    """Changes when the file does. `cp -p` and `tar` set the modification time back, but not the change time."""
    status = os.stat(file)  # noqa: PTH116 (a Path for each of 60,000 files would double the time)
    return os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}\0")


def digest(contents: bytes) -> int:
    return int.from_bytes(hashlib.sha256(contents).digest()[:8], "little", signed=True)


def remembered_digests(place: str, stamps: Iterable[bytes], read: Callable[[int], bytes]) -> np.ndarray:
    """The `digest` of what `read` gives for each stamp's index. Stamps that `place` has had need no reading."""
    path, keys = cache_folder() / f"digests-{abs(digest(os.fsencode(place))):x}.npz", list(map(digest, stamps))
    known: dict[int, int] = {}
    with suppress(Exception):  # none yet, or a damaged one
        known = dict(np.load(path)["pairs"].tolist())
    if new := [index for index, key in enumerate(keys) if key not in known]:
        known |= {keys[index]: digest(read(index)) for index in tqdm(new, "Hashing", leave=False, disable=None)}
        with suppress(OSError), atomic_path(path) as partial:  # without the cache it is only slower
            np.savez(partial, pairs=np.array(list(known.items())))
    return np.array([known[key] for key in keys], np.int64)
