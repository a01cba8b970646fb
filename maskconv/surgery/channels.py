"""The channels of single layers, for surgery and the packages above it."""

from torch import Tensor, nn

from maskconv.masks.channels.cutting import (
    WeightLayer,
    channel_axis,
    groups_of,
    live_channels,
    replace_tensor,
    update_sizes,
)
from maskconv.masks.patterns import filter_shape

__all__ = ["WeightLayer", "add_bias", "channel_axis", "groups_of", "live_channels", "replace_tensor", "update_sizes"]


def add_bias(layer: WeightLayer) -> Tensor:
    """The bias of `layer`, which gets one of zeros if it has none."""
    if layer.bias is None:
        layer.bias = nn.Parameter(layer.weight.new_zeros(filter_shape(layer)[0]), layer.weight.requires_grad)
    return layer.bias
