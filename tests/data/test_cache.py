import errno
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from maskconv.data import load_dataset
from maskconv.data.sources import archives


@pytest.fixture
def archive(cifar10, tmp_path):
    return str(cifar10.pack(tmp_path))


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:30000] + b"wrong" + data[30005:]],
    ids=["empty", "truncated", "altered"],
)
def test_a_damaged_cache_is_rebuilt(cifar10, archive, cache, caplog, damage):
    load_dataset("cifar10", archive)
    (path,) = cache.glob("*.pt")
    path.write_bytes(damage(path.read_bytes()))
    for _ in range(2):
        cifar10.assert_is(load_dataset("cifar10", archive))
    assert caplog.text.count("is damaged") == 1


def test_a_cache_that_claims_huge_tensors_is_rebuilt(cifar10, archive, cache, caplog):
    load_dataset("cifar10", archive)
    (path,) = cache.glob("*.pt")
    torch.save(torch.load(path, weights_only=True) | {"extra": torch.zeros(1).expand(2**40)}, path)
    cifar10.assert_is(load_dataset("cifar10", archive))
    assert "is damaged" in caplog.text


def test_a_full_disk_warns_and_leaves_no_part(cifar10, archive, cache, caplog, monkeypatch):
    def save(contents, file):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    cifar10.assert_is(load_dataset("cifar10", archive))
    assert "No space left on device" in caplog.text
    assert all(path.suffix == ".lock" for path in cache.iterdir())


def test_an_unusable_cache_folder_warns(cifar10, archive, cache, caplog):
    cache.write_text("a file in the way")
    cifar10.assert_is(load_dataset("cifar10", archive))
    assert "Set MASKCONV_CACHE" in caplog.text


def test_what_a_killed_writer_left_is_removed(archive, cache):
    load_dataset("cifar10", archive)
    (path,) = cache.glob("*.pt")
    leftover = path.rename(cache / f".{path.stem}.partial-0123abcd.pt")
    load_dataset("cifar10", archive)
    assert (path.exists(), leftover.exists()) == (True, False)


def test_another_format_version_keeps_its_own_file(archive, cache, monkeypatch):
    load_dataset("cifar10", archive)
    monkeypatch.setattr("maskconv.data.decoding.splits.CACHE_VERSION", 99)
    load_dataset("cifar10", archive)
    assert len(list(cache.glob("*.pt"))) == 2


def test_parallel_jobs_decode_once(cifar10, archive, monkeypatch):
    calls, read_packed = [], archives.read

    def slow_read(*arguments):
        calls.append(arguments)
        time.sleep(0.2)
        return read_packed(*arguments)

    monkeypatch.setattr(archives, "read", slow_read)
    with ThreadPoolExecutor(3) as pool:
        for dataset in pool.map(load_dataset, ["cifar10"] * 3, [archive] * 3):
            cifar10.assert_is(dataset)
    assert len(calls) == 1
