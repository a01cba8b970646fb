"""Whatever a user's part depends on, a change to it makes new runs, and nothing else does."""

import shutil
import sys
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from maskconv.config import sources
from maskconv.training.experiment import train_arms

NET = """
import importlib, json, runpy
from torch import nn
{top}
def build(num_classes):
    open("log.txt", "a").write(open("log.txt").read() + "built")
    width = {width}
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes))
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "site-packages/widths").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site-packages"), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield
    restart()


def restart():
    """Forget what a new process would not know."""
    for name in ("a_net", "a_score", "width_of_net", "widths"):
        sys.modules.pop(name, None)
    for memory in (sources.opened, sources._read, sources._reached):
        memory.clear()


@pytest.fixture
def width(configure):
    def train(*more, name="a_net:build"):
        result = train_arms(configure(f"model.name={name}", "epochs=0", "mask=stock", *more))[0]
        return result.layers[0].weights // 27, len(list(Path("runs").iterdir()))

    return train


@pytest.mark.parametrize("new_process", [False, True])
@pytest.mark.parametrize(
    ("top", "expression", "file", "text"),
    [
        ("WIDTH = json.load(open('width.json'))", "WIDTH", "width.json", "{}"),
        ("", "json.load(open('width.json'))", "width.json", "{}"),
        ("", "importlib.import_module('width_' + 'of_net').WIDTH", "width_of_net.py", "WIDTH = {}"),
        ("", "runpy.run_path('width_of_net.py')['WIDTH']", "width_of_net.py", "WIDTH = {}"),
        ("import widths", "widths.width()", "site-packages/widths/__init__.py", "width = lambda: {}"),
    ],
)
def test_a_change_makes_a_new_run_and_its_undoing_finds_the_old(width, top, expression, file, text, new_process):
    Path("a_net.py").write_text(NET.format(top=top, width=expression))
    for value, runs in ((4, 1), (4, 1), (6, 2), (6, 2), (4, 2)):
        Path(file).write_text(text.format(value))
        if new_process or "widths" in top:
            restart()
        assert width() == (value, runs)


@pytest.mark.parametrize("is_argument", [False, True])
def test_weights_that_compiled_code_opens_count(width, is_argument):
    expression = f"len(load_file({'file' if is_argument else repr('start.safetensors')})['bias'])"
    code = NET.format(top="from safetensors.torch import load_file", width=expression)
    Path("a_net.py").write_text(code.replace("build(num_classes)", "build(num_classes, file=None)"))
    for value, runs in ((4, 1), (6, 2), (4, 2)):
        save_file({"bias": torch.zeros(value)}, "start.safetensors")
        restart()
        assert width(*["+model.arguments.file=start.safetensors"] * is_argument) == (value, runs)


def test_a_package_counts_by_its_version_and_by_those_of_its_requirements(width):
    Path("a_net.py").write_text(NET.format(top="import widths", width=4))
    Path("site-packages/widths/__init__.py").touch()
    for runs, versions in enumerate([(1, 1), (2, 1), (2, 2)], 1):
        for name, version, more in zip(("widths", "below"), versions, ("Requires-Dist: below>=1", ""), strict=True):
            Path(f"site-packages/{name}-0.dist-info").mkdir(exist_ok=True)
            Path(f"site-packages/{name}-0.dist-info/METADATA").write_text(f"Name: {name}\nVersion: {version}\n{more}")
        assert width() == (4, runs)


def test_the_new_run_is_still_found_when_the_stale_one_is_deleted_and_is_not_paired_with_it(width, configure):
    Path("a_net.py").write_text(NET.format(top="", width="json.load(open('width.json'))"))
    Path("width.json").write_text("4")
    (before,) = train_arms(configure("model.name=a_net:build", "epochs=0", "mask=stock"))
    (stale,) = Path("runs").iterdir()
    Path("width.json").write_text("6")
    (after,) = train_arms(configure("model.name=a_net:build", "epochs=0", "baseline=false"))
    assert after.recipe != before.recipe
    assert width() == (6, 3)
    shutil.rmtree(stale)
    assert width() == (6, 2)


def test_what_a_score_reads_leaves_the_baseline_alone(width):
    Path("a_net.py").write_text(NET.format(top="", width=4))
    Path("a_score.py").write_text("def score(weight):\n    return weight.abs() * float(open('sign.txt').read())")
    for sign, runs in ((1, 2), (-1, 3)):
        Path("sign.txt").write_text(str(sign))
        assert width("mask=magnitude_50", "mask.score=a_score:score") == (4, runs)


def test_a_notebooks_cells_count(width, monkeypatch):
    monkeypatch.setitem(sys.modules, "__main__", notebook := types.ModuleType("__main__"))
    exec(NET.format(top="def chosen(): return WIDTH", width="chosen()"), vars(notebook))
    cells = ("WIDTH = 4", 4, 1), ("other = 1", 4, 1), ("WIDTH = 6", 6, 2), ("def chosen(): return WIDTH + 1", 7, 3)
    for cell, *expected in cells:
        exec(cell, vars(notebook))
        assert width(name="__main__:build") == tuple(expected)
