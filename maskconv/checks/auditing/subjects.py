"""A user's convolution, set up for one of the audit's cases."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from maskconv.checks.auditing.cases import Case
from maskconv.conv.adapter import MASKS, SETTINGS, ConvClass, ConvFunction
from maskconv.conv.stored import stored_tensor

Subject = ConvFunction | ConvClass
Tensors = dict[str, Any]
"""`input`, `weight`, `bias` and `mask`. The last two may be None."""


class Misbuilt(ValueError):
    """A layer lacks a parameter that its arguments ask for, or its own code fails in the set-up."""


@contextmanager
def _in_the_layer() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise Misbuilt from error


class Instance(Protocol):
    """The subject, set up for one case. It computes from `tensors`, which the audit reads and differentiates."""

    tensors: Tensors
    extras: list[str]  # the names of further trainable parameters, which are among `tensors`

    def load(self, values: Tensors) -> None: ...
    def __call__(self, input: Tensor) -> Any: ...


def set_up(subject: Subject, case: Case, tensors: Tensors) -> Instance:
    return _Call(subject, case, tensors) if isinstance(subject, ConvFunction) else _Layer(subject, case, tensors)


class _Call:
    def __init__(self, subject: ConvFunction, case: Case, tensors: Tensors) -> None:
        self.subject, self.tensors = subject, tensors
        self.extras: list[str] = []
        if tensors["mask"] is None and subject.needs_mask:
            self.tensors = tensors | {"mask": torch.ones_like(tensors["weight"], dtype=torch.bool)}
        self.settings = {name: case.argument(name) for name in SETTINGS}
        if case.padding_mode == "zeros":  # which a function may call otherwise
            del self.settings["padding_mode"]

    def load(self, values: Tensors) -> None:
        _copy_into(self.tensors, values)

    def __call__(self, input: Tensor) -> Any:
        return self.subject(self.settings | self.tensors | {"input": input})


class _Layer:
    def __init__(self, subject: ConvClass, case: Case, tensors: Tensors) -> None:
        weight, mask = tensors["weight"], tensors["mask"]
        full = torch.ones_like(weight, dtype=torch.bool)
        settings = {name: case.argument(name) for name in ("bias", *SETTINGS)}
        with _in_the_layer():
            layer = subject.build(settings, full if mask is None else mask)
        layer.to(weight.device, weight.dtype)  # returns None if a class's own `_apply` does
        own = {name: stored_tensor(layer, name) for name in ("weight", "bias")}
        if (bias := own["bias"]) is not None and tensors["bias"] is None:  # a layer that always has one
            bias.detach().zero_()
            own["bias"] = None
        for name, parameter in own.items():
            if tensors[name] is not None:
                if parameter is None or parameter.shape != tensors[name].shape:
                    found = "missing" if parameter is None else f"of shape {tuple(parameter.shape)}"
                    raise Misbuilt(f"the layer's {name} is {found}, but should be {tuple(tensors[name].shape)}")
                parameter.requires_grad_(tensors[name].requires_grad and parameter.requires_grad)
        known = {stored_tensor(layer, name) for name in own}
        extras = {name: each for name, each in layer.named_parameters() if each.requires_grad and each not in known}
        self.extras = [name for name in extras if name not in tensors]
        self.subject, self.layer, self.tensors = subject, layer, extras | tensors | own
        self.load(tensors)
        if mask is None and "mask" in subject.takes and any(getattr(layer, name, None) is not None for name in MASKS):
            with _in_the_layer():
                subject.give_mask(layer, full, weight.dtype)

    def load(self, values: Tensors) -> None:
        # The mask goes first, because a layer may zero its pruned weights when it gets one.
        if values["mask"] is not None:
            with _in_the_layer():
                self.subject.give_mask(self.layer, values["mask"], values["weight"].dtype)
        _copy_into(self.tensors, values)

    def __call__(self, input: Tensor) -> Any:
        return self.layer(input)


@torch.no_grad()
def _copy_into(tensors: Tensors, values: Tensors) -> None:
    for name, value in values.items():
        if value is not None and tensors[name] is not value:
            tensors[name].copy_(value)
