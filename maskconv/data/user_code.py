"""What the user's Datasets and transforms have in common: their errors, and the forms of their images."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from maskconv.data.decoding.images import Decoder, Picture
from maskconv.utils.errors import UserError


@contextmanager
def running(what: str) -> Iterator[None]:
    """Put an error's traceback into the message, which then survives a worker process and any handler on the way."""
    try:
        yield
    except Exception as error:
        frames = error.__traceback__
        for _ in range(2):  # this function's, and its caller's
            frames = frames and frames.tb_next
        trace = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
        raise UserError(f"{what} failed.\n{trace}") from error


def as_picture(image: object, what: str, decoder: Decoder) -> Picture:
    """What `decoder` makes of a Pillow image, or else a 3×H×W tensor of the same values, as uint8 or float32."""
    if isinstance(image, Image.Image):
        try:
            picture = decoder.convert(image)
        except (OSError, ValueError) as error:
            raise UserError(f"{what} gives an image that cannot be read: {error}.") from error
        if isinstance(picture, Tensor) and isinstance(decoder.pixel_range, tuple):  # back to the values that it had
            return picture * ((decoder.pixel_range[1] - decoder.pixel_range[0]) / 255) + decoder.pixel_range[0]
        return picture
    channels_last = isinstance(image, np.ndarray)
    if isinstance(image, np.ndarray) and image.dtype.kind in "buif":
        image = torch.from_numpy(image.astype(np.uint8 if image.dtype == np.uint8 else np.float32, order="C"))
    if not isinstance(image, Tensor):
        raise UserError(f"{what} gives a {type(image).__name__} as its image. Give a PIL image, a tensor or an array.")
    pixels = image.detach().cpu().as_subclass(Tensor)
    pixels = pixels[None] if pixels.ndim == 2 else pixels
    if pixels.ndim == 3 and pixels.shape[2] in (1, 3) and (channels_last or pixels.shape[0] not in (1, 3)):
        pixels = pixels.permute(2, 0, 1)
    if pixels.ndim != 3 or len(pixels) not in (1, 3) or min(pixels.shape[1:]) < 2:
        raise UserError(
            f"{what} gives an image of shape {tuple(image.shape)}. Give one image with 1 or 3 channels, as C×H×W, "
            "H×W×C or H×W."
        )
    if pixels.dtype != torch.uint8 and not (pixels := pixels.float()).isfinite().all():
        raise UserError(f"{what} gives an image with NaN or infinite values. Look for a division by zero.")
    return pixels.expand(3, -1, -1)
