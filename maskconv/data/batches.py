"""Batches made on the device from uint8 images, as a function of the seed and the step alone.

So every arm of an experiment sees the same batches, and a resumed run needs no state from here.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from maskconv.config.schema import Config
from maskconv.data import Dataset
from maskconv.data.mixing import mix
from maskconv.data.preprocessing import Preprocessing
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.utils.errors import UserError

Batch = tuple[Tensor, Tensor]

_MIXING = 0  # a fourth part of the seed, which sets mixing's draws apart from the order's and from dropout's


def derive_seed(*parts: int) -> int:
    """A seed for each combination, with no overlap between seed 0's second epoch and seed 1's first."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1, np.uint64)[0])


class Batches:
    def __init__(self, dataset: Dataset, config: Config, hardware: Hardware, world: World) -> None:
        if config.batch_size % world.size:
            raise UserError(f"batch_size={config.batch_size} must be a multiple of the {world.size} processes.")
        self._config, self._hardware, self._world = config, hardware, world
        device = hardware.device
        # Pixels last, so that a gathered batch is already channels_last.
        self._train, self._test, self._validation = (
            (split.images.permute(0, 2, 3, 1).contiguous().to(device), split.labels.to(device))
            for split in (dataset.train, dataset.test, dataset.validation or dataset.test.take(torch.arange(0)))
        )
        side = dataset.train.images.shape[-1]
        self.preprocessing = Preprocessing(
            side, dataset.mean, dataset.std, config.data.resize, dataset.stored_size, dataset.from_files
        )
        self._classes = torch.arange(len(dataset.classes), device=device)
        self._draws: tuple[tuple[int, int], Tensor] | None = None

        count = len(dataset.train.labels)
        self.size = min(config.batch_size, count - count % world.size)
        if self.size < 2 * world.size:
            raise UserError("Batch norm needs two images in each process. Raise batch_size or data.train_limit.")
        # The few images left over differ from epoch to epoch, and every step has one shape.
        self.per_epoch = count // self.size
        self.test_images = len(dataset.test.labels)

    def train(self, seed: int, step: int) -> Batch:
        """This process's share of the augmented batch of `step`. With mixup or CutMix, targets are class shares."""
        epoch, position = divmod(step, self.per_epoch)
        draws = self._draw(seed, epoch)[:, position * self.size : (position + 1) * self.size]
        images, targets = self._augment(draws)
        if self._config.augment.mixup or self._config.augment.cutmix:
            # An image's partner is the one before it in the whole batch, whichever process trains on that.
            partners, partner_labels = self._augment(draws.roll(1, dims=1))
            share = mix(images, partners, self._config.augment, derive_seed(seed, epoch, position, _MIXING))
            own, other = ((labels[:, None] == self._classes).float() for labels in (targets, partner_labels))
            targets = own.lerp_(other, share)
        return self._to_input(images), targets

    def test(self) -> Iterator[Batch]:
        """This process's share of the test set. Together the shares hold each image once."""
        return self._plain(self._test, slice(self._world.rank, None, self._world.size), self._world.size)

    def validation(self) -> Iterator[Batch]:
        """As `test`, for the held-out images. Empty without `data.validation`."""
        return self._plain(self._validation, slice(self._world.rank, None, self._world.size), self._world.size)

    def sample(self, seed: int, count: int) -> Iterator[Batch]:
        """Up to `count` training images without augmentation, in whole batches that are the same in every process."""
        chosen = torch.randperm(len(self._train[1]), generator=torch.Generator().manual_seed(seed))[:count]
        return self._plain(self._train, chosen, 1)

    def close(self) -> None:
        """End the worker processes, if there are any. The next batch starts them again."""

    def _plain(self, split: Batch, chosen: Tensor | slice, processes: int) -> Iterator[Batch]:
        images, labels = (values[chosen] for values in split)
        size = self._config.batch_size // processes
        for start in range(0, len(labels), size):
            yield self._to_input(self._normalise(images[start : start + size])), labels[start : start + size]

    def _draw(self, seed: int, epoch: int) -> Tensor:
        """An epoch's order and augmentation, a column for each image. One copy to the device serves all its steps."""
        if self._draws is None or self._draws[0] != (seed, epoch):
            generator = torch.Generator().manual_seed(derive_seed(seed, epoch))
            augment = self._config.augment
            count, side = self._train[0].shape[:2]
            draws = [
                torch.randperm(count, generator=generator)[None],
                torch.randint(-augment.crop, augment.crop + 1, (2, count), generator=generator),
                torch.randint(2, (1, count), generator=generator) * augment.flip,
                torch.randint(side, (2, count), generator=generator) - augment.cutout // 2,
            ]
            self._draws = (seed, epoch), torch.cat(draws).to(self._hardware.device)
        return self._draws[1]

    def _augment(self, draws: Tensor) -> Batch:
        """This process's share of the images that `draws` describes, normalised and with pixels last."""
        chosen, *columns = draws[:, self._world.rank :: self._world.size]
        shift_y, shift_x, flip, hole_y, hole_x = (column[:, None] for column in columns)
        images, labels = self._train
        side = images.shape[1]
        pixels = torch.arange(side, device=images.device)

        rows = _reflect(pixels + shift_y, side)
        cols = _reflect(torch.where(flip.bool(), side - 1 - pixels, pixels) + shift_x, side)
        batch = self._normalise(images[chosen[:, None, None], rows[:, :, None], cols[:, None, :]])
        if cutout := self._config.augment.cutout:
            in_rows, in_cols = ((pixels >= start) & (pixels < start + cutout) for start in (hole_y, hole_x))
            batch.masked_fill_(in_rows[:, :, None, None] & in_cols[:, None, :, None], 0)
        return batch, labels[chosen]

    def _normalise(self, images: Tensor) -> Tensor:
        return self.preprocessing.normalise(images.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)

    def _to_input(self, batch: Tensor) -> Tensor:
        batch = self.preprocessing.scale(batch.permute(0, 3, 1, 2))
        return batch.contiguous(memory_format=self._hardware.memory_format)


def _reflect(positions: Tensor, side: int) -> Tensor:
    """Mirror positions beyond either edge back into 0..side-1."""
    return side - 1 - (side - 1 - positions.abs()).abs()
