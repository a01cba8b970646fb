"""Reaching a goal with the least error by removing coupled channels: those that their readers can best do without."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from maskconv.compression.goals import Goal, Left
from maskconv.compression.patches import as_matrix
from maskconv.compression.study import Study
from maskconv.masks.channels import Channels
from maskconv.masks.channels.graph import Group, Member
from maskconv.masks.layers import Masks
from maskconv.masks.make import Method
from maskconv.masks.patterns import filter_shape


def choose_channels(
    study: Study, method: Method, channels: Channels, goal: Goal, costs: Callable[[], Mapping[str, Tensor]]
) -> Masks:
    """`costs` gives `reading_costs`, and is called only if the goal can be reached."""
    groups = _fittable(study, channels)
    steps = [_step(group) if channels.step(group) == 1 else channels.step(group) for group in groups]
    widths = _Widths(method, goal)
    for group, step in zip(groups, steps, strict=True):
        widths.remove(group, group.ids.shape[1] - step)
    goal.check(widths.saved)
    ranked = [_summed(group, costs()).view_as(group.ids).sort() for group in groups]
    errors = [[0, *each.values.double().sum(0).cumsum(0).tolist()] for each in ranked]
    widths, gone, wanted = _Widths(method, goal), [0] * len(groups), goal.share * goal.total

    def next_step(index: int) -> tuple[float, int, int] | None:
        """The error for the saving, the group and the count. A measured price may fall only after several steps."""
        left = groups[index].ids.shape[1] - gone[index]
        for count in range(left % steps[index] or steps[index], left - steps[index] + 1, steps[index]):
            if (saving := widths.saving(groups[index], count)) > 0:
                error = errors[index][gone[index] + count] - errors[index][gone[index]]
                return error / min(saving, wanted - widths.saved), index, count
        return None

    while widths.saved < wanted and (offers := list(filter(None, map(next_step, range(len(groups)))))):
        _, index, count = min(offers)
        widths.remove(groups[index], count)
        gone[index] += count
    dead = (group.ids.gather(1, ranked[index].indices[:, : gone[index]]) for index, group in enumerate(groups))
    return channels.masks(method.layers, dead)


def _fittable(study: Study, channels: Channels) -> list[Group]:
    # A head that runs only in training has no say.
    seen = [Group(group.ids, [m for m in group.members if m.name in study.sites]) for group in channels.groups]
    return [group for group in seen if group.members and all(m.name in study.layers for m in group.members)]


def _step(group: Group) -> int:
    """Channels that go at once from each of its parts. Widths that are no multiple of 8 are often slower."""
    return 8 if group.size // group.parts % 8 == 0 and group.size // group.parts >= 64 else 1


def reading_costs(study: Study, channels: Channels) -> dict[str, Tensor]:
    """The error of the model's output for each input channel that a layer loses, scaled by one run of the model."""
    readers: dict[str, list[Member]] = defaultdict(list)
    for member in (member for group in _fittable(study, channels) for member in group.members if not member.writes):
        readers[member.name].append(member)
    costs = {}
    for name, problem in study.problems(readers, "Measuring channels"):
        layer = study.layers[name]
        _, inputs, taps = filter_shape(layer)
        run = _run_length(readers[name], inputs)
        cost = problem.channel_costs(run * taps).view(-1, inputs // run)
        stays = cost.argsort(1).argsort(1) >= max(1, cost.shape[1] // 3)
        mask = stays.repeat_interleave(run * taps, 1)[:, None].expand_as(as_matrix(layer.weight, layer))
        weight = problem.fit(mask)
        height = study.error_with(name, problem, weight) / max(problem.error(weight), 1e-30)
        costs[name] = cost.flatten().cpu().repeat_interleave(run) * height / run
    return costs


def _run_length(members: list[Member], inputs: int) -> int:
    """How many neighbours among a layer's inputs can only go together, as those of an attention head do."""
    runs = torch.cat([member.channels.unique_consecutive(return_counts=True)[1] for member in members])
    return math.gcd(inputs, *runs.tolist(), *(int(member.indices[0]) for member in members))


def _summed(group: Group, costs: Mapping[str, Tensor]) -> Tensor:
    total = torch.zeros(group.size)
    for member in group.members:
        if not member.writes:
            total.index_add_(0, member.channels, costs[member.name][member.indices])
    return total


class _Widths:
    """What is left of each masked layer, and how much that saves."""

    def __init__(self, method: Method, goal: Goal) -> None:
        shapes = {name: (*filter_shape(layer), getattr(layer, "groups", 1)) for name, layer in method.layers.items()}
        self._widths = {name: (inputs * groups, outputs) for name, (outputs, inputs, _, groups) in shapes.items()}
        self._price, self._left = goal.price, defaultdict[str, Left](Left)
        self.saved = 0.0

    def saving(self, group: Group, count: int) -> float:
        after = self._without(group, count)
        return sum(self._price(name, self._left[name]) - self._price(name, left) for name, left in after.items())

    def remove(self, group: Group, count: int) -> None:
        self.saved += self.saving(group, count)
        self._left.update(self._without(group, count))

    def _without(self, group: Group, count: int) -> dict[str, Left]:
        """What is left of the masked members without `count` more channels of each part of the group."""
        after: dict[str, Left] = {}
        lost = count * group.parts / group.size
        for member in group.members:
            if member.name in self._widths:
                _, inputs, outputs = after.get(member.name, self._left[member.name])
                share = lost * member.indices.numel() / self._widths[member.name][member.writes]
                after[member.name] = (
                    Left(1, inputs, outputs - share) if member.writes else Left(1, inputs - share, outputs)
                )
        return after
