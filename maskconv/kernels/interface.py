"""What a kernel is."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch import Tensor

from maskconv.kernels.geometry import Geometry

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of the input, the weight and the bias; None for those that are not needed."""

Needed = tuple[bool, bool, bool]

Launch = Callable[..., Sequence[int]]
"""A compiled routine that takes tensors or None, and returns its counters."""


class Norm(NamedTuple):
    """`(input - mean) / sqrt(variance + epsilon) * gain + offset`, where any of the vectors may be missing."""

    gain: Tensor | None = None
    offset: Tensor | None = None
    mean: Tensor | None = None
    variance: Tensor | None = None
    epsilon: float = 0.0
    momentum: float = 0.0  # of `mean` and `variance`, where the batch's statistics are used in their place

    @property
    def vectors(self) -> tuple[Tensor | None, ...]:
        return self[:4]


class Plan(Protocol):
    """A kernel, prepared for one mask and geometry, that skips pruned work.

    It ignores what pruned positions hold and gives them a zero gradient. Its results have the stock strides. Either
    method may return None, which leaves the call to the dense kernel: skipping work would hide an inf or a NaN.
    """

    name: str  # its kernel's

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None: ...

    def backward(self, grad_output: Tensor, input: Tensor, weight: Tensor, needed: Needed) -> Gradients | None: ...


class Call(NamedTuple):
    """A valid convolution of eager tensors. What is made for it serves all with that shape, layout and dtype."""

    input: Tensor
    mask: np.ndarray  # of the weight's shape
    geometry: Geometry
    kept: dict[tuple[object, ...], Any]  # for what kernels want to use again, until the mask changes
    learns: bool = False  # whether the weight's gradient will be wanted


class Kernel(NamedTuple):
    """An entry of `REGISTRY`. Where it does not support the input, or its plan is None, the dense kernel runs."""

    supports: Callable[[Tensor], bool]
    cost: Callable[[Call], float]  # nanoseconds for a training step; `auto` takes the lowest, and the first of equals
    plan: Callable[[Call], Plan | None]
