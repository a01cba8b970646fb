"""Which channels of a model can only go together, and which cannot go at all.

Every channel of every layer has a number. Channels that are coupled, such as two that are added, share one. So a
choice of channels to remove is one bool tensor, `dead`, with an entry for each number.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

OUTPUT = "its channels are outputs of the model"
SINGLE = "it has only one channel"
INEXACT = "exact=False"
UNEQUAL = "its channels can only go all together, or from parts that could not stay equal"


class Slot(NamedTuple):
    """An axis that runs over channels.

    A layer `writes` and `reads` channels, and a depthwise one `carries` them. Any other tensor `holds` them on `axis`.
    """

    name: str
    role: Literal["writes", "reads", "carries", "holds"]
    axis: int = 0


class Reading(NamedTuple):
    """What arrives in each input channel of a layer, in evaluation mode."""

    ids: Tensor
    constant: Tensor  # whether it comes from dead filters alone, and is the same at every position
    values: Tensor  # of those constants, and NaN for the others
    absorbs: bool  # whether a constant acts on the layer as a bias, which at a border of zeros it does not

    @property
    def foldable(self) -> Tensor:
        return self.values.isfinite() if self.absorbs else self.values == 0


@dataclass(frozen=True)
class Member:
    """A layer that writes or reads a group: its channel `indices[i]` is the group's `channels[i]`."""

    name: str
    writes: bool
    indices: Tensor
    channels: Tensor


@dataclass
class Group:
    """Channels that compete with each other. `ids` has a row for each part, and each part loses equally many."""

    ids: Tensor
    members: list[Member] = field(default_factory=list)

    @property
    def parts(self) -> int:
        return len(self.ids)

    @property
    def size(self) -> int:
        return self.ids.numel()


@dataclass
class Graph:
    """The numbers in each slot, and what limits their removal.

    Attributes:
        balances: Matrices of numbers whose rows must lose equally many, as the groups of a convolution must.
        readings: For each layer that runs in evaluation mode.
        runs: Each example, with each value of `training` under which the model ran to its end on it.
        exact: Whether removing free channels that no layer reads keeps the outputs.
        families: For each number, the lowest of those that share a writer or a balance with it.
    """

    size: int
    slots: dict[Slot, Tensor]
    balances: list[Tensor]
    readings: dict[str, Reading]
    runs: list[tuple[Any, bool]]
    exact: bool

    def __post_init__(self) -> None:
        related = [*self.ids_of("writes").values(), *(rows.flatten() for rows in self.balances)]
        self.families = components(self.size, [(ids, ids.max().expand_as(ids)) for ids in related])
        self._reasons, self._reason_of = [""], torch.zeros(self.size, dtype=torch.int64)

    def ids_of(self, *roles: str) -> dict[str, Tensor]:
        return {slot.name: ids for slot, ids in self.slots.items() if slot.role in roles}

    def among(self, ids: Iterable[Tensor]) -> Tensor:
        """For each number, whether it is one of `ids`."""
        found = torch.zeros(self.size, dtype=torch.bool)
        for some in ids:
            found[some] = True
        return found

    def kept(self, dead: Tensor) -> dict[Slot, Tensor]:
        """For each slot that has a dead channel, whether each of its channels stays."""
        return {slot: ~dead[ids] for slot, ids in self.slots.items() if dead[ids].any()}

    @property
    def free(self) -> Tensor:
        return (self._reason_of == 0) & self.among(self.ids_of("writes").values())

    def pin(self, ids: Tensor, reason: str) -> None:
        """Keep these channels. The first reason given for one stands."""
        self._reason_of[ids[self._reason_of[ids] == 0]] = len(self._reasons)
        self._reasons.append(reason)

    def reasons(self, ids: Tensor) -> list[str]:
        return [self._reasons[index] for index in self._reason_of[ids].unique().tolist() if index]

    def settle(self, dead: Tensor) -> Tensor:
        """As much of `dead` as is free, keeps every balance and leaves each layer a channel."""
        dead = dead & self.free
        limits = [*self.balances, *(ids[None] for ids in self.ids_of("writes", "reads", "carries").values())]
        count = None
        while count != (count := int(dead.sum())):  # sparing a channel for one layer can upset the balance of another
            for ids in limits:
                rows = dead[ids]
                allowed = min(int(rows.sum(1).min()), rows.shape[1] - 1)
                dead[ids[rows & (rows.cumsum(1) > allowed)]] = False
        return dead

    def groups(self) -> list[Group]:
        """The free channels. Those that occur in the same places form a part, and a family's equal parts a group."""
        generator = torch.Generator().manual_seed(0)
        places = torch.zeros(self.size, dtype=torch.int64)  # a sum of random tags, one for each place
        for rows in [*(ids[None] for ids in self.slots.values()), *self.balances]:
            tags = torch.randint(2**62, (len(rows), 1), generator=generator)
            places.index_add_(0, rows.flatten(), tags.expand_as(rows).flatten())
        parts: dict[int, list[int]] = defaultdict(list)
        free = self.free.nonzero().flatten()
        for number, place in zip(free.tolist(), places[free].tolist(), strict=True):
            parts[place].append(number)
        alike: dict[tuple[int, int], list[list[int]]] = defaultdict(list)
        for part in parts.values():
            alike[int(self.families[part[0]]), len(part)].append(part)
        groups = [Group(torch.tensor(rows)) for rows in alike.values()]

        group_of, channel_of = torch.full((2, self.size), -1)
        for index, group in enumerate(groups):
            group_of[group.ids], channel_of[group.ids.flatten()] = index, torch.arange(group.size)
        for slot, ids in self.slots.items():
            for index in group_of[ids].unique().tolist():
                if index >= 0 and slot.role != "holds":
                    indices = (group_of[ids] == index).nonzero().flatten()
                    groups[index].members.append(
                        Member(slot.name, slot.role != "reads", indices, channel_of[ids[indices]])
                    )
        return groups


def components(size: int, edges: list[tuple[Tensor, Tensor]]) -> Tensor:
    """For each of `size` nodes, the lowest one that it is connected to."""
    roots = torch.arange(size)
    left, right = (torch.cat([roots[:0], *(edge[end] for edge in edges)]) for end in (0, 1))
    while (apart := left != right).any():
        left, right = left[apart], right[apart]
        roots.scatter_reduce_(0, left.maximum(right), left.minimum(right), "amin")
        while not torch.equal(roots, roots[roots]):
            roots = roots[roots]
        left, right = roots[left], roots[right]
    return roots
