"""Seeing each torch function that a model calls. A layer's call is a convolution or `F.linear` with its weight.

Unlike a hook, this finds the layers that a parent only reads, and what a layer with its own `forward` really computes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maskconv.kernels import Geometry

_OPERANDS = "input", "weight", "bias"
_TRANSPOSED = F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d
_PARAMETERS: dict[Any, tuple[str, ...]] = {
    F.linear: _OPERANDS,
    **dict.fromkeys((F.conv1d, F.conv2d, F.conv3d), (*_OPERANDS, "stride", "padding", "dilation", "groups")),
    **dict.fromkeys(_TRANSPOSED, (*_OPERANDS, "stride", "padding", "output_padding", "groups", "dilation")),
}


class Call(NamedTuple):
    """An input that meets a weight of `shape`. A linear layer has no geometry."""

    input: Tensor
    shape: torch.Size
    geometry: Geometry | None


class Operation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    @property
    def arguments(self) -> dict[str, Any]:
        """By name, if this is a layer's call. Otherwise empty."""
        names = _PARAMETERS.get(self.function)
        return dict(zip(names, self.args, strict=False)) | self.kwargs if names else {}

    @property
    def weight(self) -> Tensor | None:
        return self.arguments.get("weight")

    def as_call(self) -> Call:
        given = self.arguments
        input, shape = given["input"], given["weight"].shape
        if self.function is F.linear:
            return Call(input, shape, None)

        def setting(name: str, default: int) -> tuple[int, ...]:
            value = given.get(name, default)
            value = 0 if isinstance(value, str) else value
            return tuple(torch.tensor(value, device="cpu").expand(len(shape) - 2).tolist())

        dilation = setting("dilation", 1)
        if given.get("padding") == "same":
            reaches = [step * (taps - 1) for step, taps in zip(dilation, shape[2:], strict=True)]
            input = F.pad(input, [side for reach in reversed(reaches) for side in (reach // 2, reach - reach // 2)])
        settings = setting("stride", 1), setting("padding", 0), dilation, self.function in _TRANSPOSED
        return Call(input, shape, Geometry(*settings, setting("output_padding", 0), given.get("groups", 1)))


class Intercepted(TorchFunctionMode):
    """A context in which `handle` runs each operation."""

    def __init__(self, handle: Callable[[Operation], Any]) -> None:
        super().__init__()
        self._handle = handle

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._handle(Operation(function, args, kwargs or {}))
