"""What a forward and backward pass tell about each layer: its turn, its size, and how much its errors matter."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.samples import for_model, sample_count
from maskconv.masks.channels.cutting import WeightLayer, channel_axis
from maskconv.masks.probe import random_projection
from maskconv.utils.calling import call, tensors_in
from maskconv.utils.private import _BatchNorm

_DRAWS = 128  # samples, each with a random direction of its own


@dataclass
class Site:
    """A layer where the model first calls it.

    Attributes:
        importance: For each filter, the squared error of the model's output that noise of variance 1 there causes.
        bytes: Of the layer's input and output, for one sample.
        norm: The name of the batch norm that alone reads the layer's output, if there is one.
    """

    importance: Tensor
    bytes: int
    norm: str | None = None


def find_sites(model: nn.Module, inputs: list[Any]) -> dict[str, Site]:
    """The convolutions and linear layers that `inputs` reach, in the order of their calls. `model` is frozen."""
    names = {module: name for name, module in model.named_modules()}
    sites: dict[str, Site] = {}
    outputs: dict[Any, str] = {}
    readers: list[tuple[Any, str]] = []
    calls: Counter[str] = Counter()

    def after_layer(layer: WeightLayer, args: Any, kwargs: Any, output: Tensor) -> Tensor:
        size = (tensors_in((args, kwargs))[0].nbytes + output.nbytes) // sample_count(input)
        axis = channel_axis(layer)
        site = sites.setdefault(names[layer], Site(output.new_zeros(output.shape[axis], dtype=torch.float32), size))

        def add(gradient: Tensor) -> None:
            site.importance += gradient.movedim(axis, 0).reshape(len(site.importance), -1).float().square().sum(1)

        output = output + output.new_zeros((), requires_grad=True)
        if output.requires_grad:  # not under the model's own no_grad, where all filters then count alike
            output.register_hook(add)
            outputs[output.grad_fn] = names[layer]
        calls[names[layer]] += 1
        return output

    def before_norm(norm: nn.Module, args: Any) -> None:
        readers.extend((x.grad_fn, names[norm]) for x in args[:1] if norm.running_mean is not None)
        calls[names[norm]] += 1

    generator, seen = torch.Generator().manual_seed(0), 0
    with ExitStack() as hooks, torch.enable_grad():
        for module in names:
            if isinstance(module, WeightLayer):
                hooks.enter_context(module.register_forward_hook(after_layer, with_kwargs=True))
            elif isinstance(module, _BatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(before_norm))
        for input in inputs:
            results = [x for x in tensors_in(call(model, for_model(input, model))) if x.requires_grad]
            if not seen:
                uses = _count_uses(results)
                for node, norm in readers:
                    if node in outputs and uses[node] == calls[norm] == calls[outputs[node]] == 1:
                        sites[outputs[node]].norm = norm
            if results:
                random_projection(results, generator).backward()
            if (seen := seen + sample_count(input)) >= _DRAWS:
                break
    for site in sites.values():
        site.importance = site.importance / seen  # not in place, as the model may have been in inference mode
    return sites


def _count_uses(results: list[Tensor]) -> Counter[Any]:
    """How often each node of the autograd graph is read."""
    uses = Counter(result.grad_fn for result in results)
    pending = list(uses)
    while pending:
        for node, _ in getattr(pending.pop(), "next_functions", ()):
            uses[node] += 1
            if uses[node] == 1:
                pending.append(node)
    return uses
