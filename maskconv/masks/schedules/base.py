"""What all schedules share: the step count, the checkpoint, and changing masks under an optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskconv.conv import MaskedLayer, masked_layers
from maskconv.masks.layers import Masks, set_masks
from maskconv.masks.make import Method
from maskconv.masks.patterns import Pattern
from maskconv.utils.arguments import check_count
from maskconv.utils.calling import uncompiled

FORMAT_VERSION = 1
Optimizers = Optimizer | Sequence[Optimizer]


class Schedule:
    """Changes the masks of a converted model as it trains. Call `step()` after each `optimizer.step()`.

    A subclass implements `update`, and ends its constructor with `begin`.

    Args:
        optimizer: One or several. Their state is zeroed for the weights that are pruned or regrown.
        sparsity: The final one.
        steps: The number of optimizer steps in one dense training.
        keywords: Those of `make_masks`.
    """

    def __init__(
        self, model: nn.Module, optimizer: Optimizers, *, sparsity: float, steps: int, **keywords: Any
    ) -> None:
        self.optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        if not all(isinstance(each, Optimizer) for each in self.optimizers):
            raise TypeError(f"Expected an optimizer or a list of them, not {type(optimizer).__name__}.")
        if not masked_layers(model):
            raise ValueError("A schedule needs masked layers. Call maskconv.convert(model) first.")
        self.model = model
        self.steps = check_count("steps", steps)
        self.steps_done = 0
        self.method = Method(model, sparsity, **keywords)
        self.method.on_every_rank = True
        self.check_pattern(self.method.pattern)
        self.layers = {name: layer for name, layer in self.method.layers.items() if isinstance(layer, MaskedLayer)}
        self._settings: dict[str, Any] = {}

    @classmethod
    def check_pattern(cls, pattern: Pattern) -> None:
        """Raise ValueError if this schedule cannot keep `pattern`."""

    def begin(self, **settings: float | str) -> None:
        """Set the first masks. A checkpoint must have the same `settings` to be loaded."""
        self._settings = {"schedule": type(self).__name__, "sparsity": self.method.sparsity, "steps": self.steps}
        self._settings |= settings
        self.update()
        # Weight averaging and DistributedDataParallel need the same buffers from the first step to the last.
        for layer in self.layers.values():
            # Also a mask that is there gets a tensor of its own, since updates will write into it.
            layer.set_mask(torch.ones_like(layer.weight, dtype=torch.bool) if layer.mask is None else layer.mask)

    def update(self) -> None:
        """Call `apply` if the masks are due to change after `steps_done` steps, which is 0 the first time."""
        raise NotImplementedError

    @property
    def total_steps(self) -> int:
        """How many steps the whole training takes."""
        return self.steps

    @property
    def clock(self) -> int:
        """Where the learning-rate schedule should stand, from 0 to `steps`."""
        return min(self.steps_done, self.steps)

    @property
    def sparsity(self) -> float:
        """The true share of pruned weights now, counting the layers that the pattern does not fit."""
        return self.method.true_sparsity({})

    @uncompiled
    def step(self) -> None:
        """Count one optimizer step, and change the masks if that is due."""
        self.steps_done += 1
        self.update()

    def apply(self, masks: Masks) -> None:
        """Set `masks`. Only weights that are live both before and after keep their value and optimizer state.

        After the first step, each `layer.mask` stays the same tensor, because a CUDA graph holds its address.
        """
        layers = [self.layers[name] for name in masks]
        before = {user: user.mask for layer in layers for user in layer._tied or (layer,)}
        set_masks(self.model, masks)
        for layer in layers:
            weight, old, new = layer.weight, before[layer], layer.mask
            assert new is not None
            cleared = ~(new if old is None else new & old)
            states = [value for optimizer in self.optimizers for value in optimizer.state.get(weight, {}).values()]
            for tensor in (weight, *states):
                if isinstance(tensor, Tensor) and tensor.shape == weight.shape:
                    tensor.detach().masked_fill_(cleared.to(tensor.device), 0)
            for user in layer._tied or (layer,):
                if self.steps_done and (buffer := before[user]) is not None:
                    user.mask = buffer.copy_(new)

    def state_dict(self) -> dict[str, Any]:
        """What resuming needs besides the model's and the optimizer's state. It loads with `weights_only=True`."""
        generator = self.method.generator
        return {
            "format_version": FORMAT_VERSION,
            "settings": dict(self._settings),
            "steps_done": self.steps_done,
            "generator": None if generator is None else generator.get_state(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from `state`. Build the schedule before loading the model, whose state holds the masks."""
        if "format_version" not in state or "settings" not in state:
            raise ValueError("This is not the state of a mask schedule. Pass what schedule.state_dict() returned.")
        if state["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"The schedule's state has format {state['format_version']}, and this maskconv reads up to "
                f"{FORMAT_VERSION}. Upgrade maskconv."
            )
        saved = state["settings"]
        if changed := [f"{k}={saved.get(k)!r} (now {v!r})" for k, v in self._settings.items() if saved.get(k) != v]:
            raise ValueError(f"The state was saved with {', '.join(changed)}. Build the schedule as it was then.")
        self.steps_done = state["steps_done"]
        if self.method.generator is not None and state["generator"] is not None:
            self.method.generator.set_state(state["generator"].cpu())
