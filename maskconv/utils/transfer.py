"""Moving tensors between host and device: rightly on every device, and many at the price of one wait."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from maskconv.utils.private import tree_map_only


def copy_like(value: Any, like: Tensor) -> Any:
    """`value` with copies of its tensors on the device of `like`, and the floating-point ones in its dtype."""

    def copy(tensor: Tensor) -> Tensor:
        # In two steps, as MPS gives wrong values where one `to` both moves and converts.
        return (tensor.to(like.dtype) if tensor.is_floating_point() else tensor).to(like.device, copy=True)

    return tree_map_only(Tensor, copy, value)


def move_together(tensors: Iterable[Tensor], device: torch.device | str) -> list[Tensor]:
    """`tensors` on `device`, by one copy for each other device and dtype among them."""
    moved = list(tensors)
    groups = defaultdict(list)
    for index, tensor in enumerate(moved):
        if tensor.device != torch.device(device):
            groups[tensor.device, tensor.dtype].append(index)
    for indices in groups.values():
        packed = torch.cat([moved[index].flatten() for index in indices]).to(device)
        for index, piece in zip(indices, packed.split([moved[index].numel() for index in indices]), strict=True):
            moved[index] = piece.view(moved[index].shape)
    return moved


def read_together(scalars: Iterable[Tensor]) -> list[Any]:
    """The Python numbers in `scalars`."""
    return [scalar.item() for scalar in move_together(scalars, "cpu")]
