"""What pruning keeps of a trained CIFAR-100 ResNet50, without training and with it. Repeat the command to resume.

WEIGHTS is the checkpoint.pt of `python train.py mask=stock experiment=finetune`, or any file that model.weights takes.
"""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
import torch_pruning
from torch import Tensor, nn
from torch.nn.utils import prune

import maskconv
from maskconv.config.compose import compose
from maskconv.data import Dataset, load_dataset
from maskconv.machine.allocator import tune_allocator
from maskconv.models import build_model, resolve_weights
from maskconv.training.experiment import train_arms
from maskconv.utils.files import save_tensors, write_text

SIDE, SAMPLES = 64, 2048
GOALS: dict[str, dict] = {
    "80%": {"sparsity": 0.8},
    "50%": {"sparsity": 0.5},
    "90%": {"sparsity": 0.9},
    "2:4": {"pattern": "2:4"},
    "30% of MACs, by channels": {"macs": 0.3, "pattern": "channel"},
}
EPOCHS = {"80%": 2, "50%": 1, "90%": 2, "30% of MACs, by channels": 1}
# Gradual pruning gets as many updates as GraNet makes in one epoch.
SCHEDULES = ["magnitude_90", "gradual_90 mask.every=20", "granet_90", "acdc_90", "st3_90", "feather_90", "compress_90"]


def prepared(dataset: Dataset, pixels: Tensor, side: int = SIDE) -> list[Tensor]:
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (dataset.mean, dataset.std))
    batches = (F.interpolate((part / 255 - mean) / std, side, mode="bilinear") for part in pixels.split(64))
    return [batch.contiguous(memory_format=torch.channels_last) for batch in batches]


def training_sample(dataset: Dataset, count: int) -> Tensor:
    return torch.randperm(len(dataset.train.labels), generator=torch.Generator().manual_seed(0))[:count]


@torch.no_grad()
def top1(model: nn.Module, batches: list[Tensor], labels: Tensor) -> float:
    model.eval()
    return round(100 * float((torch.cat([model(x).argmax(1) for x in batches]) == labels).float().mean()), 2)


def by_torch_prune(model: nn.Module, batches: list[Tensor], sparsity: float) -> None:
    weights = [(layer, "weight") for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    model.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]  # it takes no other
    prune.global_unstructured(weights, prune.L1Unstructured, amount=sparsity)
    for layer, name in weights:
        prune.remove(layer, name)
    maskconv.recalibrate(model, batches)


def by_torch_pruning(model: nn.Module, batches: list[Tensor], macs: float) -> None:
    """The same share of each group's channels, raised in small steps until the MACs are gone."""
    example, importance = batches[0][:1], torch_pruning.importance.GroupMagnitudeImportance()
    allowed = (1 - macs) * maskconv.summary(model, example).macs
    pruner = torch_pruning.pruner.MetaPruner(
        model, example, importance, pruning_ratio=0.5, iterative_steps=100, ignored_layers=[model.fc]
    )
    while maskconv.summary(model, example).macs > allowed:
        pruner.step()
    maskconv.recalibrate(model, batches)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights")
    parser.add_argument("overrides", nargs="*", help="train.py's key=value pairs, for the runs that train")
    parser.add_argument("--root", help="as data.root")
    parser.add_argument("--output", type=Path, default=Path("runs/compression"))
    parser.add_argument("--train", action="store_true", help="also train, for one or two epochs each: hours on a CPU")
    parser.add_argument("--only", action="append", metavar="TEXT", help="the rows with this in their name")
    options = parser.parse_intermixed_args()

    def without_training(name: str, method: Callable[..., object], keep: Path | None = None) -> None:
        record = options.output / f"{name.replace(':', ' of ')}.json"
        if not record.exists() or json.loads(record.read_bytes()).get("weights") != digest:
            model = build_model("resnet50", 100, "imagenet", options.weights).eval()
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            start = time.process_time()
            method(model, calibration)
            minutes = (time.process_time() - start) / 60
            if keep is not None:
                save_tensors(keep, model.state_dict())
            accuracy = top1(model, test, dataset.test.labels)
            write_text(record, json.dumps({"top1": accuracy, "minutes": minutes, "weights": digest}))
        print("| {} | {top1:.2f} | {minutes:.1f} |".format(name, **json.loads(record.read_bytes())), flush=True)

    def with_training(name: str, weights: object, epochs: int, *overrides: str) -> None:
        common = ["experiment=recover", f"epochs={epochs}", "baseline=false", f"output='{options.output}'"]
        common.append("precision=float32")
        root = [f"data.root='{options.root}'"] if options.root else []
        (result,) = train_arms(compose([*common, *root, f"model.weights='{weights}'", *overrides, *options.overrides]))
        print(f"| {name} | {result.top1:.2f} | {result.sparsity:.1%} | {result.epochs} |", flush=True)

    untrained: list[tuple] = [("dense", lambda *_: None)]
    trained: list[tuple] = [(f"dense, epochs={epochs}", options.weights, epochs, "mask=stock") for epochs in (1, 2)]
    teacher = f"mask.teacher='{options.weights}'", "mask.feature_weight=4"
    for index, (name, goal) in enumerate(GOALS.items()):
        file = options.output / f"compressed-{index}.pt"
        untrained.append((f"compress, {name}", partial(maskconv.compress, **goal), file))
        if name in EPOCHS:
            trained.append((f"compress, {name}", file, EPOCHS[name], "mask=file", f"mask.path='{file}'", *teacher))
    untrained += [(f"torch.nn.utils.prune, {s:.0%}", partial(by_torch_prune, sparsity=s)) for s in (0.5, 0.8, 0.9)]
    untrained += [("Torch-Pruning, 30% of MACs", partial(by_torch_pruning, macs=0.3))]
    trained += [(schedule, options.weights, 1, *f"mask={schedule}".split()) for schedule in SCHEDULES]

    names = [row[0] for row in untrained + (trained if options.train else [])]
    for text in options.only or ():
        if not any(text in name for name in names):
            parser.error(f"no row has {text!r} in its name. Add --train, or choose from: {'; '.join(names)}")
    wanted = {name for name in names if any(text in name for text in options.only or [""])}

    tune_allocator()
    digest, dataset = resolve_weights("resnet50", options.weights), load_dataset("cifar100", options.root)
    calibration = prepared(dataset, dataset.train.images[training_sample(dataset, SAMPLES)])
    test = prepared(dataset, dataset.test.images)
    print("| Method | Top-1 | Minutes of CPU time |\n| --- | ---: | ---: |")
    for row in untrained:
        if row[0] in wanted:
            without_training(*row)
    if options.train:
        print("\n| Method, one seed | Top-1 | Sparsity | Epochs |\n| --- | ---: | ---: | ---: |")
        for row in trained:
            if row[0] in wanted:
                with_training(*row)


if __name__ == "__main__":
    main()
