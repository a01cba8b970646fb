"""Decoding and transforming batches ahead of their use, in a DataLoader's worker processes.

Each image is seeded by its place, so a batch does not depend on the number of workers or on where reading began.
"""

from collections.abc import Generator, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from maskconv.data.batches.transforms import Transforms
from maskconv.data.dataset import Stream
from maskconv.data.decoding.images import square
from maskconv.data.seeds import derive_seed, seed_all
from maskconv.machine.workers import start_workers
from maskconv.utils.calling import kept_random_state
from maskconv.utils.errors import UserError

_IMAGE = 1  # a fourth part of the seed, which sets an image's draws apart from mixing's


class Job(NamedTuple):
    """One batch: its images' numbers in the split, and the seed and epoch of their augmentation."""

    images: list[int]
    seed: int = 0
    epoch: int = 0


class Reader(torch.utils.data.Dataset[Tensor | np.ndarray | UserError]):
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

    def __getitem__(self, job: Job) -> Tensor | np.ndarray | UserError:
        """`read`, in a worker."""
        try:
            images = self.read(job)
        except UserError as error:  # raised in a worker, its message would be buried in the worker's traceback
            return error
        # Left to the worker's queue, a lack of shared memory would drop the batch, and the run would wait for ever.
        try:
            return images.share_memory_()
        except RuntimeError:
            return images.numpy()  # an array goes through the pipe


def feed(reader: Reader, jobs: Iterable[Job], workers: int, device: torch.device) -> Generator[Tensor, None, None]:
    """Each job's images, on `device`. Closing the generator ends the workers."""
    is_gpu = device.type == "cuda"
    pins = is_gpu and can_pin()  # a copy from pinned memory does not make the host wait
    for batch in start_workers(reader, jobs, workers, pins) if workers else map(reader.read, jobs):
        if isinstance(batch, UserError):
            raise batch
        images = torch.as_tensor(batch)
        yield (images.pin_memory() if pins else images).to(device, non_blocking=is_gpu)


def can_pin() -> bool:
    """Some systems limit or lack page-locked memory. A copy from ordinary memory is as right, only slower."""
    try:
        return torch.empty(1).pin_memory().is_pinned()
    except RuntimeError:
        return False
