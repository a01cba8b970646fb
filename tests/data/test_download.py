import hashlib
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from maskconv.data import download, load_dataset
from maskconv.data.cifar import CIFARS
from maskconv.utils.errors import UserError

WAY_OUT = r"data\.root=PATH or MASKCONV_DATA, or run experiment=demo"
TRAIN, TEST, ARCHIVE = "train-00000-of-00001.parquet", "test-00000-of-00001.parquet", "cifar-10-python.tar.gz"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, name = self.server, self.path.rpartition("/")[2]
        if self.path.startswith("/datasets/uoft-cs/cifar10/resolve/"):  # Hugging Face sends clients on to its storage
            self.send_response(302)
            self.send_header("Location", f"/{name}")
            return self.end_headers()
        start = int(re.search(r"\d+", self.headers["Range"])[0]) if server.ranges else 0
        server.requests.append((name, start))
        server.awake.wait()
        if name not in server.files:
            return self.send_error(404)
        if not (rest := server.files[name][start:]):
            return self.send_error(416)
        self.send_response(206 if server.ranges else 200)
        self.send_header("Content-Length", str(len(rest)))
        self.end_headers()
        self.wfile.write(rest[: server.cuts.pop(0)] if server.cuts else rest)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(cifar10, tmp_path, monkeypatch):
    """Both hosts, on the loopback interface. `cuts` are the bytes after which the next answers break off."""
    files = {path.name: path.read_bytes() for path in cifar10.parquet(tmp_path / "served").iterdir()}
    hub = replace(
        CIFARS["cifar10"].hub, files={name: hashlib.sha256(files[name]).hexdigest() for name in (TRAIN, TEST)}
    )
    files[ARCHIVE] = cifar10.pack(tmp_path / "served").read_bytes()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.cuts, server.ranges = files, [], [], True
        server.awake, server.handle_error = threading.Event(), lambda *_: None
        server.awake.set()
        host, md5 = f"http://127.0.0.1:{server.server_port}", hashlib.md5(files[ARCHIVE]).hexdigest()
        monkeypatch.setitem(CIFARS, "cifar10", replace(CIFARS["cifar10"], url=f"{host}/{ARCHIVE}", md5=md5, hub=hub))
        monkeypatch.setenv("HF_ENDPOINT", host)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.awake.set()
        server.shutdown()


def test_parallel_and_later_jobs_download_once_from_hugging_face(server, cifar10):
    with ThreadPoolExecutor(3) as pool:
        for dataset in pool.map(load_dataset, ["cifar10"] * 3):
            cifar10.assert_is(dataset)
    cifar10.assert_is(load_dataset("cifar10"))
    assert server.requests == [(TRAIN, 0), (TEST, 0)]


def test_an_archive_in_the_cache_is_used_unless_it_is_damaged(server, cifar10, cache):
    cache.mkdir()
    (cache / ARCHIVE).write_bytes(server.files[ARCHIVE])
    cifar10.assert_is(load_dataset("cifar10"))
    assert not server.requests
    (cache / ARCHIVE).write_bytes(server.files[ARCHIVE][:1000])
    cifar10.assert_is(load_dataset("cifar10"))


@pytest.mark.parametrize("fault", ["missing", "altered"])
def test_the_university_serves_when_hugging_face_does_not(server, cifar10, fault):
    good = server.files.pop(TEST)
    if fault == "altered":
        server.files[TEST] = good[::-1]
    cifar10.assert_is(load_dataset("cifar10"))
    assert [name for name, _ in server.requests] == [TRAIN, TEST, ARCHIVE]


@pytest.mark.parametrize("ranges", [True, False])
def test_a_cut_download_goes_on_in_this_command_and_the_next(server, cifar10, capsys, ranges):
    server.cuts = [1000, 500, 0, 0]
    with pytest.raises(UserError, match=f"cut short.*{WAY_OUT}"):
        load_dataset("cifar10")
    server.ranges = ranges
    cifar10.assert_is(load_dataset("cifar10"))
    assert [start for name, start in server.requests if name == TRAIN] == [0, 1000, 1500, 1500 * ranges]
    assert re.search(r"\d[kMG]?B/s", capsys.readouterr().err)


def test_a_download_that_was_stopped_after_its_last_byte_is_kept(server, cifar10, cache):
    (folder := cache / "cifar10-parquet").mkdir(parents=True)
    (folder / f"{TRAIN}.part").write_bytes(server.files[TRAIN])
    cifar10.assert_is(load_dataset("cifar10"))
    assert server.requests == [(TRAIN, len(server.files[TRAIN])), (TEST, 0)]


def test_an_altered_download_is_refused_and_not_kept(server, cifar10, cache):
    good, server.files = server.files, {name: contents[::-1] for name, contents in server.files.items()}
    with pytest.raises(UserError, match=f"SHA256.*MD5.*{WAY_OUT}"):
        load_dataset("cifar10")
    assert not [path for path in cache.rglob("*.*") if path.suffix != ".lock"]
    server.files = good
    cifar10.assert_is(load_dataset("cifar10"))


def test_an_unusable_cache_folder_is_named(server, cache):
    cache.write_text("a file in the way")
    with pytest.raises(UserError, match=r"Cannot save cifar10 .* Set MASKCONV_CACHE"):
        load_dataset("cifar10")


def test_hosts_that_do_not_answer_are_given_up(server, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.05)
    server.awake.clear()
    with pytest.raises(UserError, match=f"timed out.*timed out.*{WAY_OUT}"):
        load_dataset("cifar10")
