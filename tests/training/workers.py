"""What the child processes of test_processes.py run."""

import os
import signal
import threading
import time
from contextlib import contextmanager, nullcontext
from unittest import mock

import torch
import torch._dynamo  # the first optimizer would import it, slowly, in every child
from torch import nn

from maskconv.cli import main
from maskconv.kernels.sparse import SparsePlan
from maskconv.training.engine import Engine
from maskconv.training.experiment import train_arms

train_step = Engine.train_step


def train_and_die(config, at_step, delay_in_steps, journal):
    """Die some time after `at_step`: in a later step, an evaluation or the writing of a checkpoint."""
    armed = []

    def watched(engine, batch, step):
        with journal.open("a") as file:
            print(step, file=file)
        if armed and step >= at_step + 4:
            time.sleep(60)
        start = time.perf_counter()
        figures = train_step(engine, batch, step)
        if step >= at_step and not armed:
            armed.append(step)
            delay = delay_in_steps * (time.perf_counter() - start)
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return figures

    with mock.patch.object(Engine, "train_step", watched):
        train_arms(config)


def without_batch_norm():
    def build(name, classes, *_, **__):
        layers = nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Flatten(), nn.Linear(128, classes)
        return nn.Sequential(*layers)

    return mock.patch("maskconv.training.arms.build_model", build)


@contextmanager
def sparse_kernel_must_run():
    """Every pass that the sparse kernel is given must be computed by it: None would hand it to the dense one."""
    computed = {"forward": [], "backward": []}

    def watched(name):
        original = getattr(SparsePlan, name)

        def method(*arguments):
            values = original(*arguments)
            computed[name].append(values is not None)
            return values

        return mock.patch.object(SparsePlan, name, method)

    with watched("forward"), watched("backward"):
        yield
    assert set(computed["forward"]) == set(computed["backward"]) == {True}


def run_command(arguments, interrupt_after=None):
    """`train.py` with these arguments. Returns its exit status, the steps that it took and the last model."""
    steps, models = [], []

    def watched(engine, batch, step):
        steps.append(step)
        models.append(engine.model)
        if step + 1 == interrupt_after:
            signal.raise_signal(signal.SIGINT)
        return train_step(engine, batch, step)

    with mock.patch.object(Engine, "train_step", watched):
        try:
            status = main(["train", *arguments])
        except SystemExit as stop:
            status = stop.code
    return status, steps, models[-1]


def become_rank(rank, port):
    os.environ.update(
        MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2", RANK=str(rank), LOCAL_RANK=str(rank)
    )


def run_sparse_command_as_rank(arguments, rank, port, interrupt_after, outcome):
    become_rank(rank, port)
    with without_batch_norm(), sparse_kernel_must_run():
        status, steps, model = run_command(arguments, interrupt_after)
    torch.save({"status": status, "steps": steps, "model": model.state_dict()}, outcome)


def train_as_rank(config, rank, port, batch_norm, final_state):
    become_rank(rank, port)
    models = []

    def watched(engine, batch, step):
        models.append(engine.model)
        return train_step(engine, batch, step)

    with mock.patch.object(Engine, "train_step", watched), nullcontext() if batch_norm else without_batch_norm():
        train_arms(config)
    torch.save(models[-1].state_dict(), final_state)
