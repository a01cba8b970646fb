"""Noticing, quickly enough for every call, that a model is no longer the one that was captured or packed."""

import operator
from collections.abc import Callable, Iterable
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.utils.private import hooks_of, write_count


class Attributes:
    """Which objects some modules' attributes are: submodules, parameters, masks, settings, modes and hooks."""

    def __init__(self) -> None:
        self._watched: dict[int, Iterable[Any]] = {}  # live views, by their container's id
        self._values: list[Any] = []

    def watch(self, module: nn.Module) -> None:
        for table in (vars(module), module._modules, module._parameters, module._buffers):
            self.watch_container(table)

    def watch_hooks(self, module: nn.Module) -> None:
        for table in hooks_of(module):
            self.watch_container(table)

    def watch_container(self, container: list[Any] | dict[Any, Any]) -> None:
        if id(container) not in self._watched:
            self._watched[id(container)] = values = container if isinstance(container, list) else dict.values(container)
            self._values += values

    def mark(self) -> Callable[[], None]:
        """Calling the result forgets all that was watched in between."""
        containers, values = len(self._watched), len(self._values)

        def forget() -> None:
            self._watched = dict(islice(self._watched.items(), containers))
            del self._values[values:]

        return forget

    def are_unchanged(self) -> bool:
        now = list(chain.from_iterable(self._watched.values()))
        return len(now) == len(self._values) and all(map(operator.is_, now, self._values))


class Values:
    """What a convolution's tensors hold.

    torch counts writes, but not those through `.data` or by a fused optimizer. So vectors are also compared whole,
    and of each filter the largest weight, the smallest live one and a pruned one. An update, a scaling, a clipping or
    a threshold changes one of these.
    """

    def __init__(self, weight: Tensor, mask: Tensor | None, vectors: list[Tensor]) -> None:
        sizes = (weight if mask is None else weight.where(mask, 0)).flatten(1).abs()
        columns = torch.stack([sizes.argmax(1), sizes.where(sizes > 0, torch.inf).argmin(1), sizes.argmin(1)], 1)
        flat = columns + sizes.shape[1] * torch.arange(len(sizes))[:, None]
        positions = torch.stack(torch.unravel_index(flat, weight.shape), -1)
        filters = [weight] if mask is None else [weight, mask]
        self._tensors = filters + vectors
        self._vectors = [vector.detach().numpy() for vector in vectors]
        self._samples = [
            (_memory(each).numpy(), (positions * torch.tensor(each.stride())).sum(-1).numpy()) for each in filters
        ]
        self._stamps, self._contents = self._stamp(), self._read()

    def _stamp(self) -> list[Any]:
        places = [(each.data_ptr(), each.shape, each.is_inference() or write_count(each)) for each in self._tensors]
        return [self._tensors[0].stride(), *places]

    def _read(self) -> list[bytes]:
        return [each.tobytes() for each in (*self._vectors, *(memory.take(at) for memory, at in self._samples))]

    def are_unchanged(self) -> bool:
        return self._stamp() == self._stamps and self._read() == self._contents  # a tensor that moved is not read


def _memory(tensor: Tensor) -> Tensor:
    """From its first element to its last."""
    return tensor.detach().as_strided([1 + sum(map(operator.mul, (n - 1 for n in tensor.shape), tensor.stride()))], [1])
