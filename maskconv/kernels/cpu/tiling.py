"""Tables that turn any convolution into products of a sparse matrix with small dense panels.

A *pass* reads a source tensor and writes a target: the input and the output, or their gradients the other way round.
The target's pixels are cut into *tiles* of `tile`. A tile is made of *runs*: `run` neighbours along the last axis,
taken from anywhere in the batch. A *segment* is a set of taps that see the same source pixels, shifted along the run.
For one tile, segment and range of source channels, those pixels are copied into a *panel*, a row for each channel, in
which a tap's operand is `tile` adjacent floats. The live weights that meet one panel are a *block*.
"""

import functools
import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from maskconv.kernels.cpu.machine import ACCUMULATORS, LANES, PANEL, TILE
from maskconv.kernels.cpu.storage import set_aside
from maskconv.kernels.geometry import Geometry, Shape

TABLE_BYTES = 256 << 20
"""Memory that tiles may take whatever the size of the tensors."""

_MOST_SHIFTS = (1 << 16) // (LANES * TILE)  # in one segment, so that 16 bits can address its panel


class Segment(NamedTuple):
    taps: list[Shape]
    shifts: list[int]
    """How many places along the run each tap looks beyond the first."""


class Tiles(NamedTuple):
    """Offsets of pixels in their tensors; -1 for padding and for the unused end of a tile."""

    targets: np.ndarray  # (tile, pixel)
    sources: np.ndarray  # (tile, segment, pitch)
    active: np.ndarray  # (tile, segment): whether the segment meets anything but padding
    complete: bool  # whether the tiles cover the target, as a stride beyond the kernel leaves pixels out


class Blocks(NamedTuple):
    """The live weights, in the order in which a tile meets them."""

    chunks: np.ndarray  # first target channel, channels, first block, end block
    blocks: np.ndarray  # segment, first source channel, channels, first row, end row, first weight
    rows: np.ndarray  # where the target channel starts among the chunk's accumulators, end weight
    operands: np.ndarray  # for each weight, where its operand starts in the panel
    positions: np.ndarray  # for each weight, its offset in the weight tensor


@dataclass(frozen=True)
class Pass:
    source: Shape
    target: Shape
    kernel: Shape
    geometry: Geometry
    spreads: bool
    """Whether the stride applies to the target, as it does for an input gradient or a transposed convolution."""
    useful: tuple[tuple[bool, ...], ...]
    """The geometry's `useful_taps`."""
    tile: int = TILE

    @functools.cached_property
    def segments(self) -> list[Segment]:
        stride, dilation, width = self.geometry.stride[-1], self.geometry.dilation[-1], self.kernel[-1]
        step = stride if dilation == 1 else width  # dilated taps lie too far apart to share a panel
        columns = [range(first, width, step)[:: -1 if self.spreads else 1] for first in range(min(step, width))]
        *rows, last = ([tap for tap, useful in enumerate(axis) if useful] or [0] for axis in self.useful)
        pieces = [group[at : at + _MOST_SHIFTS] for group in columns for at in range(0, len(group), _MOST_SHIFTS)]
        groups = [kept for group in pieces if (kept := [column for column in group if column in last])]
        return [
            Segment([(*row, column) for column in group], [abs(column - group[0]) // step for column in group])
            for row in itertools.product(*rows)
            for group in groups
        ]

    @functools.cached_property
    def overhang(self) -> int:
        return max(segment.shifts[-1] for segment in self.segments)

    @property
    def interleaved(self) -> bool:
        """Whether the tensors must have their channels last. Panels then take pixels from many places, one by one."""
        return self.overhang > 0 or len(self.segments) > 1

    @functools.cached_property
    def steps(self) -> Shape:
        """The distance between target pixels that meet the same taps."""
        return self.geometry.stride if self.spreads else (1,) * len(self.kernel)

    @functools.cached_property
    def run(self) -> int:
        """Long runs copy less, short ones waste less at the end of a row."""
        width = math.ceil(self.target[-1] / self.steps[-1])
        runs = [run for run in (1, 2, 4, 8) if run * LANES <= self.tile]
        return min(runs, key=lambda run: math.ceil(width / run) * (run + self.overhang / 4))

    @functools.cached_property
    def pitch(self) -> int:
        """The length of a panel's row."""
        return (self.run + self.overhang) * (self.tile // self.run)

    @functools.cached_property
    def panel_channels(self) -> int:
        return max(PANEL // self.pitch // LANES, 1) * LANES

    @functools.cached_property
    def table_bytes(self) -> int:
        """About the size of `Tiles.sources`."""
        tiles = max(self.target[0] * math.prod(self.target[2:]) // self.tile, math.prod(self.steps))
        return 8 * tiles * len(self.segments) * self.pitch

    @functools.cached_property
    def bundle(self) -> int:
        """How many narrow groups are treated as one, to fill registers."""
        narrowest = min(self.source[1], self.target[1]) // self.geometry.groups
        return min(self.geometry.groups, 1 if narrowest >= 2 * LANES else LANES // math.gcd(narrowest, LANES))


_remembered: dict[tuple[Pass, Shape, Shape], Tiles] = {}  # the last used comes last


def make_tiles(work: Pass, source_strides: Shape, target_strides: Shape) -> Tiles:
    key = work, source_strides, target_strides
    known = _remembered.pop(key, None)
    tiles = _remembered[key] = known or _new_tiles(*key)
    if known is None:
        _forget_old_tiles()
    return tiles


def _forget_old_tiles() -> None:
    """Keep room for one model's tables, but not for those of images of ever new sizes."""
    entries = list(_remembered.copy().items())[::-1]  # other threads may be at work
    sizes = [tiles.targets.nbytes + tiles.sources.nbytes for _, tiles in entries]
    room = max(TABLE_BYTES, 16 * max(sizes, default=0))
    for age, ((key, _), used) in enumerate(zip(entries, itertools.accumulate(sizes), strict=True)):
        if used > room or age >= 128:
            _remembered.pop(key, None)


def _new_tiles(work: Pass, source_strides: Shape, target_strides: Shape) -> Tiles:
    phases = [
        _phase_tiles(work, phase, source_strides, target_strides)
        for phase in itertools.product(*(range(min(pair)) for pair in zip(work.steps, work.target[2:], strict=True)))
    ]
    reached = [(targets, sources) for targets, sources in phases if (sources >= 0).any()] or phases
    targets, sources = (np.concatenate(tables) for tables in zip(*reached, strict=True))
    return Tiles(set_aside(targets), set_aside(sources), set_aside(sources.max(2) >= 0), len(reached) == len(phases))


def _phase_tiles(work: Pass, phase: Shape, source_strides: Shape, target_strides: Shape) -> tuple[np.ndarray, ...]:
    """The tiles of the target pixels that lie a whole number of steps from `phase`."""
    runs = work.tile // work.run
    steps = (*work.steps[:-1], work.steps[-1] * work.run)
    axes = [np.arange(work.target[0]), *map(np.arange, phase, work.target[2:], steps)]
    grid = np.stack(np.meshgrid(*axes, indexing="ij"))
    if work.interleaved and len(work.kernel) > 1 and work.target[2] <= 16:
        # On a small map, a tile from one row of many images can skip the segments that fall on padding.
        grid = grid.swapaxes(1, 2)
    grid = grid.reshape(len(axes), -1)
    image, *starts = np.pad(grid, [(0, 0), (0, -grid.shape[1] % runs)], constant_values=-1).reshape(
        len(axes), -1, 1, runs
    )

    def along_run(length: int) -> list[np.ndarray]:
        return [*starts[:-1], starts[-1] + np.arange(length)[:, None] * work.steps[-1]]

    def offsets(coordinates: list[np.ndarray], shape: Shape, strides: Shape) -> np.ndarray:
        offset, inside = image * strides[0], image >= 0
        for at, size, stride in zip(coordinates, shape[2:], strides[2:], strict=True):
            offset, inside = offset + at * stride, inside & (at >= 0) & (at < size)
        return np.where(inside, offset, -1).reshape(len(image), -1).astype(np.int64)

    def seen_by(tap: Shape) -> list[np.ndarray]:
        geometry, coordinates = work.geometry, []
        for axis, at in enumerate(along_run(work.run + work.overhang)):
            stride, reach = geometry.stride[axis], tap[axis] * geometry.dilation[axis] - geometry.padding[axis]
            if work.spreads:
                coordinates.append(np.where((at - reach) % stride, -1, (at - reach) // stride))
            else:
                coordinates.append(at * stride + reach)
        return coordinates

    sources = [offsets(seen_by(segment.taps[0]), work.source, source_strides) for segment in work.segments]
    return offsets(along_run(work.run), work.target, target_strides), np.stack(sources, 1)


def make_blocks(work: Pass, mask: np.ndarray, weight_strides: Shape, parts: int = 1) -> Blocks:
    """Sort the live weights of `mask`, which has the weight's shape, into blocks. `parts` threads can share a tile."""
    groups = work.geometry.groups
    targets, sources = work.target[1] // groups, work.source[1] // groups
    # Where each channel's weights start. The weight's first axis counts through the groups, and its second does not.
    first, second = np.arange(groups * (sources if work.spreads else targets)), np.arange(mask.shape[1])
    starts = first * weight_strides[0], np.tile(second * weight_strides[1], groups)
    target_starts, source_starts = starts[::-1] if work.spreads else starts
    mask = mask.reshape(groups, -1, *mask.shape[1:])
    mask = mask.swapaxes(1, 2) if work.spreads else mask

    blocks: list[tuple[int, ...]] = []
    chunks, rows, operands, positions = [], [], [], []
    row_count = weight_count = 0
    for group in range(0, groups, work.bundle):
        matrix = _block_diagonal(mask[group : group + work.bundle])
        for top, bottom in _ranges(len(matrix), min(ACCUMULATORS // work.tile, math.ceil(len(matrix) / parts))):
            first_block = len(blocks)
            for left, right in _ranges(matrix.shape[1], work.panel_channels):
                channels = np.arange(right - left)[:, None]
                piece = np.moveaxis(matrix[top:bottom, left:right], (0, 1), (-2, -1))
                for index, (taps, shifts) in enumerate(work.segments):
                    live = np.stack([piece[tap] for tap in taps], -1)
                    order, counts, columns = _sort_rows(live.reshape(bottom - top, -1))
                    operand = channels * work.pitch + np.multiply(shifts, work.tile // work.run)
                    position = source_starts[group * sources + left + channels] + np.dot(taps, weight_strides[2:])
                    row_starts = target_starts[group * targets + top + order].astype(np.int32)
                    operands.append(operand.astype(np.uint16).take(columns))
                    positions.append(position.astype(np.int32).take(columns) + row_starts.repeat(counts))
                    rows.append(np.stack([order * work.tile, weight_count + counts.cumsum()], 1))
                    row_range = row_count, row_count + len(order)
                    blocks.append((index, group * sources + left, right - left, *row_range, weight_count))
                    row_count, weight_count = row_range[1], weight_count + len(columns)
            chunks.append((group * targets + top, bottom - top, first_block, len(blocks)))
    tables: tuple[np.ndarray, ...] = (
        np.array(chunks, np.int64),
        np.array(blocks, np.int64),
        np.concatenate(rows).astype(np.uint32),
        np.concatenate(operands),
        np.concatenate(positions),
    )
    return Blocks(*map(set_aside, tables))


def _block_diagonal(groups: np.ndarray) -> np.ndarray:
    if len(groups) == 1:
        return groups[0]
    count, targets, sources, *kernel = groups.shape
    matrix = np.zeros((count, targets, count, sources, *kernel), bool)
    matrix[range(count), :, range(count)] = groups
    return matrix.reshape(count * targets, count * sources, *kernel)


def _ranges(count: int, most: int) -> list[tuple[int, int]]:
    """Cut `count` channels into near-equal ranges of whole registers."""
    size = math.ceil(count / math.ceil(count / most) / LANES) * LANES
    return [(start, min(start + size, count)) for start in range(0, count, size)]


def _sort_rows(live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows that are not empty, their lengths and their columns. In order of length, loops end predictably."""
    counts = np.count_nonzero(live, axis=1)
    order = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
    counts = counts[order]
    return order, counts, np.flatnonzero(live[order]) - (np.arange(len(order)) * live.shape[1]).repeat(counts)
