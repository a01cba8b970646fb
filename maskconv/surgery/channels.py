"""Finding the live channels of linear, grouped and transposed layers, and cutting channels out of them."""

import torch
from torch import Tensor, nn

from maskconv.masks.channels import Side, is_depthwise, without_channels
from maskconv.masks.patterns import by_filter, filter_shape
from maskconv.utils.private import _ConvNd, _NormBase

WeightLayer = _ConvNd | nn.Linear


def groups_of(layer: WeightLayer) -> int:
    return 1 if isinstance(layer, nn.Linear) else layer.groups


def channel_axis(layer: WeightLayer) -> int:
    """Counted from the end, so that it holds for batched and unbatched activations."""
    return 1 - layer.weight.dim()


def live_channels(layer: WeightLayer, side: Side) -> Tensor:
    """For each channel on one side of `layer`, whether any of its weights is not zero."""
    live = by_filter(layer.weight != 0, layer).unflatten(0, (groups_of(layer), -1))
    return live.any((2 if side == "out" else 1, 3)).flatten()


def cut_channels(layer: WeightLayer, side: Side, channels: Tensor) -> None:
    """Take `channels` out of one side of `layer`. Each of its groups must lose equally many.

    Torch-Pruning's own function gives every group the input channels of the first, which changes the outputs.
    """
    writes = side == "out" or is_depthwise(layer)
    kept = without_channels(layer, channels, writes)
    if writes and layer.bias is not None:
        replace_tensor(layer, "bias", layer.bias[by_filter(kept, layer).any((1, 2))])
    kernels = kept.unsqueeze(-1).flatten(2).any(2)
    replace_tensor(layer, "weight", layer.weight[kernels].unflatten(0, (int(kernels.any(1).sum()), -1)))
    update_sizes(layer)


def replace_tensor(module: nn.Module, name: str, values: Tensor) -> None:
    """Put a copy of `values` in place of a parameter or buffer, with the old one's memory format and gradient flag."""
    old = getattr(module, name)
    channels_last = old.dim() > 3 and old.stride(1) == 1 and old.stride(-1) > 1
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    copy = values.detach().to(old, copy=True, memory_format=formats.get(values.dim(), torch.contiguous_format))
    setattr(module, name, nn.Parameter(copy, old.requires_grad) if isinstance(old, nn.Parameter) else copy)


def add_bias(layer: WeightLayer) -> Tensor:
    """The bias of `layer`, which gets one of zeros if it has none."""
    if layer.bias is None:
        layer.bias = nn.Parameter(layer.weight.new_zeros(filter_shape(layer)[0]), layer.weight.requires_grad)
    return layer.bias


def update_sizes(module: nn.Module) -> None:
    """Make the attributes that hold a module's sizes agree with its tensors."""
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, _ConvNd):
        module.groups = min(module.groups, len(module.weight))  # only a depthwise layer loses groups
        module.out_channels, inputs, _ = filter_shape(module)
        module.in_channels = inputs * module.groups
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
    elif isinstance(module, _NormBase):
        lengths = (len(tensor) for tensor in (module.weight, module.running_mean) if tensor is not None)
        module.num_features = next(lengths, module.num_features)
