"""Keeping the masks of a weight-averaged copy equal to its model's."""

import functools
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel, get_swa_avg_fn

from maskconv.conv.base import FOLLOWERS, masked_layers
from maskconv.utils.arguments import check_module
from maskconv.utils.calling import Model


def follow_masks(average: Model, model: nn.Module) -> Model:
    """Give `average` the masks of `model`, now and whenever they change, and return it.

    `average` is a copy of the converted model, or any module that holds one, such as an `AveragedModel` or timm's
    `ModelEmaV3`. Its live weights are left alone. The link is not saved: make it again after loading.
    """
    for each in (average, model):
        check_module(each)
    layers = list(masked_layers(model).values())
    copies = [layer for layer in masked_layers(average).values() if layer not in layers]
    if not layers or [layer.weight.shape for layer in copies] != [layer.weight.shape for layer in layers]:
        raise ValueError(
            f"The average does not match the model: it has {len(copies)} masked layers of its own, and the model has "
            f"{len(layers)}. Convert the model first, then copy it."
        )
    for copy, layer in zip(copies, layers, strict=True):
        copy.set_mask(layer.mask)
        for each in layer._tied or (layer,):
            FOLLOWERS.setdefault(each, WeakSet()).add(copy)
    if isinstance(average, AveragedModel) and average.use_buffers:  # torch's averages cannot subtract bool tensors
        if average.multi_avg_fn is None:
            average.avg_fn = functools.partial(_average_one, average.avg_fn)
        else:
            average.multi_avg_fn = functools.partial(_average_many, average.multi_avg_fn)
    return average


def _average_one(function: Callable[..., Tensor] | None, average: Tensor, value: Tensor, count: Any) -> Tensor:
    return value if value.dtype == torch.bool else (function or get_swa_avg_fn())(average, value, count)


def _average_many(function: Callable[..., None], averages: list[Tensor], values: list[Tensor], count: Any) -> None:
    if values[0].dtype != torch.bool:  # they come grouped by dtype
        function(averages, values, count)
        return
    for average, value in zip(averages, values, strict=True):
        average.copy_(value)
