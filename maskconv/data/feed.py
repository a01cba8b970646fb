"""Decoding and transforming batches ahead of their use, in a DataLoader's worker processes.

Each image is seeded by its place, so a batch does not depend on the number of workers or on where reading began.
"""

import multiprocessing
import os
import signal
import threading
from collections.abc import Generator, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from maskconv.data.dataset import Stream
from maskconv.data.images import square
from maskconv.data.seeds import derive_seed, seed_all
from maskconv.data.transforms import Transforms
from maskconv.utils.calling import kept_random_state
from maskconv.utils.errors import UserError

_IMAGE = 1  # a fourth part of the seed, which sets an image's draws apart from mixing's


class Job(NamedTuple):
    """One batch: its images' numbers in the split, and the seed and epoch of their augmentation."""

    images: list[int]
    seed: int = 0
    epoch: int = 0


class Reader(torch.utils.data.Dataset[Tensor | UserError]):
    def __init__(self, split: Stream, transforms: Transforms | None = None) -> None:
        self._source, self._rows, self._side = split.source, split.rows.numpy(), split.images.shape[-1]
        self._transforms = transforms

    def read(self, job: Job) -> Tensor:
        """N×H×W×3, with white at 255."""
        images = []
        with kept_random_state():
            for index in job.images:
                seed_all(derive_seed(job.seed, job.epoch, index, _IMAGE))
                picture = self._source.read(int(self._rows[index]))
                pixels = self._transforms(picture) if self._transforms else square(picture, self._side)
                images.append(pixels.permute(1, 2, 0))
        return torch.stack(images)

    def __getitem__(self, job: Job) -> Tensor | UserError:
        try:
            return self.read(job)
        except UserError as error:  # raised in a worker, its message would be buried in the worker's traceback
            return error


def feed(reader: Reader, jobs: Iterable[Job], workers: int) -> Generator[Tensor, None, None]:
    """Each job's images. Closing the generator ends the workers."""
    if not workers:
        yield from map(reader.read, jobs)
        return
    # Without a generator of its own, a DataLoader takes a number from the global one.
    options: dict[str, Any] = {"worker_init_fn": _leave_signals_to_the_parent, "generator": torch.Generator()}
    for images in DataLoader(reader, batch_size=None, sampler=jobs, num_workers=workers, **options):
        if isinstance(images, UserError):
            raise images
        yield images


def default_workers(device: torch.device) -> int:
    """This process's share of the cores. Where they also train, decoding needs only a few."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(16, cores // 8 if device.type == "cpu" else cores - 1))


def _leave_signals_to_the_parent(_: int) -> None:
    """Ctrl-C and a cluster's SIGTERM reach the workers too, but the run needs them until it has saved its state."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if not hasattr(signal, "sigwaitinfo") or (parent := multiprocessing.parent_process()) is None:
        return

    def obey_the_parent() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=obey_the_parent, daemon=True).start()
