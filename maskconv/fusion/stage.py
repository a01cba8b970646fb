"""A convolution, batch norm, sum and activation that follow each other, and how they run in training."""

import math
import weakref
from collections.abc import Callable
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
    follows_input: bool = True  # whether its input has the layout that the unfused model gives it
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
        if isinstance(self.norm, nn.BatchNorm2d) and fits and can_normalise(self.norm, output):
            source = output.contiguous(memory_format=torch.channels_last)
            output, table = normalise(self.norm, source, residual, self.bounds)
            again = None if self.adds else partial(batch_norm.repeat, source.detach(), table, self.bounds)
        else:
            output, again = self._finish_as_stock(output, residual), None
        return self.arrange(output, input), again

    def arrange(self, output: Tensor, input: Tensor) -> Tensor:
        """`output` in the stock layout, if that could be told."""
        if self.is_hidden or not is_image(output):
            return output
        sources = ([input] if self.follows_input and input is not None else []) + (
            [] if self.convolution is None else [self.convolution.weight]
        )
        is_last = any(is_channels_last(each) and each.stride(1) == 1 < each.stride(-1) for each in sources)
        return output if is_last else output.contiguous()

    def _convolve(self, input: Tensor, again: Again | None) -> Tensor:
        if is_image(input):
            input = input.contiguous(memory_format=torch.channels_last)
        if again is None or not torch.is_grad_enabled():
            output = self.convolution(input)
        else:
            with _recomputing(input, again):
                output = self.convolution(input)
        self.kernel = getattr(self.convolution, "kernel_name", "dense")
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
