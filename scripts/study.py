"""What the studies on real data share: training a case over seeds, and setting it against another."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy import stats

from maskconv.config.compose import compose
from maskconv.machine.allocator import tune_allocator
from maskconv.runs.results import RunResult
from maskconv.training.experiment import train_arms


def parse_overrides(description: str | None) -> list[str]:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("overrides", nargs="*", help="train.py's key=value pairs, for every run")
    return parser.parse_args().overrides


def train_case(overrides: Sequence[str]) -> list[RunResult]:
    """One arm over three seeds. Finished runs are reused, and several launches share the work."""
    tune_allocator()
    config = compose(
        ["experiment=small", "seeds=[0,1,2]", "baseline=false", "kernel=dense", "precision=float32", *overrides]
    )
    with contextlib.redirect_stdout(sys.stderr):  # standard output is for the table
        return train_arms(config)


def accuracy(results: Sequence[RunResult]) -> str:
    values = [result.top1 for result in results]
    return f"{fmean(values):.1f} ± {stdev(values):.1f}"


def paired_difference(results: Sequence[RunResult], reference: Sequence[RunResult]) -> tuple[float, float, float]:
    """The mean difference in top-1 between runs of the same seed, and its 95% t interval."""
    test = stats.ttest_rel([result.top1 for result in results], [result.top1 for result in reference])
    low, high = test.confidence_interval()
    return fmean(a.top1 - b.top1 for a, b in zip(results, reference, strict=True)), low, high


def difference(results: Sequence[RunResult], reference: Sequence[RunResult]) -> str:
    if results is reference:
        return ""
    mean, low, high = paired_difference(results, reference)
    text = f"{mean:+.1f} ({low:+.1f} to {high:+.1f})"
    return f"**{text}**" if low > 0 or high < 0 else text


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")
