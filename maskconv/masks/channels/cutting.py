"""Finding the live channels of linear, grouped and transposed layers, and cutting channels out of a model."""

from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor, nn

from maskconv.masks.channels.graph import Slot
from maskconv.masks.channels.sizes import resizing
from maskconv.masks.patterns import by_filter, filter_shape
from maskconv.utils.private import _ConvNd

WeightLayer = _ConvNd | nn.Linear
Side = Literal["in", "out"]


def groups_of(layer: WeightLayer) -> int:
    return 1 if isinstance(layer, nn.Linear) else layer.groups


def is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, _ConvNd) and 1 < layer.groups == layer.in_channels == layer.out_channels


def channel_axis(layer: WeightLayer) -> int:
    """Counted from the end, so that it holds for batched and unbatched activations."""
    return 1 - layer.weight.dim()


def live_channels(layer: WeightLayer, side: Side) -> Tensor:
    """For each channel on one side of `layer`, whether any of its weights is not zero."""
    live = by_filter(layer.weight != 0, layer).unflatten(0, (groups_of(layer), -1))
    return live.any((2 if side == "out" else 1, 3)).flatten()


def add_bias(layer: WeightLayer) -> Tensor:
    """The bias of `layer`, which gets one of zeros if it has none."""
    if layer.bias is None:
        layer.bias = nn.Parameter(layer.weight.new_zeros(filter_shape(layer)[0]), layer.weight.requires_grad)
    return layer.bias


def cut(model: nn.Module, kept: Mapping[Slot, Tensor]) -> None:
    """Leave only the marked channels in each slot, in place. The groups of a layer must lose equally many."""
    with resizing(model):
        for slot, stays in kept.items():
            owner, _, attribute = slot.name.rpartition(".") if slot.role == "holds" else (slot.name, "", "")
            module = model.get_submodule(owner)
            if isinstance(module, WeightLayer) and not attribute:
                _cut_layer(module, slot.role, stays.to(module.weight.device))
            elif isinstance(held := getattr(module, attribute), Tensor):
                indices = stays.nonzero().flatten().to(held.device)
                replace_tensor(module, attribute, held.index_select(slot.axis, indices))
            else:
                setattr(module, attribute, int(stays.sum()))


def _cut_layer(layer: WeightLayer, role: str, kept: Tensor) -> None:
    weight, groups = layer.weight.detach(), groups_of(layer)
    if role != "reads" and layer.bias is not None:
        replace_tensor(layer, "bias", layer.bias[kept])
    if role == "carries" or (role == "writes") != getattr(layer, "transposed", False):
        weight = weight[kept]
    else:  # the second axis has each group's own channels
        weight = torch.cat([part[:, own] for part, own in zip(weight.chunk(groups), kept.chunk(groups), strict=True)])
    replace_tensor(layer, "weight", weight)


def replace_tensor(module: nn.Module, name: str, values: Tensor) -> None:
    """Put a copy of `values` in place of a parameter or buffer, with the old one's memory format and gradient flag."""
    old = getattr(module, name)
    channels_last = old.dim() > 3 and old.stride(1) == 1 and old.stride(-1) > 1
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    copy = values.detach().to(old, copy=True, memory_format=formats.get(values.dim(), torch.contiguous_format))
    setattr(module, name, nn.Parameter(copy, old.requires_grad) if isinstance(old, nn.Parameter) else copy)
