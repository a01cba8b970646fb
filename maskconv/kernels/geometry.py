"""The settings and the layout of a convolution, which its tensors' shapes do not show."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]


def is_channels_last(tensor: Tensor) -> bool:
    if tensor.dim() == 4:  # five times as quick
        return tensor.is_contiguous(memory_format=torch.channels_last)
    return tensor.movedim(1, -1).is_contiguous()


@functools.lru_cache(maxsize=1024)
def channels_last_strides(shape: Shape) -> Shape:
    strides = [math.prod(shape[axis + 1 :]) * shape[1] for axis in range(1, len(shape))]
    return strides[0], 1, *strides[1:]


class Geometry(NamedTuple):
    """In the order of `torch.convolution`, with one entry for each spatial dimension. Padding is symmetric zeros."""

    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    transposed: bool
    output_padding: tuple[int, ...]
    groups: int

    def output_shape(self, input_shape: Shape, weight_shape: Shape) -> Shape:
        sizes = []
        for axis, (size, taps) in enumerate(zip(input_shape[2:], weight_shape[2:], strict=True)):
            reach = self.dilation[axis] * (taps - 1) + 1 - 2 * self.padding[axis]
            if self.transposed:
                sizes.append((size - 1) * self.stride[axis] + reach + self.output_padding[axis])
            else:
                sizes.append((size - reach) // self.stride[axis] + 1)
        return input_shape[0], weight_shape[1] * self.groups if self.transposed else weight_shape[0], *sizes

    def fits(self, input_shape: Shape, weight_shape: Shape) -> bool:
        """Whether this is a valid convolution."""
        if min(*self.stride, *self.dilation, self.groups) < 1 or min(*self.padding, *self.output_padding) < 0:
            return False
        limits = map(max, self.stride, self.dilation)
        return (
            input_shape[1] == (weight_shape[0] if self.transposed else weight_shape[1] * self.groups)
            and weight_shape[0] % self.groups == 0
            and all(extra < limit for extra, limit in zip(self.output_padding, limits, strict=True))
            and min(self.output_shape(input_shape, weight_shape)) > 0
        )

    def useful_taps(self, input_shape: Shape, weight_shape: Shape) -> tuple[tuple[bool, ...], ...]:
        """Along each axis, whether each tap ever meets anything but padding."""
        shapes = input_shape, self.output_shape(input_shape, weight_shape)
        padded, strided = shapes[::-1] if self.transposed else shapes

        def is_useful(axis: int, tap: int) -> bool:
            stride, reach = self.stride[axis], tap * self.dilation[axis] - self.padding[axis]
            first_inside = max(-(reach // stride), 0)
            return first_inside < strided[axis + 2] and first_inside * stride + reach < padded[axis + 2]

        return tuple(tuple(is_useful(axis, tap) for tap in range(taps)) for axis, taps in enumerate(weight_shape[2:]))
