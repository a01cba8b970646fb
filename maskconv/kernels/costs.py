"""A model of each kernel's time for the three passes of a training step, from which `auto` chooses.

It is a formula and not a trial, so that the same layer, mask and batch get the same kernel in every run. Each kernel
counts its work, and a table prices it.
"""

import math
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from maskconv.kernels import layout, sparse
from maskconv.kernels.compact import LivePart
from maskconv.kernels.cpu.machine import ACCUMULATORS, LANES, TILE
from maskconv.kernels.cpu.tiling import Pass
from maskconv.kernels.geometry import Geometry, Shape

Work = dict[str, float]

# Nanoseconds on one core, fitted to timings of random layers on an AMD Zen 5.
_CPU_PRICES: Work = {
    "dense product": 0.6,
    "dense element": 1.3,
    "dense weight": 4.0,
    "compact element": 2.5,
    "compact check": 0.1,
    "compact weight": 3.0,
    "compact call": 400_000,
    "sparse product": 2.7,
    "sparse row": 11.0,
    "sparse panel": 0.24,
    "sparse element": 0.35,
    "sparse single": 0.85,
    "sparse weight": 4.3,
    "sparse call": 350_000,
}
# Estimates from the data sheet of a large GPU, where copies and launches are dear beside arithmetic.
_ACCELERATOR_PRICES: Work = {
    "dense product": 2e-5 * LANES,
    "dense element": 3e-3,
    "dense weight": 1e-2,
    "compact element": 1e-2,
    "compact weight": 2e-2,
    "compact call": 150_000,
}
_PRODUCTS_PER_COMPACT_CALL = _ACCELERATOR_PRICES["compact call"] / _ACCELERATOR_PRICES["dense product"] * LANES
_MARGIN = 0.9  # of the dense time, which another kernel must beat, because the model is rough


def is_small(input: Tensor, weight: Tensor) -> bool:
    """Whether the dense kernel is done before another has started. It needs no look at the mask."""
    weights = weight.numel()
    products = input.numel() // (input.shape[1] or 1) * weights
    return (products < 8e6 and weights < 1e5) if input.is_cpu else products < _PRODUCTS_PER_COMPACT_CALL


def cheapest(mask: np.ndarray, part: LivePart, geometry: Geometry, input: Tensor) -> str:
    shape = tuple(input.shape)
    works = {"dense": dense_work(mask.shape, geometry, shape), "compact": compact_work(mask, part, geometry, shape)}
    # The prices are those of single precision, which a CPU's vendor may far outrun in half precision.
    if sparse.supports(input) and input.dtype == torch.float32:
        works["sparse"] = sparse_work(mask, geometry, shape, layout.is_channels_last(input))
    prices, threads = (_CPU_PRICES, torch.get_num_threads()) if input.is_cpu else (_ACCELERATOR_PRICES, 1)

    def time(kernel: str) -> float:
        busy = min(threads, _shares(mask.shape, geometry, shape)) if kernel == "sparse" else threads
        total = sum(
            prices.get(item, 0) * count / (1 if "call" in item else busy) for item, count in works[kernel].items()
        )
        return total * _MARGIN if kernel == "dense" else total

    return min(works, key=time)


def dense_work(weight_shape: Shape, geometry: Geometry, input_shape: Shape) -> Work:
    output_shape = geometry.output_shape(input_shape, weight_shape)
    positions = input_shape[0] * math.prod((input_shape if geometry.transposed else output_shape)[2:])
    # Each group fills whole registers, except that depthwise layers have kernels of their own.
    rows = weight_shape[0] // geometry.groups
    filled = 1 if rows == 1 else rows / (math.ceil(rows / LANES) * LANES)
    return {
        "dense product": positions * math.prod(weight_shape) / LANES / filled,
        "dense element": (math.prod(input_shape) + math.prod(output_shape)) * (0.5 if rows == 1 else 1),
        "dense weight": math.prod(weight_shape),
    }


def compact_work(mask: np.ndarray, part: LivePart, geometry: Geometry, input_shape: Shape) -> Work:
    sizes = math.prod(input_shape), math.prod(geometry.output_shape(input_shape, mask.shape))
    shares = part.columns.size / (mask.shape[1] * geometry.groups), part.rows.size / len(mask)
    kept = list(zip(sizes, shares[::-1] if geometry.transposed else shares, strict=True))
    live, cropped = math.prod(part.shape), part.shape[2:] != mask.shape[2:]
    return {
        "dense product": dense_work(mask.shape, geometry, input_shape)["dense product"] * live / mask.size,
        "dense element": sum(size * share for size, share in kept),
        "dense weight": live,
        "compact element": sum(size * (1 + share) / 2 for size, share in kept if share < 1) + cropped * sizes[0] / 2,
        "compact check": sum(sizes),
        "compact weight": live + mask.size / 16,
        "compact call": 1,
    }


def sparse_work(mask: np.ndarray, geometry: Geometry, input_shape: Shape, channels_last: bool) -> Work:
    total: Counter[str] = Counter({"sparse call": 1})
    for work in sparse.passes(input_shape, mask.shape, geometry):
        taps = sum(len(segment.taps) for segment in work.segments)
        live = np.count_nonzero(mask) * taps / math.prod(work.kernel)
        tiles, sources = _tiles(work), work.source[1] // geometry.groups * work.bundle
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
            singles = 0 if aligned else (panels + tiles * TILE * work.target[1]) * straddling
        total.update(
            {
                "sparse product": tiles * live,
                "sparse row": tiles * rows * -math.expm1(-live / rows),  # those that are not empty
                "sparse panel": panels + tiles * TILE * work.target[1],
                "sparse element": elements * (2 if work.interleaved and not channels_last else 1),
                "sparse single": singles,
                "sparse weight": live + mask.size / 16,
            }
        )
    return dict(total)


def _tiles(work: Pass) -> int:
    """How many tiles each weight meets."""
    *rows, width = (math.ceil(size / step) for size, step in zip(work.target[2:], work.steps, strict=True))
    return math.ceil(work.target[0] * math.prod(rows) * math.ceil(width / work.run) * work.run / TILE)


def _chunks(work: Pass) -> int:
    bundles = math.ceil(work.geometry.groups / work.bundle)
    return bundles * math.ceil(work.target[1] / bundles / (ACCUMULATORS // TILE))


def _shares(weight_shape: Shape, geometry: Geometry, input_shape: Shape) -> int:
    """How many threads the sparse kernel can keep busy."""
    return min(_tiles(work) * _chunks(work) for work in sparse.passes(input_shape, weight_shape, geometry))
