"""Giving a network the widths of a shrunk one."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from maskconv.surgery import load_shrunk


def fit_widths(model: nn.Module, stored: Mapping[str, Tensor]) -> bool:
    """Cut `model` to the shapes in `stored`, if that is a shrunk form of it, and say whether it was.

    The values stay the model's own, since a head for other classes or another stem will start afresh.
    """
    own = model.state_dict()
    layers = [name for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    head = {f"{layer}.{name}" for layer in layers[-1:] for name in ("weight", "bias")}
    cut = {}
    for key, tensor in own.items():
        if not isinstance(tensor, Tensor) or not tensor.dim():
            cut[key] = tensor
            continue
        if key not in stored or stored[key].dim() != tensor.dim():
            return False
        sizes = [len(tensor) if key in head else len(stored[key]), *stored[key].shape[1:2]]
        if any(size > full for size, full in zip(sizes, tensor.shape, strict=False)):
            return False
        cut[key] = tensor[tuple(map(slice, sizes))].clone()
    # A model with the same filters is another model, and shrinking may only have given its layers a bias.
    if all(cut[key].shape[:1] == own[key].shape[:1] for key in own if isinstance(own[key], Tensor)):
        return False
    for layer in layers:
        if f"{layer}.bias" in stored and f"{layer}.weight" in cut:
            cut.setdefault(f"{layer}.bias", torch.zeros(len(cut[f"{layer}.weight"])))
    load_shrunk(model, cut)
    return True
