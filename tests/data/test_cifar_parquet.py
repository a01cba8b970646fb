import numpy as np
import pytest

from maskconv.data import load_dataset
from maskconv.data.sources.cifar import BATCH_OPENINGS
from maskconv.utils.errors import UserError


@pytest.mark.parametrize(("name", "inner"), [("cifar10", "plain_text"), ("cifar100", "cifar100")])
def test_a_clone_its_folder_or_a_file_gives_the_archives_data_set(request, tmp_path, name, inner):
    fake = request.getfixturevalue(name)
    folder = fake.parquet(tmp_path / "clone" / inner)
    train = (folder / "train-00000-of-00001.parquet").rename(folder / "Train.PARQUET")
    (folder / "._train.parquet").write_text("stray")
    expected = load_dataset(name, str(fake.pack(tmp_path))).fingerprint
    for root in (folder.parent, folder, train):
        fake.assert_is(dataset := load_dataset(name, str(root)))
        assert dataset.fingerprint == expected


def test_the_batches_of_cifar10_get_the_archives_order(cifar10, tmp_path):
    cifar10.train[1][:] = np.ravel(BATCH_OPENINGS)
    order = np.arange(20).reshape(5, 4)[[3, 2, 1, 4, 0]].ravel()
    cifar10.assert_is(load_dataset("cifar10", str(cifar10.parquet(tmp_path / "data", order))))


def test_a_wrong_cut_or_missing_file_is_named(cifar10, tmp_path):
    folder = cifar10.parquet(tmp_path / "data")
    with pytest.raises(UserError, match=r"train-00000.* one called fine_label"):
        load_dataset("cifar100", str(folder))
    test = folder / "test-00000-of-00001.parquet"
    test.write_bytes(test.read_bytes()[:-100])
    with pytest.raises(UserError, match=r"test-00000.* Download it again"):
        load_dataset("cifar10", str(folder))
    test.unlink()
    with pytest.raises(UserError, match=r"lacks a split.* test-00000"):
        load_dataset("cifar10", str(folder))
