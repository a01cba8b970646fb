"""Transparent, deep and turned images give the pixels that a viewer shows."""

import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from maskconv.data import Preprocessing, load_dataset
from maskconv.utils.errors import UserError

STROKE = np.eye(8, dtype=bool)
RANDOM = np.random.RandomState(0)


def pixels(file, **fields):
    return Preprocessing(8, (0, 0, 0), (1, 1, 1), **fields).pixels(file).permute(1, 2, 0).numpy()


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return io.BytesIO(file.getvalue())


def drawing(ink):
    return Image.fromarray(np.dstack([np.full((8, 8, 3), ink), 255 * STROKE]).astype(np.uint8))


def deep_png(values):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = struct.pack(">IIBBBBB", 8, 8, 16, {1: 0, 2: 4, 3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in values))
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def deep_tiff(values, order="<", deflate=False):
    data = values.astype(f"{order}u2").tobytes()
    data = zlib.compress(data) if deflate else data
    tags = {256: 8, 257: 8, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8, 277: 3, 278: 8, 279: len(data)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    start = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(data))
    return start + data + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


DEEP = {
    "grey": lambda values: deep_png(values[..., :1]),
    "grey and alpha": lambda values: deep_png(np.dstack([values[..., 0], np.full((8, 8), 65535)])),
    "colour": deep_png,
    "colour and alpha": lambda values: deep_png(np.dstack([values, np.full((8, 8), 65535)])),
    "tiff": deep_tiff,
    "big-endian tiff": lambda values: deep_tiff(values, ">"),
    "compressed tiff": lambda values: deep_tiff(values, ">", deflate=True),
    "ppm": lambda values: b"P6 8 8 65535\n" + values.astype(">u2").tobytes(),
}


@pytest.mark.parametrize("ink", [0, 255])
@pytest.mark.parametrize(("mode", "kind"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "GIF"), ("RGBA", "TIFF")])
def test_black_and_white_ink_keep_their_strokes(ink, mode, kind):
    file = saved(drawing(ink).convert(mode), kind)
    assert np.array_equal(pixels(file)[..., 1], np.where(STROKE, ink, 128))


def test_the_ground_can_be_chosen_and_one_that_hides_the_ink_is_refused():
    assert np.array_equal(pixels(saved(drawing(128)), background="white")[..., 0], np.where(STROKE, 128, 255))
    assert (pixels(saved(drawing(128)), background=None) == 128).all()
    with pytest.raises(UserError, match=r"transparent, and blank on data\.background=gray"):
        pixels(saved(drawing(128)))


@pytest.mark.parametrize("orientation", range(10))
def test_orientations_are_pillows(orientation):
    exif = Image.Exif()
    exif[274] = orientation
    file = saved(Image.fromarray(RANDOM.randint(256, size=(8, 8, 3), dtype=np.uint8)), exif=exif)
    assert np.array_equal(pixels(file), ImageOps.exif_transpose(Image.open(file)))


def test_a_malformed_exif_tag_spoils_nothing():
    grey = np.kron([[0, 80], [160, 240]], np.ones((4, 4))).astype(np.uint8)
    tags = struct.pack("<HHI4s", 274, 3, 1, b"\6") + struct.pack("<HHI4s", 282, 2, 3, b"72")
    for exif, turns in ((b"II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4), -1), (b"no tags at all", 0)):
        assert np.array_equal(pixels(saved(Image.fromarray(grey), exif=exif))[..., 0], np.rot90(grey, turns))


@pytest.mark.parametrize("form", DEEP)
@pytest.mark.parametrize(("black", "white"), [(0, 255), (7440, 7640), (0, 4095)])
def test_a_narrow_range_is_refused_until_it_is_declared_and_then_keeps_every_level(form, black, white):
    values = RANDOM.randint(black, white + 1, (8, 8, 3))
    values = values[..., [0, 0, 0]] if "grey" in form else values
    with pytest.raises(UserError, match=rf"16-bit.*--pixel-range \[{values.min()},{values.max()}\]"):
        pixels(io.BytesIO(DEEP[form](values)))
    found = pixels(io.BytesIO(DEEP[form](values)), pixel_range=[black, white])
    np.testing.assert_allclose(found, (values - black) / (white - black) * 255, atol=1e-4)


def test_a_deep_image_written_as_text_is_not_taken_for_bytes():
    values = RANDOM.randint(256, size=(8, 8, 3))
    text = " ".join(map(str, 257 * values.ravel()))
    assert np.array_equal(pixels(io.BytesIO(f"P3 8 8 65535\n{text}\n".encode())), values)


@pytest.mark.parametrize(("dtype", "black", "white"), [(np.int32, -1000, 400), (np.float32, 0, 0.5)])
def test_a_declared_range_admits_signed_and_floating_point_files(dtype, black, white):
    values = np.linspace(black, 2 * white - black, 64).reshape(8, 8).astype(dtype)
    found = pixels(saved(Image.fromarray(values), "TIFF"), pixel_range=[black, white])
    np.testing.assert_allclose(found[..., 2], ((values - black) / (white - black)).clip(0, 1) * 255, atol=1e-4)


@pytest.mark.parametrize("stream", [False, True])
def test_training_asks_for_the_range_despite_a_hot_pixel_and_stores_it(tmp_path, stream):
    values = RANDOM.randint(7400, 7600, (10, 8, 8, 3))
    values[:, 0, 0] = 65535
    for number, image in enumerate(values):
        (tmp_path / "heat" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        (tmp_path / "heat" / "ab"[number % 2] / f"{number}.png").write_bytes(deep_png(image))

    def load(**options):
        return load_dataset("folder", str(tmp_path / "heat"), image_size=8, stream=stream, **options)

    with pytest.raises(UserError, match=r"16-bit.*data\.pixel_range=\[7400,65535\]"):
        load()
    declared, full = load(pixel_range=[7400, 7600]), load(pixel_range="full")
    assert (declared.mean[0], full.mean[0]) == pytest.approx((0.5, 0.13), abs=0.03)
    first = tmp_path / "heat/a/0.png"
    assert torch.equal(full.preprocessing().pixels(first), torch.tensor(values[0] >> 8).permute(2, 0, 1))
    assert len(declared.preprocessing().pixels(first).unique()) == len(np.unique(values[0]))


def test_a_model_that_saw_the_whole_range_takes_a_dark_frame(class_folders):
    root = class_folders({"a": 2, "b": 2})
    (root / "train/a/0.png").write_bytes(deep_png(RANDOM.randint(65536, size=(8, 8, 3))))
    for _ in range(2):  # also from the cache
        prepare = load_dataset("folder", str(root), image_size=8).preprocessing()
        assert (prepare.pixels(io.BytesIO(deep_png(np.full((8, 8, 3), 200)))) == 0).all()


@pytest.mark.parametrize("options", [{"pixel_range": [5, 5]}, {"pixel_range": 4095}, {"background": "nocolour"}])
def test_a_bad_setting_is_named(options):
    with pytest.raises(UserError, match=f"data.{next(iter(options))}=.* is not valid"):
        load_dataset("synthetic", **options)
