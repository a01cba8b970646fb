"""Reaching a goal with the least error by removing coupled channels: those that their readers can best do without."""

from collections import defaultdict

import torch
from torch import Tensor

from maskconv.compression.goals import Goal
from maskconv.compression.patches import as_matrix
from maskconv.compression.study import Study
from maskconv.masks.channels import Channels
from maskconv.masks.channels.graph import Group, Member
from maskconv.masks.layers import Masks
from maskconv.masks.make import Method
from maskconv.masks.patterns import filter_shape


def choose_channels(study: Study, method: Method, channels: Channels, goal: Goal) -> Masks:
    # A head that runs only in training has no say.
    seen = [Group(group.ids, [m for m in group.members if m.name in study.sites]) for group in channels.groups]
    groups = [group for group in seen if group.members and all(m.name in study.layers for m in group.members)]
    steps = [_step(group) if channels.step(group) == 1 else channels.step(group) for group in groups]
    widths = _Widths(method, goal)
    for group, step in zip(groups, steps, strict=True):
        widths.remove(group, group.ids.shape[1] - step)
    goal.check(widths.saved)
    costs = _reading_costs(study, {member.name for group in groups for member in group.members if not member.writes})
    ranked = [_summed(group, costs).view_as(group.ids).sort() for group in groups]
    widths, gone = _Widths(method, goal), [0] * len(groups)

    def left(index: int) -> int:
        return groups[index].ids.shape[1] - gone[index]

    def going(index: int) -> int:
        return left(index) % steps[index] or steps[index]

    def error_for_saving(index: int) -> float:
        error = ranked[index].values[:, gone[index] :][:, : going(index)].sum()
        return float(error) / max(widths.saving(groups[index], going(index)), 1e-30)

    while widths.saved < goal.share * goal.total and (
        candidates := [index for index, step in enumerate(steps) if left(index) > step]
    ):
        index = min(candidates, key=error_for_saving)
        widths.remove(groups[index], going(index))
        gone[index] += going(index)
    dead = (group.ids.gather(1, ranked[index].indices[:, : gone[index]]) for index, group in enumerate(groups))
    return channels.masks(method.layers, dead)


def _step(group: Group) -> int:
    """Channels that go at once from each of its parts. Widths that are no multiple of 8 are often slower."""
    return 8 if group.size // group.parts % 8 == 0 and group.size // group.parts >= 64 else 1


def _reading_costs(study: Study, names: set[str]) -> dict[str, Tensor]:
    """The error of the model's output for each input channel that a layer loses, scaled by one run of the model."""
    costs = {}
    for name, problem in study.problems(names, "Measuring channels"):
        layer = study.layers[name]
        _, inputs, taps = filter_shape(layer)
        cost = problem.channel_costs(taps).view(-1, inputs)
        stays = cost.argsort(1).argsort(1) >= max(1, inputs // 3)
        mask = stays.repeat_interleave(taps, 1)[:, None].expand_as(as_matrix(layer.weight, layer))
        weight = problem.fit(mask)
        costs[name] = cost.flatten().cpu() * study.error_with(name, problem, weight) / max(problem.error(weight), 1e-30)
    return costs


def _summed(group: Group, costs: dict[str, Tensor]) -> Tensor:
    total = torch.zeros(group.size)
    for member in group.members:
        if not member.writes:
            total.index_add_(0, member.channels, costs[member.name][member.indices])
    return total


class _Widths:
    """The share of each layer's output and input channels that is left. Its price goes with their product."""

    def __init__(self, method: Method, goal: Goal) -> None:
        self._shapes = {
            name: (*filter_shape(layer)[:2], getattr(layer, "groups", 1)) for name, layer in method.layers.items()
        }
        self._prices = {name: goal.price(name, 0) for name in method.layers}
        self._left: dict[tuple[str, bool], float] = defaultdict(lambda: 1.0)
        self.saved = 0.0

    def saving(self, group: Group, count: int) -> float:
        return sum(self._saving(member, share) for member, share in self._shares(group, count))

    def remove(self, group: Group, count: int) -> None:
        for member, share in self._shares(group, count):
            self.saved += self._saving(member, share)
            self._left[member.name, member.writes] -= share

    def _saving(self, member: Member, share: float) -> float:
        return self._prices[member.name] * share * self._left[member.name, not member.writes]

    def _shares(self, group: Group, count: int) -> list[tuple[Member, float]]:
        """The share of its channels that each masked member loses with `count` from each part of the group."""
        shares = []
        for member in group.members:
            if member.name in self._shapes:
                outputs, inputs, groups = self._shapes[member.name]
                lost = len(member.indices) * count * group.parts / group.size
                shares.append((member, lost / (outputs if member.writes else inputs * groups)))
        return shares
