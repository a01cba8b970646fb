"""One image: from a file to upright RGB, and to a square of pixels."""

import io
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torch.nn import functional as F

from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath

# A tensor is 3×H×W with white at 255: uint8, or float32 for values between or beyond those levels.
Picture = Image.Image | Tensor
File = StrPath | IO[bytes]
Range = Sequence[float] | str | None

_DEPTH = "maskconv depth"  # a key of `Image.info`
# For each EXIF orientation from 2 to 8.
_TURNS = ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90")
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Depth(NamedTuple):
    """A deep image's values, the one taken for white, and whether 8 bits show too few of them."""

    low: int
    high: int
    white: int
    is_dim: bool


@dataclass(frozen=True)
class Decoder:
    """The fields are the `data` keys of these names. With a declared range, a deep image stays in floats."""

    background: str | None = "gray"
    pixel_range: Range = None

    def read(self, file: File, name: object = None) -> Picture:
        try:
            with Image.open(file) as image:
                return self.convert(image)
        except Exception as error:  # Each of Pillow's decoders has its own errors.
            raise UserError(f"{name or file} is not a readable image ({error}). Replace it or remove it.") from error

    def convert(self, image: Image.Image) -> Picture:
        """An upright RGB copy."""
        stores_16_bits = image.mode.startswith("I;16") or image.format in ("PNG", "PPM")
        values, image, found = _deep_colour(image), _upright(image), None
        if is_grey := image.mode[0] in "IF":  # `convert` would clip it to white
            values = np.asarray(image)[..., None]
        if values is not None and isinstance(self.pixel_range, list | tuple):
            black, white = self.pixel_range
            levels = ((values.astype(np.float64) - black) * (255 / (white - black))).clip(0, 255)
            levels = torch.from_numpy(np.nan_to_num(levels)).float().permute(2, 0, 1).expand(3, -1, -1)
            if image.mode != "RGBA" or self.background is None:
                return levels
            ground = square(Image.new("RGB", (1, 1), self.background), 1).float()
            return ground.lerp(levels, torch.tensor(np.asarray(image)[..., 3]) / 255)
        if values is not None:
            found = _measure(values, stores_16_bits or not is_grey)
            if is_grey:
                image = Image.fromarray((values[..., 0] >> (8 if found.white > 255 else 0)).astype(np.uint8))
        image = self._opaque(image)
        image.info = {_DEPTH: found} if found and found.high and self.pixel_range is None else {}
        return image

    def _opaque(self, image: Image.Image) -> Image.Image:
        if image.mode in ("P", "PA", "LA", "RGBa") or "transparency" in image.info:
            image = image.convert("RGBA")
        if image.mode != "RGBA" or self.background is None or image.getchannel("A").getextrema() == (255, 255):
            return image.convert("RGB")
        shown = Image.alpha_composite(Image.new("RGBA", image.size, self.background), image).convert("RGB")
        if np.ptp(shown.getextrema(), 1).max() < 8 < 64 < np.ptp(image.getextrema(), 1).max():
            raise ValueError(f"it is transparent, and blank on data.background={self.background}; try another colour")
        return shown


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` writes all tags again, and fails on any that is malformed."""
    image.load()
    with suppress(Exception):  # no orientation, or none that can be read
        turn = dict(enumerate(_TURNS, 2))[image.getexif()[ExifTags.Base.Orientation]]
        return image.transpose(Image.Transpose[turn])
    return image


def _deep_colour(image: Any) -> np.ndarray | None:
    """H×W×3 of 16 bits. Pillow keeps only a colour's high byte, so the file is decoded in both byte orders."""
    tiles = getattr(image, "tile", [])  # gone once the image is loaded
    if tiles and tiles[0].codec_name == "ppm" and tiles[0].args == ("RGB", 65535):  # which Pillow would round
        tiles = [tiles[0]._replace(codec_name="raw", args="RGB;16B")]
    stored = [(tile.args,) if isinstance(tile.args, str) else tile.args for tile in tiles]
    if not (stored and stored[0] and re.fullmatch("(RGB[AXa]?|LA|R);16[BLN]", str(stored[0][0]))):
        return None
    # Grey with alpha has no other order, but read as RGBA its second channel is the low byte.
    swapped = [("RGBA" if mode == "LA;16B" else mode[:-1] + _OTHER_ORDER[mode[-1]], *rest) for mode, *rest in stored]
    image.fp.seek(0)
    contents, halves = image.fp.read(), []
    for arguments in (stored, swapped):
        half = Image.open(io.BytesIO(contents))
        half.tile = [tile._replace(args=each) for tile, each in zip(tiles, arguments, strict=True)]
        halves.append(np.asarray(_upright(half), np.uint16)[..., :3])
    return halves[0] << 8 | (halves[1][..., 1:2] if stored[0][0] == "LA;16B" else halves[1])


def _measure(values: np.ndarray, stores_16_bits: bool) -> Depth:
    low, high = values.min(), values.max()
    if values.dtype.kind == "f" or low < 0 or high > 65535:
        kind = "floating-point pixels" if values.dtype.kind == "f" else "pixels"
        raise ValueError(f"{kind} from {low} to {high} have no fixed range; give data.pixel_range=[BLACK,WHITE]")
    if not stores_16_bits and high < 256:  # Nothing fills 32 bits. They are what ordinary integers are saved with.
        return Depth(int(low), int(high), 255, False)
    used = np.bincount(values.ravel()).nonzero()[0]
    levels = len(np.unique(used >> 8))
    return Depth(int(low), int(high), 65535, high < 256 or levels < min(64, len(used) / 2))


def depth(picture: Picture) -> Depth | None:
    """None for an 8-bit image, and where the range is declared."""
    return None if isinstance(picture, Tensor) else picture.info.get(_DEPTH)


def check_depths(depths: Mapping[str, Depth], way_out: str = "data.pixel_range={}") -> None:
    """A few dim images among others are dark frames. Most being dim means that the type's range is not theirs."""
    low, high = min(each.low for each in depths.values()), max(each.high for each in depths.values())
    whites, dim = {each.white: name for name, each in depths.items()}, [name for name in depths if depths[name].is_dim]
    declared, full = way_out.format(f"[{low},{high}]"), way_out.format("full")
    if len(whites) > 1:
        raise UserError(
            f"{whites[255]} has 32-bit pixels up to 255 and {whites[65535]} has larger ones, so it is not clear which "
            f"value is white. Give black and white, as in {declared}."
        )
    if 65535 in whites and (len(dim) > len(depths) / 2 or 0 < high - low < 4096):
        raise UserError(
            f"{[*dim, *depths][0]} is a 16-bit image, and values from {low} to {high} would lose their contrast in "
            f"0..65535. Give black and white, as in {declared}, or accept that loss with {full}."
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
