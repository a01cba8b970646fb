"""The step that train.py takes under a channel mask, against the shrunk stock model's and the full stock model's.

The arms run in turn, on generated images. Exits with status 1 if the step takes over 1.1 times the shrunk model's.
"""

import argparse
import sys
from dataclasses import replace
from functools import partial

import torch
from speed.bench import Bench

import maskconv
from maskconv.config.compose import compose
from maskconv.machine.allocator import tune_allocator
from maskconv.machine.world import World
from maskconv.runs.identity import plan_runs
from maskconv.training.arms import Learner, build_learner
from maskconv.training.engine import Engine
from maskconv.training.experiment import open_session
from maskconv.training.optimizers import build_optimizer
from maskconv.training.precision import hardware_for

TARGET = 1.1
DEFAULTS = ["mask=channel_50", "data=synthetic", "batch_size=64", "baseline=false", "precision=float32"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help=f"train.py's key=value pairs, after {' '.join(DEFAULTS)}")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cpu-time", action="store_true", help="time the process, for one thread on a busy machine")
    arguments = parser.parse_args()

    tune_allocator()
    config = compose([*DEFAULTS, *arguments.overrides])
    hardware = hardware_for(config)
    session = open_session(config, hardware, World())
    run = plan_runs(config, session.dataset, hardware, 1)[0]
    batch, length = session.batches.train(run.seed, 0), config.epochs * session.batches.per_epoch
    masked = build_learner(run, session)
    shrunk = maskconv.shrink(masked.model, batch[0][:1])
    learners = {
        config.mask.name: masked,
        "shrunk": Learner(shrunk, build_optimizer(shrunk, config.optimizer)),
        "stock": build_learner(replace(run, arm="stock"), session),
    }
    engines = {name: Engine(learner, config, length, hardware, World()) for name, learner in learners.items()}
    steps = {name: partial(engine.train_step, batch, 0) for name, engine in engines.items()}
    bench = Bench(str(hardware.device), torch.get_num_threads(), arguments.rounds, arguments.cpu_time)
    times = bench.medians({**steps})

    print(f"{config.model.name}, batch {config.batch_size}, {hardware}; medians of {arguments.rounds} rounds or more\n")
    print("| Model | Step, ms | Against shrunk | Against stock |\n| --- | --- | --- | --- |")
    for name, seconds in times.items():
        print(f"| {name} | {1000 * seconds:.1f} | {seconds / times['shrunk']:.2f} | {seconds / times['stock']:.2f} |")
    missed = times[config.mask.name] > TARGET * times["shrunk"]
    print(f"\nTarget: at most {TARGET} times the shrunk model's step. {'Missed' if missed else 'Met'}.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
