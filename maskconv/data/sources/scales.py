"""What the values of the user's float tensors mean: pixels, normalised pixels, or something else."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms
from torchvision.transforms import v2

from maskconv.data.decoding.images import Picture
from maskconv.data.decoding.steps import flattened
from maskconv.data.preprocessing import Channels
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

_AS_THEY_ARE = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
_OVERSHOOT = 0.15  # beyond black and white, as bicubic resizing leaves it


@dataclass(frozen=True)
class Scale:
    """The values of a black and a white pixel. `statistics` is the mean and std that they were then normalised with."""

    black: float = 0.0
    white: float = 1.0
    statistics: tuple[Channels, Channels] | None = None
    is_pixels: bool = True

    def to_levels(self, picture: Picture) -> Picture:
        """Bring white to 255. Normalising with `statistics` then gives the user's values again."""
        if not isinstance(picture, Tensor) or picture.dtype == torch.uint8:
            return picture
        mean, std = torch.tensor(self.statistics or _AS_THEY_ARE).view(2, 3, 1, 1)
        return (picture * std + mean - self.black) * (255 / (self.white - self.black))


def judge_scale(target: str, extremes: Sequence[tuple[float, float] | None]) -> Scale:
    """By the lowest and highest float in all training and in all test images, where nothing states the scale."""
    kinds = [_kind(*pair) if pair else "8-bit" for pair in extremes]
    if (kinds.count("normalised") == 1 and {"0..1", "8-bit"} & set(kinds)) or set(kinds) == {"0..1", "0..255"}:
        raise UserError(
            f"The training images of {target} are {kinds[0]}, and its test images {kinds[1]}. "
            "Scale and normalise both in the same way, or give their black and white as data.pixel_range."
        )
    if "normalised" in kinds:
        log.info("The images of %s are already normalised, and reach the model as they are.", target)
        return Scale(statistics=_AS_THEY_ARE, is_pixels=False)
    is_pixels = "on another scale" not in kinds
    return Scale(white=255 if is_pixels and "0..255" in kinds else 1, is_pixels=is_pixels)


def normalisation(transform: Any) -> tuple[Channels, Channels] | None:
    """The mean and std of the one `Normalize` in a torchvision transform."""
    steps = [step for step in flattened(transform) if isinstance(step, transforms.Normalize | v2.Normalize)]
    if len(steps) != 1:
        return None
    mean, std = (torch.as_tensor(values, dtype=torch.float64).flatten() for values in (steps[0].mean, steps[0].std))
    if mean.max() > 1 or std.max() > 1:  # of values that were not in 0..1
        return None
    return tuple(mean.expand(3).tolist()), tuple(std.expand(3).tolist())


def _kind(low: float, high: float) -> str:
    if low >= -_OVERSHOOT and high <= 1 + _OVERSHOOT:
        return "0..1"
    if low >= -255 * _OVERSHOOT and 32 <= high <= 255 * (1 + _OVERSHOOT):
        return "0..255"
    return "normalised" if low < 0 and max(-low, high) < 32 else "on another scale"
