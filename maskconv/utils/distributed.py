"""Keeping masks equal on all ranks. Without a process group these functions exchange nothing."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor


def sum_over_ranks(tensors: Iterable[Tensor]) -> None:
    """Replace each tensor by its sum over all ranks."""
    if dist.is_available() and dist.is_initialized():
        for tensor in tensors:
            packed = tensor.contiguous()
            dist.all_reduce(packed)
            tensor.copy_(packed)


def shared_generator(source: torch.Generator | None, device: torch.device) -> torch.Generator:
    """A new CPU generator, equal on all ranks, seeded by one draw from `source` (by default the global generator).

    Drawing scores from `source` itself would replay the model's initialisation when both have the same seed,
    and a "random" mask would then keep exactly the positive weights.
    """
    if source is not None and (not isinstance(source, torch.Generator) or source.device.type != "cpu"):
        raise TypeError("generator must be a CPU torch.Generator, such as torch.Generator().manual_seed(0).")
    seed = torch.randint(2**62, (1,), generator=source, device="cpu")
    if dist.is_available() and dist.is_initialized():
        seed = seed.to(device)
        dist.broadcast(seed, src=0)
    return torch.Generator().manual_seed(int(seed))
