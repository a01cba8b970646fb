"""A moving average of a model's weights."""

from itertools import chain, compress

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from maskconv.conv import follow_masks, masked_layers
from maskconv.utils.calling import copy_model


class Average:
    """`model` holds the exponential moving average of the parameters and statistics, under the present masks."""

    def __init__(self, trained: nn.Module, decay: float) -> None:
        self._trained, self._decay = trained, decay
        self.model = copy_model(trained).requires_grad_(False)
        if masked_layers(trained):
            follow_masks(self.model, trained)
        # Counters are copied, and so is a buffer with infinities, such as an attention mask: its average is NaN.
        self._averaged = [each.is_floating_point() and bool(each.isfinite().all()) for each in _tensors(trained)]

    @torch.no_grad()
    def update(self, step: int) -> None:
        """Take in the weights after `step`. The decay starts low, or a short run would keep its starting weights."""
        pairs = list(zip(_tensors(self.model), _tensors(self._trained), strict=True))
        averages, values = zip(*compress(pairs, self._averaged), strict=True)
        get_ema_multi_avg_fn(min(self._decay, (1 + step) / (10 + step)))(list(averages), list(values), None)
        for (copy, value), averaged in zip(pairs, self._averaged, strict=True):
            if not averaged:
                copy.copy_(value)


def _tensors(model: nn.Module) -> list[Tensor]:
    named = chain(model.named_parameters(), model.named_buffers())
    return [tensor for name, tensor in named if tensor.dtype != torch.bool or name.rpartition(".")[2] != "mask"]
