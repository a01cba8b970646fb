"""Batches as a function of the seed and the step alone.

So every arm of an experiment sees the same batches, and a resumed run needs no state from here. Images that are in
memory stay on the device. Streamed ones, and those that are transformed one by one, are fed to it by workers. Shifts,
flips, cutout and mixing are done there, a batch at a time.
"""

import itertools
import logging
from collections.abc import Generator, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from maskconv.config.bounds import require
from maskconv.config.schema import Config
from maskconv.data.batches.feed import Job, Reader, feed
from maskconv.data.batches.mixing import mix
from maskconv.data.batches.transforms import Transforms
from maskconv.data.dataset import Dataset, Split, Stream
from maskconv.data.seeds import derive_seed
from maskconv.data.sources.base import Tensors
from maskconv.machine.hardware import Hardware
from maskconv.machine.workers import default_workers
from maskconv.machine.world import World
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

Batch = tuple[Tensor, Tensor]

_MIXING = 0  # a fourth part of the seed, which sets mixing's draws apart from the order's and from dropout's
_TRIED = 8  # images that are transformed before training, to meet a mistake early


class Batches:
    def __init__(self, dataset: Dataset, config: Config, hardware: Hardware, world: World) -> None:
        if config.batch_size % world.size:
            raise UserError(f"batch_size={config.batch_size} must be a multiple of the {world.size} processes.")
        self._config, self._hardware, self._world = config, hardware, world
        train, augment = dataset.train, config.augment
        count, side = len(train), train.images.shape[-1]
        self.size = min(config.batch_size, count - count % world.size)
        if self.size < 2 * world.size:
            raise UserError("Batch norm needs two images in each process. Raise batch_size or data.train_limit.")
        # The few images left over differ from epoch to epoch, and every step has one shape.
        self.per_epoch = count // self.size
        self.test_images = len(dataset.test)
        self.preprocessing = dataset.preprocessing(config.data.resize)
        for key, pixels in (("augment.crop", augment.crop), ("augment.cutout", augment.cutout)):
            require(pixels < side, key, pixels, f"less than the side of the images ({side})")

        crops = isinstance(train, Stream) and not train.source.framed and augment.crop > 0
        transforms = Transforms(augment, side, crops, dataset.is_pixels)
        self._shift = 0 if crops else augment.crop
        self._mixes = bool(augment.mixup or augment.cutmix)
        self._workers = default_workers(hardware.device) if config.data.workers is None else config.data.workers
        if transforms and not isinstance(train, Stream):
            train = Stream.of(Tensors(train.images), train.labels, side)
        self._reader = Reader(train, transforms) if isinstance(train, Stream) else None
        if self._reader is not None and augment.transform:
            _try_out(self._reader, Job(list(range(min(count, _TRIED)))), augment.transform)
        self._train, self._test = self._place(train), self._place(dataset.test)
        self._validation = None if dataset.validation is None else self._place(dataset.validation)
        self._classes = torch.arange(len(dataset.classes), device=hardware.device)
        self._draws: tuple[tuple[int, int], Tensor] | None = None
        self._feed: Generator[Tensor, None, None] | None = None
        self._next: tuple[int, int] | None = None  # the seed and the step that the feed has reached

    def train(self, seed: int, step: int) -> Batch:
        """This process's share of the augmented batch of `step`. With mixup or CutMix, targets are class shares."""
        epoch, position = divmod(step, self.per_epoch)
        own, other = self._shares(self._draw(seed, epoch), position)
        if self._reader is None:
            pixels, rows, partner_rows = self._train.images, own[0], other[0]
        else:
            pixels = self._fed(self._reader, seed, step)
            rows = torch.arange(own.shape[1], device=pixels.device)
            partner_rows = rows.roll(1) if self._world.size == 1 else rows + len(rows)
        images, targets = self._augment(pixels, rows, own[1:]), self._train.labels[own[0]]
        if self._mixes:
            partners = self._augment(pixels, partner_rows, other[1:])
            share = mix(images, partners, self._config.augment, derive_seed(seed, epoch, position, _MIXING))
            first, second = ((self._train.labels[draws[0], None] == self._classes).float() for draws in (own, other))
            targets = first.lerp_(second, share)
        return self._to_input(images), targets

    def test(self) -> Iterator[Batch]:
        """This process's share of the test set. Together the shares hold each image once."""
        return self._shared(self._test)

    def validation(self) -> Iterator[Batch]:
        """As `test`, for the held-out images. Empty without `data.validation`."""
        return iter(()) if self._validation is None else self._shared(self._validation)

    def sample(self, seed: int, count: int) -> Iterator[Batch]:
        """Up to `count` training images without augmentation, in whole batches that are the same in every process."""
        chosen = torch.randperm(len(self._train), generator=torch.Generator().manual_seed(seed))[:count]
        split = self._train.take(chosen)
        if isinstance(split, Stream):
            split = replace(split, source=split.source.unaugmented())
        return self._plain(split, slice(None), self._config.batch_size)

    def close(self) -> None:
        """End the worker processes, if there are any. The next batch starts them again."""
        if self._feed is not None:
            self._feed.close()
        self._feed = self._next = None

    def _place(self, split: Split) -> Split:
        """On the device, and with pixels last, so that a gathered batch is already channels_last."""
        labels = split.labels.to(self._hardware.device)
        if isinstance(split, Stream):
            return Stream(split.images, labels, split.source, split.rows)
        return Split(split.images.permute(0, 2, 3, 1).contiguous().to(self._hardware.device), labels)

    def _shared(self, split: Split) -> Iterator[Batch]:
        world = self._world
        return self._plain(split, slice(world.rank, None, world.size), self._config.batch_size // world.size)

    def _plain(self, split: Split, share: slice, size: int) -> Iterator[Batch]:
        numbers, labels = range(len(split))[share], split.labels[share]
        parts = [slice(start, start + size) for start in range(0, len(numbers), size)]
        if isinstance(split, Stream):
            jobs = (Job(list(numbers[part])) for part in parts)
            pixels = feed(Reader(split), jobs, min(self._workers, len(parts) // 2), self._hardware.device)
        else:
            pixels = (split.images[share][part] for part in parts)
        for images, part in zip(pixels, parts, strict=True):
            yield self._to_input(self._normalise(images)), labels[part]

    def _shares(self, draws: Tensor, position: int) -> tuple[Tensor, Tensor]:
        """This process's columns of a step, and those of their partners in mixing."""
        batch = draws[..., position * self.size : (position + 1) * self.size]
        # An image's partner is the one before it in the whole batch, whichever process trains on that.
        partners = batch.roll(1, dims=-1) if self._mixes else batch
        return batch[..., self._world.rank :: self._world.size], partners[..., self._world.rank :: self._world.size]

    def _fed(self, reader: Reader, seed: int, step: int) -> Tensor:
        if self._feed is None or self._next != (seed, step):
            self.close()
            self._feed = feed(reader, self._jobs(seed, step), self._workers, self._hardware.device)
        self._next = None  # an error ends the feed
        pixels = next(self._feed)
        self._next = seed, step + 1
        return pixels

    def _jobs(self, seed: int, step: int) -> Iterator[Job]:
        """The images of each step from `step` on. Partners that other processes train on come after this one's own."""
        first, start = divmod(step, self.per_epoch)
        for epoch in itertools.count(first):
            order = torch.randperm(len(self._train), generator=_generator(seed, epoch))
            for position in range(start if epoch == first else 0, self.per_epoch):
                own, partners = self._shares(order, position)
                yield Job(
                    own.tolist() + (partners.tolist() if self._mixes and self._world.size > 1 else []), seed, epoch
                )

    def _draw(self, seed: int, epoch: int) -> Tensor:
        """An epoch's order and augmentation, a column for each image. One copy to the device serves all its steps."""
        if self._draws is None or self._draws[0] != (seed, epoch):
            generator, augment = _generator(seed, epoch), self._config.augment
            count, side = len(self._train), self.preprocessing.image_size
            draws = [
                torch.randperm(count, generator=generator)[None],
                torch.randint(-self._shift, self._shift + 1, (2, count), generator=generator),
                torch.randint(2, (1, count), generator=generator) * augment.flip,
                torch.randint(side, (2, count), generator=generator) - augment.cutout // 2,
            ]
            self._draws = (seed, epoch), torch.cat(draws).to(self._hardware.device)
        return self._draws[1]

    def _augment(self, images: Tensor, chosen: Tensor, draws: Tensor) -> Tensor:
        """The chosen images as `draws` describes them, normalised and with pixels last."""
        shift_y, shift_x, flip, hole_y, hole_x = draws[:, :, None]
        side = images.shape[1]
        pixels = torch.arange(side, device=images.device)

        rows = _reflect(pixels + shift_y, side)
        cols = _reflect(torch.where(flip.bool(), side - 1 - pixels, pixels) + shift_x, side)
        batch = self._normalise(images[chosen[:, None, None], rows[:, :, None], cols[:, None, :]])
        if cutout := self._config.augment.cutout:
            in_rows, in_cols = ((pixels >= start) & (pixels < start + cutout) for start in (hole_y, hole_x))
            batch.masked_fill_(in_rows[:, :, None, None] & in_cols[:, None, :, None], 0)
        return batch

    def _normalise(self, images: Tensor) -> Tensor:
        return self.preprocessing.normalise(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def _to_input(self, batch: Tensor) -> Tensor:
        batch = self.preprocessing.scale(batch.permute(0, 3, 1, 2))
        return batch.contiguous(memory_format=self._hardware.memory_format)


def _generator(seed: int, epoch: int) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(seed, epoch))


def _try_out(reader: Reader, job: Job, transform: str) -> None:
    if not torch.equal(reader.read(job), reader.read(job)):
        log.warning(
            "The same seed gives other images with augment.transform=%s, so the arms will not see the same batches and "
            "a resumed run will differ. Draw from the global generators of torch, NumPy or random.",
            transform,
        )


def _reflect(positions: Tensor, side: int) -> Tensor:
    """Mirror positions beyond either edge back into 0..side-1."""
    return side - 1 - (side - 1 - positions.abs()).abs()
