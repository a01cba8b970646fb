"""How many points of top-1 a smaller classifier loses, with labels or without."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.samples import for_model
from maskconv.deploy.runtimes import OnnxModel
from maskconv.utils.examples import outputs_on
from maskconv.utils.files import StrPath


@dataclass(frozen=True)
class Loss:
    """Points of top-1 lost, and their 95% interval. Without labels, it is an estimate."""

    loss: float
    interval: tuple[float, float]
    samples: int
    labelled: bool


def estimate_loss(dense: nn.Module | StrPath, smaller: nn.Module | StrPath, batches: Iterable[Any]) -> Loss:
    """The points of top-1 that `smaller` loses against `dense`. Either may be a module or an ONNX file."""
    models = [model if isinstance(model, nn.Module) else OnnxModel(model) for model in (dense, smaller)]
    logits, labels = [], []
    for batch in batches:
        input, *target = batch if isinstance(batch, tuple | list) else (batch,)
        logits.append(torch.stack([outputs_on(model, [for_model(input, model)])[0].cpu() for model in models]))
        labels += target[:1]
    return loss_from_logits(*torch.cat(logits, 1), torch.cat(labels) if labels else None)


def loss_from_logits(dense: Tensor, smaller: Tensor, labels: Tensor | None = None) -> Loss:
    truth = dense.softmax(1) if labels is None else torch.eye(dense.shape[1])[labels]
    each = 100 * (truth.gather(1, dense.argmax(1, True)) - truth.gather(1, smaller.argmax(1, True)))
    mean, margin = float(each.mean()), 1.96 * float(each.std()) / math.sqrt(len(each))
    return Loss(mean, (mean - margin, mean + margin), len(each), labels is not None)
