"""Time the steps that train.py takes, batch included: stock, masked, under torch.nn.utils.prune, and by channel.

The arms take turns, a burst of steps at a time, so that the host runs ahead of the device as it does in training.
"""

import argparse
import itertools
import json
from dataclasses import replace
from pathlib import Path

import torch

from maskconv.cli import exit_status
from maskconv.config.compose import compose
from maskconv.config.schema import Config
from maskconv.machine.allocator import tune_allocator
from maskconv.machine.world import World
from maskconv.runs.identity import Run
from maskconv.runs.results import Arm
from maskconv.training.arms import Session, build_learner
from maskconv.training.engine import Engine
from maskconv.training.experiment import open_session
from maskconv.training.precision import hardware_for
from maskconv.utils.files import write_text
from scripts.speed.bench import Bench, Step

# The channel arm warms up first: its first step narrows the model, which discards all that has been compiled.
ARMS: dict[str, tuple[str, Arm]] = {
    "`channel_50`": ("channel_50", "masked"),
    "`magnitude_50`": ("magnitude_50", "masked"),
    "`torch.nn.utils.prune`": ("magnitude_50", "reference"),
    "stock": ("stock", "stock"),
}


def burst(config: Config, arm: Arm, session: Session, length: int) -> Step:
    seed, batches = config.seeds[0], session.batches
    learner = build_learner(Run(config, arm, seed, {}, {}), session)
    engine = Engine(learner, config, config.epochs * batches.per_epoch, session.hardware, session.world)
    steps = itertools.count()

    def take() -> None:
        for step in itertools.islice(steps, length):
            engine.train_step(batches.train(seed, step), step)

    return take


def measure(options: argparse.Namespace) -> int:
    config = compose(options.overrides)
    hardware = hardware_for(config)
    session = open_session(config, hardware, World())
    bursts = {
        label: burst(replace(config, mask=compose([f"mask={mask}"]).mask), arm, session, options.steps)
        for label, (mask, arm) in ARMS.items()
    }
    times = Bench(str(hardware.device), torch.get_num_threads(), options.rounds, cpu_time=False).medians(bursts)
    milliseconds = {label: 1000 * times[label] / options.steps for label in reversed(ARMS)}
    print(f"{config.model.name}, batch {session.batches.size}, {hardware}\n")
    print("| Arm | ms a step | Time against stock |\n| --- | ---: | ---: |")
    for label, value in milliseconds.items():
        print(f"| {label} | {value:.1f} | {value / milliseconds['stock']:.2f} |")
    if options.output:
        write_text(options.output, json.dumps({"batch": session.batches.size, "milliseconds": milliseconds}))
    return 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="train.py's key=value pairs, such as cuda_graphs=true")
    parser.add_argument("--steps", type=int, default=20, help="in a burst")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output", type=Path, help="a JSON file for the times")
    options = parser.parse_intermixed_args()
    if min(options.steps, options.rounds) < 1:
        parser.error("--steps and --rounds must be at least 1")
    tune_allocator()
    return exit_status(lambda: measure(options))


if __name__ == "__main__":
    raise SystemExit(main())
