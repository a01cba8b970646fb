"""How an image file becomes the model's input at test time."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from maskconv.data.decoding.images import read_image, scaled, square, to_rgb
from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath

Channels = tuple[float, float, float]


@dataclass(frozen=True)
class Preprocessing:
    """The steps, in order. `Preprocessing(**asdict(preprocessing))` gives it back, also by way of JSON.

    1. Turn the image upright by its EXIF tag, and make it RGB.
    2. Crop the central square and resize it to `image_size`: Pillow's `ImageOps.fit`, bicubic. If `stored_size` is set,
       as for CIFAR at another size than 32, fit to that and go on to `image_size`, bilinear and antialiased.
    3. Bring the pixels to 0..1, subtract `mean` and divide by `std`.
    4. If `resize` is set, scale to that side, bilinear and not antialiased.

    `from_files` is false when the user's own Dataset gave values whose relation to pixels is unknown. Steps 3 and 4
    then apply to those values, and files are refused.
    """

    image_size: int
    mean: Channels
    std: Channels
    resize: int | None = None
    stored_size: int | None = None
    from_files: bool = True

    def __post_init__(self) -> None:
        for name in ("mean", "std"):
            object.__setattr__(self, name, tuple(getattr(self, name)))

    @property
    def input_size(self) -> tuple[int, int, int]:
        side = self.resize or self.image_size
        return 3, side, side

    @property
    def decoded_size(self) -> int:
        """The side to which an image is fitted first."""
        return self.stored_size or self.image_size

    def __call__(self, images: Iterable[StrPath | Image.Image]) -> Tensor:
        """The model's input for these files or Pillow images: float32, N×3×H×W."""
        return self.finish(torch.stack([self.pixels(image) for image in images]))

    def require_files(self) -> None:
        if not self.from_files:
            raise UserError(
                "This model was trained on tensors that its own Dataset prepared, so it is not known how an image file "
                "becomes its input. Prepare the images as that Dataset does, and call the model from Python."
            )

    def pixels(self, image: StrPath | Image.Image) -> Tensor:
        """Steps 1 and 2: uint8, 3×`image_size`×`image_size`."""
        self.require_files()
        upright = to_rgb(image) if isinstance(image, Image.Image) else read_image(image)
        return scaled(square(upright, self.decoded_size)[None].contiguous(), self.image_size)[0]

    def finish(self, squares: Tensor) -> Tensor:
        """The model's input for N×3×H×W central squares of `decoded_size`, or for what `pixels` gave."""
        return self.scale(self.normalise(scaled(squares.contiguous(), self.image_size)))

    def normalise(self, pixels: Tensor) -> Tensor:
        """Step 3, for N×3×H×W with white at 255, on any device."""
        mean, std = _levels(self.mean, self.std, pixels.device)
        return pixels.to(torch.float32, copy=True).sub_(mean).div_(std)

    def scale(self, batch: Tensor) -> Tensor:
        """Step 4."""
        return batch if self.resize is None else F.interpolate(batch, self.resize, mode="bilinear")


@cache  # a copy to the device at every step would wait for it
def _levels(mean: Channels, std: Channels, device: torch.device) -> tuple[Tensor, Tensor]:
    centre, spread = (255 * torch.tensor(values, device=device).view(3, 1, 1) for values in (mean, std))
    return centre, spread.clamp(min=1)
