"""What a command says before its long work, on machines that cannot do it quickly."""

import sys
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from maskconv.machine import nvidia, world
from maskconv.machine.hardware import choose_hardware
from maskconv.training import experiment, loop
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
    ("visible", "order", "named"),
    [
        ("1", "PCI_BUS_ID", ["RTX 5090"]),
        ("1,0", "PCI_BUS_ID", ["RTX 5090"]),
        ("GPU-0", "", ["Quadro P400"]),
        ("1", "", ["Quadro P400", "RTX 5090"]),  # CUDA's order is then not nvidia-smi's
        ("7", "PCI_BUS_ID", ["Quadro P400", "RTX 5090"]),
    ],
)
def test_the_advice_is_for_the_card_that_is_chosen(machine, monkeypatch, visible, order, named):
    cards = [("Quadro P400", "570.86", "6.1"), ("RTX 5090", "570.86", "12.0")]

    def ask(field, options):
        chosen = [card for number, card in enumerate(cards) if not options or options[0].endswith(str(number))]
        return [card[("name", "driver_version", "compute_cap").index(field)] for card in chosen]

    machine("", "", "13.0")
    monkeypatch.setattr(nvidia, "_ask", ask)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    with pytest.raises(UserError) as refusal:
        choose_hardware("cuda", "auto")
    message = str(refusal.value)
    assert [name for name, *_ in cards if name in message] == named
    assert ("cu126" in message, "driver to 580" in message) == ("Quadro P400" in named, "RTX 5090" in named)


def test_the_forecast_counts_the_later_runs_and_the_evaluations(configure, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(loop.LeaderMonitor, "step_done", lambda _: clock.append(clock.pop() + 60))
    experiment.train_arms(configure("epochs=3", "data.test_limit=96"))
    # An epoch is 4 steps of a minute, and 6 forward passes at a third of that. 5 of the 12 steps are done.
    first = next(line for line in capsys.readouterr().out.splitlines() if "Expected" in line)
    assert "10.5 min for this run, 28.5 min in total" in first


def test_processes_wait_out_a_slow_download(monkeypatch):
    asked = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(world.dist, "init_process_group", lambda backend, timeout: asked.update({backend: timeout}))
    monkeypatch.setattr(world.atexit, "register", lambda _: None)
    world.join_world(torch.device("cuda"))
    assert asked["nccl"] > timedelta(seconds=170e6 / 30e3)  # the archive at 30 kB/s
