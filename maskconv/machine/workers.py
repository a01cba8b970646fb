"""Starting a DataLoader's workers so that they share neither the run's signals nor its open files and connections."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import resource_tracker
from multiprocessing.connection import Connection, wait
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from maskconv.utils.errors import first_line

log = logging.getLogger(__name__)

_users_sockets: set[str] = set()


class _OpenFile(NamedTuple):
    descriptor: int
    access: int
    position: int
    inode: int  # tells it from a later file with the same descriptor


def default_workers(device: torch.device) -> int:
    """This process's share of the cores. Where they also train, decoding needs only a few."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(16, cores // 8 if device.type == "cpu" else cores - 1))


@contextmanager
def unshared_connections() -> Iterator[None]:
    """While a connection that the block opens is alive, workers are not forked, and so make their own."""
    before = _sockets()
    yield
    _users_sockets.update(_sockets() - before)


def _sockets() -> set[str]:
    targets = set()
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):  # closed meanwhile
            targets.add(str(link.readlink()))
    return {target for target in targets if target.startswith("socket:")}


def start_workers(items: Dataset[Any], keys: Iterable[Any], workers: int, pin_memory: bool) -> Iterator[Any]:
    """`items[key]` for each key in order, as it is. The workers end when the iterator is dropped."""
    # A fork server dies of a SIGTERM to the job, and its workers then count as dead.
    method = "fork" if multiprocessing.get_start_method() == "fork" and not _users_sockets & _sockets() else "spawn"
    dismissal = multiprocessing.Pipe(duplex=False)
    loader = DataLoader(
        items,
        batch_size=None,
        sampler=keys,
        num_workers=workers,
        collate_fn=_unchanged,
        pin_memory=pin_memory,
        worker_init_fn=partial(_set_up, _readable_files() if method == "fork" else [], dismissal[0]),
        multiprocessing_context=method,
        generator=torch.Generator(),  # or it takes a number from the global one
    )
    try:
        with _signals_blocked(method):
            results = iter(loader)
    except (OSError, RuntimeError) as error:  # as without any shared memory, which their locks need too
        _dismiss(*dismissal)
        log.warning("Reading the images without workers, which cannot start: %s", first_line(error))
        return (items[key] for key in keys)
    # At exit, multiprocessing would send SIGTERM to workers that a traceback keeps alive, and wait for ever.
    Finalize(results, _dismiss, dismissal, exitpriority=0)
    return results


def _dismiss(reader: Connection, writer: Connection) -> None:
    with reader, writer:
        writer.send(None)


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


def _set_up(files: list[_OpenFile], dismissal: Connection, worker: int) -> None:
    if sys.platform == "win32":  # which has no block
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_the_run, args=(dismissal,), daemon=True).start()
    # Forked processes share each open file's position, so one's seek would give another the wrong image.
    for file in files:
        link = Path(f"/proc/self/fd/{file.descriptor}")
        with suppress(OSError):  # closed meanwhile, or handed to the job by someone with more rights
            if link.stat().st_ino == file.inode:
                own = os.open(link, file.access)
                os.lseek(own, file.position, os.SEEK_SET)
                os.dup2(own, file.descriptor, inheritable=False)
                os.close(own)


def _end_with_the_run(dismissal: Connection) -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([dismissal, parent.sentinel])
    os._exit(0)


def _unchanged(item: Any) -> Any:
    return item
