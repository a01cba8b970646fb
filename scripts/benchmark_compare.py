"""Measure how long `maskconv compare` takes on a sweep, and how that grows with the number of recipes.

The results are made up. Each recipe has a baseline and a mask, with 200 epochs of history and ResNet50's 53 layers.
Times are the CPU time of the whole command. Exits with status 1 if a target is missed.
"""

import argparse
import random
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from maskconv.runs.results import EpochRecord, LayerRecord, RunResult

EPOCHS, LAYERS = 200, 53
MAX_SECONDS_FOR_400, MAX_GROWTH = 60.0, 1.3


def write_sweep(folder: Path, recipes: int, seeds: int) -> None:
    noise = random.Random(0)
    history = [EpochRecord(n, 4 / n, n / 2, 4 / n, 78 - 70 / n, 94.0, 30.0) for n in range(1, EPOCHS + 1)]
    layers = [LayerRecord(f"layer{n}.conv", 1000, noise.randrange(200)) for n in range(LAYERS)]
    stock = RunResult("stock", 0, "cifar100", 78.0, 94.0, 0.0, EPOCHS, 1.0, "cpu", arm="stock", history=history)
    arms = (replace(stock, macs=10**9), replace(stock, mask="erk_90", arm="masked", sparsity=0.9, macs=10**8))
    for index in range(recipes):
        recipe = {"model.name": "resnet50", "optimizer.lr": (index + 1) / 1000} | {f"key{n}": n for n in range(25)}
        for seed in range(seeds):
            for arm in arms:
                run = replace(arm, seed=seed, top1=noise.gauss(78, 0.1), recipe=recipe, layers=layers)
                run.save(folder / f"{index}-{arm.mask}-{seed}")


def seconds_for(recipes: int, seeds: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        write_sweep(Path(folder), recipes, seeds)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        subprocess.run([sys.executable, "-m", "maskconv", "compare", folder], check=True, stdout=subprocess.DEVNULL)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    seeds = parser.parse_args().seeds
    seconds = {recipes: seconds_for(recipes, seeds) for recipes in (40, 400, 1200)}
    for recipes, spent in seconds.items():
        print(f"{recipes:>5} recipes: {spent:5.1f} s")
    growth = ((seconds[1200] - seconds[400]) / 800) / ((seconds[400] - seconds[40]) / 360)
    print(f"A further recipe costs {growth:.2f} times as much past 400 as before (target: at most {MAX_GROWTH}).")
    return int(seconds[400] > MAX_SECONDS_FOR_400 or growth > MAX_GROWTH)


if __name__ == "__main__":
    sys.exit(main())
