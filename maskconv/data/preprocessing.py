"""How an image file becomes the model's input at test time."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from maskconv.data.decoding.images import Decoder, File, Range, check_depths, depth, scaled, square
from maskconv.data.decoding.steps import Step, run_steps
from maskconv.utils.errors import UserError

Channels = tuple[float, float, float]


@dataclass(frozen=True)
class Preprocessing:
    """The steps, in order. `Preprocessing(**asdict(preprocessing))` gives it back, also by way of JSON.

    1. Turn the image upright by its EXIF tag and make it RGB, with `background` and `pixel_range` as the `data` keys
       of those names say. Then run `steps`, the resizing and cropping of the user's own Dataset.
    2. Crop the central square and resize it to `image_size`: Pillow's `ImageOps.fit`, bicubic, or for floats bilinear
       and antialiased. If `stored_size` is set, as for CIFAR at another size than 32, fit to that first.
    3. Bring the pixels to 0..1, subtract `mean` and divide by `std`.
    4. If `resize` is set, scale to that side, bilinear and not antialiased.

    `from_files` is false when it is not known how the user's own Dataset makes its images, and files are then refused.
    `from_pixels` is false when its values are not known to be pixels either. Steps 3 and 4 then apply to those values.
    """

    image_size: int
    mean: Channels
    std: Channels
    resize: int | None = None
    stored_size: int | None = None
    from_files: bool = True
    from_pixels: bool = True
    background: str | None = Decoder.background
    pixel_range: Range = None
    steps: Sequence[Step] = ()

    def __post_init__(self) -> None:
        for name in ("mean", "std", "steps", "pixel_range"):
            if isinstance(value := getattr(self, name), list):
                object.__setattr__(self, name, tuple(value))

    @property
    def input_size(self) -> tuple[int, int, int]:
        side = self.resize or self.image_size
        return 3, side, side

    @property
    def decoded_size(self) -> int:
        """The side to which an image is fitted first."""
        return self.stored_size or self.image_size

    def __call__(self, images: Iterable[File | Image.Image]) -> Tensor:
        """The model's input for these files or Pillow images: float32, N×3×H×W."""
        return self.finish(torch.stack([self.pixels(image) for image in images]))

    def require_files(self) -> None:
        if not self.from_files:
            raise UserError(
                "This model was trained on images that its own Dataset prepared, so it is not known how an image file "
                "becomes its input. Prepare the images as that Dataset does, and call the model from Python."
            )

    def pixels(self, image: File | Image.Image, name: object = None) -> Tensor:
        """Steps 1 and 2: 3×`image_size`×`image_size` with white at 255. Messages call the image `name`."""
        self.require_files()
        decoder = Decoder(self.background, self.pixel_range)
        picture = decoder.convert(image) if isinstance(image, Image.Image) else decoder.read(image, name)
        if found := depth(picture):
            check_depths({str(name or image): found}, "--pixel-range {}")
        pixels = square(run_steps(self.steps, picture), self.decoded_size)
        return scaled(pixels[None].contiguous(), self.image_size)[0]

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
