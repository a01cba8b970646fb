"""One image: from a file to upright RGB, and to a square of pixels."""

from typing import IO

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath

# A tensor is 3×H×W with white at 255: uint8, or float32 for values between or beyond those levels.
Picture = Image.Image | Tensor

_DEPTH = "maskconv depth"  # a key of `Image.info`: the bits that a grey image was stored with, and those that it uses


def read_image(file: StrPath | IO[bytes], name: object = None) -> Image.Image:
    try:
        with Image.open(file) as image:
            return to_rgb(image)
    except Exception as error:  # Each of Pillow's decoders has its own errors.
        raise UserError(f"{name or file} is not a readable image ({error}). Replace it or remove it.") from error


def to_rgb(image: Image.Image) -> Image.Image:
    """An upright RGB copy."""
    declares_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # `convert` would clip it to white
        values = np.asarray(image)
        low, high = int(values.min()), int(values.max())
        if low < 0 or high > 65535:
            raise ValueError(f"pixels from {low} to {high} have no fixed range; save it with 8 or 16 unsigned bits")
        # Nothing fills 32 bits. They are what an array of ordinary integers is saved with.
        stored, used = 16 if declares_16_bits else 32, 16 if high > 255 else 8
        image = Image.fromarray((values if (stored, used) == (32, 8) else values >> 8).astype(np.uint8))
        image.info[_DEPTH] = (stored, used) if high else None
    elif image.mode == "F":
        raise ValueError("floating-point pixels have no fixed range; save it with 8 or 16 bits")
    elif image.mode == "P":  # Straight to RGB, a palette with transparency warns.
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def depth(picture: Picture) -> tuple[int, int] | None:
    return None if isinstance(picture, Tensor) else picture.info.get(_DEPTH)


def check_depths(examples: dict[tuple[int, int], str]) -> None:
    """Whether a dim image is dark or has 8-bit values shows only beside the others. `examples` has one of each."""
    if (32, 8) in examples and (32, 16) in examples:
        raise UserError(
            f"{examples[32, 8]} has 32-bit pixels up to 255 and {examples[32, 16]} has larger ones, so it is not "
            "clear which value is white. Save the images with 8 or 16 bits."
        )
    if (16, 8) in examples and (16, 16) not in examples:
        raise UserError(
            f"{examples[16, 8]} has 16-bit pixels, but no such image has a value above 255 of 65535, so they would "
            "all be black. Save them with 8 bits."
        )


def square(picture: Picture, side: int) -> Tensor:
    """The central square, as 3×side×side."""
    if isinstance(picture, Image.Image):
        if picture.size != (side, side):
            picture = ImageOps.fit(picture, (side, side), Image.Resampling.BICUBIC)
        return torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    if picture.shape[1:] == (side, side):
        return picture
    if picture.dtype == torch.uint8:
        return square(Image.fromarray(picture.permute(1, 2, 0).numpy()), side)
    short = min(picture.shape[1:])
    top, left = ((length - short) // 2 for length in picture.shape[1:])
    return scaled(picture[None, :, top : top + short, left : left + short], side)[0]


def scaled(images: Tensor, side: int) -> Tensor:
    if images.shape[-1] == side:
        return images
    return F.interpolate(images, side, mode="bilinear", antialias=True).contiguous()
