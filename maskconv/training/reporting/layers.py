"""Reading the convolutions of any arm's model: stock, masked, or under `torch.nn.utils.prune`."""

from typing import cast

import torch
from torch import Tensor, nn

from maskconv.conv import MaskedLayer
from maskconv.conv.function import effective_weight
from maskconv.masks.channels.cutting import WeightLayer
from maskconv.runs.results import LayerRecord
from maskconv.surgery import summary
from maskconv.utils.stored_names import PRUNE_MASK, PRUNE_WEIGHT


@torch.no_grad()
def live_weights(model: nn.Module) -> dict[str, Tensor]:
    """By layer, where the weight that meets the input is not zero. It is read from the weights, not from a mask."""
    return {name: _weight_in_use(layer) != 0 for name, layer in _convolutions(model).items()}


def count_weights(model: nn.Module) -> list[LayerRecord]:
    return [LayerRecord(name, live.numel(), int(live.count_nonzero())) for name, live in live_weights(model).items()]


def count_macs(model: nn.Module, input_size: tuple[int, int, int]) -> int | None:
    """Those of the live weights, for one image. None for a network without convolutions and linear layers."""
    if not any(isinstance(module, WeightLayer) for module in model.modules()):
        return None
    return summary(model, next(model.parameters()).new_zeros(2, *input_size)).live_macs // 2  # as `squeeze` needs two


def total_sparsity(layers: list[LayerRecord]) -> float:
    return 1 - sum(layer.live for layer in layers) / max(1, sum(layer.weights for layer in layers))


def gradient_norms(model: nn.Module) -> dict[str, float]:
    """By layer; 0 for a layer that the backward pass did not reach."""
    weights = {name: getattr(layer, PRUNE_WEIGHT, layer.weight) for name, layer in _convolutions(model).items()}
    weights = {name: weight for name, weight in weights.items() if weight.is_leaf}
    norms = [weight.new_zeros(()) if weight.grad is None else weight.grad.norm() for weight in weights.values()]
    return dict(zip(weights, torch.stack(norms).tolist(), strict=True)) if norms else {}


def _convolutions(model: nn.Module) -> dict[str, nn.Conv2d]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}


def _weight_in_use(layer: nn.Module) -> Tensor:
    if isinstance(layer, MaskedLayer):
        return effective_weight(layer.weight, layer.mask, layer.weight_transform)
    if hasattr(layer, PRUNE_WEIGHT):
        return layer.get_parameter(PRUNE_WEIGHT) * layer.get_buffer(PRUNE_MASK)
    return cast(Tensor, layer.weight)  # no parameter under a parametrization, such as weight norm
