"""What a kernel is."""

from typing import Protocol

import torch
from torch import Tensor, nn

KERNELS = ("auto", "dense", "compact", "sparse")

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Of the input, the weight and the bias; None for those that are not needed."""

Needed = tuple[bool, bool, bool]


class Plan(Protocol):
    """A kernel, prepared for one mask and geometry, that skips pruned work.

    It ignores what pruned positions hold and gives them a zero gradient. Its results have the stock strides. Either
    method may return None, which leaves the call to the dense kernel: skipping work would hide an inf or a NaN.
    """

    name: str

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None: ...

    def backward(self, grad_output: Tensor, input: Tensor, weight: Tensor, needed: Needed) -> Gradients | None: ...


def check_kernel(kernel: str) -> str:
    if kernel not in KERNELS:
        raise ValueError(f"Unknown kernel {kernel!r}. Use one of {', '.join(KERNELS)}.")
    return kernel


def is_eager(*tensors: Tensor | None) -> bool:
    """Whether these are ordinary tensors with values, and nothing is tracing or transforming the operations on them."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    return all(tensor is None or _is_ordinary(tensor) for tensor in tensors)


def has_tangents() -> bool:
    """Whether forward-mode derivatives are being taken, which only torch's own operations carry."""
    return torch.autograd.forward_ad._current_level >= 0


def is_transformed() -> bool:
    """Whether this runs under `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or has_tangents()


def _is_ordinary(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.layout == torch.strided
        and torch._C._has_storage(tensor)
        and not (tensor.is_meta or tensor.is_nested or tensor.is_neg() or tensor._is_zerotensor())
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
