"""Loading the user's code, and hashing its source."""

import pickle
import subprocess
import sys
from pathlib import Path

import pytest

from maskconv.config.names import resolve, source_hash
from maskconv.config.sources import forget_edited

FILES = {
    "nets/__init__.py": "",
    "nets/main.py": "from .blocks import width\ndef build():\n    import late_helper\n    return width",
    "nets/blocks.py": "import json, torch\nfrom nets import deep\nwidth = 1",
    "nets/deep.py": "from nets.blocks import *",
    "nets/unused.py": "",
    "late_helper.py": "",
    "my folder/my-data.py": "class Images: pass",
    "other/json.py": "class Images: pass",
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, text in FILES.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] in ("nets", "my-data")]:
        del sys.modules[name]


def test_a_file_is_one_module_however_it_is_named():
    assert resolve("nets/main.py:build") is resolve("./nets/main.py:build") is resolve("nets.main:build")
    assert source_hash("nets/main.py:build") == source_hash("nets.main:build")


def test_a_file_does_not_replace_the_module_whose_name_it_has():
    assert resolve("other/json.py:Images") is resolve("other/json.py:Images")
    assert hasattr(sys.modules["json"], "loads")


def test_a_spawned_worker_can_unpickle_what_a_file_defines():
    stored = pickle.dumps(resolve("my folder/my-data.py:Images")())
    code = f"import pickle, sys; sys.path = {sys.path}; print(type(pickle.loads({stored})).__name__)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "Images"


@pytest.mark.parametrize("name", [name for name in FILES if name.startswith(("nets", "late"))])
def test_the_hash_covers_the_files_that_are_imported_as_they_were_run(name):
    before = source_hash("nets.main:build")
    Path(name).write_text(FILES[name] + "\nedited = True")
    assert source_hash("nets.main:build") == before
    forget_edited()
    assert (source_hash("nets.main:build") == before) == (name == "nets/unused.py")
