"""How often `maskconv compare` fails a mask, on simulated answers. Nothing is trained.

Each test image has a chance of being answered rightly, from Beta(0.7, 0.3), which both arms share: top-1 is about 70%.
Each run's top-1 also moves by SEED_NOISE points of its own. The tolerance is 1 point.
"""

import argparse
from dataclasses import replace

import numpy as np

from maskconv.comparison import compare
from maskconv.runs.results import RunResult

SEED_NOISE = 0.3
_MEAN_TOP1 = 70


def simulated_run(random: np.random.Generator, ease: np.ndarray, mask: str, seed: int, loss: float) -> RunResult:
    hits = random.random(len(ease)) < ease
    # Turning a few answers, one way or the other, moves the expected top-1 by this many points.
    if (shift := random.normal(-loss, SEED_NOISE)) < 0:
        hits &= random.random(len(ease)) >= -shift / _MEAN_TOP1
    else:
        hits |= random.random(len(ease)) < shift / (100 - _MEAN_TOP1)
    return RunResult(
        *(mask, seed, "simulated", 100 * float(hits.mean()), None, 0.0, 1, 0.0, "cpu"),
        arm="stock" if mask == "stock" else "masked",
        generated_data=True,
        recipe={"data.test_images": len(ease), "data.chance": 1.0},
        correct=(hits.astype(np.uint8) + ord("0")).tobytes().decode(),
    )


def rates(images: int, seeds: int, loss: float, paired: bool, trials: int) -> tuple[float, float]:
    """The shares of comparisons that fail, and that say REGRESSION, if the mask really costs `loss` points."""
    random, failures, regressions = np.random.default_rng([images, seeds]), 0, 0
    for _ in range(trials):
        ease = random.beta(0.7, 0.3, images)
        arms = ("stock", 0.0), ("masked", loss)
        runs = [simulated_run(random, ease, mask, seed, cost) for mask, cost in arms for seed in range(seeds)]
        row = compare(runs if paired else [replace(run, correct=None) for run in runs]).rows[1]
        failures += not row.ok
        regressions += row.verdict is not None and row.verdict.outcome == "REGRESSION"
    return failures / trials, regressions / trials


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    trials = parser.parse_args().trials
    print("| Real loss | Test images | 1 seed | 2 seeds | 5 seeds |\n| ---: | ---: | ---: | ---: | ---: |")
    for loss, images in ((0, 50), (0, 200), (0, 2000), (0, 10_000), (3, 10_000)):
        cells = (
            " / ".join(f"{rates(images, seeds, loss, paired, trials)[0]:.1%}" for paired in (True, False))
            for seeds in (1, 2, 5)
        )
        print(f"| {loss} | {images:,} | {' | '.join(cells)} |", flush=True)
    print(f"Of the last row, REGRESSION with one seed: {rates(10_000, 1, 3, True, trials)[1]:.1%}")


if __name__ == "__main__":
    main()
