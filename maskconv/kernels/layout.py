"""The memory format that the stock convolution gives its results, which every kernel must give too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maskconv.kernels.geometry import Geometry


def is_channels_last(tensor: Tensor) -> bool:
    return tensor.movedim(1, -1).is_contiguous()


def stock_format(input: Tensor, weight: Tensor, geometry: Geometry) -> torch.memory_format:
    """Asks torch, because the answer depends on the backend that it would choose."""
    if input.dim() == 3:
        return torch.contiguous_format
    backend = torch._C._select_conv_backend(input, weight, None, *geometry)  # type: ignore[attr-defined]
    return torch._C._conv_determine_backend_memory_format(input, weight, backend)  # type: ignore[attr-defined]


def empty(shape: Sequence[int], like: Tensor, memory_format: torch.memory_format) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=memory_format)
