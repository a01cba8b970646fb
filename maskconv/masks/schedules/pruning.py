"""Schedules that only ever remove weights: at once, gradually, or in rounds of retraining."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from maskconv.conv import MaskedLayer
from maskconv.masks.make import geometric
from maskconv.masks.schedules.base import Optimizers, Schedule
from maskconv.masks.schedules.ramp import Cubic
from maskconv.utils.arguments import check_count, check_share
from maskconv.utils.private import tree_map_only


def default_interval(cubic: Cubic) -> int:
    return min(100, max(1, (cubic.end_step - cubic.start_step) // 10))


class FixedSchedule(Schedule):
    """One mask, chosen after the share `start` of the steps has been trained densely."""

    def __init__(self, model: nn.Module, optimizer: Optimizers, *, start: float = 0.0, **keywords: Any) -> None:
        start = check_share("start", start, whole=True)
        super().__init__(model, optimizer, **keywords)
        self.start_step = round(start * self.steps)
        self.begin(start=start)

    def update(self) -> None:
        if self.steps_done == self.start_step:
            self.apply(self.method.masks())


class GradualSchedule(Schedule):
    """Zhu and Gupta 2017: from `start` to `end`, shares of the steps, the sparsity rises along a cubic.

    The masks change every `every` steps, and at `end`. By default that is 100, or a tenth of the rise if that is
    fewer.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        *,
        start: float = 0.0,
        end: float = 0.75,
        every: int | None = None,
        iterations: int | None = None,
        **keywords: Any,
    ) -> None:
        super().__init__(model, optimizer, iterations=1 if iterations is None else iterations, **keywords)
        self.cubic = Cubic(start, end, self.steps)
        self.start_step, self.end_step = self.cubic.start_step, self.cubic.end_step
        self._has_default_interval = every is None
        self.every = default_interval(self.cubic) if every is None else check_count("every", every)
        self.begin(start=self.cubic.start, end=self.cubic.end, every=self.every)

    def update(self) -> None:
        if self.cubic.is_due(self.steps_done, self.every):
            self.apply(self.method.masks(self.cubic.at(self.steps_done)))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self._has_default_interval:  # a run goes on at the interval with which it began
            self.every = self._settings["every"] = state.get("settings", {}).get("every", self.every)
        super().load_state_dict(state)


class LotterySchedule(Schedule):
    """Train densely, then `rounds` times: prune the same share of what is left, rewind, and train to the end again.

    Args:
        rewind: "weights" (Frankle et al. 2020) takes the model and the optimizer's state back with the clock.
            "lr" (Renda et al. 2020) takes back only the clock.
        rewind_to: The share of the steps at which each retraining starts.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizers,
        *,
        rounds: int = 5,
        rewind: str = "weights",
        rewind_to: float = 0.0,
        iterations: int | None = None,
        **keywords: Any,
    ) -> None:
        if rewind not in ("weights", "lr"):
            raise ValueError(f"Unknown rewind {rewind!r}. Choose from weights, lr.")
        self.rounds, self.rewind = check_count("rounds", rounds), rewind
        rewind_to = check_share("rewind_to", rewind_to)
        super().__init__(model, optimizer, iterations=1 if iterations is None else iterations, **keywords)
        self.rewind_step = min(round(rewind_to * self.steps), self.steps - 1)
        self._snapshot: dict[str, Any] | None = None
        self.begin(rounds=self.rounds, rewind=rewind, rewind_to=rewind_to)

    @property
    def _retraining(self) -> int:
        return self.steps - self.rewind_step

    @property
    def round(self) -> int:
        """How often the model has been pruned."""
        return min(max(0, self.steps_done - self.rewind_step) // self._retraining, self.rounds)

    @property
    def total_steps(self) -> int:
        return self.steps + self.rounds * self._retraining

    @property
    def clock(self) -> int:
        return min(self.steps_done - self.round * self._retraining, self.steps)

    def update(self) -> None:
        if self.clock != self.rewind_step:
            return
        if self.round == 0:
            self._snapshot = self._take_snapshot() if self.rewind == "weights" else None
            return
        masks = self.method.masks(geometric(self.round / self.rounds))
        if self._snapshot is not None:
            self.model.load_state_dict(self._snapshot["model"], strict=False)
            for optimizer, state in zip(self.optimizers, self._snapshot["optimizers"], strict=True):
                optimizer.load_state_dict(optimizer.state_dict() | {"state": copy.deepcopy(state)})
        self.apply(masks)

    def _take_snapshot(self) -> dict[str, Any]:
        modules = self.model.named_modules(remove_duplicate=False)
        masks = {f"{name}.mask".lstrip(".") for name, module in modules if isinstance(module, MaskedLayer)}
        model = {key: value for key, value in self.model.state_dict().items() if key not in masks}
        return _copy_to_cpu({"model": model, "optimizers": [each.state_dict()["state"] for each in self.optimizers]})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"snapshot": self._snapshot}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        saved = (state.get("snapshot") or {}).get("model", {})
        if unknown := saved.keys() - self.model.state_dict().keys():
            raise ValueError(f"The state rewinds {min(unknown)!r}, which this model lacks. Build it as it was then.")
        super().load_state_dict(state)
        self._snapshot = _copy_to_cpu(state["snapshot"])


def _copy_to_cpu(state: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), state)
