"""Reading the convolutions of any arm's model: stock, masked, or under `torch.nn.utils.prune`."""

import torch
from torch import Tensor, nn

from maskconv.conv import MaskedLayer
from maskconv.conv.function import effective_weight
from maskconv.runs.results import LayerRecord
from maskconv.utils.stored_names import PRUNE_MASK, PRUNE_WEIGHT


@torch.no_grad()
def live_weights(model: nn.Module) -> dict[str, Tensor]:
    """By layer, where the weight that meets the input is not zero. It is read from the weights, not from a mask."""
    return {name: _weight_in_use(layer) != 0 for name, layer in _convolutions(model).items()}


def count_weights(model: nn.Module) -> list[LayerRecord]:
    return [LayerRecord(name, live.numel(), int(live.count_nonzero())) for name, live in live_weights(model).items()]


def total_sparsity(layers: list[LayerRecord]) -> float:
    return 1 - sum(layer.live for layer in layers) / max(1, sum(layer.weights for layer in layers))


def gradient_norms(model: nn.Module) -> dict[str, float]:
    """By layer; 0 for a layer that the backward pass did not reach."""
    weights = {name: getattr(layer, PRUNE_WEIGHT, layer.weight) for name, layer in _convolutions(model).items()}
    norms = [weight.new_zeros(()) if weight.grad is None else weight.grad.norm() for weight in weights.values()]
    return dict(zip(weights, torch.stack(norms).tolist(), strict=True)) if norms else {}


def _convolutions(model: nn.Module) -> dict[str, nn.Conv2d]:
    return {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}


def _weight_in_use(layer: nn.Module) -> Tensor:
    if isinstance(layer, MaskedLayer):
        return effective_weight(layer.weight, layer.mask, layer.weight_transform)
    if hasattr(layer, PRUNE_WEIGHT):
        return layer.get_parameter(PRUNE_WEIGHT) * layer.get_buffer(PRUNE_MASK)
    return layer.get_parameter("weight")
