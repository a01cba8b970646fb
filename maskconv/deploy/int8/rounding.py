"""One layer's weights as integers, so that its output on the int8 inputs stays near the float layer's.

The weights are first fitted to those inputs. Then they are rounded one entry of the patch at a time, and the entries
still to come make up for each error (Frantar et al. 2023, "GPTQ").
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from maskconv.compression.calls import Call
from maskconv.compression.patches import sample_patches
from maskconv.compression.solver import Problem
from maskconv.deploy.int8.graph import Layer, attribute
from maskconv.kernels import Geometry

# Without VNNI, x86 adds two products of 8-bit numbers in 16 bits. 2 × 255 × 64 fits there, and 2 × 255 × 65 does not.
SAFE_LEVEL = 64
_PATCHES, _BLOCK = 8192, 128
_DAMPING = 0.01  # or errors would be piled on the entries that happened to be silent in the samples


@dataclass(frozen=True)
class Rounded:
    """The weight is `levels * scales`, with the filters first and one scale for each."""

    levels: Tensor
    scales: Tensor
    bias: Tensor | None

    @property
    def weight(self) -> Tensor:
        return self.levels * self.scales.view(-1, *[1] * (self.levels.ndim - 1))


def round_layer(layer: Layer, inputs: list[Tensor], float_inputs: list[Tensor], input_scale: float) -> Rounded:
    """Weights that are zero stay so."""
    dense = layer.weight.reshape(layer.groups, len(layer.weight) // layer.groups, -1)
    pairs = zip(_patches(layer, inputs), _patches(layer, float_inputs), strict=True)
    problem = Problem(dense, pairs, torch.ones(len(layer.weight)), centred=layer.bias is not None)
    live, curvature = dense != 0, problem.curvature()
    costs = curvature.diagonal(dim1=1, dim2=2)
    costs += _DAMPING * costs.mean(1, keepdim=True)
    weight = problem.fit(live)
    # Depthwise kernels multiply in 16 bits and add in 32 on every processor.
    largest = 127 if layer.groups > 1 and dense.shape[1] == layer.weight.shape[1] == 1 else SAFE_LEVEL
    scales = _choose_scales(weight, costs[:, None], largest)
    if layer.bias is not None:  # it is stored as 32-bit multiples of both scales, however small the filter
        needed = (layer.bias + problem.offset(weight)).abs() / input_scale / 2**30
        scales = scales.maximum(needed.view_as(scales))
    levels = round_in_turn(weight / scales, curvature, live * float(largest))
    bias = None if layer.bias is None else layer.bias + problem.offset(levels * scales)
    return Rounded(levels.reshape(layer.weight.shape).to(torch.int8), scales.flatten(), bias)


def _patches(layer: Layer, batches: list[Tensor]) -> Iterator[Tensor]:
    dims, geometry = layer.weight.ndim - 2, None
    if dims:
        stride, dilation = (tuple(attribute(layer.node, name, [1] * dims)) for name in ("strides", "dilations"))
        geometry = Geometry(stride, (0,) * dims, dilation, False, (0,) * dims, layer.groups)
    pads = attribute(layer.node, "pads", [])  # which need not be the same on both sides
    margins = [pad for axis in reversed(range(dims)) for pad in pads[axis::dims]]
    for seed, batch in enumerate(batches):
        call = Call(F.pad(batch, margins) if any(margins) else batch, layer.weight.shape, geometry)
        yield sample_patches(call, math.ceil(_PATCHES / len(batches)), seed)


def _choose_scales(weight: Tensor, costs: Tensor, largest: int) -> Tensor:
    """For each filter, the step at which plain rounding costs least."""
    widest = (weight.abs().amax(2, keepdim=True) / largest).clamp(min=1e-12)
    shares = torch.linspace(1, 0.6, 9)
    errors = [
        ((weight / step).round_().clamp_(-largest, largest).mul_(step).sub_(weight).square_().mul_(costs)).sum(2, True)
        for step in (share * widest for share in shares)
    ]
    return widest * shares[torch.stack(errors).argmin(0)]


def round_in_turn(weight: Tensor, curvature: Tensor, limits: Tensor) -> Tensor:
    """Integers within ±`limits` whose error `e` has a small `e @ curvature @ e`. The costliest entries go first."""
    order = curvature.diagonal(dim1=1, dim2=2).sum(0).argsort()
    factor = torch.linalg.cholesky(curvature[:, order[:, None], order])
    factor /= factor.diagonal(dim1=1, dim2=2)[:, None].clone()
    # As (entry, group, filter), so that each step reads one run of memory.
    weight, limits = (each.permute(2, 0, 1)[order].contiguous() for each in (weight, limits))
    wishes, levels = weight.clone(), torch.empty_like(weight)
    for start in reversed(range(0, len(order), _BLOCK)):
        end = min(start + _BLOCK, len(order))
        for entry in reversed(range(start, end)):
            torch.clamp(wishes[entry].round(), -limits[entry], limits[entry], out=levels[entry])
            wishes[start:entry].addcmul_(factor[:, entry, start:entry].T[..., None], weight[entry] - levels[entry])
        errors = weight[start:end] - levels[start:end]
        wishes[:start] += torch.einsum("gij,igf->jgf", factor[:, start:end, :start], errors)
    return levels[order.argsort()].permute(1, 2, 0)
