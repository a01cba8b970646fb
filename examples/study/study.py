"""How much of a network can gradual pruning remove? In this folder: `python study.py [key=value ...]`."""

import sys

from maskconv.cli import FAILED_CHECK, main

SETTINGS = [
    "model.name=network:Net",
    "data.name=shapes:load",
    *("data.image_size=16", "augment.crop=2", "augment.cutout=0", "augment.cutmix=1"),
    *("optimizer.schedule=step", "optimizer.milestones=[0.6,0.85]", "epochs=12", "batch_size=32"),
    # A sweep: each sparsity is a job, and they share each seed's baseline.
    *("mask=gradual_90", "mask.name=gradual", "mask.sparsity=0.5,0.8,0.95", "seeds=[0,1]"),
]


def run(overrides: list[str]) -> int:
    # A sparsity that costs too much accuracy is a finding, and belongs in the table.
    if (status := main(["train", "--multirun", *SETTINGS, *overrides, "output=runs"])) not in (0, FAILED_CHECK):
        return status
    return main(["compare", "runs"])


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
