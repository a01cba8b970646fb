"""What the values of the user's tensors mean: pixels, normalised pixels, or something else."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import v2

from maskconv.data.decoding.images import Picture
from maskconv.data.preprocessing import Channels
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

_AS_THEY_ARE = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
_OVERSHOOT = 0.15  # beyond black and white, as bicubic resizing leaves it


@dataclass(frozen=True)
class Scale:
    """`white` is the value of a white pixel. `statistics` is the mean and std that the values were normalised with."""

    white: float = 1.0
    statistics: tuple[Channels, Channels] | None = None
    is_pixels: bool = True

    def to_levels(self, picture: Picture) -> Picture:
        """Bring white to 255. Normalising with `statistics` then gives the user's values again."""
        if not isinstance(picture, Tensor) or picture.dtype == torch.uint8:
            return picture
        mean, std = torch.tensor(self.statistics or _AS_THEY_ARE).view(2, 3, 1, 1)
        return (picture * std + mean) * (255 / self.white)


def find_scale(target: str, tried: Sequence[Sequence[Picture]], datasets: Sequence[Any]) -> Scale:
    """Judge by some images of the training and of the test set."""
    train, test = (_floats(images) for images in tried)
    found = [normalisation(getattr(dataset, "transform", None)) for dataset in datasets]
    if train is not None and test is not None and found[0] and found[0] == found[1]:
        return Scale(statistics=found[0])
    kinds = [_kind(values) for values in (train, test)]
    if (kinds.count("normalised") == 1 and {"0..1", "8-bit"} & set(kinds)) or set(kinds) == {"0..1", "0..255"}:
        raise UserError(
            f"The training images of {target} are {kinds[0]}, and its test images {kinds[1]}. "
            "Scale and normalise both in the same way, or neither."
        )
    if all(found) and found[0] != found[1]:
        raise UserError(f"{target} normalises its training and test images with other figures. Use the same for both.")
    if set(kinds) <= {"8-bit", "0..1"}:
        return Scale()
    if set(kinds) <= {"8-bit", "0..255"}:
        return Scale(white=255)
    if "normalised" in kinds:
        log.info("The images of %s are already normalised, and reach the model as they are.", target)
        return Scale(statistics=_AS_THEY_ARE, is_pixels=False)
    return Scale(is_pixels=False)


def normalisation(transform: Any) -> tuple[Channels, Channels] | None:
    """The mean and std of the one `Normalize` in a torchvision transform."""
    steps = [step for step in _steps(transform) if isinstance(step, transforms.Normalize | v2.Normalize)]
    if len(steps) != 1:
        return None
    mean, std = (torch.as_tensor(values, dtype=torch.float64).flatten() for values in (steps[0].mean, steps[0].std))
    if mean.max() > 1 or std.max() > 1:  # of values that were not in 0..1
        return None
    return tuple(mean.expand(3).tolist()), tuple(std.expand(3).tolist())


def _steps(transform: Any) -> Iterator[Any]:
    yield transform
    is_sequential = isinstance(transform, torch.nn.Sequential)
    for step in transform if is_sequential else getattr(transform, "transforms", ()):
        yield from _steps(step)


def _floats(images: Sequence[Picture]) -> Tensor | None:
    values = [image.flatten() for image in images if isinstance(image, Tensor) and image.is_floating_point()]
    return torch.cat(values) if values else None


def _kind(values: Tensor | None) -> str:
    if values is None:
        return "8-bit"
    low, high = values.min(), values.max()
    if low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return "0..1"
    if low >= -255 * _OVERSHOOT and 32 <= high <= 255 * (1 + _OVERSHOOT):
        return "0..255"
    return "normalised" if low < 0 and values.abs().max() < 32 else "on another scale"
