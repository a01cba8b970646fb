"""The activations that the CPU routines apply on their way out."""

import math
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

NONE, CLAMP, LEAKY, HARDSWISH, SILU, GELU, GELU_BY_TANH = range(7)


class Activation(NamedTuple):
    kind: int = NONE
    low: float = math.nan  # a clamp's bounds, where NaN is none; or a leaky ReLU's slope
    high: float = math.nan
    precedes_sum: bool = False  # whether a residual is added after it, as in YOLO, or before it, as in ResNet

    @property
    def is_relu(self) -> bool:
        return self.kind == CLAMP and math.isnan(self.high)

    @property
    def needs_residual(self) -> bool:
        """To compute its input again for the gradient. A ReLU's follows from its output."""
        return not (self.kind == NONE or self.precedes_sum or self.is_relu)

    def __call__(self, input: Tensor, residual: Tensor | None = None, may_overwrite: bool = False) -> Tensor:
        """By torch's own operations."""
        if residual is not None:
            return (
                self(input, None, may_overwrite) + residual if self.precedes_sum else self(input + residual, None, True)
            )
        if self.kind == CLAMP:
            return F.relu(input, may_overwrite) if self.is_relu else F.hardtanh(input, self.low, self.high)
        if self.kind == LEAKY:
            return F.leaky_relu(input, self.low)
        if self.kind in (GELU, GELU_BY_TANH):
            return F.gelu(input, approximate="none" if self.kind == GELU else "tanh")
        return input if self.kind == NONE else F.silu(input) if self.kind == SILU else F.hardswish(input)


IDENTITY = Activation()
