"""Finding the channels that no layer reads, with all that Torch-Pruning couples to them, and cutting them out."""

import copy
from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from maskconv.masks.channels import Member, Side, is_depthwise, trace_channels
from maskconv.surgery.channels import WeightLayer, cut_channels, groups_of, live_channels, replace_tensor
from maskconv.surgery.shrink.folding import editable_layers
from maskconv.utils.calling import Model
from maskconv.utils.examples import Example, evaluating, map_floats
from maskconv.utils.private import _NormBase

_CHANNELWISE = (_NormBase, nn.PReLU)

Removal = dict[tuple[str, Side], set[int]]
"""The channels to cut from one side of each module in a coupled group, by the module's name."""


class UntraceableModel(Exception):
    """Torch-Pruning failed on the model, and the cause of this error says how."""


def find_removals(model: nn.Module, example: Example) -> list[Removal]:
    """One proposal for each group with unread channels. The graph takes unknown operations to be elementwise, so
    each proposal still has to be tested."""
    editable = set(editable_layers(model))
    if all(live_channels(layer, "in").all() for layer in editable):
        return []
    try:
        traced = copy.deepcopy(model)
        names = {module: name for name, module in traced.named_modules()}
        with evaluating(traced), torch.enable_grad():
            groups = trace_channels(traced, names, map_floats(torch.clone, example))
    except Exception as error:
        raise UntraceableModel from error
    modules = dict(model.named_modules())
    removals = []
    for members, _ in groups:
        # Layer norm and group norm read every channel, and a loose parameter's channel axis is unknown.
        simple = all(modules[m.name] in editable or isinstance(modules[m.name], _CHANNELWISE) for m in members)
        if simple and not all(m.writes for m in members) and (unread := _unread_channels(members, modules)).any():
            removals.append({(m.name, m.side): set(m.indices[unread[m.channels]].tolist()) for m in members})
    return removals


def with_removals(model: Model, removals: Iterable[Removal]) -> Model:
    """A copy of `model` without the channels of `removals`."""
    merged: Removal = defaultdict(set)  # after a concatenation, several groups meet in one module
    for removal in removals:
        for key, channels in removal.items():
            merged[key] |= channels
    model = copy.deepcopy(model)
    for (name, side), channels in merged.items():
        if channels:
            _cut(model.get_submodule(name), side, sorted(channels))
    return model


def _unread_channels(members: list[Member], modules: dict[str, nn.Module]) -> Tensor:
    unread = torch.ones(len(members[0].channels), dtype=torch.bool)
    layers = [(member, layer) for member in members if isinstance(layer := modules[member.name], WeightLayer)]
    for member, layer in layers:
        live = live_channels(layer, member.side).cpu()
        if member.indices.min() < 0 or member.indices.max() >= len(live):  # the graph has misread a reshape
            return torch.zeros_like(unread)
        if not member.writes:
            unread[member.channels[live[member.indices]]] = False
    # Sparing a channel for one layer can upset the balance of another.
    while sum(_spare_for_balance(member, layer, unread) for member, layer in layers):
        pass
    return unread


def _spare_for_balance(member: Member, layer: WeightLayer, unread: Tensor) -> bool:
    """Spare channels until each of the layer's groups loses equally many and keeps one. Returns whether any were."""
    going = torch.zeros(len(live_channels(layer, member.side)), dtype=torch.bool)
    going[member.indices] = unread[member.channels]
    rows = going.view(1 if is_depthwise(layer) else groups_of(layer), -1)
    allowed = min(int(rows.sum(1).min()), rows.shape[1] - 1)
    spared = (rows & (rows.cumsum(1) > allowed)).flatten()
    unread[member.channels[spared[member.indices]]] = False
    return bool(spared.any())


def _cut(module: nn.Module, side: Side, channels: list[int]) -> None:
    if isinstance(module, WeightLayer):
        cut_channels(module, side, torch.tensor(channels))
        return
    size_attribute = "num_parameters" if isinstance(module, nn.PReLU) else "num_features"
    if (size := getattr(module, size_attribute)) > 1:  # a PReLU may have one slope for all channels
        kept = sorted(set(range(size)) - set(channels))
        setattr(module, size_attribute, len(kept))
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.dim():
                replace_tensor(module, name, tensor[kept])
