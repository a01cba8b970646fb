"""Copying between a tensor, in any layout, and rows of pixels with one channel each."""

from typing import Any

from maskconv.kernels.cpu.finishing import finish_pixel
from maskconv.kernels.cpu.launch import helper
from maskconv.kernels.cpu.machine import LANES, TILE
from maskconv.kernels.cpu.simd import (
    advance,
    load,
    pixels_to_rows,
    pointer,
    splat,
    store,
    stream,
    total,
    transpose_square,
)


@helper
def _adjacent(offsets: Any, count: int) -> bool:
    adjacent = offsets[0] >= 0
    for index in range(count):
        adjacent &= offsets[index] == offsets[0] + index
    return adjacent


@helper
def pack(tensor: Any, step: int, channels: int, offsets: Any, pitch: int, rows: Any, zeros: Any) -> None:
    """rows[channel, pixel] = tensor[offsets[pixel] + channel * step], or 0 where the offset is negative."""
    if step != 1 and pitch == TILE and _adjacent(offsets, TILE):
        for channel in range(channels):
            store(advance(rows, channel * TILE), load(advance(tensor, offsets[0] + channel * step), TILE))
        return
    for first in range(0, pitch, LANES):
        pixels, into, done = advance(offsets, first), advance(rows, first), 0
        if step == 1:
            while done + LANES <= channels:
                pixels_to_rows(advance(tensor, done), pixels, zeros, advance(into, done * pitch), pitch)
                done += LANES
        elif _adjacent(pixels, LANES):
            while done < channels:
                store(advance(into, done * pitch), load(advance(tensor, pixels[0] + done * step), LANES))
                done += 1
        for channel in range(done, channels):
            for lane in range(LANES):
                value = load(advance(tensor, pixels[lane] + channel * step), 1) if pixels[lane] >= 0 else load(zeros, 1)
                store(advance(into, channel * pitch + lane), value)


@helper
def unpack(job: Any, first_channel: int, channels: int, offsets: Any, rows: Any, stage: Any, table: Any) -> None:
    """The inverse of `pack`, from rows of a tile's pixels into the job's target. `table` is that of `fold`."""
    step, tile = job.target_step, job.tile
    if step == 1:
        # Each pixel in one sweep, as memory is slow to take half a line at a time.
        pitch = channels + 2 * LANES - channels % LANES
        for first in range(0, tile, LANES):
            for channel in range(0, channels, LANES):
                transpose_square(advance(rows, channel * tile + first), tile, advance(stage, channel), pitch)
            for lane in range(LANES):
                if offsets[first + lane] >= 0:
                    pixel = advance(stage, lane * pitch)
                    finish_pixel(job, pixel, table, first_channel, channels, offsets[first + lane])
        return
    tensor = advance(pointer(job.target, job.stored), first_channel * step)
    shifts = advance(table, job.channels + first_channel)
    if tile == TILE and _adjacent(offsets, TILE):
        for channel in range(channels):
            row = load(advance(rows, channel * TILE), TILE) + splat(shifts[channel], TILE)
            if job.streamed and offsets[0] % LANES == 0:
                stream(advance(tensor, offsets[0] + channel * step), row)
            else:
                store(advance(tensor, offsets[0] + channel * step), row)
        return
    for first in range(0, tile, LANES):
        pixels, out_of = advance(offsets, first), advance(rows, first)
        if _adjacent(pixels, LANES):
            for channel in range(channels):
                part = load(advance(out_of, channel * tile), LANES) + splat(shifts[channel], LANES)
                store(advance(tensor, pixels[0] + channel * step), part)
        else:
            for channel in range(channels):
                for lane in range(LANES):
                    if pixels[lane] >= 0:
                        single = load(advance(out_of, channel * tile + lane), 1) + splat(shifts[channel], 1)
                        store(advance(tensor, pixels[lane] + channel * step), single)


@helper
def is_finite(rows: Any, size: int, zero: Any) -> bool:
    """`size` is a multiple of `LANES`."""
    summed, rest, whole = splat(zero, TILE), splat(zero, LANES), size // TILE * TILE
    for at in range(0, whole, TILE):
        summed = summed + splat(zero, TILE) * load(advance(rows, at), TILE)
    for at in range(whole, size, LANES):
        rest = rest + splat(zero, LANES) * load(advance(rows, at), LANES)
    return total(summed) + total(rest) == 0


@helper
def list_lines(job: Any, tensor: int, step: int, channels: int, offsets: Any, pitch: int, part: Any, lines: Any) -> int:
    """Write the addresses of the cache lines that `pack` would read, and return how many.

    Only a part of them, in the order of memory: `part` is its start, its end and the whole.
    """
    start, end, whole = part
    count, size = 0, job.itemsize
    if step == 1:
        for pixel in range(start * pitch // whole, end * pitch // whole):
            first = tensor + size * max(offsets[pixel], 0)
            for line in range(0, channels * size, 64):
                lines[count] = first + line
                count += 1
    else:
        for channel in range(start * channels // whole, end * channels // whole):
            for pixel in range(0, pitch, 16):
                lines[count] = tensor + size * (channel * step + max(offsets[pixel], 0))
                count += 1
    return count
