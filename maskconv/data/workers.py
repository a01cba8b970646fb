"""Starting a DataLoader's workers so that they share neither the run's signals nor its positions in open files."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from maskconv.utils.errors import UserError, first_line


class _OpenFile(NamedTuple):
    descriptor: int
    access: int
    position: int
    inode: int  # tells it from a later file with the same descriptor


def start_workers(items: Dataset[Any], keys: Iterable[Any], workers: int, pin_memory: bool) -> Iterator[Any]:
    """`items[key]` for each key in order, as it is. The workers end when the iterator is dropped."""
    # A fork server dies of a SIGTERM to the job, and its workers then count as dead.
    method = "fork" if multiprocessing.get_start_method() == "fork" else "spawn"
    loader = DataLoader(
        items,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=partial(_set_up, _readable_files() if method == "fork" else []),
        multiprocessing_context=method,
        generator=torch.Generator(),  # or it takes a number from the global one
    )
    others = set(multiprocessing.active_children())
    try:
        with _signals_blocked(method):
            results = iter(loader)
    except (OSError, RuntimeError) as error:
        raise UserError(
            f"The processes that read the images cannot start: {first_line(error)}\n"
            "In a container, raise --shm-size. A training also runs without them, with data.workers=0."
        ) from error
    for worker in set(multiprocessing.active_children()) - others:
        worker.terminate = worker.kill  # type: ignore[method-assign]  # a stuck one must end, though deaf to SIGTERM
    return results


@contextmanager
def _signals_blocked(method: str) -> Iterator[None]:
    """Ctrl-C and a cluster's SIGTERM reach the workers too, but the run needs them until it has saved its state.

    A process inherits the block, so it holds from its first instruction.
    """
    if sys.platform == "win32":
        yield
        return
    if method == "spawn":
        resource_tracker.ensure_running()  # starting it would lift the block
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _readable_files() -> list[_OpenFile]:
    """Those that this process has open, beside its standard streams. Linux lists them, and only Linux forks."""
    import fcntl

    files = []
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # closed meanwhile, as the listing's own descriptor is
            access = fcntl.fcntl(descriptor := int(link.name), fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if descriptor > 2 and link.is_file() and not access & os.O_WRONLY:
                files.append(_OpenFile(descriptor, access, os.lseek(descriptor, 0, os.SEEK_CUR), link.stat().st_ino))
    return files


def _set_up(files: list[_OpenFile], worker: int) -> None:
    if sys.platform == "win32":  # which has no block
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, signal.SIG_IGN)
    # Forked processes share each open file's position, so one's seek would give another the wrong image.
    for file in files:
        if (link := Path(f"/proc/self/fd/{file.descriptor}")).exists() and link.stat().st_ino == file.inode:
            own = os.open(link, file.access)
            os.lseek(own, file.position, os.SEEK_SET)
            os.dup2(own, file.descriptor, inheritable=False)
            os.close(own)


def _unchanged(item: Any) -> Any:
    return item
