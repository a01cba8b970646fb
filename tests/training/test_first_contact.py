"""What a command says before its long work, on machines that cannot do it quickly."""

import itertools
import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from maskconv.config.compose import compose
from maskconv.machine import world
from maskconv.machine.hardware import choose_hardware
from maskconv.training import experiment
from maskconv.training.reporting import forecast
from maskconv.utils.errors import UserError


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Installs an nvidia-smi that lists one card, and a torch that fails on it."""
    if sys.platform == "win32":
        pytest.skip("needs a shell script")

    def ones(*_, **__):
        raise RuntimeError("no kernel image\nand more")

    def install(driver, capability, build, listed=False):
        answers = {"name": "Some Card", "driver_version": driver, "compute_cap": capability}
        cases = "".join(f"*={field}) echo {answer};; " for field, answer in answers.items() if answer)
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\ncase $1 in {cases}*) exit 2;; esac\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: listed)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    return install


@pytest.mark.parametrize(
    ("card", "remedy"),
    [
        (("580.65.06", "9.0", None), "Install .*\n.*pip install .*/cu130"),
        (("550.54.15", "8.0", "13.0"), "Install .*\n.*pip install .*/cu126"),
        (("580.65.06", "7.0", "13.0", True), "Install .*\n.*pip install .*/cu126"),
        (("570.86", "12.0", "12.6", True), "Update the driver to 580 .*\n.*/cu130"),
        (("570.86", "12.0", "13.0"), r"Update the driver to 580 or later\."),
        (("470.82", None, "13.0"), "Update the driver to 525 .*\n.*/cu126"),
        (("525.60", "3.7", "13.0"), "No build .*"),
        (("580.65.06", "9.0", "13.0"), "This build suits the card.*"),
    ],
)
def test_an_unusable_card_stops_with_its_remedy(machine, card, remedy):
    machine(*card)
    for device in ("auto", "cuda"):
        with pytest.raises(UserError, match=f"Some Card.*no kernel image\n{remedy}\n.*device=cpu"):
            choose_hardware(device, "auto")
    assert choose_hardware("cpu", "auto").device.type == "cpu"


def test_a_hidden_card_or_none_leaves_the_cpu(machine, monkeypatch, tmp_path):
    machine("550.54.15", "8.0", "13.0")
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert choose_hardware("auto", "auto").device.type == "cpu"
    (tmp_path / "nvidia-smi").unlink()
    assert choose_hardware("auto", "auto").device.type == "cpu"


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", "14.5 days"),  # 2 arms × 200 epochs × 50,000 images at 16 a second
        ("mask=stock seeds=[0,1,2] epochs=2 data.train_limit=1600", "10.0 min"),
    ],
)
def test_the_cpu_forecast_comes_before_the_data(monkeypatch, capsys, overrides, expected):
    def load_data(config):
        raise UserError("reached the data")

    monkeypatch.setattr(experiment, "load_data", load_data)
    monkeypatch.setattr(forecast, "time", SimpleNamespace(perf_counter=itertools.count().__next__))
    with pytest.raises(UserError, match="reached the data"):
        experiment.train_arms(compose(["device=cpu", "model=resnet20", "data.resize=8", *overrides.split()]))
    shown = capsys.readouterr().out
    assert f"roughly {expected}" in shown.splitlines()[0]
    assert ("experiment=small" in shown) == ("days" in expected)


def test_processes_wait_out_a_slow_download(monkeypatch):
    asked = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(world.dist, "init_process_group", lambda backend, timeout: asked.update({backend: timeout}))
    monkeypatch.setattr(world.atexit, "register", lambda _: None)
    world.join_world(torch.device("cuda"))
    assert asked["nccl"] > timedelta(seconds=170e6 / 30e3)  # the archive at 30 kB/s
