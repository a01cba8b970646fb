"""Schedules that now and then trade each layer's weakest weights for new ones."""

import functools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from maskconv.conv import GradientRule, MaskedLayer
from maskconv.conv.guard import guard
from maskconv.conv.mask import apply_mask
from maskconv.masks import scores
from maskconv.masks.make import MaskWarning, any_live, refuse
from maskconv.masks.patterns import Pattern, Unstructured
from maskconv.masks.ranking import keep_best
from maskconv.masks.schedules.base import Optimizers, Schedule
from maskconv.masks.schedules.ramp import Cubic
from maskconv.utils.arguments import check_count, check_share
from maskconv.utils.distributed import shared_generator, sum_over_ranks
from maskconv.utils.transfer import move_together, read_together


class RegrowthSchedule(Schedule):
    """Every `every` steps before the share `end` of the steps, each layer trades the share `drop` of its live weights.

    The first masks come from the keywords of `make_masks`, by default random scores and the ERK budget.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        *,
        end: float = 0.75,
        every: int = 100,
        drop: float = 0.3,
        **keywords: Any,
    ) -> None:
        end, self.drop = check_share("end", end, whole=True), check_share("drop", drop)
        self.every = check_count("every", every)
        super().__init__(model, optimizer, **{"score": "random", "budget": "erk", **keywords})
        self.end_step = round(end * self.steps)
        if self.every >= self.end_step:
            message = f"The masks will never change: every={every}, but updates end at step {self.end_step}. Lower it."
            warnings.warn(message, MaskWarning, stacklevel=2)
        self.prepare(keywords.get("generator"))
        self.begin(end=end, every=self.every, drop=self.drop)

    def begin(self, **settings: float | str) -> None:
        self.apply(self.method.masks())
        super().begin(**settings)

    @classmethod
    def check_pattern(cls, pattern: Pattern) -> None:
        if not isinstance(pattern, Unstructured):
            raise ValueError(
                "SET, RigL and GraNet trade weights, blocks, kernels or filters freely within a layer, which would "
                "break this pattern. Use it with the fixed, gradual, lottery or acdc schedule."
            )

    def prepare(self, generator: torch.Generator | None) -> None:
        """Set up the subclass's own state."""

    def is_update(self, step: int) -> bool:
        return 0 < step < self.end_step and step % self.every == 0

    def trainable_layers(self) -> dict[str, MaskedLayer]:
        """A frozen layer keeps its mask, since its new weights would stay zero."""
        trained = {id(p) for optimizer in self.optimizers for group in optimizer.param_groups for p in group["params"]}
        layers = self.layers.items()
        return {name: layer for name, layer in layers if layer.weight.requires_grad and id(layer.weight) in trained}

    def trade(self, name: str, share: float, promise: Tensor) -> Tensor:
        """The layer's mask with `share` of its units dropped by magnitude, and as many grown by `promise`.

        As in the authors' code, a dropped unit can win its place back at once, and then keeps its values.
        """
        layer = self.layers[name]
        assert layer.mask is not None
        live = self.units.gather(layer.mask.float(), layer) > 0
        sizes = self.units.gather(apply_mask(layer.weight.detach(), layer.mask).abs().float(), layer)
        # The counts stay on the device. They need double precision, which MPS lacks.
        count = live.sum().cpu() if live.is_mps else live.sum()
        traded = (share * count.double()).long()
        kept = keep_best(sizes.masked_fill(~live, -torch.inf), count - traded)
        grown = keep_best(promise.to(kept.device).masked_fill(kept, -torch.inf), traded)
        return self.units.spread(kept | grown, layer)

    def check_weights(self, names: Iterable[str]) -> None:
        """Raise ValueError if one of these layers has a live weight that cannot be ranked."""
        layers = {name: self.layers[name] for name in names}
        flags = {name: any_live(torch.isnan, layer.weight.detach(), layer.mask) for name, layer in layers.items()}
        refuse(flags, "Layer {!r} has NaN weights. Load an earlier checkpoint.")

    @property
    def units(self) -> Unstructured:
        assert isinstance(self.method.pattern, Unstructured)
        return self.method.pattern


class SETSchedule(RegrowthSchedule):
    """Sparse evolutionary training (Mocanu et al. 2018): new weights grow at random, the same share each time."""

    def prepare(self, generator: torch.Generator | None) -> None:
        # The method's generator is the one that checkpoints hold.
        self.generator = self.method.generator or shared_generator(generator, self.method.device)
        self.method.generator = self.generator

    def update(self) -> None:
        if self.is_update(self.steps_done):
            layers = self.trainable_layers()
            self.check_weights(layers)
            units = (self.units.gather(torch.empty_like(each.weight, device="meta"), each) for each in layers.values())
            draws = move_together((scores.random(each, self.generator) for each in units), self.method.device)
            self.apply({name: self.trade(name, self.drop, draw) for name, draw in zip(layers, draws, strict=True)})


class _Recorder:
    """Sums a weight's dense gradient over all backward passes.

    The layer's own call hides the pruned positions from the Parameter, so a gradient rule reads those. It only adds to
    a tensor in place, which is the one side effect that `torch.compile` allows in a backward pass.
    """

    pruned: Tensor | None = None  # a pickled model may hold a recorder without it

    def __init__(self, rule: GradientRule | None, total: Tensor, mask: Tensor) -> None:
        self.rule, self.total, self.pruned = rule, total, ~mask

    def __call__(self, gradient: Tensor, weight: Tensor) -> Tensor:
        if self.rule is not None:
            gradient = self.rule(gradient, weight)
        self.total.add_(apply_mask(gradient.detach(), self.pruned))
        return gradient


def _add_to(total: Tensor, gradient: Tensor | None) -> None:
    if gradient is not None:
        total.add_(gradient.detach())


class RigLSchedule(RegrowthSchedule):
    """Evci et al. 2020: new weights grow where the dense gradient is largest, in a share that decays along a cosine.

    If the gradient of an update step overflows, the update waits for the next step.
    """

    def prepare(self, generator: torch.Generator | None) -> None:
        self._overdue = False
        self._totals: dict[str, Tensor] = {}
        self._hooks: list[RemovableHandle] = []

    def update(self) -> None:
        if self._is_due(self.steps_done):
            self._overdue = not self._regrow(self._stop_recording())
        self._record_if_due()

    def _is_due(self, step: int) -> bool:
        return self.is_update(step) or (self._overdue and step < self.end_step)

    def _record_if_due(self) -> None:
        if not self._is_due(self.steps_done + 1):
            return
        for name, layer in self.trainable_layers().items():
            total = self._totals[name] = torch.zeros_like(layer.weight, dtype=torch.float32)
            if layer.mask is not None:
                for user in layer._tied or (layer,):
                    user.gradient_rule = _Recorder(user.gradient_rule, total, layer.mask)
            # The rest arrives at the Parameter, whole from code that reads the weight, until the guard masks it.
            self._hooks.append(layer.weight.register_hook(unserializable_hook(functools.partial(_add_to, total))))
            guard(layer)

    def _stop_recording(self) -> dict[str, Tensor]:
        for layer in self.layers.values():
            for user in layer._tied or (layer,):
                if isinstance(user.gradient_rule, _Recorder):
                    user.gradient_rule = user.gradient_rule.rule
        while self._hooks:
            self._hooks.pop().remove()
        totals, self._totals = self._totals, {}
        return totals

    def _regrow(self, recorded: dict[str, Tensor]) -> bool:
        """Update the masks and return True, unless a gradient is not finite. A layer without one keeps its mask."""
        gradients = {name: recorded[name] for name in self.trainable_layers() if name in recorded}
        sum_over_ranks(gradients.values())
        largest = read_together(gradient.abs_().max() for gradient in gradients.values())
        peaks = dict(zip(gradients, largest, strict=True))
        if not all(map(math.isfinite, peaks.values())):
            return False
        moving = {name: self.units.gather(gradients[name], self.layers[name]) for name in peaks if peaks[name] > 0}
        self.check_weights(moving)
        share = self.drop / 2 * (1 + math.cos(math.pi * self.steps_done / self.end_step))
        self.apply({name: self.trade(name, share, promise) for name, promise in moving.items()})
        return True

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"overdue": self._overdue}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._overdue = state["overdue"]
        self._stop_recording()
        self._record_if_due()


class GraNetSchedule(RigLSchedule):
    """Liu et al. 2021: gradual pruning of a dense model from `start` to `end`, with RigL's trade after each update.

    The trades go on after `end`, and their cosine spans the whole training. The defaults are the authors' for CIFAR.

    Args:
        every: By default 1000, or a twentieth of the steps if that is fewer.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        *,
        steps: int,
        start: float = 0.0,
        end: float = 0.7,
        every: int | None = None,
        drop: float = 0.5,
        **keywords: Any,
    ) -> None:
        self.cubic = Cubic(start, end, steps)
        every = min(1000, math.ceil(steps / 20)) if every is None else every
        keywords = {"score": "magnitude", "budget": "global", "iterations": 1, **keywords}
        super().__init__(model, optimizer, steps=steps, end=1.0, every=every, drop=drop, **keywords)

    def begin(self, **settings: float | str) -> None:
        Schedule.begin(self, **settings | {"start": self.cubic.start, "end": self.cubic.end})  # with no masks yet

    def is_update(self, step: int) -> bool:
        return step in range(self.cubic.start_step + self.every, self.steps, self.every)

    def update(self) -> None:
        if self.cubic.is_due(self.steps_done, self.every):
            self.apply(self.method.masks(self.cubic.at(self.steps_done)))
        super().update()
