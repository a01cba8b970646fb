"""A convolution, batch norm, sum and activation that follow each other, and how they run in training."""

import math
import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.conv.batch_norm import can_normalise, normalise
from maskconv.kernels import batch_norm
from maskconv.kernels.geometry import is_channels_last
from maskconv.kernels.interface import UNBOUNDED, Bounds
from maskconv.utils.private import is_eager, write_count

Again = Callable[[], Tensor]
"""Computes a tensor once more, from what the backward pass keeps anyway."""


@dataclass(eq=False)
class Stage:
    """`activation(norm(convolution(input)) + residual)`, where any part may be missing."""

    convolution: Any = None
    norm: Any = None
    adds: bool = False
    bounds: Bounds = UNBOUNDED
    is_hidden: bool = False  # whether nothing that its output reaches could tell that output's layout
    # In the unfused model, the output has its channels last if this stage's input or this layer's weight has.
    entry: "Stage | None" = None
    last_layer: Any = None
    kernel: str = "dense"  # of the last call

    @property
    def parts(self) -> list[str]:
        """What follows the convolution."""
        present = {"norm": self.norm is not None, "sum": self.adds, "activation": self.bounds is not UNBOUNDED}
        return [name for name, is_there in present.items() if is_there]

    def __call__(self, again: Again | None, input: Any, residual: Any = None) -> tuple[Tensor, Again | None]:
        """The convolution runs as a layer, and the rest in one pass. `again` is for the input, and then the output."""
        output = input if self.convolution is None else self._convolve(input, again)
        fits = not self.adds or (is_image(residual) and residual.shape == output.shape)
        residual = _with_channels_last(residual) if self.adds and fits else residual
        if isinstance(self.norm, nn.BatchNorm2d) and fits and can_normalise(self.norm, output):
            source = _with_channels_last(output)
            output, table = normalise(self.norm, source, residual, self.bounds)
            if output.requires_grad and not self.adds:  # and so autograd keeps `source`, and guards it from writes
                return output, partial(batch_norm.repeat, source.detach(), table, self.bounds)
            return output, None
        return self._finish_as_stock(output, residual), None

    def arrange(self, output: Tensor, entered_last: bool) -> Tensor:
        """`output` in the stock layout, if that could be told. `entered_last` is about the input of `entry`."""
        if self.is_hidden or not is_image(output):
            return output
        is_last = entered_last or (self.last_layer is not None and looks_last(self.last_layer.weight))
        is_forgotten = self.norm is not None and output.shape[2:] == (1, 1)  # as the stock norm does on one pixel
        return output if is_last and not is_forgotten else _as_stock(output)

    def _convolve(self, input: Tensor, again: Again | None) -> Tensor:
        layer, is_ours = self.convolution, is_image(input)
        # A weight's gradient comes in the input's layout, and a rule or `autograd.grad`'s caller may `view` it.
        turns_gradient = is_ours and not is_channels_last(layer.weight)
        if turns_gradient and getattr(layer, "gradient_rule", None) is not None:
            input, again = _as_stock(input), None
        elif is_ours:
            input = _with_channels_last(input)
        with nullcontext() if again is None or _saving_is_hooked() else _recomputing(input, again):
            output = layer(input)
        if turns_gradient and output.grad_fn is not None:
            output.grad_fn.register_hook(lambda grads, _: (grads[0], _as_stock(grads[1]), *grads[2:]))
        self.kernel = getattr(layer, "kernel_name", "dense")
        return output

    def _finish_as_stock(self, input: Tensor, residual: Any) -> Tensor:
        output = input if self.norm is None else self.norm(input)
        output = output + residual if self.adds else output
        low, high = self.bounds
        return output if math.isnan(low) else output.relu_() if math.isnan(high) else F.hardtanh(output, low, high)


def is_plain(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.dtype == torch.float32 and is_eager(value)


def is_image(value: Any) -> bool:
    return is_plain(value) and value.dim() == 4 and value.numel() > 0


def looks_last(value: Any) -> bool:
    """Whether stock layers would go on with the channels last. Where a size is 1, only the strides tell."""
    return is_image(value) and value.stride(1) == 1 < value.stride(3) and is_channels_last(value)


def _as_stock(tensor: Any) -> Any:
    """`contiguous` alone keeps the strides of sizes of 1, by which the next layer would choose its layout."""
    return None if tensor is None else tensor.contiguous().to(memory_format=torch.contiguous_format)


def _with_channels_last(tensor: Tensor) -> Tensor:
    """Its gradient goes back in the stock layout."""
    result = tensor.contiguous(memory_format=torch.channels_last)
    if result is not tensor and result.requires_grad:
        result.register_hook(_as_stock)
    return result


def _saving_is_hooked() -> bool:
    """As under checkpointing, whose hooks ours would replace. Forbidding hooks is the one public way to ask."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _recomputing(tensor: Tensor, again: Again) -> torch.autograd.graph.saved_tensors_hooks:
    """Whoever saves `tensor` for the backward pass gets `again()` there."""
    reference = weakref.ref(tensor)

    def pack(saved: Tensor) -> Again:
        return again if saved is reference() else partial(_unchanged, saved.detach(), _writes(saved))

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed())


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)


def _unchanged(tensor: Tensor, writes: int) -> Tensor:
    """Autograd's own check, which it skips under hooks."""
    if _writes(tensor) != writes:
        raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
    return tensor
