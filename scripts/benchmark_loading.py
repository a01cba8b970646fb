"""The share of an epoch that goes to loading and augmentation. Arguments are train.py's key=value pairs."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

from maskconv.config.compose import compose
from maskconv.machine.allocator import tune_allocator
from maskconv.machine.world import World
from maskconv.runs.identity import plan_runs
from maskconv.training.arms import build_learner
from maskconv.training.engine import Engine
from maskconv.training.experiment import open_session
from maskconv.training.precision import hardware_for

Value = TypeVar("Value")
WARM_UP, ROUNDS = 1, 3


def main() -> None:
    tune_allocator()
    config = compose(["baseline=false", *sys.argv[1:]])
    hardware = hardware_for(config)

    def timed(work: Callable[[], Value]) -> tuple[Value, float]:
        start = time.perf_counter()
        value = work()
        if hardware.device.type != "cpu":
            torch.accelerator.synchronize()
        return value, time.perf_counter() - start

    session, opening = timed(lambda: open_session(config, hardware, World()))
    batches = session.batches
    run = plan_runs(config, session.dataset, hardware, 1)[0]
    engine = Engine(build_learner(run, session), config, config.epochs * batches.per_epoch, hardware, World())

    def load_epoch(epoch: int) -> None:
        for step in range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch):
            batches.train(0, step)

    rounds = []
    for index in range(WARM_UP + ROUNDS):
        _, loading = timed(partial(load_epoch, index))
        _, step = timed(partial(engine.train_step, batches.train(0, index), index))
        rounds.append((loading, step * batches.per_epoch))
    loading, training = (statistics.median(times) for times in zip(*rounds[WARM_UP:], strict=True))
    print(f"{hardware}; opening the data took {opening:.1f} s, once")
    print(f"An epoch: {loading:.2f} s of loading and augmentation; {training:.0f} s of steps, from {ROUNDS} timed ones")
    print(f"Share: {loading / (loading + training):.2%}")


if __name__ == "__main__":
    main()
