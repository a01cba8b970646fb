"""Several processes, and processes that die."""

import multiprocessing
import os
import random
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from maskconv.config.compose import compose
from maskconv.runs.checkpoints import read_checkpoint
from maskconv.runs.results import load_result
from maskconv.training.experiment import train_arms
from tests.training import workers

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL and a fork server")
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def processes():
    """Forks of a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.training.workers"])
    return context


def final_weights(output):
    (path,) = Path(output).glob("*/checkpoint.pt")
    return read_checkpoint(path)["model"]


def only_result(output):
    (path,) = Path(output).glob("*/result.json")
    return load_result(path)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_all(started):
    for process in started:
        process.start()
    for process in started:
        process.join(300)
        process.kill()
    return [process.exitcode for process in started]


def test_twenty_kills_lose_no_epoch_and_change_nothing(configure, processes, tmp_path):
    config = configure("mask=magnitude_50", "baseline=false", "epochs=24", "data.train_limit=32", "optimizer.lr=0.01")
    per_epoch, moments, journal = 2, random.Random(0), tmp_path / "steps"
    finished = 0
    for step in sorted(moments.randrange(2, 40) for _ in range(20)):
        journal.write_text("")
        arguments = config, step, moments.uniform(0, 4), journal
        assert run_all([processes.Process(target=workers.train_and_die, args=arguments)]) == [-signal.SIGKILL]
        begun = [int(line) for line in journal.read_text().split()]
        assert begun[0] >= finished
        finished = begun[-1] - begun[-1] % per_epoch
    whole = replace(config, output=str(tmp_path / "whole"))
    assert run_all([processes.Process(target=train_arms, args=(each,)) for each in (config, whole)]) == [0, 0]
    torch.testing.assert_close(final_weights(config.output), final_weights(whole.output), rtol=0, atol=0)
    assert not list(Path(config.output).glob("*/.*partial*"))


def run_ranks(processes, config, tmp_path, batch_norm):
    port = free_port()
    ranks = [(config, rank, port, batch_norm, tmp_path / f"rank{rank}.pt") for rank in range(2)]
    assert run_all([processes.Process(target=workers.train_as_rank, args=rank) for rank in ranks]) == [0, 0]
    return [torch.load(rank[-1], weights_only=True) for rank in ranks]


@pytest.mark.parametrize("recipe", ["", "optimizer.accumulate=3 optimizer.clip=0.5 optimizer.average=0.9"])
def test_two_ranks_match_one_process(configure, processes, tmp_path, recipe):
    config = configure("baseline=false", "data.test_limit=31", "twin_steps=1", *recipe.split())
    run_ranks(processes, config, tmp_path, batch_norm=False)
    with workers.without_batch_norm():
        (alone,) = train_arms(replace(config, output=str(tmp_path / "alone")))
    torch.testing.assert_close(final_weights(config.output), final_weights(tmp_path / "alone"), rtol=1e-4, atol=1e-6)
    together = only_result(config.output)
    assert (together.top1, together.top5, together.correct) == (alone.top1, alone.top5, alone.correct)
    assert together.history[-1].test_loss == pytest.approx(alone.history[-1].test_loss, rel=1e-5)
    assert together.history[-1].train_loss == pytest.approx(alone.history[-1].train_loss, rel=1e-5)


@pytest.mark.parametrize(
    "mask", ["mask=snip_90", "mask=rigl_90 mask.every=2", "mask=acdc_90", "mask=granet_90 mask.every=2"]
)
def test_ranks_end_with_equal_weights_masks_and_statistics(configure, processes, tmp_path, mask):
    first, second = run_ranks(processes, configure("baseline=false", *mask.split()), tmp_path, batch_norm=True)
    assert any(key.endswith(".mask") for key in first)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_two_ranks_distil_from_a_baseline_that_only_the_leader_has(configure, processes, tmp_path):
    config, port = configure("mask=feather_90", "mask.teacher=baseline", "epochs=1"), free_port()
    outputs = config.output, str(tmp_path / "other node")
    ranks = [(replace(config, output=outputs[rank]), rank, port, False, tmp_path / f"{rank}.pt") for rank in range(2)]
    assert run_all([processes.Process(target=workers.train_as_rank, args=rank) for rank in ranks]) == [0, 0]
    first, second = (torch.load(rank[-1], weights_only=True) for rank in ranks)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not Path(outputs[1]).exists()
    with workers.without_batch_norm():
        train_arms(replace(config, output=str(tmp_path / "alone")))
    (alone,) = (tmp_path / "alone").glob("*feather*/checkpoint.pt")
    torch.testing.assert_close(first, read_checkpoint(alone)["model"], rtol=1e-3, atol=1e-4)


MIXING = ("augment.mixup=1", "augment.cutmix=1")


@pytest.mark.parametrize("mask", ["mask=magnitude_90", "mask=rigl_90 mask.every=2"])
def test_the_command_resumes_bit_for_bit_on_the_sparse_kernel(tiny, tmp_path, mask):
    command = [*tiny, *mask.split(), *MIXING, "kernel=sparse", "baseline=false", "optimizer.lr=0.01"]
    launches = [("whole", None, 0, range(8)), ("parted", 3, 130, range(3)), ("parted", None, 0, range(3, 8))]
    for output, interrupt_after, status, steps in launches:
        with workers.sparse_kernel_must_run():
            outcome = workers.run_command([*command, f"output={tmp_path / output}"], interrupt_after)
        assert outcome[:2] == (status, [*steps])
    torch.testing.assert_close(final_weights(tmp_path / "parted"), final_weights(tmp_path / "whole"), rtol=0, atol=0)


def test_two_ranks_on_the_sparse_kernel_resume_and_match_one_dense_process(tiny, processes, tmp_path):
    command = [*tiny, *MIXING, "mask=magnitude_80", "baseline=false"]
    with workers.without_batch_norm():
        *_, alone = workers.run_command(command)

    def launch(output, interrupt_after=None):
        arguments, port = [*command, "kernel=sparse", f"output={tmp_path / output}"], free_port()
        ranks = [(arguments, rank, port, interrupt_after, tmp_path / f"rank{rank}.pt") for rank in range(2)]
        assert run_all([processes.Process(target=workers.run_sparse_command_as_rank, args=r) for r in ranks]) == [0, 0]
        first, second = (torch.load(rank[-1], weights_only=True) for rank in ranks)
        torch.testing.assert_close(first, second, rtol=0, atol=0)
        return first

    whole, stopped, resumed = launch("whole"), launch("parted", 3), launch("parted")
    assert (whole["status"], stopped["status"], resumed["status"]) == (0, 130, 0)
    assert stopped["steps"] + resumed["steps"] == [*range(8)]
    torch.testing.assert_close(resumed["model"], whole["model"], rtol=0, atol=0)
    torch.testing.assert_close(whole["model"], alone.state_dict(), rtol=1e-4, atol=1e-6)


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
def test_a_killed_rank_ends_the_job_and_the_same_command_resumes(tiny, tmp_path):
    overrides = [*tiny, "baseline=false", "epochs=12", "optimizer.lr=0.01"]

    def launch():
        address = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address, "train.py"]
        return subprocess.Popen([*command, *overrides], cwd=ROOT, stdout=subprocess.PIPE, text=True)

    output = Path(compose(overrides).output)
    with launch() as job:
        while not list(output.glob("*/checkpoint.pt")) and job.poll() is None:
            time.sleep(0.01)
        ranks = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        os.kill(int(ranks[-1]), signal.SIGKILL)
        job.communicate(timeout=120)
    assert job.returncode != 0
    with launch() as job:
        shown, _ = job.communicate(timeout=300)
    assert job.returncode == 0
    assert shown.count("Resuming at step") == shown.count("epoch 12/12") == 1
    assert only_result(output).epochs == 12
