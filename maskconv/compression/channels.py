"""Reaching a goal with the least error by removing coupled channels: those that their readers can best do without."""

from collections import defaultdict

import torch
from torch import Tensor

from maskconv.compression.goals import Goal
from maskconv.compression.patches import as_matrix
from maskconv.compression.study import Study
from maskconv.masks.channels import Group, Member, without_channels
from maskconv.masks.layers import Masks
from maskconv.masks.make import Method
from maskconv.masks.patterns import filter_shape


def choose_channels(study: Study, method: Method, goal: Goal) -> Masks:
    groups = [group for group in method.groups if all(member.name in study.layers for member in group.members)]
    goal.check(_Widths(method, goal).remove_all(groups))
    costs = _reading_costs(study, {member.name for group in groups for member in group.members if not member.writes})
    ranked = {group.name: _summed(group, costs).view(group.parts, -1).sort() for group in groups}
    widths, gone = _Widths(method, goal), dict.fromkeys(ranked, 0)

    def error_for_saving(group: Group) -> float:
        error = ranked[group.name].values[:, gone[group.name] :][:, : _step(group)].sum()
        return float(error) / max(widths.saving(group, _step(group)), 1e-30)

    while widths.saved < goal.share * goal.total and (
        candidates := [group for group in groups if gone[group.name] < _most(group)]
    ):
        group = min(candidates, key=error_for_saving)
        widths.remove(group, _step(group))
        gone[group.name] += _step(group)

    masks = {
        name: torch.ones_like(study.model.get_parameter(f"{name}.weight"), dtype=torch.bool) for name in method.layers
    }
    for group in groups:
        order = ranked[group.name].indices
        dead = torch.zeros_like(order, dtype=torch.bool).scatter_(1, order[:, : gone[group.name]], True).flatten()
        for member in group.members:
            if member.name in masks:
                masks[member.name] &= without_channels(
                    method.layers[member.name], member.indices[dead[member.channels]], member.writes
                )
    return masks


def _step(group: Group) -> int:
    """Channels that go at once from each of its parts. Widths that are no multiple of 8 are often slower."""
    return 8 if group.size // group.parts % 8 == 0 and group.size // group.parts >= 64 else 1


def _most(group: Group) -> int:
    return group.size // group.parts - _step(group)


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

    def remove_all(self, groups: list[Group]) -> float:
        for group in groups:
            self.remove(group, _most(group))
        return self.saved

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
