"""The vendor's dense kernel on the live part of a weight: its filters, input channels and box of taps."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskconv.kernels import costs, dense
from maskconv.kernels.geometry import Geometry, Shape, is_channels_last
from maskconv.kernels.interface import Call, Gradients, Kernel, Needed
from maskconv.utils.private import stock_format


class LivePart(NamedTuple):
    """Indices along the weight's first two axes, by group, and a range of taps along each of the others."""

    groups: np.ndarray  # (live group,)
    rows: np.ndarray  # (live group, row)
    columns: np.ndarray  # (live group, column)
    taps: tuple[slice, ...]

    @property
    def shape(self) -> Shape:
        return self.rows.size, self.columns.shape[1], *(taps.stop - taps.start for taps in self.taps)


def live_part(call: Call) -> LivePart:
    """The least that a dense kernel must compute. It is never empty."""
    mask, geometry = call.mask, call.geometry
    useful = geometry.useful_taps(call.input.shape, mask.shape)
    if (key := (LivePart, mask.shape, geometry, useful)) in call.kept:
        return call.kept[key]
    taps = [slice(0, size) for size in mask.shape[2:]]
    if not geometry.transposed:
        used: Any = mask.any(0).any(0) & functools.reduce(np.logical_and.outer, map(np.array, useful))
        if used.any():
            taps = [slice(int(along.min()), int(along.max()) + 1) for along in used.nonzero()]
    index: Any = (..., *taps)
    box: Any = mask[index].reshape(geometry.groups, len(mask) // geometry.groups, mask.shape[1], -1)
    rows, columns = box.any((2, 3)), box.any(1).any(2)
    groups = np.flatnonzero(rows.any(1)) if rows.any() else np.zeros(1, np.int64)
    call.kept[key] = LivePart(groups, _equally_many(rows[groups]), _equally_many(columns[groups]), tuple(taps))
    return call.kept[key]


def _equally_many(live: np.ndarray) -> np.ndarray:
    """Each group's live indices, filled up with dead ones to one count that suits the vendor's kernels."""
    multiple = 8 if live.shape[1] >= 32 else 1
    count = math.ceil(max(live.sum(1).max(), 1) / multiple) * multiple
    return np.sort(np.argsort(~live, axis=1, kind="stable")[:, :count], axis=1)


class CompactPlan:
    name = "compact"

    def __init__(self, call: Call) -> None:
        mask, part, geometry, device = call.mask, live_part(call), call.geometry, call.input.device
        self._geometry = geometry
        self._taps: Any = (..., *part.taps)
        self._output_shape = geometry.output_shape(call.input.shape, mask.shape)[1:]

        def index(values: np.ndarray, size: int) -> Tensor | None:
            return None if values.size == size else torch.tensor(values.ravel(), device=device)

        rows = part.groups[:, None] * (len(mask) // geometry.groups) + part.rows
        columns = part.groups[:, None] * mask.shape[1] + part.columns
        sides = index(rows, len(mask)), index(columns, mask.shape[1] * geometry.groups)
        self._outputs, self._inputs = sides[::-1] if geometry.transposed else sides
        # One pair of indices takes the live weights out, and puts their gradient back.
        pairs = rows.reshape(-1, 1), part.columns.repeat(rows.shape[1], axis=0)
        self._weights = None if sides == (None, None) else tuple(torch.tensor(pair, device=device) for pair in pairs)
        live = mask[(*pairs, *part.taps)]
        self._mask = None if live.all() else torch.tensor(np.ascontiguousarray(live), device=device)
        padding, self._margins = _padding_for(part.taps, geometry, call.input.shape, self._output_shape)
        self._live_geometry = geometry._replace(padding=padding, groups=len(part.groups))

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if _may_hide_nan(input):
            return None
        memory_format = stock_format(input, weight, self._geometry)
        whole = self._outputs is None
        live_input, live_weight = self._live_input(input), self._live_weight(weight, memory_format)
        output = dense.forward(live_input, live_weight, bias if whole else None, self._live_geometry)
        output = _spread(output, self._outputs, self._output_shape[0], memory_format)
        return output if whole or bias is None else output.add_(bias.view(-1, *[1] * (input.dim() - 2)))

    def backward(self, grad_output: Tensor, input: Tensor, weight: Tensor, needed: Needed) -> Gradients | None:
        if _may_hide_nan(grad_output):
            return None
        memory_format = stock_format(input, weight, self._geometry)
        grad_input, grad_live, _ = dense.backward(
            _select(grad_output, self._outputs),
            self._live_input(input),
            self._live_weight(weight, memory_format),
            self._live_geometry,
            (needed[0], needed[1], False),
        )
        if grad_input is not None:
            if any(self._margins):
                grad_input = F.pad(grad_input, [-margin for margin in self._margins])
            grad_input = _spread(grad_input, self._inputs, input.shape[1], memory_format)
        grad_weight = None
        if grad_live is not None:
            grad_weight = torch.zeros_like(weight)
            grad_weight[self._taps][self._weights or ...] = self._masked(grad_live)
        return grad_input, grad_weight, grad_output.sum([0, *range(2, input.dim())]) if needed[2] else None

    def _live_input(self, input: Tensor) -> Tensor:
        input = _select(input, self._inputs)
        return F.pad(input, self._margins) if any(self._margins) else input

    def _live_weight(self, weight: Tensor, memory_format: torch.memory_format) -> Tensor:
        return self._masked(weight[self._taps][self._weights or ...].contiguous(memory_format=memory_format))

    def _masked(self, values: Tensor) -> Tensor:
        return values if self._mask is None else dense.zero_pruned(values, self._mask)


def _padding_for(
    taps: tuple[slice, ...], geometry: Geometry, input_shape: Shape, output_shape: Shape
) -> tuple[Shape, list[int]]:
    """The padding under which these taps alone give the same output, and what `F.pad` must add or cut besides."""
    if geometry.transposed:
        return geometry.padding, []
    padding: list[int] = []
    margins: list[int] = []
    for axis, kept in enumerate(taps):
        stride, dilation = geometry.stride[axis], geometry.dilation[axis]
        before = geometry.padding[axis] - kept.start * dilation
        extent = (output_shape[axis + 1] - 1) * stride + (kept.stop - kept.start - 1) * dilation + 1
        least = extent - before - input_shape[axis + 2]
        padding.append(max(min(before, least + stride - 1), 0))
        after = min(max(padding[-1], least), least + stride - 1)  # up to a stride of surplus is never read
        margins[:0] = before - padding[-1], after - padding[-1]
    return tuple(padding), margins


def _may_hide_nan(tensor: Tensor) -> bool:
    return not math.isfinite(tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32)))


def _select(tensor: Tensor, channels: Tensor | None) -> Tensor:
    if channels is None:
        return tensor
    if not is_channels_last(tensor):
        return tensor.index_select(1, channels)
    pixels = tensor.movedim(1, -1)
    return pixels.gather(-1, channels.expand(*pixels.shape[:-1], -1)).movedim(-1, 1)


def _spread(tensor: Tensor, channels: Tensor | None, count: int, memory_format: torch.memory_format) -> Tensor:
    """The inverse of `_select`, with zeros in the other channels."""
    if channels is None:
        return tensor.to(memory_format=memory_format).contiguous(memory_format=memory_format)
    shape = len(tensor), count, *tensor.shape[2:]
    result = torch.empty(shape, dtype=tensor.dtype, device=tensor.device, memory_format=memory_format).zero_()
    if memory_format == torch.contiguous_format:
        return result.index_copy_(1, channels, tensor)
    pixels = tensor.movedim(1, -1)
    result.movedim(1, -1).scatter_(-1, channels.expand(pixels.shape), pixels)
    return result


def _cost(call: Call) -> float:
    mask, part, geometry = call.mask, live_part(call), call.geometry
    sizes = call.input.numel(), math.prod(geometry.output_shape(call.input.shape, mask.shape))
    shares = part.columns.size / (mask.shape[1] * geometry.groups), part.rows.size / len(mask)
    kept = list(zip(sizes, shares[::-1] if geometry.transposed else shares, strict=True))
    live, cropped = math.prod(part.shape), part.shape[2:] != mask.shape[2:]
    work = {
        **{item: count * live / mask.size for item, count in dense.work(call).items()},
        "dense element": sum(size * share for size, share in kept),
        "dense weight": live,
        "compact element": sum(size * (1 + share) / 2 for size, share in kept if share < 1) + cropped * sizes[0] / 2,
        "compact check": sum(sizes),
        "compact weight": live + mask.size / 16,
        "compact call": 1,
    }
    return costs.nanoseconds(work)


KERNEL = Kernel(lambda input: True, _cost, CompactPlan)
