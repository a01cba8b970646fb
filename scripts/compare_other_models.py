"""`compress` against magnitude pruning with new statistics, on two kinds of network that it was not tuned on.

Both are small, and are trained here on CIFAR-100 first: a few minutes each on one core.
"""

import argparse
import copy
from itertools import pairwise

import torch
import torch.nn.functional as F
from compare_compression import SAMPLES, prepared, top1, training_sample
from torch import Tensor, nn

import maskconv
from maskconv.data import load_dataset
from maskconv.machine.allocator import tune_allocator

WIDTHS, EPOCHS = (24, 48, 96, 192), 3


def depthwise() -> nn.Module:
    def unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Module:
        convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
        return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())

    layers = [unit(3, WIDTHS[0], 3, 2)]
    for narrow, wide in pairwise(WIDTHS):
        layers += [unit(narrow, narrow, 3, 2, narrow), unit(narrow, wide, 1)]
        layers += [unit(wide, wide, 3, 1, wide), unit(wide, wide, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTHS[-1], 100))


def without_norm() -> nn.Module:
    layers: list[nn.Module] = []
    for narrow, wide in pairwise((3, *WIDTHS)):
        layers += [nn.Conv2d(narrow, wide, 3, 2, 1), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(4 * WIDTHS[-1], 100))


def train(model: nn.Module, images: list[Tensor], labels: Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, total_steps=EPOCHS * len(images))
    for _ in range(EPOCHS):
        for batch, targets in zip(images, labels.split(len(images[0])), strict=True):
            optimizer.zero_grad()
            F.cross_entropy(model(batch), targets).backward()
            optimizer.step()
            schedule.step()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", help="as data.root")
    tune_allocator()
    dataset = load_dataset("cifar100", parser.parse_args().root)
    order = training_sample(dataset, len(dataset.train.labels))
    images, test = (prepared(dataset, pixels, 32) for pixels in (dataset.train.images[order], dataset.test.images))
    print("| Network | Dense | Removed | Magnitude | `compress` |\n| --- | ---: | ---: | ---: | ---: |")
    for build in (depthwise, without_norm):
        torch.manual_seed(0)
        dense = build().to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        train(dense, images, dataset.train.labels[order])
        baseline = top1(dense, test, dataset.test.labels)
        for sparsity in (0.5, 0.8):
            plain = maskconv.prune(copy.deepcopy(dense), sparsity)
            if build is depthwise:
                maskconv.recalibrate(plain, images, samples=SAMPLES)
            fitted = maskconv.compress(copy.deepcopy(dense), images, sparsity, samples=SAMPLES)
            cells = " | ".join(f"{top1(model, test, dataset.test.labels):.2f}" for model in (plain, fitted))
            print(f"| {build.__name__} | {baseline:.2f} | {sparsity:.0%} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
