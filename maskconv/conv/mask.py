"""What counts as a mask, and how one is applied."""

from collections.abc import Sequence

import torch
from torch import Tensor

from maskconv.kernels.dense import zero_pruned


def as_mask(mask: Tensor, shape: Sequence[int], owner: object) -> Tensor:
    """Check `mask` against a weight's `shape` and return it as bool. Errors name `owner`."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"The mask of {owner} must be a tensor, not {type(mask).__name__}. Use torch.as_tensor(mask).")
    sizes = zip(reversed(mask.shape), reversed(shape), strict=False)
    if mask.dim() > len(shape) or any(size != 1 and size != wanted for size, wanted in sizes):
        raise ValueError(
            f"The mask of {owner} has shape {tuple(mask.shape)}, but the weight has shape {tuple(shape)}. "
            "Give a mask of the weight's shape, or one that broadcasts to it."
        )
    if mask.dtype == torch.bool:
        return mask
    live = mask != 0
    # Values cannot be read from a meta tensor or while a graph is traced.
    if not (mask.is_meta or torch.compiler.is_compiling()):
        stray = mask[live & (mask != 1)]
        if stray.numel():
            raise ValueError(
                f"The mask of {owner} holds {stray[0].item()}, but a mask is bool or holds only 0 and 1. "
                "Threshold it first, as in `mask > 0`."
            )
    return live


def apply_mask(values: Tensor, mask: Tensor | None) -> Tensor:
    """Zero `values` where `mask` is false. Unlike a product, this also clears inf and NaN."""
    return values if mask is None else zero_pruned(values, mask)
