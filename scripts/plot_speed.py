"""Plot speed against sparsity from the results of benchmark_step.py."""

import argparse
import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from maskconv.utils.files import atomic_path

CURVES = {  # the start of a row's label, before its sparsity
    "uniform ": ("maskconv", {"marker": "o", "color": "C0"}),
    "SparseProp, uniform ": ("SparseProp", {"marker": "s", "color": "C1"}),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    results = json.loads(options.results.read_text(encoding="utf-8"))
    if results.get("format_version") != 1 or "uniform" not in results["cases"]:
        parser.error(f"{options.results} lacks the case 'uniform' of this version of benchmark_step.py; run that first")
    rows = results["cases"]["uniform"] + results["cases"].get("sparseprop", [])

    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.axhline(1, color="0.4", linewidth=1, label="stock")
    for start, (name, style) in CURVES.items():
        points = [
            (int(match[1]), row["ratio"]) for row in rows if (match := re.fullmatch(start + r"(\d+)%", row["label"]))
        ]
        if points:
            axes.plot(*zip(*points, strict=True), label=name, **style)  # type: ignore[arg-type]
    setup = results["setup"]
    axes.set_title(f"ResNet50 training step, {setup['hardware']}, threads: {setup['threads']}", fontsize=10)
    axes.set(xlabel="Weights removed from every layer, %", ylabel="Speed against stock", xlim=(0, 100), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    with atomic_path(options.picture) as partial:
        figure.savefig(partial, dpi=130)


if __name__ == "__main__":
    main()
