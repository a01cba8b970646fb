"""Accuracy against speed for `optimize` and its peers on a trained CIFAR-100 ResNet50. Repeat the command to resume.

WEIGHTS is the checkpoint.pt of `python train.py mask=stock experiment=finetune`, or any file that model.weights takes.
Every file is made from training images, and is then judged on all test images and timed. Needs `pip install nncf`.
"""

import argparse
import functools
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import maskconv
from maskconv.config.compose import compose
from maskconv.data import load_dataset
from maskconv.deploy.loss import loss_from_logits
from maskconv.deploy.outcome import RUNTIME_NAMES
from maskconv.deploy.report import BLUE, GREY, ORANGE, STYLE
from maskconv.deploy.timing import time_interleaved
from maskconv.machine.allocator import tune_allocator
from maskconv.models import build_model, resolve_weights
from maskconv.runs.checkpoints import CHECKPOINT_FILE
from maskconv.training.experiment import train_arms
from maskconv.utils.files import atomic_path, save_tensors, write_text
from scripts.studies.compression import by_torch_pruning, prepared, training_sample
from scripts.studies.int8_peers import PEERS

ORT, OPENVINO = RUNTIME_NAMES
SAMPLES, FITTING, BATCH = 6144, 2048, 64
TRAINING = ["experiment=recover", "mask=stock", "data.test_limit=500"]
BASELINES = {ORT: "ort", OPENVINO: "nncf"}  # each runtime's own dense int8


class Row(NamedTuple):
    file: str
    runtime: str
    name: str
    label: str = ""  # in the picture


ROWS = [
    Row("float", ORT, "Dense float", "dense float"),
    Row("ort", ORT, "ONNX Runtime's int8", "ONNX Runtime's int8"),
    Row("int8", ORT, "`export_onnx`"),
    Row("budget-1", ORT, "`max_loss=1`", "max_loss=1"),
    Row("budget-3", ORT, "`max_loss=3`", "max_loss=3"),
    Row("budget-7", ORT, "`max_loss=7`", "max_loss=7"),
    Row("trained", ORT, "Half of the MACs, two epochs, int8", "half of the MACs,\ntrained for two epochs"),
    Row("float", OPENVINO, "Dense float"),
    Row("nncf", OPENVINO, "NNCF's int8", "NNCF's int8"),
    Row("torch-pruning", OPENVINO, "Torch-Pruning at 25% of the MACs, NNCF", "Torch-Pruning, NNCF"),
    Row("int8", OPENVINO, "`export_onnx`"),
    Row("budget-7", OPENVINO, "`max_loss=7`"),
]


class Files:
    """Each row's ONNX file, made when it is first asked for."""

    def __init__(self, weights: str, root: str | None, output: Path) -> None:
        self.weights, self.root, self.output = weights, root, output
        self.dataset = load_dataset("cifar100", root)
        self.batches = prepared(self.dataset, self.dataset.train.images[training_sample(self.dataset, SAMPLES)])
        self.fitting = self.batches[: FITTING // BATCH]
        self._makers: dict[str, Callable[[Path], Any]] = {
            "float": lambda path: maskconv.export_onnx(self._model(weights), self.fitting, path),
            "int8": lambda path: maskconv.export_onnx(self.path("float"), self.fitting, path, int8=True),
            "ort": lambda path: PEERS["ONNX Runtime"](self.path("float"), self.batches[:16], path),
            "nncf": lambda path: PEERS["NNCF"](self.path("float"), self.batches[:16], path),
            "torch-pruning": self._by_torch_pruning,
            "trained": self._trained,
            **{f"budget-{budget}": functools.partial(self._optimized, budget) for budget in (1, 3, 7)},
        }

    def path(self, name: str) -> Path:
        if not (path := self.output / f"{name}.onnx").exists():
            self._makers[name](path)
        return path

    def _model(self, weights: object) -> nn.Module:
        return build_model("resnet50", 100, "imagenet", str(weights)).eval()

    def _optimized(self, budget: float, path: Path) -> None:
        start = time.process_time()
        result = maskconv.optimize(self._model(self.weights), self.batches, self.output / "release", budget)
        write_text(
            path.with_suffix(".txt"), f"{result}\n{(time.process_time() - start) / 60:.1f} minutes of CPU time\n"
        )
        with atomic_path(path) as partial:
            shutil.copyfile(result.path, partial)

    def _by_torch_pruning(self, path: Path) -> None:
        by_torch_pruning(model := self._model(self.weights), self.fitting, macs=0.25)
        source = maskconv.export_onnx(model, self.fitting, path.with_stem(f"{path.stem}-float"))
        PEERS["NNCF"](source, self.batches[:16], path)

    def _trained(self, path: Path) -> None:
        if not (half := self.output / "half.pt").exists():
            model = maskconv.compress(self._model(self.weights), self.fitting, macs=0.5, pattern="channel")
            save_tensors(half, maskconv.shrink(model, self.fitting[0]).state_dict())
        root = [f"data.root='{self.root}'"] if self.root else []
        tune_allocator()
        train_arms(compose([*TRAINING, *root, f"model.weights='{half}'", f"output='{self.output / 'runs'}'"]))
        (checkpoint,) = self.output.glob(f"runs/*/{CHECKPOINT_FILE}")
        maskconv.export_onnx(self._model(checkpoint), self.fitting, path, int8=True)


def logits_of(row: Row, files: Files, test: Callable[[], list[Tensor]]) -> Tensor:
    """An int8 file may round otherwise in another runtime, so it is judged in each."""
    path, runtime = files.path(row.file), ORT if row.file == "float" else row.runtime
    record = files.output / f"{row.file}-in-{runtime}.pt"
    if not record.exists() or record.stat().st_mtime < path.stat().st_mtime:
        model = maskconv.OnnxModel(path, runtime)
        save_tensors(record, torch.cat([model(batch) for batch in test()]))
    return torch.load(record, weights_only=True)


def top1(logits: Tensor, files: Files) -> float:
    return 100 * float((logits.argmax(1) == files.dataset.test.labels).double().mean())


def print_table(logits: dict[Row, Tensor], accuracies: dict[Row, float], seconds: dict[Row, float]) -> None:
    by_file = {(row.file, row.runtime): row for row in ROWS}
    print("| File | Runtime | Top-1 | Lost | Estimated | ms | Against float | Against dense int8 |")
    print("| --- | --- | ---: | ---: | ---: | ---: | ---: | ---: |")
    for row, accuracy in accuracies.items():
        dense, baseline = (by_file[file, row.runtime] for file in ("float", BASELINES[row.runtime]))
        losses = f"{accuracies[dense] - accuracy:.2f} | {loss_from_logits(logits[dense], logits[row]).loss:.2f}"
        speeds = " | ".join(f"{seconds[other] / seconds[row]:.2f}×" for other in (dense, baseline))
        figures = f"{accuracy:.2f} | {losses} | {1e3 * seconds[row]:.0f} | {speeds}"
        print(f"| {row.name} | {RUNTIME_NAMES[row.runtime]} | {figures} |")


def draw(accuracies: dict[Row, float], seconds: dict[Row, float], path: Path) -> None:
    """A file that is far below the others stands at the lower edge, with its accuracy."""
    points = {row: (BATCH / seconds[row], accuracies[row]) for row in ROWS if row.label}
    ours = [point for row, point in points.items() if row.file.startswith("budget")]
    floor = min(accuracy for _, accuracy in ours) - 2
    with matplotlib.rc_context(STYLE):
        figure = Figure((7.5, 3.6), layout="constrained")
        axes = figure.add_subplot(xlabel="images a second", ylabel="top-1 (%)")
        axes.plot(*zip(*ours, strict=True), color=ORANGE, linewidth=1)
        for row, (speed, accuracy) in points.items():
            colour = ORANGE if row.file.startswith(("budget", "trained")) else GREY if row.file == "float" else BLUE
            place, below = (speed, max(accuracy, floor)), accuracy < floor
            axes.plot(*place, marker="v" if below else "o", color=colour)
            label = f"{row.label}: {accuracy:.1f}" if below else row.label
            offset, side = ((-7, -3), "right") if colour == BLUE and row.file != "nncf" else ((6, 4), "left")
            axes.annotate(label, place, offset, textcoords="offset points", color=colour, ha=side)
        axes.set_xlim(0, 1.3 * max(speed for speed, _ in points.values()))
        axes.margins(y=0.12)
        figure.savefig(path, dpi=130)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("--root", help="as data.root")
    parser.add_argument("--output", type=Path, default=Path("runs/deployment"))
    files_of_rows = list(dict.fromkeys(row.file for row in ROWS))
    parser.add_argument("--only", nargs="+", choices=files_of_rows, help="make and judge these files, and time none")
    options = parser.parse_args()

    files = Files(options.weights, options.root, options.output / resolve_weights("resnet50", options.weights))
    test = functools.cache(lambda: prepared(files.dataset, files.dataset.test.images))
    if options.only:
        for row in (row for file in options.only for row in ROWS if row.file == file):
            accuracy = top1(logits_of(row, files, test), files)
            print(f"{row.name} in {RUNTIME_NAMES[row.runtime]}: {accuracy:.2f}", flush=True)
        return
    logits = {row: logits_of(row, files, test) for row in ROWS}
    accuracies = {row: top1(logits[row], files) for row in ROWS}
    models = [maskconv.OnnxModel(files.path(row.file), row.runtime) for row in ROWS]
    seconds = dict(zip(ROWS, time_interleaved(models, files.batches[0].contiguous(), rounds=15), strict=True))
    print(f"Batches of {BATCH} on {torch.get_num_threads()} threads")
    print_table(logits, accuracies, seconds)
    draw(accuracies, seconds, files.output / "optimize.png")


if __name__ == "__main__":
    main()
