import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.datasets import ImageFolder

from maskconv.data import load_dataset
from maskconv.utils.errors import UserError


@pytest.fixture
def root(tmp_path):
    random = np.random.RandomState(0)
    for split in ("train", "test"):
        for name in ("cat", "dog"):
            (tmp_path / "pets" / split / name).mkdir(parents=True)
            for stem in "ab":
                pixels = random.randint(256, size=(8, 8, 3), dtype=np.uint8)
                Image.fromarray(pixels).save(tmp_path / "pets" / split / name / f"{stem}.png")
    return tmp_path / "pets"


def load(root):
    return load_dataset("folder", str(root), image_size=8)


def first_image(root):
    return load(root).train.images[0].permute(1, 2, 0).numpy()


def test_agrees_with_torchvision(root):
    dataset = load(root)
    for name in ("train", "test"):
        split, expected = getattr(dataset, name), ImageFolder(root / name)
        assert np.array_equal(split.images.permute(0, 2, 3, 1), np.stack([image for image, _ in expected]))
        assert (split.labels.tolist(), list(dataset.classes)) == (expected.targets, expected.classes)


def test_a_folder_as_people_keep_it_gives_the_clean_result(root):
    clean = load(root)
    for stray in (
        ".DS_Store",
        "cat/._a.png",
        "cat/Thumbs.db",
        "cat/notes.txt",
        "__MACOSX/x.png",
        ".git/x.png",
        "a.csv",
    ):
        (root / "train" / stray).parent.mkdir(exist_ok=True)
        (root / "train" / stray).write_text("stray")
    (root / "train/cat/b.png").rename(root / "train/cat/B.PNG")
    (root / "train/dog/more").mkdir()
    Image.open(root / "train/dog/b.png").save(root / "train/dog/more/b.bmp")
    (root / "train/dog/b.png").unlink()
    (root / "test/dog").rename(root / "test/Dog")
    (root / "test").rename(root / "Val")
    (root / "test").mkdir()
    (root / "test/unlabelled.png").touch()
    (root / "train").rename(root / "Train")
    assert load(root).fingerprint == clean.fingerprint


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("mode", "suffix"), [("1", "png"), ("L", "jpg"), ("LA", "png"), ("P", "gif"), ("RGBA", "webp"), ("CMYK", "tif")]
)
def test_any_mode_becomes_rgb(root, mode, suffix):
    path = root / f"train/cat/0.{suffix}"
    with Image.open(root / "train/cat/a.png") as image:
        image.convert(mode).save(path)
    with Image.open(path) as image:
        assert np.array_equal(first_image(root), image.convert("RGB"))


def test_sixteen_bit_grey_is_scaled_not_clipped(root):
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(root / "train/cat/a.png")
    assert (first_image(root) == 100).all()


def test_photographs_are_turned_upright_and_cropped_to_the_centre(root):
    upright, exif = np.pad(first_image(root), ((0, 0), (4, 4), (0, 0))), Image.Exif()
    exif[0x0112] = 6  # The orientation tag: turn clockwise to view.
    Image.fromarray(np.rot90(upright)).save(root / "train/cat/a.png", exif=exif)
    assert np.array_equal(first_image(root), upright[:, 4:12])


def test_the_cache_notices_changed_added_and_removed_files(root, cache):
    path, seen = root / "train/cat/0.bmp", [load(root).fingerprint]
    for colour in ("red", "blue"):  # Files of one size and one modification time.
        Image.new("RGB", (8, 8), colour).save(path)
        os.utime(path, (0, 0))
        seen.append(load(root).fingerprint)
    path.unlink()
    assert len(set(seen)) == 3
    assert load(root).fingerprint == seen[0]
    assert len(list(cache.glob("*.pt"))) == 1


def test_decodes_once_and_writes_nothing_to_the_source(root, monkeypatch):
    files, first = sorted(root.rglob("*")), load(root)
    monkeypatch.setattr(Image, "open", None)
    assert torch.equal(load(root).train.images, first.train.images)
    assert sorted(root.rglob("*")) == files


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda root: os.truncate(root / "test/dog/b.png", 100), r"b\.png is not a readable image"),
        (lambda root: (root / "test/dog/c.jpg").touch(), r"c\.jpg is not a readable image"),
        (lambda root: (root / "test/dog/c.png").symlink_to("gone"), r"Cannot read the data .*c\.png"),
        (lambda root: (root / "train/bird").mkdir(), "bird holds no image"),
        (lambda root: (root / "test/dog").rename(root / "test/wolf"), "lacks: wolf"),
        (lambda root: shutil.rmtree(root / "train/dog"), "has 1 class folders"),
        (lambda root: (root / "train").rename(root / "training"), "test/ looks like a split"),
        (lambda root: shutil.rmtree(root / "train"), "holds no train/"),
    ],
)
def test_a_fault_is_named(root, damage, message):
    damage(root)
    with pytest.raises(UserError, match=message):
        load(root)


def test_classes_that_differ_only_in_case_are_refused(root):
    if (root / "train/Cat").exists():
        pytest.skip("the file system ignores letter case")
    shutil.copytree(root / "train/cat", root / "train/Cat")
    with pytest.raises(UserError, match="both Cat and cat"):
        load(root)
    assert load_dataset("folder", str(root), spelling="keep").classes == ("Cat", "cat", "dog")


def test_folders_pass_as_cifar_only_with_its_class_count(root, caplog):
    with pytest.raises(UserError, match=r"has 2 classes, but cifar10 has 10\. Use data=folder"):
        load_dataset("cifar10", str(root))
    for index in range(8):
        shutil.copytree(root / "train/cat", root / f"train/more_{index}")
    assert load_dataset("cifar10", str(root)).train.images.shape == (20, 3, 32, 32)
    assert "has 20 training and 4 test images, not 50000 and 10000" in caplog.text


@pytest.mark.parametrize("suffix", ["tif", "TIFF"])
@pytest.mark.parametrize(("dtype", "factor"), [(np.int32, 1), (np.int32, 257), (np.uint16, 257), (">u2", 257)])
def test_integer_images_keep_their_brightness(root, suffix, dtype, factor):
    grey = np.arange(64).reshape(8, 8) * 4
    Image.fromarray((grey * factor).astype(dtype)).save(root / f"train/cat/0.{suffix}")
    assert np.array_equal(first_image(root), np.dstack([grey] * 3))


def test_a_dark_frame_among_sixteen_bit_images_stays_dark(root):
    for name, value in (("0", 200), ("1", 60000)):
        Image.fromarray(np.full((8, 8), value, np.uint16)).save(root / f"train/cat/{name}.png")
    assert load(root).train.images[:2].amax((1, 2, 3)).tolist() == [0, 234]


@pytest.mark.parametrize(
    ("dtype", "values", "message"),
    [
        (np.int32, [-1000], "from -1000 to -1000 have no fixed range"),
        (np.int32, [2**20], "have no fixed range"),
        (np.int32, [200, 60000], "not clear which value is white"),
        (np.uint16, [200], "would lose their contrast"),
        (np.float32, [0.5], "floating-point"),
    ],
)
def test_an_image_without_a_clear_white_is_refused(root, dtype, values, message):
    for name, value in enumerate(values):
        Image.fromarray(np.full((8, 8), value, dtype)).save(root / f"train/cat/{name}.tif")
    with pytest.raises(UserError, match=rf"0\.tif .*{message}"):
        load(root)


@pytest.mark.parametrize("inside", ["", "train"])
def test_without_a_test_set_a_fifth_of_each_class_is_held_out(class_folders, inside):
    root = class_folders({"car": 20, "train": 10, "van": 5}, [inside])
    dataset = load(root)
    assert dataset.classes == ("car", "train", "van")
    assert (dataset.train.labels.bincount().tolist(), dataset.test.labels.bincount().tolist()) == (
        [16, 8, 4],
        [4, 2, 1],
    )
    assert len(torch.cat([dataset.train.images, dataset.test.images]).unique(dim=0)) == 35
    assert load(root.rename(root.with_name("moved"))).fingerprint == dataset.fingerprint


def test_folders_named_like_splits_do_not_become_classes(class_folders):
    with pytest.raises(UserError, match="test_images/ looks like a split"):
        load(class_folders({"train_images": 2, "test_images": 2}, [""]))


def test_a_limit_decodes_only_its_images(class_folders, monkeypatch):
    root, opened, original = class_folders({"a": 30, "b": 30}), [], Image.open
    monkeypatch.setattr(Image, "open", lambda path: opened.append(Path(path).parts[-3]) or original(path))
    dataset = load_dataset("folder", str(root), image_size=8, train_limit=10, test_limit=4)
    assert opened == ["train"] * 10 + ["test"] * 4
    load(root)  # the cache of the whole set does not change what a limit gives
    assert load_dataset("folder", str(root), image_size=8, train_limit=10, test_limit=4).mean == dataset.mean


@pytest.mark.parametrize(("limit", "released"), [(None, "b1ec6cfd8c6fa75e"), (6, "61ecb87fbdc3bb42")])
def test_the_statistics_of_all_images_give_the_first_releases_fingerprint(class_folders, limit, released):
    root = str(class_folders({"a": 6, "b": 6}, size=(14, 10)))
    whole = load_dataset("folder", root, image_size=9)
    sample = load_dataset("folder", root, image_size=9, train_limit=limit, statistics=(whole.mean, whole.std))
    assert sample.fingerprint == released


@pytest.mark.parametrize("kinds", [["diesel"], ["diesel", "steam"]])
def test_a_class_called_train_does_not_swallow_the_others(class_folders, kinds):
    class_folders(dict.fromkeys(kinds, 5), ["train"])
    root = class_folders({"bus": 5, "car": 5}, [""])
    with pytest.raises(UserError, match="train/ may be the training split, or a class as bus/ may be"):
        load(root)
    (moved := root.with_name("moved")).mkdir()
    root.rename(moved / "train")
    assert load(moved).classes == ("bus", "car", "train")


def test_a_streams_fingerprint_notices_an_edit_that_keeps_size_and_time(class_folders, monkeypatch):
    monkeypatch.setattr("maskconv.data.decoding.splits._SAMPLED", (1, 1))
    root, seen = class_folders({"a": 9, "b": 9}), []
    for colour in ("red", "blue", "red"):
        Image.new("RGB", (8, 8), colour).save(root / "train/b/0.bmp")
        os.utime(root / "train/b/0.bmp", (0, 0))
        seen.append(load_dataset("folder", str(root), image_size=8, stream=True))
    assert seen[0].fingerprint == seen[2].fingerprint != seen[1].fingerprint
    assert seen[0].sampled_fingerprint == seen[1].sampled_fingerprint  # so the sample alone would not have
