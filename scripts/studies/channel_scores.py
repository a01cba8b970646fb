"""Top-1 of a trained CIFAR-100 ResNet50 that has lost 15% of its channels by each score, with new statistics.

The weights are those of `python train.py mask=stock experiment=finetune`.
"""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
import torch_pruning
from torch import Tensor, nn

import maskconv
from maskconv.data import load_dataset
from maskconv.models import build_model

SHARE, SIDE = 0.15, 64


def with_torch_pruning(model: nn.Module, example: Tensor) -> None:
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    torch_pruning.pruner.BasePruner(model, example, importance, pruning_ratio=SHARE, ignored_layers=[model.fc]).step()


def with_maskconv(score: str | None, model: nn.Module, example: Tensor) -> None:
    maskconv.prune(model, SHARE, score, pattern="channel", example_input=example, kernel="dense")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="the folder that holds CIFAR-100")
    parser.add_argument("weights", help="a .pth or .safetensors file")
    arguments = parser.parse_args()
    data = load_dataset("cifar100", arguments.root, test_limit=1000)
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (data.mean, data.std))
    chosen = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))[:512]
    train, test = (
        F.interpolate((images / 255 - mean) / std, SIDE, mode="bilinear").split(128)
        for images in (data.train.images[chosen], data.test.images)
    )
    methods = {
        "dense": None,
        "magnitude": partial(with_maskconv, "magnitude"),
        "random": partial(with_maskconv, "random"),
        "Torch-Pruning": with_torch_pruning,
        "the default": partial(with_maskconv, None),
    }
    for name, prune in methods.items():
        torch.manual_seed(0)
        model = build_model("resnet50", len(data.classes), "imagenet", arguments.weights).eval()
        if prune is not None:
            prune(model, train[0][:1])
            maskconv.recalibrate(model, train, progress=False)
        with torch.no_grad():
            predictions = torch.cat([model(images).argmax(1) for images in test])
        print(f"{name:14} {100 * (predictions == data.test.labels).float().mean():.1f}", flush=True)


if __name__ == "__main__":
    main()
