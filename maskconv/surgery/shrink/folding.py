"""Folding constant channels into the biases of the layers that read them.

A filter of zeros gives its bias, which batch norm and activations turn into another constant. That is not zero,
so the channel cannot simply go. But once its effect is in each reader's bias, nothing needs to read it.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.masks.channels import absorbs_constants, without_channels
from maskconv.masks.patterns import by_filter
from maskconv.surgery.channels import WeightLayer, add_bias, channel_axis, groups_of, live_channels
from maskconv.surgery.classes import has_own_forward
from maskconv.utils.calling import call, tensors_in
from maskconv.utils.examples import Example, evaluating, map_floats


def editable_layers(model: nn.Module) -> list[WeightLayer]:
    """The convolutions and linear layers whose weight is a plain parameter that no other module holds."""
    owners = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
    return [
        module
        for module in model.modules()
        if isinstance(module, WeightLayer) and owners[module._parameters.get("weight")] == 1  # type: ignore[index]
    ]


def fold_constants(model: nn.Module, example: Example) -> bool:
    """Fold what can be folded exactly in evaluation mode, in place. Returns whether anything changed."""
    layers = [layer for layer in editable_layers(model) if not has_own_forward(type(layer))]
    changed = False
    # A filter that read only constants is all zero afterwards, and so gives the next round a constant.
    while sum(_fold(layer, values) for layer, values in _find_constants(model, layers, example).items()):
        changed = True
    return changed


def _find_constants(model: nn.Module, layers: list[WeightLayer], example: Example) -> dict[WeightLayer, Tensor]:
    """For each layer, the value of each input channel that is constant, and NaN for the others.

    Equal values on some inputs would prove nothing: a ReLU may be off for those alone. So NaN serves as a dye.
    A channel is constant if dye from the live filters and the input never reaches it, and dye from a dead one does.
    """
    live = {layer: live_channels(layer, "out") for layer in layers}
    if all(filters.all() for filters in live.values()):
        return {}

    def dye_live(layer: WeightLayer, output: Tensor) -> Tensor:
        if layer not in live:
            return torch.full_like(output, math.nan)
        bias = 0 if layer.bias is None else _along_channels(layer, layer.bias)
        return torch.zeros_like(output).add_(bias).masked_fill_(_along_channels(layer, live[layer]), math.nan)

    def dye_dead(layer: WeightLayer, output: Tensor) -> Tensor:
        clean = torch.zeros_like(output)
        return clean.masked_fill_(_along_channels(layer, ~live[layer]), math.nan) if layer in live else clean

    try:
        dyed_input = map_floats(lambda tensor: torch.full_like(tensor, math.nan), example)
        from_live = _input_ranges(model, dyed_input, dye_live)
        from_dead = _input_ranges(model, map_floats(torch.clone, example), dye_dead)
    except Exception:  # the model's own code may refuse NaN in any way; nothing is then known to be constant
        return {}
    constants = {}
    for layer in layers:
        if layer in from_live and layer in from_dead:
            low, high = from_live[layer]
            # Vectorised activations round the ends of a tensor a little differently.
            uniform = high - low <= 8 * torch.finfo(low.dtype).eps * high.abs()
            constants[layer] = low.masked_fill(~uniform | ~from_dead[layer][0].isnan(), math.nan)
    return constants


def _input_ranges(
    model: nn.Module, example: Example, replace_output: Callable[[WeightLayer, Tensor], Tensor]
) -> dict[nn.Module, tuple[Tensor, Tensor]]:
    """The least and greatest value of each layer's input channels over all its calls. NaN wins both."""
    seen: dict[nn.Module, list[Tensor]] = defaultdict(list)

    def hook(layer: WeightLayer, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        channels = tensors_in((args, kwargs))[0].movedim(channel_axis(layer), 0).unsqueeze(-1).flatten(1)
        seen[layer] += [channels.amin(1), channels.amax(1)]
        return replace_output(layer, output)

    with ExitStack() as hooks, evaluating(model):
        for module in model.modules():
            if isinstance(module, WeightLayer):
                hooks.enter_context(module.register_forward_hook(hook, with_kwargs=True, prepend=True))
        call(model, example)
    return {layer: (torch.stack(ends).amin(0), torch.stack(ends).amax(0)) for layer, ends in seen.items()}


def _along_channels(layer: WeightLayer, values: Tensor) -> Tensor:
    return values.view(-1, *[1] * (layer.weight.dim() - 2))


def _fold(layer: WeightLayer, values: Tensor) -> bool:
    foldable = (values.isfinite() if absorbs_constants(layer) else values == 0) & live_channels(layer, "in")
    if not foldable.any():
        return False
    # On the CPU, because not every device has float64.
    weight = by_filter(layer.weight.detach(), layer).cpu().double().unflatten(0, (groups_of(layer), -1))
    shift = (weight * values.where(foldable, 0).cpu().double().view(len(weight), 1, -1, 1)).sum((2, 3)).flatten()
    if shift.any():
        bias = add_bias(layer).detach()
        bias.copy_(bias.cpu().double() + shift)
    layer.weight.detach().masked_fill_(~without_channels(layer, foldable.nonzero().flatten().cpu(), writes=False), 0)
    return True
