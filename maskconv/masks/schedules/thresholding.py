"""Schedules that train dense weights straight through a threshold, so that a pruned weight can return at any step.

A masked weight gets no gradient, so the masks stay open until the last step. Till then the layers hold the thresholded
weights, zeros included, and the schedule holds the dense ones. It lends them to the layers from the optimizer's step
until its own, which is therefore the time at which other code may change them.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskconv.conv.hooks import attach
from maskconv.conv.mask import apply_mask
from maskconv.masks import budgets, scores
from maskconv.masks.make import refuse
from maskconv.masks.patterns import Pattern, Unstructured
from maskconv.masks.ranking import best_left_out
from maskconv.masks.schedules.base import Optimizers, Schedule
from maskconv.masks.schedules.ramp import Cubic

_ONE_EVALUATION = (
    "ST-3 and Feather need one evaluation of the loss and one optimizer step for each schedule.step(), so L-BFGS and "
    "its like do not work. Use another optimizer, or the gradual schedule."
)


class ThresholdSchedule(Schedule):
    """From `start` to `end`, shares of the steps, the sparsity rises along a cubic. Each step has its own threshold.

    The threshold is the largest pruned magnitude: of all layers under the global budget, and else of each layer.
    A subclass implements `shrink`.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizers, *, start: float = 0.0, end: float = 0.5, **keywords: Any
    ) -> None:
        super().__init__(model, optimizer, **keywords)
        if self.method.score is not scores.magnitude:
            raise ValueError("ST-3 and Feather threshold magnitudes, so they take no other score. Leave it out.")
        self.cubic = Cubic(start, end, self.steps)
        self.method.masks()  # a budget that cannot be met fails now, and not halfway through the training
        self._dense: dict[str, Tensor] = {}
        self._lent: set[str] = set()
        self._checksums: dict[str, Tensor] = {}  # of the thresholded weights, as they were written
        for each in self.optimizers:
            if isinstance(each, torch.optim.LBFGS):
                raise ValueError(_ONE_EVALUATION)
            self._lend_to(each)
        self.begin(start=self.cubic.start, end=self.cubic.end)

    @classmethod
    def check_pattern(cls, pattern: Pattern) -> None:
        if type(pattern) is not Unstructured:
            raise ValueError(
                "ST-3 and Feather threshold single weights, which would break this pattern. "
                "Use it with the fixed, gradual, lottery or acdc schedule."
            )

    def shrink(self, magnitudes: Tensor, threshold: float) -> Tensor:
        """The magnitudes that a layer computes with: zero up to `threshold`. It may overwrite `magnitudes`."""
        raise NotImplementedError

    @property
    def pruned_gradient(self) -> float:
        """The share of its gradient that a weight under the threshold gets."""
        return 1.0

    @property
    def sparsity(self) -> float:
        return self.method.true_sparsity({name: self.layers[name].weight != 0 for name in self._dense})

    def _lend_to(self, optimizer: Optimizer) -> None:
        def lend() -> None:
            stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
            names = [name for name in self._dense if self.layers[name].weight in stepped]
            if self._lent.intersection(names):
                raise RuntimeError(_ONE_EVALUATION)
            self._refuse_writes(names)
            for name in names:
                weight = self.layers[name].weight
                if self.pruned_gradient != 1 and weight.grad is not None:
                    weight.grad.mul_(torch.where(weight == 0, self.pruned_gradient, 1.0))
                weight.copy_(self._dense[name])
            self._lent.update(names)

        attach(optimizer, before=lend)

    def _take_back(self) -> None:
        for name in self._lent:
            self._dense[name].copy_(self.layers[name].weight.detach())

    def _refuse_writes(self, names: Iterable[str]) -> None:
        """A write to a thresholded weight says nothing of the dense one behind it, and would be overwritten."""
        known = {name: self._checksums[name] for name in names if name in self._checksums}
        now = {name: _checksum(self.layers[name].weight) for name in known}
        refuse(
            {name: now[name] != checksum.to(now[name].device) for name, checksum in known.items()},
            "The weight of {!r} was changed while it held ST-3's or Feather's thresholded values. "
            "Change weights after optimizer.step() and before schedule.step(), when the layers hold the dense ones.",
        )

    def update(self) -> None:
        if not self.cubic.start_step < self.steps_done <= self.steps:
            return
        self._refuse_writes(name for name in self._dense if name not in self._lent)
        self._take_back()
        self._lent.clear()
        if not self._dense:
            for name, layer in self.layers.items():
                self._dense[name] = apply_mask(layer.weight.detach(), layer.mask).clone()
        if self.steps_done < self.steps:
            self._write_thresholded()
            self._checksums = {name: _checksum(layer.weight) for name, layer in self.layers.items()}
            return
        for name, layer in self.layers.items():
            layer.weight.detach().copy_(self._dense[name])
        masks = self.method.masks()
        # A weight that ties with the threshold can be live, and must not count as a zero.
        self._write_thresholded(least=1e-6)
        self.apply(masks)
        self._dense = {}

    def _write_thresholded(self, least: float = 0.0) -> None:
        """Give each layer its thresholded weights, none smaller than the share `least` of the threshold."""
        sizes = {name: w.to(torch.promote_types(w.dtype, torch.float32)).abs() for name, w in self._dense.items()}
        diverged = {name: ~size.sum().isfinite() for name, size in sizes.items()}
        refuse(diverged, "Layer {!r} has NaN or infinite weights. Load an earlier checkpoint.")
        for name, threshold in self._thresholds(sizes).items():
            size = self.shrink(sizes[name], threshold) if threshold else sizes[name]
            size = size.clamp_(min=least * threshold) if least else size
            torch.copysign(size, self._dense[name], out=self.layers[name].weight.detach())

    def _thresholds(self, sizes: dict[str, Tensor]) -> dict[str, float]:
        def threshold(layers: list[Tensor], sparsity: float) -> float:
            return best_left_out(layers, budgets.live_count(sum(map(torch.numel, layers)), sparsity))

        method, ramp = self.method, self.cubic.at(self.steps_done)
        if method.budget is budgets.global_ranking:
            return dict.fromkeys(sizes, threshold(list(sizes.values()), ramp(method.sparsity)))
        shares = {**method.budget(sizes, ramp(method.sparsity)), **{name: ramp(s) for name, s in method.table.items()}}
        return {name: threshold([size], shares[name]) for name, size in sizes.items()}

    def state_dict(self) -> dict[str, Any]:
        self._take_back()
        return super().state_dict() | {"dense": dict(self._dense)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        saved = state["dense"].items()
        self._lent, self._checksums = set(), {}
        self._dense = {name: torch.empty_like(self.layers[name].weight).copy_(values) for name, values in saved}


def _checksum(weight: Tensor) -> Tensor:
    """The sum of the values' bits, which is exact on any device and in any layout. Adding 0 makes -0.0 positive."""
    return (weight.detach().float() + 0).view(torch.int32).sum()


class ST3Schedule(ThresholdSchedule):
    """Vanderschueren and De Vleeschouwer 2023: a soft threshold, then each filter makes up for its pruned magnitude."""

    def shrink(self, magnitudes: Tensor, threshold: float) -> Tensor:
        def by_filter(values: Tensor) -> Tensor:
            return values.mean(tuple(range(1, values.dim())), keepdim=True) + 1e-6

        # The constants are the authors'. They bound the factor of a filter that has lost nearly everything.
        whole = by_filter(magnitudes)
        kept = by_filter(torch.threshold_(magnitudes, threshold, 0.0)) / whole
        return magnitudes.sub_(threshold).relu_().mul_(1.01 / (kept + 0.01))


class FeatherSchedule(ThresholdSchedule):
    """Georgoulakis et al. 2023: the cube root of |w|³ - threshold³. Above 95%, pruned weights' gradients are halved."""

    def shrink(self, magnitudes: Tensor, threshold: float) -> Tensor:
        # Cut first: the root would blow a rounding error of the cubes up into a live weight.
        return torch.threshold_(magnitudes, threshold, 0.0).pow_(3).sub_(threshold**3).relu_().pow_(1 / 3)

    @property
    def pruned_gradient(self) -> float:
        return 0.5 if self.method.sparsity > 0.95 else 1.0
