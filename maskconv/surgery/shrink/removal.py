"""Finding the channels that no layer reads, with all that Torch-Pruning couples to them, and cutting them out."""

import copy
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.masks.channels import is_depthwise, trace_channels
from maskconv.surgery.channels import Side, WeightLayer, groups_of, keep_channels, live_channels, replace_tensor
from maskconv.surgery.convert import Model
from maskconv.surgery.shrink.folding import editable_layers
from maskconv.utils.examples import Example, evaluating, map_floats

_CHANNELWISE = (nn.modules.batchnorm._NormBase, nn.PReLU)

Removal = dict[tuple[str, Side], set[int]]
"""The channels to cut from one side of each module in a coupled group, by the module's name."""


class UntraceableModel(Exception):
    """Torch-Pruning failed on the model, and the cause of this error says how."""


@dataclass(frozen=True)
class _Member:
    """Channel `channels[i]` on one side of `module` is coupled to channel `roots[i]` of its group."""

    name: str
    module: Any
    side: Side
    channels: Tensor
    roots: Tensor

    @property
    def reads(self) -> bool:
        return self.side == "in"


def find_removals(model: nn.Module, example: Example) -> list[Removal]:
    """One proposal for each group with unread channels. The graph takes unknown operations to be elementwise, so
    each proposal still has to be tested."""
    editable = set(editable_layers(model))
    if all(live_channels(layer, "in").all() for layer in editable):
        return []
    try:
        groups = _coupled_groups(model, example)
    except Exception as error:
        raise UntraceableModel from error
    removals = []
    for members in groups:
        # Layer norm and group norm read every channel, and a loose parameter's channel axis is unknown.
        simple = all(member.module in editable or isinstance(member.module, _CHANNELWISE) for member in members)
        if simple and any(member.reads for member in members) and (unread := _unread_channels(members)).any():
            removals.append({(m.name, m.side): set(m.channels[unread[m.roots]].tolist()) for m in members})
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


def _coupled_groups(model: nn.Module, example: Example) -> list[list[_Member]]:
    traced = copy.deepcopy(model)
    names = {module: name for name, module in traced.named_modules()}
    with evaluating(traced), torch.enable_grad():
        graph, groups = trace_channels(traced, map_floats(torch.clone, example))
    return [
        [
            _Member(
                names.get(module, ""),
                model.get_submodule(names[module]) if module in names else module,
                "out" if graph.is_out_channel_pruning_fn(item.dep.handler) else "in",
                torch.tensor(item.idxs, dtype=torch.long),
                torch.tensor(item.root_idxs, dtype=torch.long),
            )
            for item in group
            if (module := item.dep.target.module) in names or isinstance(module, nn.Parameter)
        ]
        for group in groups
    ]


def _unread_channels(members: list[_Member]) -> Tensor:
    unread = torch.ones(len(members[0].roots), dtype=torch.bool)
    layers = [member for member in members if isinstance(member.module, WeightLayer)]
    for member in layers:
        live = live_channels(member.module, member.side).cpu()
        if member.channels.min() < 0 or member.channels.max() >= len(live):  # the graph has misread a reshape
            return torch.zeros_like(unread)
        if member.reads:
            unread[member.roots[live[member.channels]]] = False
    # Sparing a channel for one layer can upset the balance of another.
    while sum(_spare_for_balance(member, unread) for member in layers):
        pass
    return unread


def _spare_for_balance(member: _Member, unread: Tensor) -> bool:
    """Spare channels until each of the layer's groups loses equally many and keeps one. Returns whether any were."""
    groups = 1 if is_depthwise(member.module) else groups_of(member.module)
    going = torch.zeros(len(live_channels(member.module, member.side)), dtype=torch.bool)
    going[member.channels] = unread[member.roots]
    rows = going.view(groups, -1)
    allowed = min(int(rows.sum(1).min()), rows.shape[1] - 1)
    spared = (rows & (rows.cumsum(1) > allowed)).flatten()
    unread[member.roots[spared[member.channels]]] = False
    return bool(spared.any())


def _cut(module: nn.Module, side: Side, channels: list[int]) -> None:
    if isinstance(module, WeightLayer):
        keep = torch.ones(len(live_channels(module, side)), dtype=torch.bool)
        keep[channels] = False
        keep_channels(module, side, keep)
        return
    size_attribute = "num_parameters" if isinstance(module, nn.PReLU) else "num_features"
    if (size := getattr(module, size_attribute)) > 1:  # a PReLU may have one slope for all channels
        kept = sorted(set(range(size)) - set(channels))
        setattr(module, size_attribute, len(kept))
        for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
            if tensor.dim():
                replace_tensor(module, name, tensor[kept])
