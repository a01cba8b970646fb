"""Channels that can only go together, found with Torch-Pruning's dependency graph, and the masks that remove them."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from maskconv.masks.budgets import live_count
from maskconv.masks.layers import Layers, Masks, weight_of
from maskconv.masks.patterns import as_weight, by_filter, filter_shape
from maskconv.masks.probe import Probe
from maskconv.utils.calling import call, tensors_in
from maskconv.utils.private import _ConvNd, tree_map_only

Side = Literal["in", "out"]


@dataclass(frozen=True)
class Member:
    """A module that writes or reads a group: its channel `indices[i]` is the group's `channels[i]`."""

    name: str
    writes: bool
    indices: Tensor
    channels: Tensor

    @property
    def side(self) -> Side:
        return "out" if self.writes else "in"


@dataclass
class Group:
    """Coupled channels. Grouped convolutions cut them into `parts`, each of which must lose equally many."""

    name: str
    size: int
    parts: int = 1
    members: list[Member] = field(default_factory=list)
    obstacle: str | None = None


def trace_channels(model: nn.Module, names: Mapping[nn.Module, str], example: Any) -> list[tuple[list[Member], set]]:
    """The members of each of Torch-Pruning's groups, and its kinds of operation. A loose parameter is named "".

    Give it a copy of the model, and turn gradients on.
    """
    import torch_pruning

    # The graph is read from autograd, which records nothing for frozen layers.
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    graph = torch_pruning.DependencyGraph().build_dependency(
        model,
        example,
        forward_fn=call,
        # The graph marks an output only where an operation, not a layer, comes last.
        output_transform=lambda output: [tensor * 1 for tensor in tensors_in(output) if tensor.requires_grad],
        verbose=False,
    )

    def member(item: Any) -> Member:
        indices, channels = torch.tensor(sorted(zip(item.idxs, item.root_idxs, strict=True))).view(-1, 2).long().T
        writes = graph.is_out_channel_pruning_fn(item.dep.handler)
        return Member(names.get(item.dep.target.module, ""), writes, indices, channels)

    return [
        (
            [member(item) for item in group if (held := item.dep.target.module) in names or torch.is_tensor(held)],
            {item.dep.target.type for item in group},
        )
        for group in graph.get_all_groups(root_module_types=(_ConvNd, nn.Linear))
    ]


def find_groups(probe: Probe, example_input: Any) -> list[Group]:
    """The groups of channels inside the model, each named after one layer that writes it. This spoils `probe`."""
    import torch_pruning

    example = probe.example(example_input)
    names: dict[nn.Module, str] = {module: name for name, module in probe.model.named_modules()}
    names |= {layer: name for name, layer in probe.layers.items()}
    try:
        coupled = trace_channels(probe.model, names, example)
    except Exception as error:  # an operation that the library misreads fails in no particular way
        raise ValueError(
            f"Torch-Pruning cannot follow the channels of this model ({type(error).__name__}: {error}). "
            "Check that the model takes example_input, or use pattern='filter'."
        ) from error
    modules = {name: module for module, name in names.items()}
    uses = Counter(id(module._parameters.get("weight")) for module in names)
    kinds = torch_pruning.ops.OPTYPE
    groups = []
    for members, operations in coupled:
        if kinds.OUTPUT in operations:
            continue
        group = Group(members[0].name, len(members[0].indices))
        if operations & {kinds.SPLIT, kinds.UNBIND}:
            group.obstacle = "the model splits its channels at fixed places"
        for member in members:
            if isinstance(layer := modules[member.name], _ConvNd | nn.Linear):
                _join(group, member, layer, probe.layers.get(member.name) is layer, uses[id(layer.weight)] > 1)
        writers = [member.name for member in group.members if member.writes]
        if all(is_depthwise(modules[name]) for name in writers):
            group.obstacle = "its channels are those of the model's input"
        if probe.layers.keys() & writers:
            groups.append(group)
    _test_by_removal(groups, probe, example, modules)
    return groups


def _join(group: Group, member: Member, layer: _ConvNd | nn.Linear, masked: bool, tied: bool) -> None:
    group.members.append(member)
    outputs, inputs, _ = filter_shape(layer)
    parts = getattr(layer, "groups", 1)
    if tied:
        group.obstacle = f"its channels meet {member.name!r}, which shares its weight"
    elif not masked and (member.writes or not absorbs_constants(layer)):
        group.obstacle = f"its channels meet {member.name!r}, which is not masked"
    elif member.indices.max() >= (outputs if member.writes else inputs * parts):
        group.obstacle = f"its channels cannot be followed to {member.name!r}"
    elif parts > 1 and not is_depthwise(layer):
        group.parts = math.lcm(group.parts, parts)
        spans = (outputs if member.writes else inputs * parts) == group.size
        if not (spans and torch.equal(member.channels, torch.arange(group.size)) and group.parts < group.size):
            group.obstacle = f"the groups of {member.name!r} could not stay equal"


def is_depthwise(layer: nn.Module) -> bool:
    return isinstance(layer, _ConvNd) and 1 < layer.groups == layer.in_channels == layer.out_channels


def absorbs_constants(layer: _ConvNd | nn.Linear) -> bool:
    """Whether a dead channel, which arrives as a constant such as batch norm's shift, acts on `layer` as a bias.

    It must meet every tap at every output, which at a border of zeros it does not.
    """
    if isinstance(layer, nn.Linear):
        return True
    return not layer.transposed and (layer.padding_mode != "zeros" or not any(layer._reversed_padding_repeated_twice))


def _test_by_removal(groups: list[Group], probe: Probe, example: Any, modules: Layers) -> None:
    """Kill half of each group's filters: their channels must then reach every reader as constants.

    The graph takes unknown operations to be elementwise. This finds those that are not, such as layer norm,
    group norm and channel shuffles, and channels that the model's input is added to.
    """
    generator = torch.Generator().manual_seed(0)
    watched = []
    for group in groups:
        if group.obstacle is None:
            dead = torch.randperm(group.size, generator=generator) < group.size // 2
            for member in group.members:
                indices = member.indices[dead[member.channels]]
                if member.writes:
                    mask = without_channels(modules[member.name], indices, writes=True)
                    weight_of(modules[member.name]).detach().masked_fill_(~mask, 0)
                else:
                    watched.append((group, member.name, indices))
    seen: dict[nn.Module, list[Tensor]] = {modules[name]: [] for _, name, _ in watched}
    for layer in seen:
        layer.register_forward_pre_hook(lambda module, inputs: seen[module].extend(x.clone() for x in inputs[:1]))

    def noise(x: Tensor) -> Tensor:
        return torch.randn(x[:1].shape, generator=generator).to(x) if x.is_floating_point() else x[:1]

    with torch.no_grad():
        for _ in range(2):
            call(probe.model, tree_map_only(Tensor, noise, example))
    for group, name, indices in watched:
        axis = -1 if isinstance(modules[name], nn.Linear) else 1
        inputs = [x.index_select(axis, indices.to(x.device)) for x in seen[modules[name]]]
        calls = len(inputs) // 2
        if not all(map(torch.equal, inputs[:calls], inputs[calls:])):
            group.obstacle = f"its channels are mixed with others on the way to {name!r}"


def channel_masks(
    groups: list[Group], layers: Layers, scores: Mapping[str, Tensor], sparsities: Mapping[str, float]
) -> Masks:
    """Remove each group's weakest channels: as many as the least sparse layer that writes it allows."""
    masks = {name: torch.ones_like(values, dtype=torch.bool) for name, values in scores.items()}
    for group in groups:
        members = [member for member in group.members if member.name in layers]
        strength = _strength(group, members, layers, scores).view(group.parts, -1)
        sparsity = min(sparsities[member.name] for member in members if member.writes)
        count = max(1, live_count(strength.shape[1], sparsity))
        best = strength.argsort(dim=1, descending=True, stable=True)[:, :count]
        dead = torch.ones_like(strength, dtype=torch.bool).scatter_(1, best, False).flatten()
        for member in members:
            indices = member.indices[dead[member.channels]]
            masks[member.name] &= without_channels(layers[member.name], indices, member.writes)
    return masks


def _strength(group: Group, members: list[Member], layers: Layers, scores: Mapping[str, Tensor]) -> Tensor:
    """The summed score of the weights that go with each channel, or -inf if its filters are pruned already."""
    strength = torch.zeros(group.size, dtype=torch.float64)
    written = torch.zeros(group.size, dtype=torch.bool)
    for member in members:
        layer = layers[member.name]
        values = by_filter(scores[member.name], layer)
        pruned = values.isneginf()
        values = values.masked_fill(pruned, 0)
        if member.writes:
            sums = values.sum((1, 2))
            written[member.channels] |= ~pruned.flatten(1).all(1).cpu()[member.indices]
        else:
            sums = values.unflatten(0, (getattr(layer, "groups", 1), -1)).sum((1, 3)).flatten()
        strength.index_add_(0, member.channels, sums.cpu().double()[member.indices])
    return strength.masked_fill(~written, -torch.inf)


def without_channels(layer: nn.Module, indices: Tensor, writes: bool) -> Tensor:
    """The mask of `layer` that lacks these output channels, or input channels."""
    outputs, inputs, taps = filter_shape(layer)
    parts = getattr(layer, "groups", 1)
    live = torch.ones(outputs if writes else parts * inputs, dtype=torch.bool).index_fill_(0, indices, False)
    live = live.to(weight_of(layer).device).view((parts, -1, 1, 1) if writes else (parts, 1, -1, 1))
    return as_weight(live.expand(parts, outputs // parts, inputs, taps).flatten(0, 1), layer)
