"""What the user wants less of: weights, MACs or time."""

import copy
import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.samples import for_model
from maskconv.masks.layers import weight_of
from maskconv.masks.make import Method
from maskconv.surgery.summary import summary
from maskconv.utils.calling import call, tensors_in


@dataclass(frozen=True)
class Goal:
    """Remove `share` of `total`, where a layer costs `price(name, sparsity)`. `wording` is the user's argument."""

    wording: str
    share: float
    total: float
    price: Callable[[str, float], float]
    linear: bool = True  # whether a price falls in a straight line with the sparsity

    def check(self, most: float) -> None:
        """Refuse the goal if the `most` that can be saved is too little."""
        if most < self.share * self.total:
            hint = "" if self.linear else ' Scattered zeros save time on a CPU only; pattern="channel" does anywhere.'
            raise ValueError(
                f"{self.wording} needs a saving of {self.share:.1%}, and these layers and this pattern allow at most "
                f"{max(most, 0) / self.total:.1%}. Ask for less, or exclude fewer layers.{hint}"
            )


def fewer_weights(method: Method, sparsity: float) -> Goal:
    sizes = {name: weight_of(layer).numel() for name, layer in method.covered.items()}
    return Goal(f"sparsity={sparsity}", sparsity, sum(sizes.values()), lambda name, share: sizes[name] * (1 - share))


def fewer_macs(method: Method, macs: float, input: Any) -> Goal:
    counts = summary(method.model, for_model(input, method.model))
    return Goal(f"macs={macs}", macs, counts.macs, lambda name, share: counts.layers[name].macs * (1 - share))


def less_time(method: Method, speedup: float, input: Any) -> Goal:
    """Each layer is timed alone, on the input that it gets, under a random mask of the pattern."""
    model, input = method.model, for_model(input, method.model)
    seen: dict[nn.Module, list[Tensor]] = {layer: [] for layer in method.layers.values()}

    def record(layer: nn.Module, args: Any, kwargs: Any) -> None:
        seen[layer].append(torch.empty_like(tensors_in((args, kwargs))[0], device="meta"))

    with ExitStack() as hooks:
        for layer in seen:
            hooks.enter_context(layer.register_forward_pre_hook(record, with_kwargs=True))
        call(model, input)

    @functools.cache
    def price(name: str, sparsity: float) -> float:
        inputs = [torch.randn_like(like, device=method.device) for like in seen[method.layers[name]]]
        layer: Any = copy.deepcopy(method.layers[name])
        layer.kernel = "auto"
        if sparsity:
            scores = method.pattern.pool(torch.rand_like(layer.weight, dtype=torch.float32), None, layer)
            layer.set_mask(method.pattern.select(scores, sparsity, layer))
        return _seconds(lambda: [layer(x) for x in inputs], method.device)

    total = _seconds(lambda: call(model, input), method.device)
    return Goal(f"speedup={speedup}", 1 - 1 / speedup, total, price, linear=False)


def _seconds(work: Callable[[], object], device: torch.device) -> float:
    """The best of a few runs, as the first one plans and compiles."""
    times = []
    for _ in range(4):
        start = time.perf_counter()
        work()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start)
    return min(times)
