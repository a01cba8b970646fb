"""Patterns say which weights stay or go together. A user's own is `pattern(scores, sparsity) -> mask`."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.masks.budgets import live_count
from maskconv.masks.layers import weight_of
from maskconv.masks.ranking import keep_best
from maskconv.utils.arguments import check_count, look_up
from maskconv.utils.examples import check_other_inputs


def by_filter(values: Tensor, layer: nn.Module) -> Tensor:
    """Rearrange a tensor of the weight's shape as (output channel, input channel within its group, tap)."""
    values = values.unsqueeze(-1).flatten(2)
    return _swap_channels(values, layer) if getattr(layer, "transposed", False) else values


def as_weight(values: Tensor, layer: nn.Module) -> Tensor:
    """The inverse of `by_filter`."""
    values = _swap_channels(values, layer) if getattr(layer, "transposed", False) else values
    return values.reshape(weight_of(layer).shape).contiguous()


def _swap_channels(values: Tensor, layer: nn.Module) -> Tensor:
    return values.unflatten(0, (getattr(layer, "groups", 1), -1)).transpose(1, 2).flatten(0, 1)


def filter_shape(layer: nn.Module) -> tuple[int, int, int]:
    """The shape that `by_filter` gives."""
    outputs, inputs, taps = by_filter(torch.empty_like(weight_of(layer), device="meta"), layer).shape
    return outputs, inputs, taps


class Pattern:
    """What `make_masks` asks of a pattern, one layer at a time. All tensors have the weight's shape."""

    def misfit(self, layer: nn.Module) -> str | None:
        """Why the pattern cannot be laid over `layer`, if it cannot."""
        return None

    def pool(self, scores: Tensor, live: Tensor | None, layer: nn.Module) -> Tensor:
        """The scores that the budget and `select` see. What is pruned already comes last."""
        return scores if live is None else scores.masked_fill(~live, -torch.inf)

    def select(self, scores: Tensor, sparsity: float, layer: nn.Module) -> Tensor:
        """The mask."""
        raise NotImplementedError


class Unstructured(Pattern):
    """Each weight is a unit of its own."""

    def gather(self, values: Tensor, layer: nn.Module) -> Tensor:
        """The mean of `values` in each unit."""
        return values

    def spread(self, units: Tensor, layer: nn.Module) -> Tensor:
        """Give each weight its unit's value."""
        return units

    def select(self, scores: Tensor, sparsity: float, layer: nn.Module) -> Tensor:
        units = self.gather(scores, layer)
        at_least = min(1, live_count(scores.numel(), sparsity))  # rounding to whole units must not empty a layer
        return self.spread(keep_best(units, max(at_least, live_count(units.numel(), sparsity))), layer)


@dataclass(frozen=True)
class Tiles(Unstructured):
    """Units of so many output channels, input channels and taps. None means all of them."""

    outputs: int | None
    inputs: int | None
    taps: int | None

    def misfit(self, layer: nn.Module) -> str | None:
        return _indivisible(layer, self.outputs or 1, self.inputs or 1)

    def _layout(self, layer: nn.Module) -> list[int]:
        sizes = zip(filter_shape(layer), (self.outputs, self.inputs, self.taps), strict=True)
        return [length for whole, tile in sizes for length in (whole // (tile or whole), tile or whole)]

    def gather(self, values: Tensor, layer: nn.Module) -> Tensor:
        return by_filter(values, layer).reshape(self._layout(layer)).mean((1, 3, 5), keepdim=True)

    def spread(self, units: Tensor, layer: nn.Module) -> Tensor:
        return as_weight(units.expand(self._layout(layer)).reshape(filter_shape(layer)), layer)

    def pool(self, scores: Tensor, live: Tensor | None, layer: nn.Module) -> Tensor:
        if live is None:
            return self.spread(self.gather(scores, layer), layer)
        units = self.gather(scores.masked_fill(~live, 0), layer)
        return self.spread(units.masked_fill(self.gather(live.float(), layer) == 0, -torch.inf), layer)


@dataclass(frozen=True)
class NOfM(Pattern):
    """`n` of every `m` consecutive input channels stay, at each filter and tap."""

    n: int
    m: int

    @property
    def sparsity(self) -> float:
        return 1 - self.n / self.m

    def misfit(self, layer: nn.Module) -> str | None:
        return _indivisible(layer, 1, self.m)

    def select(self, scores: Tensor, sparsity: float, layer: nn.Module) -> Tensor:
        runs = by_filter(scores, layer).unflatten(1, (-1, self.m))
        best = runs.argsort(dim=2, descending=True, stable=True)[:, :, : self.n]
        keep = torch.zeros_like(runs, dtype=torch.bool).scatter_(2, best, True)
        if not math.isclose(sparsity, self.sparsity):
            # On the way to the full sparsity, the best of the other weights stay too.
            keep |= keep_best(runs.masked_fill(keep, torch.inf), live_count(runs.numel(), sparsity))
        return as_weight(keep.flatten(1, 2), layer)


@dataclass(frozen=True, kw_only=True)
class CoupledChannels(Pattern):
    """`pattern="channel"` with settings: channels go from every layer that writes or reads them.

    Args:
        multiple: Each layer that loses channels keeps the nearest multiple of this many, such as 8 or 16.
        exact: If false, channels go even where cutting them out changes the outputs, as under a layer norm.
            Then call `shrink` with `exact=False` too, and fine-tune.
        other_inputs: A list of more examples, for the paths through the model that the first does not take.
    """

    multiple: int = 1
    exact: bool = True
    other_inputs: Sequence[Any] = field(default=(), compare=False, repr=False)

    def __post_init__(self) -> None:
        check_count("multiple", self.multiple)
        check_other_inputs(self.other_inputs)


@dataclass(frozen=True)
class _UsersPattern(Pattern):
    function: Callable[[Tensor, float], Tensor]

    def select(self, scores: Tensor, sparsity: float, layer: nn.Module) -> Tensor:
        return self.function(scores, sparsity)


def _indivisible(layer: nn.Module, outputs: int, inputs: int) -> str | None:
    if weight_of(layer).dim() < 2:
        return "its weight has no channels"
    all_outputs, all_inputs, _ = filter_shape(layer)
    if all_inputs % inputs:
        return f"its input channels per filter ({all_inputs}) are no multiple of {inputs}"
    if all_outputs % outputs:
        return f"its output channels ({all_outputs}) are no multiple of {outputs}"
    return None


PATTERNS: dict[str, Pattern | Callable[[Tensor, float], Tensor]] = {
    "unstructured": Unstructured(),
    "2:4": NOfM(2, 4),
    "block": Tiles(4, 4, 1),
    "kernel": Tiles(1, 1, None),
    "filter": Tiles(1, None, None),
    "channel": CoupledChannels(),
}


def find_pattern(choice: Any) -> Pattern:
    """The pattern for a registered name, "N:M", a block size such as "8x1", or a callable."""
    if isinstance(choice, str) and choice not in PATTERNS and (sized := re.fullmatch(r"(\d+)([:x])(\d+)", choice)):
        first, second = int(sized[1]), int(sized[3])
        if sized[2] == ":" and not 0 < first <= second:
            raise ValueError(f"pattern={choice!r} cannot keep {first} of every {second} weights. N is from 1 to M.")
        if not (first and second):
            raise ValueError(f"pattern={choice!r} is an empty block. Give output by input channels, as in '4x4'.")
        return NOfM(first, second) if sized[2] == ":" else Tiles(first, second, 1)
    if not isinstance(choice, Pattern):
        choice = look_up("pattern", choice, PATTERNS, ", any 'N:M', a block size such as '8x1'")
    return choice if isinstance(choice, Pattern) else _UsersPattern(choice)
