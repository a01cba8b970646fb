"""Masks that remove whole channels from every layer that writes or reads them. `shrink` uses the same analysis."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.masks.budgets import live_count
from maskconv.masks.channels.attention import PROJECTIONS, SplitAttention, split_attention
from maskconv.masks.channels.graph import INEXACT, OUTPUT, SINGLE, UNEQUAL, Graph, Group, Member, Slot
from maskconv.masks.channels.tracing import trace
from maskconv.masks.channels.trial import try_removal
from maskconv.masks.layers import Layers, Masks, weight_of
from maskconv.masks.patterns import CoupledChannels, as_weight, by_filter, filter_shape
from maskconv.masks.probe import Probe

UNTRACED = "it is never called, or its weight is shared or computed"


class Channels:
    """The channels that masks on the layers of `probe` can remove for good. This spoils `probe`.

    Attributes:
        misfits: For each layer with channels that must stay, the reason. The model's outputs need none.
    """

    def __init__(self, probe: Probe, example_input: Any, pattern: CoupledChannels) -> None:
        self._multiple = pattern.multiple
        examples = [probe.example(each) for each in (example_input, *pattern.other_inputs)]
        split_attention(probe.model)
        try:
            self._graph = graph = trace(probe.model, examples, lambda name, _: name in probe.layers, pattern.exact)
        except Exception as error:
            raise ValueError(
                f"maskconv cannot follow the channels of this model ({type(error).__name__}: {error}). "
                "Check that the model takes example_input, or use pattern='filter'."
            ) from error
        _pin_at_unmasked_layers(graph, probe)
        groups = graph.groups()
        for group in groups:
            if self.step(group) >= max(2, group.ids.shape[1]):
                graph.pin(group.ids, f"it has too few channels to keep a multiple of {pattern.multiple}")
        # Scattered, as the first half could pass by luck where the model slices its channels.
        generator = torch.Generator().manual_seed(0)
        orders = (torch.rand(group.ids.shape, generator=generator).argsort() for group in groups)
        halves = [group.ids[order < self._going(group, 0.5)] for group, order in zip(groups, orders, strict=True)]
        dead = try_removal(probe.model, graph, graph.among(halves))
        # A group of which nothing could go here would only spoil the balances later.
        for group in groups:
            if not dead[group.ids].any():
                graph.pin(group.ids, UNEQUAL)
        self.groups = graph.groups()
        self.misfits = _misfits(graph, probe.layers)

    def step(self, group: Group) -> int:
        """Each part of the group keeps a multiple of this many channels."""
        widths = (len(member.indices) * group.parts // group.size for member in group.members)
        return math.lcm(*(self._multiple // math.gcd(self._multiple, width) for width in widths))

    def _going(self, group: Group, sparsity: float) -> int:
        """How many channels each part loses."""
        length, step = group.ids.shape[1], self.step(group)
        kept = live_count(length, sparsity)
        return 0 if kept == length else max(0, length - step * max(1, (2 * kept + step) // (2 * step)))

    def select(self, layers: Layers, scores: Mapping[str, Tensor], sparsities: Mapping[str, float]) -> Masks:
        """Remove each group's weakest channels: as many as the least sparse layer that writes it allows."""
        dead = []
        for group in self.groups:
            members = [member for member in group.members if member.name in layers]
            strength = _strength(group, members, layers, scores).view_as(group.ids)
            going = self._going(group, min(sparsities[member.name] for member in _deciding(members)))
            order = strength.argsort(dim=1, descending=True, stable=True)
            dead.append(group.ids.gather(1, order[:, order.shape[1] - going :]))
        return self.masks(layers, dead)

    def masks(self, layers: Layers, ids: Iterable[Tensor]) -> Masks:
        """The masks of `layers` without the channels `ids`, except those that a balance needs."""
        dead = self._graph.settle(self._graph.among(ids))
        masks = {name: torch.ones_like(weight_of(layer), dtype=torch.bool) for name, layer in layers.items()}
        for slot, numbers in self._graph.slots.items():
            if slot.role != "holds" and slot.name in layers:
                indices = dead[numbers].nonzero().flatten()
                masks[slot.name] &= without_channels(layers[slot.name], indices, writes=slot.role != "reads")
        return masks


def _pin_at_unmasked_layers(graph: Graph, probe: Probe) -> None:
    """A layer without a mask may read a dead channel only if `shrink` can fold it into the layer's bias."""
    masked_heads = {
        Slot(f"{name}.{projection}".lstrip("."), "writes")
        for name, module in probe.model.named_modules()
        if isinstance(module, SplitAttention) and module.out_proj in probe.layers.values()
        for projection in PROJECTIONS
    }
    for slot, ids in graph.slots.items():
        if slot.role == "holds" or slot.name in probe.layers or slot in masked_heads:
            continue
        if slot.role == "reads":
            if not graph.exact or (reading := graph.readings.get(slot.name)) is None:
                continue
            ids = ids[~(reading.constant & reading.absorbs)]
        hint = " (linear=True masks linear layers)" * isinstance(probe.model.get_submodule(slot.name), nn.Linear)
        graph.pin(ids, f"its channels meet {slot.name!r}, which is not masked{hint}")


def _misfits(graph: Graph, layers: Layers) -> dict[str, str]:
    written, misfits = graph.ids_of("writes", "carries"), {}
    for name in layers:
        reasons = graph.reasons(written[name]) if name in written else [UNTRACED]
        if reasons := [reason for reason in reasons if reason not in (OUTPUT, SINGLE)]:
            misfits[name] = reasons[0].replace(INEXACT, f"pattern=maskconv.CoupledChannels({INEXACT})")
    return misfits


def _deciding(members: list[Member]) -> list[Member]:
    """The writers, or else the readers: the heads of an `nn.MultiheadAttention` are masked only where they are read."""
    return [member for member in members if member.writes] or members


def _strength(group: Group, members: list[Member], layers: Layers, scores: Mapping[str, Tensor]) -> Tensor:
    """The summed score of the weights that go with each channel, or -inf if it is pruned already."""

    def by_channel(member: Member, values: Tensor) -> Tensor:
        layer = layers[member.name]
        values = by_filter(values, layer)
        if member.writes:
            sums = values.sum((1, 2))
        else:
            sums = values.unflatten(0, (getattr(layer, "groups", 1), -1)).sum((1, 3)).flatten()
        totals = torch.zeros(group.size, dtype=torch.float64)
        return totals.index_add_(0, member.channels, sums.cpu().double()[member.indices])

    strength = torch.stack([by_channel(m, scores[m.name].masked_fill(scores[m.name].isneginf(), 0)) for m in members])
    live = torch.stack([by_channel(member, ~scores[member.name].isneginf()) for member in _deciding(members)])
    return strength.sum(0).masked_fill(~live.any(0), -torch.inf)


def without_channels(layer: nn.Module, indices: Tensor, writes: bool) -> Tensor:
    """The mask of `layer` that lacks these output channels, or input channels."""
    outputs, inputs, taps = filter_shape(layer)
    parts = getattr(layer, "groups", 1)
    live = torch.ones(outputs if writes else parts * inputs, dtype=torch.bool).index_fill_(0, indices, False)
    live = live.to(weight_of(layer).device).view((parts, -1, 1, 1) if writes else (parts, 1, -1, 1))
    return as_weight(live.expand(parts, outputs // parts, inputs, taps).flatten(0, 1), layer)
