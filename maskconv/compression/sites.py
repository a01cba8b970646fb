"""What a forward and backward pass tell about each layer: its turn, its size, and how much its errors matter."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from maskconv.compression.calls import Intercepted, Operation
from maskconv.compression.outputs import Yardstick
from maskconv.compression.samples import run
from maskconv.masks.channels.cutting import WeightLayer, channel_axis, groups_of
from maskconv.masks.probe import random_projection
from maskconv.utils.calling import tensors_in


@dataclass
class Site:
    """A layer in all of its calls.

    Attributes:
        importance: For each filter, the squared error of the model's output that noise of variance 1 there causes.
        shape: Of its first input.
        macs: In the first batch.
        positions: How often a filter meets a patch in a batch, on average.
        regular: Whether every call is the convolution or product that the layer stands for, with its own bias.
        picked: Whether the model picks or sorts what arrives by its own results, as in a detector's region head.
        mean: The name of the running mean of the batch norm that alone reads the output, if there is one.
    """

    importance: Tensor
    shape: torch.Size
    macs: int = 0
    positions: float = 0
    regular: bool = True
    picked: bool = False
    mean: str | None = None


def find_sites(model: nn.Module, inputs: list[Any], yardstick: Yardstick) -> dict[str, Site]:
    """The convolutions and linear layers that `inputs` reach, in the order of their calls. `model` is frozen."""
    observer, generator = _Observer(model), torch.Generator().manual_seed(0)
    with torch.enable_grad():
        for input in inputs:
            outputs = tensors_in(run(model, input, Intercepted(observer.handle)))
            observer.end_pass(outputs)
            if (projection := random_projection(yardstick.scaled(outputs), generator)).requires_grad:
                projection.backward()
    for name, site in observer.sites.items():
        site.positions /= len(inputs)
        mean, *others = observer.readers[name] or {None}
        site.mean = mean if not others and observer.normalised[mean] == {name} else None
    return observer.sites


class _Observer:
    def __init__(self, model: nn.Module) -> None:
        self.sites: dict[str, Site] = {}
        self.readers: dict[str | None, set[str | None]] = defaultdict(set)  # a layer's norms, and None for any other
        self.normalised: dict[str | None, set[str | None]] = defaultdict(set)  # a norm's layers, likewise
        layers = [(name, layer) for name, layer in model.named_modules() if isinstance(layer, WeightLayer)]
        self._layers = WeakIdKeyDictionary({layer.weight: (name, layer) for name, layer in reversed(layers)})
        self._buffers = WeakIdKeyDictionary({buffer: name for name, buffer in model.named_buffers()})
        self._writers = WeakIdKeyDictionary()  # the layer whose output a tensor is
        self._picked = WeakIdKeyDictionary()  # for each tensor that depends on a layer, whether through an index
        self._first_pass = True

    def handle(self, operation: Operation) -> Any:
        operands = tensors_in((operation.args, operation.kwargs))
        picked = [self._picked[x] or _is_index(x, operation) for x in operands if x in self._picked]
        is_norm = operation.function is F.batch_norm and not operation.kwargs.get("training")
        is_layer = operation.weight is not None and operation.weight in self._layers
        result = _run_without_saving(operation, operation.arguments.get("input", operands[0] if is_norm else None))
        if tensors_in(result):
            self._note_reading(operands, self._buffers.get(operands[1]) if is_norm else None)
        if is_layer:
            result = self._note_call(operation, result, any(picked))
        if picked or is_layer:
            for tensor in tensors_in(result) or operands[: operation.function is Tensor.__setitem__]:
                self._picked[tensor] = any(picked)
        return result

    def end_pass(self, outputs: list[Tensor]) -> None:
        self._note_reading(outputs, None)
        self._first_pass = False

    def _note_reading(self, tensors: list[Tensor], mean: str | None) -> None:
        for tensor in tensors:
            self.readers[self._writers.get(tensor)].add(mean)
        if mean is not None:
            self.normalised[mean].add(self._writers.get(tensors[0]))

    def _note_call(self, operation: Operation, output: Tensor, picked: bool) -> Tensor:
        (name, layer), (input, shape, geometry) = self._layers[operation.weight], operation.as_call()
        axis, transposed = channel_axis(layer), getattr(layer, "transposed", False)
        site = self.sites.setdefault(name, Site(output.new_zeros(output.shape[axis], dtype=torch.float32), input.shape))
        site.regular &= geometry is None or (geometry.transposed, geometry.groups) == (transposed, groups_of(layer))
        site.regular &= operation.arguments.get("bias") is layer.bias
        site.picked |= picked
        site.positions += output.numel() // output.shape[axis]
        counted = input if transposed else output
        site.macs += self._first_pass * shape.numel() * counted.numel() // counted.shape[axis]

        def add(gradient: Tensor) -> None:
            site.importance = site.importance + gradient.movedim(axis, 0)[..., None].flatten(1).float().square().sum(1)

        output = output + output.new_zeros((), requires_grad=True)
        if output.requires_grad and site.regular:  # not under the model's own no_grad, where all filters count alike
            output.register_hook(add)
        if output.dim() + axis == 1:
            self._writers[output] = name
        return output


def _is_index(tensor: Tensor, operation: Operation) -> bool:
    return tensor.dtype == torch.int64 or (tensor.dtype == torch.bool and operation.function is Tensor.__getitem__)


def _run_without_saving(operation: Operation, input: Tensor | None) -> Any:
    """A frozen layer or norm needs only the form of its input for the backward pass, which halves the memory."""
    if input is None:
        return operation.run()
    key, device = id(input), input.device

    def pack(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="meta") if id(tensor) == key else tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(
        pack, lambda x: torch.zeros_like(x, device=device) if x.is_meta else x
    ):
        return operation.run()
