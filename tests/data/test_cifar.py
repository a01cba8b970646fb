import pickle
import struct

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR100

from maskconv.data import load_dataset
from maskconv.utils.errors import UserError


@pytest.mark.parametrize("name", ["cifar10", "cifar100"])
@pytest.mark.parametrize("version", ["python", "binary"])
@pytest.mark.parametrize("form", ["pack", "unpack"])
def test_every_form_is_read_from_itself_or_its_parent(request, tmp_path, name, version, form):
    fake = request.getfixturevalue(name)
    path = getattr(fake, form)(tmp_path / "data", version)
    for root in (path, path.parent):
        fake.assert_is(load_dataset(name, str(root)))


def test_agrees_with_torchvision(cifar100, tmp_path, monkeypatch):
    cifar100.unpack(tmp_path)
    monkeypatch.setattr("torchvision.datasets.cifar.check_integrity", lambda *_: True)
    dataset, expected = load_dataset("cifar100", str(tmp_path)), CIFAR100(tmp_path)
    assert np.array_equal(dataset.train.images.permute(0, 2, 3, 1), expected.data)
    assert (dataset.train.labels.tolist(), list(dataset.classes)) == (expected.targets, expected.classes)


def test_reads_the_byte_strings_of_python_2(cifar100, tmp_path):
    class Python2Pickler(pickle._Pickler):
        def save_string(self, value):
            data = value.encode() if isinstance(value, str) else value
            self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)

        dispatch = pickle._Pickler.dispatch | {str: save_string, bytes: save_string}

    for path in cifar100.unpack(tmp_path).iterdir():
        contents = pickle.loads(path.read_bytes())
        with path.open("wb") as file:
            Python2Pickler(file, 2).dump(contents)
        path.write_bytes(path.read_bytes().replace(b"numpy._core", b"numpy.core"))
    cifar100.assert_is(load_dataset("cifar100", str(tmp_path)))


@pytest.mark.parametrize("protocol", [4, 5])
def test_reads_copies_pickled_again(cifar10, tmp_path, protocol):
    cifar10.assert_is(load_dataset("cifar10", str(cifar10.unpack(tmp_path, protocol=protocol))))


def test_class_names_as_windows_saves_them(cifar10, tmp_path):
    folder = cifar10.unpack(tmp_path, "binary")
    (folder / "batches.meta.txt").unlink()
    (folder / "BATCHES.META.TXT").write_bytes((" \r\n".join(cifar10.classes) + "\r\n\r\n").encode("utf-8-sig"))
    cifar10.assert_is(load_dataset("cifar10", str(folder)))


def test_a_pickle_can_call_nothing(cifar10, tmp_path, capsys):
    class Greeting:
        def __reduce__(self):
            return print, ("called",)

    folder = cifar10.unpack(tmp_path)
    (folder / "test_batch").write_bytes(pickle.dumps(Greeting()))
    with pytest.raises(UserError, match=r"test_batch .* would call builtins\.print"):
        load_dataset("cifar10", str(folder))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(("version", "file"), [("python", "data_batch_2"), ("binary", "data_batch_2.bin")])
def test_a_truncated_or_missing_file_is_named(cifar10, tmp_path, version, file):
    path = cifar10.unpack(tmp_path, version) / file
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(UserError, match=f"{file} .* Download it again"):
        load_dataset("cifar10", str(tmp_path))
    path.unlink()
    with pytest.raises(UserError, match=f"lacks {file}"):
        load_dataset("cifar10", str(tmp_path))


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-5000], lambda data: data[:9000] + b"wrong" + data[9005:], lambda data: b"<html>"],
    ids=["truncated", "altered", "no archive"],
)
def test_a_damaged_archive_is_named(cifar10, tmp_path, damage):
    path = cifar10.pack(tmp_path, "binary")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UserError, match=f"{path.name} is not a whole tar archive"):
        load_dataset("cifar10", str(path))


def test_the_other_cifar_is_refused(cifar10, tmp_path):
    with pytest.raises(UserError, match="is not the cifar100 archive"):
        load_dataset("cifar100", str(cifar10.pack(tmp_path)))
    with pytest.raises(UserError, match="holds no cifar100"):
        load_dataset("cifar100", str(tmp_path))


def test_root_comes_before_the_environment_which_may_hold_both(cifar10, cifar100, tmp_path, monkeypatch):
    monkeypatch.setenv("MASKCONV_DATA", str(tmp_path))
    cifar10.pack(tmp_path)
    cifar100.unpack(tmp_path / "CIFAR100")
    cifar10.assert_is(load_dataset("cifar10"))
    cifar100.assert_is(load_dataset("cifar100"))
    with pytest.raises(UserError, match=r"data\.root is .*elsewhere, which does not exist"):
        load_dataset("cifar10", str(tmp_path / "elsewhere"))


def test_the_fingerprint_follows_the_content_alone(cifar10, tmp_path):
    def identity(path, **options):
        return load_dataset("cifar10", str(path), **options).fingerprint

    first = cifar10.pack(tmp_path / "first")
    assert identity(first) == identity(cifar10.unpack(tmp_path / "second", "binary")) == identity(first, test_limit=999)
    cifar10.test[0][3, 0, 0, 0] ^= 1
    others = [identity(first, **{key: 8}) for key in ("train_limit", "test_limit", "image_size")]
    assert len({identity(first), identity(cifar10.pack(tmp_path / "third")), *others}) == 5


def test_a_resized_sample_keeps_the_statistics_of_the_whole(cifar10, tmp_path):
    dataset = load_dataset("cifar10", str(cifar10.pack(tmp_path)), image_size=48, train_limit=10, test_limit=3)
    assert (dataset.train.images.shape, dataset.test.images.shape) == ((10, 3, 48, 48), (3, 3, 48, 48))
    assert dataset.train.images.dtype == torch.uint8
    assert sorted(dataset.train.labels.tolist()) == list(range(10))
    pixels = cifar10.train[0] / 255
    assert dataset.mean == pytest.approx(pixels.mean((0, 2, 3)), abs=1e-6)
    assert dataset.std == pytest.approx(pixels.std((0, 2, 3)), abs=1e-6)
