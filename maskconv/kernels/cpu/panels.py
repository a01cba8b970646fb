"""Copying between a tensor, in any layout, and rows of pixels with one channel each."""

from typing import Any

from maskconv.kernels.cpu.launch import helper
from maskconv.kernels.cpu.machine import LANES, TILE
from maskconv.kernels.cpu.simd import (
    advance,
    clamp,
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
                into[channel * pitch + lane] = tensor[pixels[lane] + channel * step] if pixels[lane] >= 0 else zeros[0]


@helper
def unpack(job: Any, first_channel: int, channels: int, offsets: Any, rows: Any, stage: Any) -> None:
    """The inverse of `pack`, from rows of `TILE` pixels into the job's target."""
    step = job.target_step
    tensor = advance(pointer(job.target, job.zero), first_channel * step)
    if step != 1 and _adjacent(offsets, TILE):
        for channel in range(channels):
            row = load(advance(rows, channel * TILE), TILE)
            if job.streamed and offsets[0] % LANES == 0:
                stream(advance(tensor, offsets[0] + channel * step), row)
            else:
                store(advance(tensor, offsets[0] + channel * step), row)
        return
    for first in range(0, TILE, LANES):
        pixels, out_of = advance(offsets, first), advance(rows, first)
        if step == 1:
            _write_pixels(job, first_channel, channels, pixels, out_of, stage)
        elif _adjacent(pixels, LANES):
            for channel in range(channels):
                store(advance(tensor, pixels[0] + channel * step), load(advance(out_of, channel * TILE), LANES))
        else:
            for channel in range(channels):
                for lane in range(LANES):
                    if pixels[lane] >= 0:
                        tensor[pixels[lane] + channel * step] = out_of[channel * TILE + lane]


@helper
def _write_pixels(job: Any, first_channel: int, channels: int, pixels: Any, rows: Any, stage: Any) -> None:
    """`LANES` pixels with their channels last, each in one sweep, as memory is slow to take half a line at a time."""
    whole, pitch = channels // LANES * LANES, channels + 2 * LANES - channels % LANES
    for channel in range(0, channels, LANES):
        transpose_square(advance(rows, channel * TILE), TILE, advance(stage, channel), pitch)
    low, high, streamed = job.low, job.high, job.streamed
    for lane in range(LANES):
        if pixels[lane] >= 0:
            at, sums = first_channel + pixels[lane], advance(stage, lane * pitch)
            target, residual = advance(pointer(job.target, low), at), advance(pointer(job.residual, low), at)
            adds = job.residual != 0
            for channel in range(0, whole, LANES):
                finish(load(advance(sums, channel), LANES), target, residual, channel, adds, low, high, streamed)
            for channel in range(whole, channels):
                finish(load(advance(sums, channel), 1), target, residual, channel, adds, low, high, streamed)


@helper
def finish(value: Any, target: Any, residual: Any, at: int, adds: bool, low: Any, high: Any, streamed: int) -> None:
    """Add the residual, apply the activation, and write."""
    if adds:
        value = value + load(advance(residual, at), value)
    value = clamp(value, splat(low, value), splat(high, value))
    if streamed:
        stream(advance(target, at), value)
    else:
        store(advance(target, at), value)


@helper
def is_finite(rows: Any, size: int, zero: Any) -> bool:
    """`size` is at least `TILE`."""
    nothing = splat(zero, TILE)
    summed = nothing * load(advance(rows, size - TILE), TILE)
    for at in range(0, size - TILE, TILE):
        summed = summed + nothing * load(advance(rows, at), TILE)
    return total(summed) == 0


@helper
def list_lines(tensor: int, step: int, channels: int, offsets: Any, pitch: int, part: Any, lines: Any) -> int:
    """Write the addresses of the cache lines that `pack` would read in single precision, and return how many.

    Only a part of them, in the order of memory: `part` is its start, its end and the whole.
    """
    start, end, whole = part
    count = 0
    if step == 1:
        for pixel in range(start * pitch // whole, end * pitch // whole):
            first = tensor + 4 * max(offsets[pixel], 0)
            for line in range((channels + 15) // 16):
                lines[count] = first + 64 * line
                count += 1
    else:
        for channel in range(start * channels // whole, end * channels // whole):
            for pixel in range(0, pitch, 16):
                lines[count] = tensor + 4 * (channel * step + max(offsets[pixel], 0))
                count += 1
    return count
