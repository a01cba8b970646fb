"""Compare the standard ways to reach 90% sparsity on CIFAR-100: the table and plot of docs/results.md."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, stdev

from matplotlib.figure import Figure
from scipy import stats

from maskconv.config.compose import compose
from maskconv.machine.allocator import tune_allocator
from maskconv.runs.results import RunResult
from maskconv.training.experiment import train_arms
from maskconv.utils.files import atomic_path

PLOT = Path(__file__).resolve().parents[2] / "docs" / "images" / "methods.png"
METHODS = {
    "Dense": ["mask=stock"],
    "Random": ["mask=random_90"],
    "Magnitude": ["mask=magnitude_90"],
    "SNIP": ["mask=snip_90"],
    "SynFlow": ["mask=synflow_90"],
    "Gradual": ["mask=gradual_90"],
    "RigL": ["mask=rigl_90"],
}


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
        return "0"
    mean, low, high = paired_difference(results, reference)
    text = f"{mean:+.1f} ({low:+.1f} to {high:+.1f})"
    return f"**{text}**" if low > 0 or high < 0 else text


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(cells) + " |")


def plot(results: dict[str, list[RunResult]]) -> None:
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    finals, curves = figure.subplots(1, 2)
    for index, (name, runs) in enumerate(results.items()):
        colour = "black" if name == "Dense" else f"C{index - 1}"
        finals.plot([run.top1 for run in runs], [name] * len(runs), "o", color=colour, alpha=0.7)
        epochs = zip(*(run.history for run in runs), strict=True)
        means = [fmean(record.top1 for record in records) for records in epochs]
        curves.plot(range(1, len(means) + 1), means, color=colour, label=name)
    finals.set(xlabel="final test top-1 (%), a dot for each seed")
    finals.invert_yaxis()
    curves.set(xlabel="epoch", ylabel="test top-1 (%), mean of seeds")
    curves.legend(frameon=False, ncols=2)
    for axes in (finals, curves):
        axes.grid(alpha=0.3)
    with atomic_path(PLOT) as partial:
        figure.savefig(partial, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="train.py's key=value pairs, for every run")
    overrides = parser.parse_args().overrides
    results = {name: train_case([*case, *overrides]) for name, case in METHODS.items()}
    against = ["Dense", "Random", "Gradual"]
    rows = [
        [name, f"{runs[0].sparsity:.1%}", accuracy(runs), *(difference(runs, results[other]) for other in against)]
        for name, runs in results.items()
    ]
    print_table(["Method", "Sparsity", "Top-1", *(f"Against {other.lower()}" for other in against)], rows)
    plot(results)


if __name__ == "__main__":
    main()
