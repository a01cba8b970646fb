import json
import os
import pickle

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from maskconv.data import load_dataset
from maskconv.data.decoding.splits import decode
from maskconv.utils.errors import UserError

NAMES = ["cat", "dog"]


def load(root, **options):
    return load_dataset("folder", str(root), image_size=8, **options)


def write(path, files, label=NAMES.index, column="label"):
    images = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    table = pa.table({"image": images, column: [label(file.parent.name) for file in files]})
    if label is not str:
        features = {"image": {"_type": "Image"}, "label": {"names": NAMES, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=3)


@pytest.fixture
def folders(class_folders):
    return class_folders({"cat": 7, "dog": 7}, size=(9, 12))


@pytest.fixture
def hub(folders, tmp_path):
    train, test = (sorted((folders / split).rglob("*.png")) for split in ("train", "test"))
    write(tmp_path / "hub/data/train-00000-of-00002.parquet", train[:5])
    write(tmp_path / "hub/data/train-00001-of-00002.parquet", train[5:])
    write(tmp_path / "hub/data/test-00000-of-00001.parquet", train, label=lambda name: -1)
    write(tmp_path / "hub/data/validation-00000-of-00001.parquet", test)
    return tmp_path / "hub"


@pytest.mark.parametrize("options", [{}, {"train_limit": 5, "test_limit": 3}, {"stream": True, "train_limit": 9}])
def test_parquet_gives_what_class_folders_give(folders, hub, options):
    assert load(hub, **options).fingerprint == load(folders, **options).fingerprint


def test_names_as_labels_and_no_test_set(folders, tmp_path):
    write(tmp_path / "all.parquet", sorted((folders / "train").rglob("*.png")), label=str, column="Class")
    assert load(tmp_path / "all.parquet").fingerprint == load(folders / "train").fingerprint


def test_a_file_of_no_split_is_read_without_the_splits_beside_it(folders, hub):
    write(hub / "data/new.parquet", sorted((folders / "test").rglob("*.png")))
    assert load(hub / "data/new.parquet").fingerprint == load(folders / "test").fingerprint
    assert load(hub / "data/train-00000-of-00002.parquet").fingerprint == load(folders).fingerprint


def test_a_stream_reads_in_any_order_and_mends_its_copy(folders, hub, cache):
    load(hub, stream=True)
    for copy in cache.glob("*.bin"):
        os.truncate(copy, 200)
    order, stream = torch.randperm(14), load(hub, stream=True).train
    (decoded,), _ = decode(pickle.loads(pickle.dumps(stream)).take(order))
    assert torch.equal(decoded.images, load(folders).train.images[order])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path, files: os.truncate(path, 100), "is not a whole Parquet file"),
        (lambda path, files: write(path, files, label=lambda name: 2), "Row 0 of .* has the label 2"),
        (lambda path, files: write(path, files, label=lambda name: [0, 1]), "one class number or name"),
        (lambda path, files: write(path, files, label=str, column="caption"), "has the columns image, caption"),
        (lambda path, files: write(path.parents[1] / "more/train.parquet", files), "both hold training files"),
    ],
)
def test_a_fault_is_named(folders, hub, damage, message):
    damage(hub / "data/train-00000-of-00002.parquet", sorted(folders.rglob("*.png")))
    with pytest.raises(UserError, match=message):
        load(hub)
