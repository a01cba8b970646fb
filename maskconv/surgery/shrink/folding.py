"""Folding constant channels into the biases of the layers that read them.

A filter of zeros gives its bias, which batch norm and activations turn into another constant. That is not zero,
so the channel cannot simply go. But once its effect is in each reader's bias, nothing needs to read it.
"""

from collections import Counter

from torch import Tensor, nn

from maskconv.masks.channels.cutting import WeightLayer, add_bias, groups_of
from maskconv.masks.patterns import by_filter


def editable_layers(model: nn.Module) -> list[WeightLayer]:
    """The convolutions and linear layers whose weight is a plain parameter that no other module holds."""
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    return [
        module
        for module in model.modules()
        if isinstance(module, WeightLayer) and owners[module._parameters.get("weight")] == 1  # type: ignore[index]
    ]


def fold(layer: WeightLayer, values: Tensor) -> None:
    """Add to the bias what input channels with these `values` contribute. The caller then cuts them out."""
    if not values.any():
        return
    # On the CPU, because not every device has float64.
    weight = by_filter(layer.weight.detach(), layer).cpu().double().unflatten(0, (groups_of(layer), -1))
    shift = (weight * values.view(len(weight), 1, -1, 1)).sum((2, 3)).flatten()
    if shift.any():
        bias = add_bias(layer).detach()
        bias.copy_(bias.cpu().double() + shift)
