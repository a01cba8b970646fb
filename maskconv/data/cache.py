"""Decoding once: a cache of data sets that notices changed files and is shared by parallel jobs."""

import glob
import hashlib
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import filelock
import platformdirs

from maskconv.data.dataset import Dataset, Split, fingerprint
from maskconv.utils.files import StrPath, save_tensors
from maskconv.utils.tensor_files import read_own_file

log = logging.getLogger(__name__)

# Part of each file's name, so that two versions of maskconv never read or overwrite each other's cache.
FORMAT_VERSION = 1
_STORED = ("name", "train", "test", "classes", "mean", "std", "fingerprint", "generated")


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


def cached(
    name: str,
    image_size: int,
    source: Path,
    files: Sequence[StrPath],
    decode: Callable[[], Dataset],
    selection: bytes = b"",
) -> Dataset:
    """What `decode` makes of `files`, from the cache unless one has changed, come or gone, or `selection` has."""
    place = hashlib.sha256(os.fsencode(source)).hexdigest()[:12]
    path = cache_folder() / f"{name}-{image_size}px-{place}-v{FORMAT_VERSION}.pt"
    signature = signature_of(files, selection)
    if dataset := _read(path, signature, report=False):
        return dataset
    with sole_writer(path):
        if dataset := _read(path, signature, report=True):
            return dataset
        dataset = decode()
        contents = {key: getattr(dataset, key) for key in _STORED}
        contents |= {"train": vars(dataset.train), "test": vars(dataset.test)}
        try:
            save_tensors(path, {"signature": signature, "dataset": contents})
        except OSError as error:
            log.warning(
                "Cannot write the cache %s (%s), so each run will decode the images again. "
                "Set MASKCONV_CACHE to a writable folder with free space.",
                path,
                error.strerror or error,
            )
    return dataset


def signature_of(files: Sequence[StrPath], selection: bytes = b"") -> str:
    digest = hashlib.sha256(selection)
    for file in files:
        status = os.stat(file)  # noqa: PTH116 (a Path for each of 60,000 files would double the time)
        # `cp -p` and `tar` set the modification time back, but not the change time.
        digest.update(os.fsencode(f"{file}\0{status.st_size}\0{status.st_mtime_ns}\0{status.st_ctime_ns}\0"))
    return digest.hexdigest()


def _read(path: Path, signature: str, report: bool) -> Dataset | None:
    try:
        stored = read_own_file(path)
        contents = stored["dataset"]
        dataset = Dataset(**contents | {"train": Split(**contents["train"]), "test": Split(**contents["test"])})
        if stored["signature"] != signature:
            problem = "is out of date, because the files have changed"
        elif dataset.fingerprint != fingerprint(
            dataset.train, dataset.test, dataset.classes, dataset.mean, dataset.std
        ):
            problem = "is damaged"
        else:
            return dataset
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return None
    except Exception:  # A damaged file can fail anywhere in the reader.
        problem = "is damaged"
    if report:
        log.warning("The cache %s %s. Rebuilding it.", path, problem)
    return None
