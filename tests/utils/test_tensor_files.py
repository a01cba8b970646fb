"""No file runs code, and none costs more memory than its size warrants."""

import argparse
import collections
import enum
import functools
import io
import json
import pathlib
import re
import struct
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import maskconv
from maskconv.utils.tensor_files import PassedOver, read_tensor_file

HUGE = (10**5, 10**5, 3, 3)


class Stage(enum.Enum):
    FIT = "fit"


class Settings(dict):
    class Inner:
        def method(self):
            pass


class Marked(torch.Tensor):
    pass


class Calls:
    def __init__(self, function, *arguments):
        self.reduced = function, arguments

    def __reduce__(self):
        return self.reduced


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file"


def test_objects_beside_the_tensors_are_passed_over(path):
    weight = torch.arange(6.0).view(2, 3)
    objects = [pathlib.Path("out"), range(3), functools.partial(max, 1), Settings.Inner(), frozenset()]
    objects += [OmegaConf.create({"a": [1]}), np.random.RandomState(0), re.compile("a"), torch.nn.ReLU()]
    others = [{Stage.FIT: 1, Settings: Settings.Inner.method}, collections.deque([1]), np.array([]), np.array(["cat"])]
    tables = [Settings(a=weight), collections.defaultdict(list, a=weight)]
    torch.save({"objects": objects, "others": others, "tables": tables}, path)
    allowed = set(torch.serialization.get_safe_globals())
    contents = read_tensor_file(path)
    assert [isinstance(item, PassedOver) for item in contents["objects"]] == [True] * len(objects)
    assert [table["a"].tolist() for table in contents["tables"]] == [weight.tolist()] * 2
    assert set(torch.serialization.get_safe_globals()) == allowed


def test_the_format_before_pytorch_1_6_may_hold_arguments_and_numpy_values(path):
    contents = {"args": argparse.Namespace(lr=0.1), "best": np.float32(0.5), "a": np.ones((2, 2))}
    torch.save(contents, path, _use_new_zipfile_serialization=False)
    assert maskconv.load_masks(path)["a"].tolist() == [[True, True], [True, True]]


def test_nothing_that_the_file_names_is_called(path, tmp_path):
    made = tmp_path / "made"
    calls = [Calls(open, str(made), "w"), Calls(exec, f"open({str(made)!r}, 'w')"), Calls(pathlib.Path.touch, made)]
    torch.save({"calls": calls, "a": torch.ones(2, 2)}, path)
    assert list(maskconv.load_masks(path)) == ["a"]
    assert not made.exists()
    torch.load(path, weights_only=False)["calls"][0].close()
    assert made.exists()


def test_what_the_user_has_allowed_is_built_and_stays_allowed(path):
    torch.save(Stage.FIT, path)
    with torch.serialization.safe_globals([Stage]):
        assert read_tensor_file(path) is Stage.FIT
        assert Stage in torch.serialization.get_safe_globals()


@pytest.mark.parametrize(
    ("contents", "options", "message"),
    [
        ({"model": torch.nn.Linear(2, 2), "queue": torch.ones(2, 2)}, {}, r"Python objects \(torch.*Linear\)"),
        ({"a.mask": torch.ones(2, 2), "b.mask": range(2)}, {}, r"Python objects \(builtins.range\)"),
        ({"a": torch.ones(2, 2).as_subclass(Marked)}, {}, r"Python objects \(.*Marked\)"),
        ({"a": torch.ones(2, 2, device="meta")}, {}, "have no values"),
        ({"a": torch.ones(2, 2)}, {"pickle_protocol": 4}, "protocol 4"),
        ({"a": torch.ones(2, 2), "b": Stage.FIT}, {"_use_new_zipfile_serialization": False}, r"Stage\).*save only"),
    ],
)
def test_tensors_that_cannot_be_reached_are_named(path, contents, options, message):
    torch.save(contents, path, **options)
    with pytest.raises(ValueError, match=message):
        maskconv.load_masks(path)


def npz_header(path):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(header, {"descr": "|b1", "fortran_order": False, "shape": HUGE})
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("conv1.npy", header.getvalue())


def zip_directory(path):
    torch.save({"conv1": torch.ones(2, 2)}, path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("file/data/1", b"0" * 64, zipfile.ZIP_DEFLATED)
        archive.getinfo("file/data/1").file_size = 10**11


def safetensors_header(path):
    header = json.dumps({"conv1": {"dtype": "BOOL", "shape": HUGE, "data_offsets": [0, 9 * 10**10]}}).encode()
    path.write_bytes(struct.pack("<Q", len(header)) + header)


def old_storage(path):
    torch.save({"conv1": torch.ones(70_001)}, path, _use_new_zipfile_serialization=False)
    path.write_bytes(path.read_bytes().replace(b"J" + struct.pack("<i", 70_001), b"J" + struct.pack("<i", 2**31 - 1)))


def expanded(path):
    torch.save({"conv1": torch.ones(1).expand(HUGE)}, path)


def sparse(path):
    torch.save({"conv1": torch.sparse_coo_tensor([[0]] * 4, [1.0], HUGE, check_invariants=True)}, path)


def repeated(path):
    contents = torch.ones(2, 2)
    for _ in range(40):
        contents = {"a": contents, "b": contents}
    torch.save(contents, path)


def compact_shape(path):
    maskconv.save_compact(maskconv.prune(torch.nn.Sequential(torch.nn.Conv2d(2, 2, 3)), 0.5), path)
    contents = torch.load(path, weights_only=True)
    contents["tensors"]["0.weight"]["shape"] = HUGE
    torch.save(contents, path)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        *((write, "the limit is 1 GiB") for write in (npz_header, zip_directory, expanded, sparse, repeated)),
        *((write, "damaged") for write in (safetensors_header, old_storage, compact_shape)),
    ],
)
def test_a_small_file_that_claims_a_huge_tensor_is_refused(path, write, message):
    write(path)
    with pytest.raises(ValueError, match=message):
        (maskconv.load_compact if write is compact_shape else maskconv.load_masks)(path)


def test_masks_that_compress_a_thousandfold_still_load(tmp_path):
    maskconv.save_masks({"fc": torch.ones(2000, 2000, dtype=torch.bool)}, tmp_path / "masks.npz")
    assert (tmp_path / "masks.npz").stat().st_size < 8000
    assert maskconv.load_masks(tmp_path / "masks.npz")["fc"].sum() == 4_000_000
