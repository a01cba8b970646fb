"""Any convolution or linear layer as a matrix product: the patches of its input that meet its filters."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.kernels import Geometry
from maskconv.masks.channels.cutting import WeightLayer, groups_of
from maskconv.masks.patterns import as_weight, by_filter


def as_matrix(values: Tensor, layer: WeightLayer) -> Tensor:
    """A tensor of the weight's shape as (group, filter, entry of a patch)."""
    return by_filter(values, layer).flatten(1).unflatten(0, (groups_of(layer), -1))


def from_matrix(matrix: Tensor, layer: WeightLayer) -> Tensor:
    return as_weight(matrix.flatten(0, 1).unflatten(1, (-1, layer.weight.shape[2:].numel())), layer)


def sample_patches(layer: WeightLayer, input: Tensor, count: int, seed: int) -> Tensor:
    """Up to `count` patches, as (group, patch, entry). One seed picks the same places in inputs of one shape."""

    def choose(total: int) -> Tensor:
        generator = torch.Generator().manual_seed(seed)
        return torch.randperm(total, generator=generator, device="cpu")[:count].sort().values.to(input.device)

    if isinstance(layer, nn.Linear):
        rows = input.reshape(-1, input.shape[-1])
        return rows[choose(len(rows))].float()[None]
    dims = len(layer.kernel_size)
    input = input.reshape(-1, *input.shape[-dims - 1 :])  # it may have no batch
    padding: Any = layer.padding if layer.transposed else (0,) * dims
    if not layer.transposed and any(margins := layer._reversed_padding_repeated_twice):
        input = F.pad(input, margins, "constant" if layer.padding_mode == "zeros" else layer.padding_mode)
    geometry = Geometry(layer.stride, padding, layer.dilation, layer.transposed, layer.output_padding, layer.groups)
    images, _, *sizes = geometry.output_shape(input.shape, layer.weight.shape)
    image, *places = torch.unravel_index(choose(torch.Size((images, *sizes)).numel()), (images, *sizes))

    # Each index has the shape (patch, *kernel).
    index, exists = [image.view(-1, *[1] * dims)], torch.ones((), dtype=torch.bool, device=input.device)
    for axis, place in enumerate(places):
        taps = torch.arange(layer.kernel_size[axis], device=input.device).view(-1, *[1] * (dims - 1 - axis))
        place, reach, stride = place.view_as(index[0]), taps * layer.dilation[axis], layer.stride[axis]
        if layer.transposed:
            spread = place + padding[axis] - reach
            index.append((spread // stride).clamp(0, input.shape[axis + 2] - 1))
            exists = exists & (index[-1] * stride == spread)
        else:
            index.append(place * stride + reach)
    patches = input.movedim(1, -1)[tuple(index)].float()
    if layer.transposed:
        patches *= exists[..., None]
    return patches.movedim(-1, 1).reshape(len(image), layer.groups, -1).transpose(0, 1)
