"""The main routine of the sparse kernel. `tiling` explains its tables."""

from typing import Any

import numpy as np

from maskconv.kernels.cpu.finishing import NORM_FIELDS, fold
from maskconv.kernels.cpu.launch import helper, routine
from maskconv.kernels.cpu.machine import LANES, STRIP, TILE, TWO_REGISTERS
from maskconv.kernels.cpu.panels import is_finite, list_lines, pack, unpack
from maskconv.kernels.cpu.simd import (
    advance,
    dot,
    fence,
    load,
    local,
    pointer,
    prefetch,
    splat,
    store,
    take_number,
    total,
    totals,
)

NEXT_SHARE, NEXT_WORKER, NOT_FINITE = range(3)  # what the counters count


@routine(
    f"source source_step source_channels target target_step channels itemsize streamed bias {NORM_FIELDS} residual "
    "saved values grads grads_pitch workers scratch scratch_pitch table_size dots_size panel_size sums_size prefetches "
    "tile tile_count tile_groups targets sources active segments pitch chunk_count chunks blocks rows operands"
)
def convolve(job: Any) -> None:
    """Write `target`. With `saved`, also sum each group of tiles' weight gradients.

    Only a target with its channels last takes a norm, a residual and an activation. Both extra tensors are laid out
    like the target.
    """
    job = local(job)
    counters, shares = pointer(job.counters, np.int64), job.tile_groups * job.chunk_count
    worker = take_number(advance(counters, NEXT_WORKER))
    if worker >= job.workers:
        return
    table = pointer(job.scratch + worker * job.scratch_pitch, job.zero)
    fold(job, table)
    share = take_number(advance(counters, NEXT_SHARE))
    while share < shares:
        group, chunk = share // job.chunk_count, advance(pointer(job.chunks, np.int64), 4 * (share % job.chunk_count))
        grads = advance(pointer(job.grads, job.zero), group * job.grads_pitch)
        for tile in range(group * job.tile_count // job.tile_groups, (group + 1) * job.tile_count // job.tile_groups):
            _compute_tile(job, table, tile, chunk, grads)
        share = take_number(advance(counters, NEXT_SHARE))
    fence()


@helper
def _compute_tile(job: Any, table: Any, tile: int, chunk: Any, grads: Any) -> None:
    zeros = advance(table, job.table_size)
    dots = advance(zeros, TILE)
    panel = advance(dots, job.dots_size)
    sums = advance(panel, job.panel_size)
    saved_rows = advance(sums, job.sums_size)
    lines = pointer(advance(saved_rows, job.sums_size), np.int64)
    store(zeros, splat(job.zero, LANES))

    first, channels, targets = chunk[0], chunk[1], advance(pointer(job.targets, np.int64), tile * job.tile)
    if job.saved:
        saved = advance(pointer(job.saved, job.stored), first * job.target_step)
        pack(saved, job.target_step, channels, targets, TILE, saved_rows, zeros)
    for at in range(0, channels * job.tile, TILE):
        store(advance(sums, at), splat(job.zero, TILE))
    for index in range(chunk[2], chunk[3]):
        block = advance(pointer(job.blocks, np.int64), 6 * index)
        segment = tile * job.segments + block[0]
        if not pointer(job.active, np.uint8)[segment]:
            continue
        source = advance(pointer(job.source, job.stored), block[1] * job.source_step)
        sources = advance(pointer(job.sources, np.int64), segment * job.pitch)
        pack(source, job.source_step, block[2], sources, job.pitch, panel, zeros)
        if not is_finite(panel, block[2] * job.pitch, job.zero):
            pointer(job.counters, np.int64)[NOT_FINITE] = 1
        looks_ahead = job.prefetches and tile + 1 < job.tile_count
        ahead = _list_next_tile(job, tile + 1, chunk, index, lines) if looks_ahead else 0
        if job.saved:
            _multiply_and_correlate(job, block, panel, sums, lines, ahead, saved_rows, dots, grads)
        elif job.tile == TILE:
            _multiply(job, block, panel, sums, lines, ahead)
        elif job.tile == LANES:
            _multiply_narrow(job, block, panel, sums, splat(job.zero, LANES))
        else:
            _multiply_narrow(job, block, panel, sums, splat(job.zero, TWO_REGISTERS))
    unpack(job, first, channels, targets, sums, panel, table)


@helper
def _list_next_tile(job: Any, tile: int, chunk: Any, index: int, lines: Any) -> int:
    """List the block's share of the addresses that `tile` will read, so that memory works while the block computes."""
    block = advance(pointer(job.blocks, np.int64), 6 * index)
    sources = advance(pointer(job.sources, np.int64), (tile * job.segments + block[0]) * job.pitch)
    part = block[1], block[1] + block[2], job.source_channels
    count = list_lines(job, job.source, job.source_step, job.source_channels, sources, job.pitch, part, lines)
    if job.saved or job.residual:
        targets = advance(pointer(job.targets, np.int64), tile * TILE)
        part = index - chunk[2], index - chunk[2] + 1, chunk[3] - chunk[2]
        saved = (job.saved | job.residual) + job.itemsize * chunk[0] * job.target_step
        count += list_lines(job, saved, job.target_step, chunk[1], targets, TILE, part, advance(lines, count))
    return count


@helper
def _fetch_some(lines: Any, start: int, most: int, count: int) -> None:
    for line in range(start, min(start + most, count)):
        prefetch(pointer(lines[line], np.uint8))


@helper
def _multiply(job: Any, block: Any, panel: Any, sums: Any, lines: Any, ahead: int) -> None:
    """Add the product of one block and its panel to `sums`."""
    values, operands = pointer(job.values, job.zero), pointer(job.operands, np.uint16)
    rows, count, at = advance(pointer(job.rows, np.uint32), 2 * block[3]), block[4] - block[3], block[5]
    pace = (ahead + count) // (count + 1)
    for row in range(count):
        _fetch_some(lines, row * pace, pace, ahead)
        into, end = advance(sums, rows[2 * row]), np.int64(rows[2 * row + 1])
        summed = load(into, TILE)
        while at < end:
            summed = summed + splat(values[at], TILE) * load(advance(panel, operands[at]), TILE)
            at += 1
        store(into, summed)


@helper
def _multiply_narrow(job: Any, block: Any, panel: Any, sums: Any, nothing: Any) -> None:
    """`_multiply` for a tile as wide as `nothing`. Four sums at once hide the time that each addition takes."""
    values, operands = pointer(job.values, job.zero), pointer(job.operands, np.uint16)
    rows, at = advance(pointer(job.rows, np.uint32), 2 * block[3]), block[5]
    for row in range(block[4] - block[3]):
        into, end = advance(sums, rows[2 * row]), np.int64(rows[2 * row + 1])
        a, b, c, d = load(into, nothing), nothing, nothing, nothing
        while at + 4 <= end:
            a = a + splat(values[at], a) * load(advance(panel, operands[at]), a)
            b = b + splat(values[at + 1], a) * load(advance(panel, operands[at + 1]), a)
            c = c + splat(values[at + 2], a) * load(advance(panel, operands[at + 2]), a)
            d = d + splat(values[at + 3], a) * load(advance(panel, operands[at + 3]), a)
            at += 4
        while at < end:
            a = a + splat(values[at], a) * load(advance(panel, operands[at]), a)
            at += 1
        store(into, (a + b) + (c + d))


@helper
def _multiply_and_correlate(
    job: Any, block: Any, panel: Any, sums: Any, lines: Any, ahead: int, saved: Any, dots: Any, grads: Any
) -> None:
    """`_multiply`, and add each operand's inner product with its row of `saved` to `grads`, from the same loads.

    An inner product waits in `dots` as a register, because adding up the lanes of many at once is cheaper.
    """
    values, operands = pointer(job.values, job.zero), pointer(job.operands, np.uint16)
    rows, count, at = advance(pointer(job.rows, np.uint32), 2 * block[3]), block[4] - block[3], block[5]
    pace = (ahead + count) // (count + 1)
    waiting = at
    for row in range(count):
        _fetch_some(lines, row * pace, pace, ahead)
        start, end = at, np.int64(rows[2 * row + 1])
        for strip in range(0, TILE, STRIP):
            into, pixels, at = advance(sums, rows[2 * row] + strip), advance(panel, strip), start
            summed, other = load(into, STRIP), load(advance(saved, rows[2 * row] + strip), STRIP)
            while at < end:
                operand, place = load(advance(pixels, operands[at]), STRIP), advance(dots, (at - waiting) * LANES)
                summed = summed + splat(values[at], STRIP) * operand
                store(place, load(place, LANES) + dot(operand, other) if strip else dot(operand, other))
                at += 1
            store(into, summed)
        if at - waiting >= 2 * LANES or row == count - 1:
            whole = (at - waiting) // LANES * LANES
            for done in range(0, whole, LANES):
                ready = advance(grads, waiting + done)
                store(ready, load(ready, LANES) + totals(advance(dots, done * LANES)))
            waiting += whole
            for left in range(at - waiting):
                store(advance(dots, left * LANES), load(advance(dots, (whole + left) * LANES), LANES))
    for left in range(at - waiting):
        grads[waiting + left] += total(load(advance(dots, left * LANES), LANES))
