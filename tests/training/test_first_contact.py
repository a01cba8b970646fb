"""What a command says before its long work, on machines that cannot do it quickly."""

import sys
from contextlib import closing
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch

from maskconv.machine import world
from maskconv.machine.hardware import choose_hardware
from maskconv.runs.identity import Run
from maskconv.training import experiment, loop
from maskconv.training.reporting.console import show_log
from maskconv.training.reporting.monitor import LeaderMonitor, Outlook
from maskconv.utils.errors import UserError


@pytest.fixture
def unusable_cards(tmp_path, monkeypatch):
    """An nvidia-smi that lists three cards, and a torch that fails on them."""
    if sys.platform == "win32":
        pytest.skip("needs a shell script")

    def ones(*_, **__):
        raise RuntimeError("no kernel image\nand more")

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho Old, 570.86; echo New, 570.86; echo New, 570.86\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch, "ones", ones)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


@pytest.mark.parametrize("torch_lists_them", [False, True])
def test_an_unusable_card_stops_the_command(unusable_cards, monkeypatch, torch_lists_them):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: torch_lists_them)
    for device in ("auto", "cuda"):
        with pytest.raises(UserError, match=r"no kernel image\n.*: Old, 570.86; New, 570.86\.\nInstall .*device=cpu"):
            choose_hardware(device, "auto")
    assert choose_hardware("cpu", "auto").device.type == "cpu"


def test_a_hidden_card_or_none_leaves_the_cpu(unusable_cards, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert choose_hardware("auto", "auto").device.type == "cpu"
    (tmp_path / "nvidia-smi").unlink()
    assert choose_hardware("auto", "auto").device.type == "cpu"


def test_the_forecast_counts_the_later_runs_and_the_evaluations(configure, monkeypatch, capsys):
    clock = [0.0]
    monkeypatch.setattr(loop, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(loop.LeaderMonitor, "step_done", lambda _: clock.append(clock.pop() + 60))
    experiment.train_arms(configure("epochs=3", "data.test_limit=96"))
    # An epoch is 4 steps of a minute, and 6 forward passes at a third of that. 5 of the 12 steps are done.
    first = next(line for line in capsys.readouterr().out.splitlines() if "Expected" in line)
    assert "10.5 min for this run, 28.5 min in total" in first


@pytest.mark.parametrize(
    ("data", "device", "hours", "is_advised"),
    [
        ("cifar100", "cpu", 6.1, True),
        ("cifar100", "cpu", 5.9, False),
        ("cifar100", "cuda", 6.1, False),
        ("folder", "cpu", 6.1, False),
    ],
)
def test_over_six_hours_of_cifar_on_a_cpu_get_advice(configure, capsys, data, device, hours, is_advised):
    run = Run(configure(f"data={data}"), "stock", 0, {"device": device}, {})
    run.folder.mkdir(parents=True)
    model = torch.nn.Identity()
    with show_log(True), closing(LeaderMonitor(run, model, model, Outlook(later_runs=1), 0, 100, 10)) as monitor:
        monitor.pace_known(0, hours * 3600 / 200)
    shown = capsys.readouterr().out
    assert f"{hours} h in total" in shown
    assert ("experiment=small" in shown) is is_advised


def test_processes_wait_out_a_slow_download(monkeypatch):
    asked = {}
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(world.dist, "init_process_group", lambda backend, timeout: asked.update({backend: timeout}))
    monkeypatch.setattr(world.atexit, "register", lambda _: None)
    world.join_world(torch.device("cuda"))
    assert asked["nccl"] > timedelta(seconds=170e6 / 30e3)  # the archive at 30 kB/s
