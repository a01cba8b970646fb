"""The vendor's dense kernels: the reference, for every shape, dtype and device."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn, where

from maskconv.kernels.costs import Work, nanoseconds
from maskconv.kernels.cpu.machine import LANES
from maskconv.kernels.geometry import Geometry
from maskconv.kernels.interface import Call, Gradients, Kernel, Needed
from maskconv.utils.private import cpu_has_bfloat16, cpu_has_matrix_units, has_tangents, is_eager

_BITS = {
    torch.float64: torch.int64,
    torch.float32: torch.int32,
    torch.float16: torch.int16,
    torch.bfloat16: torch.int16,
}
convolution_backward = torch.ops.aten.convolution_backward.default
_relu_backward = torch.ops.aten.threshold_backward.default
_FEWEST_FOR_BITS = 4096
_MARGIN = 0.9  # of the dense time, which another kernel must beat, because the model is rough
_CPU_ZEROS = {dtype: torch.zeros((), dtype=dtype, device="cpu") for dtype in _BITS}


def forward(input: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    return torch.convolution(input, weight, bias, *geometry)


def backward(grad_output: Tensor, input: Tensor, weight: Tensor, geometry: Geometry, needed: Needed) -> Gradients:
    bias_shape = [grad_output.shape[1]] if needed[2] else None
    grad_input, grad_weight, grad_bias = convolution_backward(grad_output, input, weight, bias_shape, *geometry, needed)
    # Some backends return a gradient that nobody asked for.
    return grad_input if needed[0] else None, grad_weight if needed[1] else None, grad_bias if needed[2] else None


def zero_pruned(values: Tensor, mask: Tensor) -> Tensor:
    """`where(mask, values, 0)`."""
    if not _only_values_matter(values, mask):
        return where(mask, values, 0)
    # On a CPU `where` branches on every element. Multiplying the bits by 0 or 1 is as exact, and is vectorised.
    bits = values.view(_BITS[values.dtype])
    return torch.empty_like(bits).copy_(mask.view(torch.uint8)).mul_(bits).view(values.dtype)


def zero_in_place(values: Tensor, mask: Tensor) -> None:
    if _only_values_matter(values, mask):
        values.view(_BITS[values.dtype]).mul_(mask.view(torch.uint8))
    else:
        values.masked_fill_(~mask, 0)


def quickest_zeroing(like: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """`zero_pruned` for eager tensors `like` this one, without the launch in which `where` makes its zero."""
    if like.is_cuda:
        return _zero_as_relu_does
    if like.is_cpu and type(like) in (Tensor, nn.Parameter) and like.numel() < _FEWEST_FOR_BITS:
        return _zero_by_constant
    return zero_pruned


def _zero_as_relu_does(values: Tensor, mask: Tensor) -> Tensor:
    return _relu_backward(values, mask, 0)  # where(mask <= 0, 0, values)


def _zero_by_constant(values: Tensor, mask: Tensor) -> Tensor:
    return where(mask, values, _CPU_ZEROS.get(values.dtype, 0))


def _only_values_matter(values: Tensor, mask: Tensor) -> bool:
    return (
        is_eager(values, mask)
        and values.is_cpu
        and values.dtype in _BITS
        and values.numel() >= _FEWEST_FOR_BITS
        and (mask.dtype, mask.shape, mask.device) == (torch.bool, values.shape, values.device)
        and not (values.requires_grad and torch.is_grad_enabled())
        and not has_tangents()
    )


def work(call: Call) -> Work:
    input_shape, weight_shape, geometry = call.input.shape, call.mask.shape, call.geometry
    output_shape = geometry.output_shape(input_shape, weight_shape)
    positions = input_shape[0] * math.prod((input_shape if geometry.transposed else output_shape)[2:])
    # Each group fills whole registers, except that depthwise layers have kernels of their own.
    rows = weight_shape[0] // geometry.groups
    filled = 1 if rows == 1 else rows / (math.ceil(rows / LANES) * LANES)
    slowness, is_bfloat16 = 1.0, call.input.dtype == torch.bfloat16
    if is_bfloat16:  # the first is an estimate; a processor without it emulates it
        slowness = 0.15 if cpu_has_matrix_units() else 0.5 if cpu_has_bfloat16() else 10
    weights, strides = math.prod(weight_shape), math.prod(geometry.stride)
    products = positions * weights / LANES / filled * slowness
    elements = math.prod(input_shape) + math.prod(output_shape)
    total = {
        "dense product": products,
        "dense wide product": products if weight_shape[-1] > 1 and output_shape[-1] >= 64 else 0,
        "dense element": elements * (0.5 if rows == 1 else 1) * (0.7 if is_bfloat16 else 1),
        "dense weight": weights,
    }
    if call.learns and is_bfloat16:  # oneDNN passes over the whole weight gradient for each image, however small
        total["dense image"] = input_shape[0] * weights / LANES
    # oneDNN has no vector kernel for the weight gradient of these depthwise layers.
    if call.learns and rows == 1 < geometry.groups and (weight_shape[-1] > 3 or (is_bfloat16 and strides > 1)):
        total["dense scalar product"] = positions * weights * (2 * strides if is_bfloat16 else 1)
    return total


KERNEL = Kernel(lambda input: True, lambda call: nanoseconds(work(call)) * _MARGIN, lambda call: None)
