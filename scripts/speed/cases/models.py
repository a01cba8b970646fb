"""The whole step of ResNet50 under masks, and the other libraries' ways to prune it."""

from typing import Any

import torch_pruning
from torch import Tensor, nn
from torch.nn.utils import prune as torch_prune

import maskconv
from scripts.speed.bench import NO_SLOWER, TARGETS, Bench, Row, Surgery, speed_row


def masked(percent: float, budget: str = "uniform", **keywords: Any) -> Surgery:
    return lambda model, _: maskconv.prune(model, percent / 100, budget=budget, **keywords)


def convolutions(model: nn.Module) -> list[nn.Conv2d]:
    return [module for module in model.modules() if isinstance(module, nn.Conv2d)]


def with_torch_prune(model: nn.Module, _: Tensor) -> nn.Module:
    for layer in convolutions(model):
        torch_prune.l1_unstructured(layer, "weight", 0.5)
    return model


def with_torch_pruning(model: nn.Module, images: Tensor) -> nn.Module:
    importance = torch_pruning.importance.MagnitudeImportance()
    torch_pruning.pruner.MagnitudePruner(
        model, images[:1], importance, pruning_ratio=0.5, ignored_layers=[model.fc]
    ).step()
    return model


def with_shrink(model: nn.Module, images: Tensor) -> nn.Module:
    return maskconv.shrink(masked(50, pattern="channel")(model, images), images[:1])


def uniform(bench: Bench) -> list[Row]:
    arms = {f"uniform {percent}%": bench.step(masked(percent)) for percent in (10, 30, 50, 70, 80, 90, 95, 98)}
    targets = dict.fromkeys(arms, NO_SLOWER) | {f"uniform {percent}%": least for percent, least in TARGETS.items()}
    return bench.compare(arms, targets if bench.on_cpu else None)


def dense(bench: Bench) -> list[Row]:
    ours = 'uniform 50%, `kernel="dense"`'
    arms = {ours: bench.step(masked(50, kernel="dense")), "50%, `torch.nn.utils.prune`": bench.step(with_torch_prune)}
    return bench.compare(arms, {ours: 1 / 1.05})


def channels(bench: Bench) -> list[Row]:
    surgeries = {
        "half of the channels": masked(50, pattern="channel"),
        'half of the channels, `kernel="compact"`': masked(50, pattern="channel", kernel="compact"),
        "half of the channels, `shrink`": with_shrink,
        "half of the channels, Torch-Pruning": with_torch_pruning,
    }
    targets = {"half of the channels": 2.0} if bench.on_cpu else None
    rows = bench.compare({name: bench.step(surgery) for name, surgery in surgeries.items()}, targets)
    shrunk, theirs = (row.measured / 1000 for row in rows[2:])
    return [*rows, speed_row("`shrink` against Torch-Pruning's model", shrunk, theirs, 1 / 1.05)]
