"""Compare the standard ways to reach 90% sparsity on CIFAR-100: the table and plot of docs/methods.md."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from study import accuracy, difference, parse_overrides, print_table, train_case

from maskconv.runs.results import RunResult
from maskconv.utils.files import atomic_path

PLOT = Path(__file__).resolve().parents[1] / "docs" / "images" / "methods.png"
METHODS = {
    "Dense": ["mask=stock"],
    "Random": ["mask=random_90"],
    "Magnitude": ["mask=magnitude_90"],
    "SNIP": ["mask=snip_90"],
    "SynFlow": ["mask=synflow_90"],
    "Gradual": ["mask=gradual_90"],
    "RigL": ["mask=rigl_90"],
}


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
    overrides = parse_overrides(__doc__)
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
