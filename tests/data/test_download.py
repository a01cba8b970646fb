"""Downloading CIFAR, from a mock of the hub's client and from a local server in the university's place."""

import hashlib
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest.mock import create_autospec

import pytest
from huggingface_hub import hf_hub_download

from maskconv.data import load_dataset
from maskconv.data.sources.cifar import CIFARS
from maskconv.utils.errors import UserError

WAY_OUT = r"data\.root=PATH or MASKCONV_DATA, or run experiment=demo"
TRAIN, TEST, ARCHIVE = "train-00000-of-00001.parquet", "test-00000-of-00001.parquet", "cifar-10-python.tar.gz"


@pytest.fixture
def served(cifar10, tmp_path, monkeypatch):
    """The files of both hosts, by name."""
    files = {path.name: path for path in cifar10.parquet(tmp_path / "served").iterdir()}
    sums = [hashlib.sha256(files[name].read_bytes()).hexdigest() for name in (TRAIN, TEST)]
    archive = files[ARCHIVE] = cifar10.pack(tmp_path / "served")
    cifar, md5 = CIFARS["cifar10"], hashlib.md5(archive.read_bytes()).hexdigest()
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=archive.parent)) as server:
        server.handle_error = lambda *_: None  # torchvision hangs up on its first request
        url = f"http://127.0.0.1:{server.server_port}/{ARCHIVE}"
        monkeypatch.setitem(CIFARS, "cifar10", replace(cifar, url=url, md5=md5, checksums=sums))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield files
        server.shutdown()


@pytest.fixture(autouse=True)
def client(cache, served, monkeypatch):
    def download(repository, file, *, repo_type, revision, local_dir):
        assert (repository, repo_type, revision) == ("uoft-cs/cifar10", "dataset", CIFARS["cifar10"].revision)
        return shutil.copy(served[file.removeprefix("plain_text/")], local_dir)

    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", mock := create_autospec(hf_hub_download, side_effect=download)
    )
    return mock


def asked(client):
    return [Path(call.args[1]).name for call in client.call_args_list]


def test_parallel_and_later_jobs_download_once_from_hugging_face(client, cifar10):
    with ThreadPoolExecutor(3) as pool:
        for dataset in pool.map(load_dataset, ["cifar10"] * 3):
            cifar10.assert_is(dataset)
    cifar10.assert_is(load_dataset("cifar10"))
    assert asked(client) == [TRAIN, TEST]


@pytest.mark.parametrize("names", [[ARCHIVE], [f"cifar10-parquet/{TRAIN}", f"cifar10-parquet/{TEST}"]])
def test_a_copy_in_the_cache_is_used_unless_it_is_damaged(served, client, cifar10, cache, names):
    for path in (cache / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(served[path.name], path)
    cifar10.assert_is(load_dataset("cifar10"))
    assert not asked(client)
    path.write_bytes(path.read_bytes()[:1000])
    cifar10.assert_is(load_dataset("cifar10"))
    assert asked(client)[-1] == TEST


@pytest.mark.parametrize("fault", [Path.unlink, lambda path: path.write_bytes(b"altered")])
def test_the_university_serves_when_hugging_face_does_not(served, client, cifar10, cache, fault):
    fault(served[TEST])
    for _ in range(2):
        cifar10.assert_is(load_dataset("cifar10"))
    assert asked(client) == [TRAIN, TEST]
    assert (cache / ARCHIVE).is_file()


def test_altered_downloads_are_refused_and_the_next_command_recovers(served, cifar10):
    def reverse():
        for path in served.values():
            path.write_bytes(path.read_bytes()[::-1])

    reverse()
    with pytest.raises(UserError, match=f"SHA-256.*corrupted.*{WAY_OUT}"):
        load_dataset("cifar10")
    reverse()
    cifar10.assert_is(load_dataset("cifar10"))


def test_an_unusable_cache_folder_is_named(cache):
    cache.write_text("a file in the way")
    with pytest.raises(UserError, match=r"Could not download cifar10 into .*cache \(MASKCONV_CACHE\)"):
        load_dataset("cifar10")
