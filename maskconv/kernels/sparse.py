"""The CPU kernel for unstructured masks, which does the work of the live weights only.

Tensors keep the stock layouts. Each is rearranged a cache-sized piece at a time, on its way through the caches.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskconv.kernels import costs
from maskconv.kernels.activation import IDENTITY
from maskconv.kernels.buffers import scratch, transient
from maskconv.kernels.cpu.machine import ACCUMULATORS, LANES, STREAMED_BYTES, TILE, TILE_COSTS
from maskconv.kernels.cpu.tiling import TABLE_BYTES, Blocks, Pass, Tiles, make_blocks, make_tiles
from maskconv.kernels.geometry import Geometry, Shape, channels_last_strides, is_channels_last
from maskconv.kernels.interface import Call, Gradients, Kernel, Needed
from maskconv.utils.private import stock_format

_DTYPES = torch.float32, torch.float64, torch.bfloat16
_Bound = tuple[Callable[..., tuple[bool, Tensor | None]], bool]  # a pass, and whether it covers its target


@functools.lru_cache(maxsize=512)
def passes(input_shape: Shape, weight_shape: Shape, geometry: Geometry) -> tuple[Pass, Pass]:
    """The forward and the backward pass."""
    output_shape = geometry.output_shape(input_shape, weight_shape)
    useful = geometry.useful_taps(input_shape, weight_shape)
    return (
        Pass(input_shape, output_shape, weight_shape[2:], geometry, geometry.transposed, useful),
        Pass(output_shape, input_shape, weight_shape[2:], geometry, not geometry.transposed, useful),
    )


class SparsePlan:
    name = "sparse"

    def __init__(self, mask: np.ndarray, geometry: Geometry) -> None:
        self._mask = mask
        self._geometry = geometry
        self._blocks: dict[tuple[object, ...], Blocks] = {}
        self._latest: dict[bool, tuple[tuple[object, ...], _Bound]] = {}  # in each direction, with its kind of call

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        work, _ = passes(tuple(input.shape), tuple(weight.shape), self._geometry)
        memory_format = stock_format(input, weight, self._geometry)
        return self._run(work, input, weight, memory_format, bias=bias)[0]

    def backward(self, grad_output: Tensor, input: Tensor, weight: Tensor, needed: Needed) -> Gradients | None:
        _, work = passes(tuple(input.shape), tuple(weight.shape), self._geometry)
        # Hooks may have changed the saved tensors, and the routines trust what they are given.
        shapes_fit = (grad_output.shape, weight.shape) == (work.source, self._mask.shape)
        if not (shapes_fit and input.is_cpu and weight.is_cpu and input.dtype == grad_output.dtype):
            return None
        grad_input = grad_weight = None
        if needed[0] or needed[1]:
            memory_format = stock_format(input, weight, self._geometry)
            saved = input if needed[1] else None
            grad_input, grad_weight = self._run(work, grad_output, weight, memory_format, saved=saved)
            if grad_input is None:
                return None
        grad_bias = grad_output.sum([0, *range(2, input.dim())]) if needed[2] else None
        return grad_input if needed[0] else None, grad_weight, grad_bias

    def blocks(self, work: Pass, weight_strides: Shape, parts: int = 1) -> Blocks:
        if (key := (work.spreads, work.tile, work.run, work.useful, weight_strides, parts)) not in self._blocks:
            self._blocks[key] = make_blocks(work, self._mask, weight_strides, parts)
        return self._blocks[key]

    def _run(
        self,
        work: Pass,
        source: Tensor,
        weight: Tensor,
        memory_format: torch.memory_format,
        bias: Tensor | None = None,
        saved: Tensor | None = None,
    ) -> tuple[Tensor | None, Tensor | None]:
        """The target, and the weight gradient if `saved` is the layer's input. Neither if the dense kernel must run."""
        if not has_room(work, source.itemsize):
            return None, None
        last = work.interleaved or memory_format != torch.contiguous_format
        source = arranged(source, True) if work.interleaved else source
        saved = None if saved is None else arranged(saved, last)
        is_gradient = work.spreads != self._geometry.transposed
        if is_gradient and last:
            target = transient(work.target, channels_last_strides(work.target), source.dtype)
        else:
            target = empty(work.target, source, last)
        weight = weight if is_channels_last(weight) else weight.contiguous()
        kind = work, source.stride(), last, weight.stride(), source.dtype, saved is None, torch.get_num_threads()
        latest = self._latest.get(work.spreads)
        if latest is None or latest[0] != kind:
            latest = self._latest[work.spreads] = kind, self._bind(work, source, target, weight, saved is not None)
        multiply, is_complete = latest[1]
        if not is_complete:
            target[:] = 0 if bias is None else bias.view(-1, *[1] * len(work.kernel))
        is_finite, grad_weight = multiply(source, target, weight, bias, saved)
        return (arranged(target, memory_format != torch.contiguous_format), grad_weight) if is_finite else (None, None)

    def _bind(self, work: Pass, source: Tensor, target: Tensor, weight: Tensor, correlates: bool) -> _Bound:
        from maskconv.kernels.cpu import moves, products

        dtype, real, threads = source.dtype, computed_in(source.dtype), torch.get_num_threads()
        tiles, blocks = make_tiles(work, source.stride(), target.stride()), self.blocks(work, weight.stride())
        count = len(blocks.positions)
        # Each group of tiles sums its own weight gradient, so that the result does not depend on the threads' timing.
        groups = min(len(tiles.targets), threads * (1 if correlates else 8))
        workers, movers = min(threads, groups * len(blocks.chunks)), min(threads, count // moves.STRETCH + 1)
        move = functools.partial(moves.weights.bind, dtype, movers, IDENTITY, 0, later="weight values")
        gather = move({"positions": blocks.positions, "count": count})
        scatter = move({"positions": blocks.positions, "count": count, "groups": groups})
        job = describe(work, source, target, tiles, blocks, workers) | {"tile_groups": groups, "grads_pitch": count}
        later, size = "source target bias saved values grads scratch", workers * job["scratch_pitch"]
        convolve = products.convolve.bind(dtype, workers, IDENTITY, 0, job, later)

        def multiply(source: Tensor, target: Tensor, weight: Tensor, bias: Any, saved: Any) -> tuple[bool, Any]:
            values = source.new_empty(count, dtype=real)
            gather(weight, values)
            grads = values.new_zeros(groups, count) if correlates else None
            bias = None if bias is None else bias.to(real).contiguous()
            is_finite = not convolve(source, target, bias, saved, values, grads, scratch(size))[products.NOT_FINITE]
            if grads is None or not is_finite:
                return is_finite, None
            grad_weight = torch.zeros_like(weight)
            scatter(grad_weight, grads)
            # An inf or NaN in `saved` also met the panels' padding, which the dense kernel leaves out.
            return math.isfinite(grads[0].sum()), grad_weight

        return multiply, tiles.complete


def threads_for(elements: int) -> int:
    """For a pass over a tensor. A small one is done before other threads have joined in."""
    return torch.get_num_threads() if elements > 1 << 15 else 1


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def has_room(work: Pass, itemsize: int) -> bool:
    """With a large stride and few channels, as in a patch embedding, the tiles would dwarf the tensors."""
    return work.table_bytes <= max(TABLE_BYTES, 4 * itemsize * (math.prod(work.source) + math.prod(work.target)))


def describe(work: Pass, source: Tensor, target: Tensor, tiles: Tiles, blocks: Blocks, workers: int) -> dict[str, Any]:
    interleaved = target.stride(1) == 1
    aligned = (target.shape[1] // work.geometry.groups if interleaved else target.stride(1)) % LANES == 0
    return {
        "source_step": source.stride(1),
        "source_channels": work.source[1],
        "target_step": target.stride(1),
        "channels": work.target[1],
        "itemsize": source.itemsize,
        "tile": work.tile,
        "streamed": aligned and target.nbytes > STREAMED_BYTES,
        "tile_count": len(tiles.targets),
        "segments": len(work.segments),
        "pitch": work.pitch,
        "chunk_count": len(blocks.chunks),
        "workers": workers,
        "prefetches": source.itemsize <= 4 and work.tile == TILE and source.nbytes + target.nbytes > STREAMED_BYTES,
        **_scratch_sizes(work, blocks, computed_in(source.dtype).itemsize),
        **tiles._asdict(),
        **blocks._asdict(),
    }


def _scratch_sizes(work: Pass, blocks: Blocks, itemsize: int) -> dict[str, int]:
    """The parts of each thread's own memory, in elements, and the whole in bytes."""
    channels = math.ceil(blocks.chunks[:, 1].max() / LANES) * LANES
    dots, sums = (work.panel_channels * (work.overhang + 1) + 2 * LANES) * LANES, channels * work.tile
    panel = max(work.panel_channels * work.pitch, (channels + 2 * LANES) * LANES)  # results pass through it too
    lines = (work.source[1] + 16) * (work.pitch + 16) // 16 + sums // 16 + TILE
    table = math.ceil(2 * work.target[1] / TILE) * TILE
    whole = math.ceil((itemsize * (table + TILE + dots + panel + 2 * sums) + 8 * lines) / 64) * 64
    return {"table_size": table, "dots_size": dots, "panel_size": panel, "sums_size": sums, "scratch_pitch": whole}


def empty(shape: Shape, like: Tensor, last: bool) -> Tensor:
    return like.new_empty_strided(shape, channels_last_strides(shape)) if last else like.new_empty(shape)


def arranged(tensor: Tensor, last: bool) -> Tensor:
    """`tensor` without gaps, with its channels last or in their usual place."""
    is_last, is_first = is_channels_last(tensor), tensor.is_contiguous()
    if is_last != is_first and is_last == last:
        return tensor
    from maskconv.kernels.cpu import moves

    result = empty(tuple(tensor.shape), tensor, last)
    if is_last == is_first:  # neither, or both, with strides that could be either's
        return result.copy_(tensor)
    sizes = tensor.shape[1], math.prod(tensor.shape[2:])
    rows, columns = sizes if last else sizes[::-1]
    threads = torch.get_num_threads()
    moves.transpose(tensor.dtype, threads, source=tensor, target=result, images=len(tensor), rows=rows, columns=columns)
    return result


def _cost(call: Call) -> float:
    input, mask, geometry, *_ = call
    if input.dtype == torch.float64:  # the prices are those of single precision
        return math.inf
    both = passes(tuple(input.shape), mask.shape, geometry)
    total = count_work(call, both, is_channels_last(input)) | {"sparse call": 1.0}
    return costs.nanoseconds(total, shares=min(tile_count(work) * _chunks(work) for work in both))


def count_work(call: Call, passes: Iterable[Pass], channels_last: bool) -> costs.Work:
    _, mask, geometry, *_ = call
    total: costs.Work = defaultdict(float)
    for work in passes:
        taps = sum(len(segment.taps) for segment in work.segments)
        live = np.count_nonzero(mask) * taps / math.prod(work.kernel)
        tiles, sources = tile_count(work), work.source[1] // geometry.groups * work.bundle
        rows = work.target[1] * len(work.segments) * math.ceil(sources / work.panel_channels)
        panels = (
            tiles * len(work.segments) * work.pitch * work.source[1] * _chunks(work) * work.bundle / geometry.groups
        )
        elements = math.prod(work.source) + math.prod(work.target)
        if channels_last or work.interleaved:
            targets = work.target[1] // geometry.groups * work.bundle
            singles = panels * (sources % LANES / sources) + math.prod(work.target) * (targets % LANES / targets)
        else:
            straddling = 1 if max(geometry.stride) > 1 else min(LANES / math.prod(work.target[2:]), 1)
            aligned = max(geometry.stride) == 1 and math.prod(work.target[2:]) % LANES == 0
            singles = 0 if aligned else (panels + tiles * work.tile * work.target[1]) * straddling
        total["sparse product"] += tiles * live * TILE_COSTS[work.tile]
        total["sparse row"] += tiles * rows * -math.expm1(-live / rows)  # those that are not empty
        total["sparse panel"] += panels + tiles * work.tile * work.target[1]
        total["sparse element"] += elements * (2 if work.interleaved and not channels_last else 1)
        total["sparse single"] += singles
        total["sparse weight"] += live + mask.size / 16
    return total


def tile_count(work: Pass) -> int:
    """How many tiles each weight meets."""
    *rows, width = (math.ceil(size / step) for size, step in zip(work.target[2:], work.steps, strict=True))
    return math.ceil(work.target[0] * math.prod(rows) * math.ceil(width / work.run) * work.run / work.tile)


def _chunks(work: Pass) -> int:
    bundles = math.ceil(work.geometry.groups / work.bundle)
    return bundles * math.ceil(work.target[1] / bundles / (ACCUMULATORS // work.tile))


def _plan(call: Call) -> SparsePlan:
    """One serves inputs of all sizes, so that the weights are sorted once."""
    return call.kept.setdefault((SparsePlan, call.mask.shape, call.geometry), SparsePlan(call.mask, call.geometry))


KERNEL = Kernel(lambda input: input.is_cpu and input.dtype in _DTYPES, _cost, _plan)
