"""Any convolution or linear layer as a matrix product: the patches of its input that meet its filters."""

import torch
from torch import Tensor

from maskconv.compression.calls import Call
from maskconv.kernels import Geometry
from maskconv.masks.channels.cutting import WeightLayer, groups_of
from maskconv.masks.patterns import as_weight, by_filter


def as_matrix(values: Tensor, layer: WeightLayer) -> Tensor:
    """A tensor of the weight's shape as (group, filter, entry of a patch)."""
    return by_filter(values, layer).flatten(1).unflatten(0, (groups_of(layer), -1))


def from_matrix(matrix: Tensor, layer: WeightLayer) -> Tensor:
    return as_weight(matrix.flatten(0, 1).unflatten(1, (-1, layer.weight.shape[2:].numel())), layer)


def sample_patches(call: Call, count: int, seed: int, part: tuple[float, float] = (0, 1)) -> Tensor:
    """Up to `count` patches, as (group, patch, entry). One seed picks the same places in inputs of one shape.

    `part` limits them to a stretch of the batch, by the shares at which it starts and ends.
    """
    input, shape, geometry = call

    def choose(total: int) -> Tensor:
        start, end = (round(share * total) for share in part)
        places = torch.randperm(end - start, generator=torch.Generator().manual_seed(seed), device="cpu")
        return (places[:count].sort().values + start).to(input.device)

    if geometry is None:
        rows = input.reshape(-1, input.shape[-1])
        return rows[choose(len(rows))].float()[None]
    dims = len(shape) - 2
    input = input.reshape(-1, *input.shape[-dims - 1 :])  # it may have no batch
    images, _, *sizes = geometry.output_shape(input.shape, shape)
    image, *places = torch.unravel_index(choose(torch.Size((images, *sizes)).numel()), (images, *sizes))

    # Each index has the shape (patch, *kernel).
    index, exists = [image.view(-1, *[1] * dims)], torch.ones((), dtype=torch.bool, device=input.device)
    for axis, place in enumerate(places):
        taps = torch.arange(shape[axis + 2], device=input.device).view(-1, *[1] * (dims - 1 - axis))
        place, reach, stride = place.view_as(index[0]), taps * geometry.dilation[axis], geometry.stride[axis]
        if geometry.transposed:
            spread = place + geometry.padding[axis] - reach
            source, exists = spread // stride, exists & (spread % stride == 0)
        else:
            source = place * stride + reach - geometry.padding[axis]
        index.append(source.clamp(0, input.shape[axis + 2] - 1))
        exists = exists & (index[-1] == source)
    patches = input.movedim(1, -1)[tuple(index)].float().mul_(exists[..., None])
    return patches.movedim(-1, 1).unflatten(1, (geometry.groups, -1)).flatten(2).transpose(0, 1)


def sample_outputs(call: Call, values: Tensor, count: int, seed: int, part: tuple[float, float]) -> Tensor | None:
    """`values` at the places of `sample_patches`, as (group, patch, filter). None unless it has the output's shape."""
    input, shape, geometry = call
    if geometry is None:
        fits = values.shape == (*input.shape[:-1], shape[0])
    else:
        fits = input.dim() == len(shape) and values.shape == geometry.output_shape(input.shape, shape)
        ones, zeros = (1,) * (len(shape) - 2), (0,) * (len(shape) - 2)
        shape, geometry = torch.Size((*shape[:2], *ones)), Geometry(ones, zeros, ones, False, zeros, geometry.groups)
    return sample_patches(Call(values, shape, geometry), count, seed, part) if fits else None
