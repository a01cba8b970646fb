import io
import pickle
import tarfile
import textwrap
import uuid
from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from maskconv.data.sources.cifar import CIFARS


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """An empty cache, no data named by the environment, and no address to download from."""
    monkeypatch.setenv("MASKCONV_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MASKCONV_DATA", raising=False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=OSError("no network")))
    for name, cifar in CIFARS.items():
        monkeypatch.setitem(CIFARS, name, replace(cifar, url=(tmp_path / "nothing").as_uri()))
    return tmp_path / "cache"


def png(image):
    Image.fromarray(image.transpose(1, 2, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


class FakeCifar:
    """Random images in the layouts of the official archives."""

    def __init__(self, name):
        self.name, self.count = name, int(name.removeprefix("cifar"))
        random = np.random.RandomState(0)
        self.classes = CIFARS[name].classes
        self.train, self.test = (
            (random.randint(256, size=(size, 3, 32, 32), dtype=np.uint8), random.permutation(size) % self.count)
            for size in (2 * self.count, self.count)
        )

    def files(self, version, protocol=2):
        if self.name == "cifar100":
            batches = {"train": self.train, "test": self.test}
        else:
            parts = zip(*(np.split(array, 5) for array in self.train), strict=True)
            batches = {f"data_batch_{n}": part for n, part in enumerate(parts, 1)} | {"test_batch": self.test}
        fine = "fine_" * (self.name == "cifar100")
        if version == "binary":
            files = {
                f"{name}.bin": b"".join(
                    bytes([label // 5] * bool(fine) + [label]) + image.tobytes()
                    for image, label in zip(*batch, strict=True)
                )
                for name, batch in batches.items()
            }
            return files | {"fine_label_names.txt" if fine else "batches.meta.txt": "\n".join(self.classes).encode()}
        contents = {
            name: {"data": images.reshape(-1, 3072), f"{fine}labels": labels.tolist()}
            for name, (images, labels) in batches.items()
        }
        contents["meta" if fine else "batches.meta"] = {f"{fine}label_names": list(self.classes)}
        return {name: pickle.dumps(value, protocol) for name, value in contents.items()}

    def folder_name(self, version):
        if self.name == "cifar100":
            return f"cifar-100-{version}"
        return "cifar-10-batches-" + {"python": "py", "binary": "bin"}[version]

    def unpack(self, parent, version="python", protocol=2):
        folder = parent / self.folder_name(version)
        folder.mkdir(parents=True)
        for name, contents in self.files(version, protocol).items():
            (folder / name).write_bytes(contents)
        return folder

    def pack(self, parent, version="python"):
        parent.mkdir(exist_ok=True)
        path = parent / f"cifar-{self.count}-{version}.tar.gz"
        with tarfile.open(path, "w:gz", compresslevel=1) as archive:
            for name, contents in self.files(version).items():
                member = tarfile.TarInfo(f"{self.folder_name(version)}/{name}")
                member.size = len(contents)
                archive.addfile(member, io.BytesIO(contents))
        return path

    def parquet(self, folder, order=slice(None)):
        """Hugging Face's files, with the training images in `order`."""
        folder.mkdir(parents=True)
        for split, (images, labels) in {"train": [array[order] for array in self.train], "test": self.test}.items():
            columns = {"img": [{"bytes": png(image), "path": None} for image in images]}
            columns |= {"fine_label": labels, "coarse_label": labels // 5} if self.count == 100 else {"label": labels}
            pq.write_table(pa.table(columns), folder / f"{split}-00000-of-00001.parquet", row_group_size=7)
        return folder

    def assert_is(self, dataset):
        assert (dataset.name, dataset.classes, dataset.generated) == (self.name, self.classes, False)
        for split, (images, labels) in ((dataset.train, self.train), (dataset.test, self.test)):
            np.testing.assert_array_equal(split.images.numpy(), images, strict=True)
            np.testing.assert_array_equal(split.labels.numpy(), labels.astype(np.int64), strict=True)


@pytest.fixture
def cifar10():
    return FakeCifar("cifar10")


@pytest.fixture
def cifar100():
    return FakeCifar("cifar100")


@pytest.fixture
def class_folders(tmp_path):
    """Writes random images, `counts[name]` of each class in each split."""

    def write(counts, splits=("train", "test"), size=(8, 8)):
        random = np.random.RandomState(0)
        for split in splits:
            for name, count in counts.items():
                (folder := tmp_path / "images" / split / name).mkdir(parents=True)
                for index in range(count):
                    pixels = random.randint(256, size=(3, *size), dtype=np.uint8)
                    (folder / f"{name}_{split}_{index:02}.png").write_bytes(png(pixels))
        return tmp_path / "images"

    return write


@pytest.fixture
def own(tmp_path):
    """Writes the user's file, and gives the name of one of its parts."""
    header = (
        "import random, numpy as np, torch\nfrom PIL import Image\nfrom torch.utils.data import *\n"
        "from torchvision import datasets, transforms as T\nfrom torchvision.transforms import v2\n"
    )

    def write(source, name):
        path = tmp_path / f"mine_{uuid.uuid4().hex}.py"
        path.write_text(header + textwrap.dedent(source))
        return f"{path}:{name}"

    return write
