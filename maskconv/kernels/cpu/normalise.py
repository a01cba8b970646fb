"""The routines of batch normalisation in training mode.

Both directions have one form. First, two sums over each channel: of `first`, and of `first * (input - shift)`,
where `first` is `input - shift` or the output's gradient. Then the result is
`gain * first + slope * (input - shift) + offset`, with numbers for each channel that follow from the sums.

With the channels last, the result also gets a residual and an activation, and the first pass of the gradient undoes
that activation.
"""

import math
from typing import Any

import numpy as np

from maskconv.kernels.cpu.finishing import before_activation, finish
from maskconv.kernels.cpu.launch import helper, routine
from maskconv.kernels.cpu.machine import LANES, LINE
from maskconv.kernels.cpu.norm_table import (
    FINISHED_SHARES,
    GAIN,
    INVERSE_DEVIATION,
    OFFSET,
    PRODUCT_SUM,
    ROWS,
    SHIFT,
    SLOPE,
    SUM,
    WAS_FAR,
)
from maskconv.kernels.cpu.simd import (
    advance,
    fence,
    load,
    local,
    pointer,
    prefetch,
    splat,
    store,
    take_number,
    total,
)

TO_SUM = "input first table target weight bias residual output gated scratch"  # the tensors of the first pass
_FIELDS = f"{TO_SUM} streamed backward images channels pixels shares together"
_AHEAD = 1024  # floats; the hardware's own prefetching stops at the end of each page
_FLUSH = 128  # pixels after which sums move to double precision


@helper
def _row(job: Any, row: int) -> Any:
    return advance(pointer(job.table, job.zero), row * job.channels)


@helper
def _finish(job: Any, channel: int, summed: float, products: float) -> None:
    """Fill in the table. Its last rows get the gradients of bias and weight, or forwards the unbiased variance."""
    count = job.images * job.pixels
    weight = pointer(job.weight, job.zero)[channel] if job.weight else 1.0
    if job.backward:
        inverse = 1.0 * _row(job, INVERSE_DEVIATION)[channel]  # in double precision
        _row(job, GAIN)[channel] = weight * inverse
        _row(job, SLOPE)[channel] = -weight * inverse**3 * products / count
        _row(job, OFFSET)[channel] = -weight * inverse * summed / count
        _row(job, SUM)[channel], _row(job, PRODUCT_SUM)[channel] = summed, products * inverse
    else:
        variance = products / count - (summed / count) ** 2
        variance = 0.0 if variance < 0 else variance
        inverse = 1 / math.sqrt(variance + job.epsilon)
        if abs(summed / count) * inverse > 4:
            pointer(job.counters, np.int64)[WAS_FAR] = 1
        _row(job, SHIFT)[channel] += summed / count
        _row(job, SLOPE)[channel] = weight * inverse
        _row(job, OFFSET)[channel] = pointer(job.bias, job.zero)[channel] if job.bias else 0.0
        _row(job, INVERSE_DEVIATION)[channel] = inverse
        _row(job, PRODUCT_SUM)[channel] = variance * count / (count - 1)


@helper
def _write(job: Any, at: int, gain: Any, slope: Any, shift: Any, offset: Any) -> None:
    first, input = advance(pointer(job.first, job.stored), at), advance(pointer(job.input, job.stored), at)
    prefetch(advance(input, _AHEAD))
    value = slope * (load(input, gain) - shift) + offset
    if job.backward:
        prefetch(advance(first, _AHEAD))
        value = value + gain * load(first, gain)
    finish(job, value, at)


@helper
def _across(job: Any, row: int, channel: int, like: Any) -> Any:
    return load(advance(_row(job, row), channel), like)


@helper
def _write_across(job: Any, at: int, channel: int, like: Any) -> None:
    """As many channels of one pixel as `like` has lanes."""
    gain, slope = _across(job, GAIN, channel, like), _across(job, SLOPE, channel, like)
    _write(job, at, gain, slope, _across(job, SHIFT, channel, like), _across(job, OFFSET, channel, like))


@helper
def _sum_across(job: Any, at: int, channel: int, recent: Any, like: Any) -> None:
    first, input = advance(pointer(job.first, job.stored), at), advance(pointer(job.input, job.stored), at)
    prefetch(advance(first, _AHEAD))
    prefetch(advance(input, _AHEAD))
    value, other = load(first, like), load(input, like) - _across(job, SHIFT, channel, like)
    if job.gated:
        if job.output:
            met = load(advance(pointer(job.output, job.stored), at), like)
        else:  # the table is still that of the forward pass
            met = _across(job, SLOPE, channel, like) * other + _across(job, OFFSET, channel, like)
            if job.residual:
                met = met + load(advance(pointer(job.residual, job.stored), at), like)
        value = before_activation(job, value, met)
        store(advance(pointer(job.gated, job.stored), at), value)
    value = value if job.backward else other
    some, products = advance(recent, channel), advance(recent, job.channels + channel)
    store(some, load(some, like) + value)
    store(products, load(products, like) + value * other)


@routine("input table images channels pixels channel_step centre")
def guess(job: Any) -> None:
    """Start a table, whose shifts are the means of a few images' central pixels."""
    images, shifts = range(0, job.images, (job.images + 7) // 8), _row(job, SHIFT)
    for at in range(ROWS * job.channels):
        shifts[at] = 0
    for channel in range(job.channels):
        centre, summed = advance(pointer(job.input, job.stored), job.centre + channel * job.channel_step), 0.0
        for image in images:
            summed += total(load(advance(centre, image * job.channels * job.pixels), 1))
        shifts[channel] = summed / len(images)


@routine(_FIELDS)
def planar(job: Any) -> None:
    """All of it for (image, channel, pixel), a few channels at a time, so that the second reading is from cache."""
    job = local(job)
    first, input = pointer(job.first, job.stored), pointer(job.input, job.stored)
    sums, pixels, whole = pointer(job.scratch, np.float64), job.pixels, job.pixels // LANES * LANES
    while True:
        start = take_number(pointer(job.counters, np.int64)) * job.together
        if start >= job.channels:
            break
        channels = range(start, min(start + job.together, job.channels))
        for channel in channels:
            sums[2 * channel], sums[2 * channel + 1] = 0, 0
        for image in range(job.images):
            for channel in channels:
                plane = (image * job.channels + channel) * pixels
                shift = _row(job, SHIFT)[channel]
                first_shift = job.zero if job.backward else shift
                summed, products = 0.0, 0.0
                for stretch in range(plane, plane + whole, 64 * LANES):
                    some, some_products = splat(job.zero, LANES), splat(job.zero, LANES)
                    for at in range(stretch, min(stretch + 64 * LANES, plane + whole), LANES):
                        value = load(advance(first, at), LANES) - splat(first_shift, LANES)
                        some = some + value
                        some_products = some_products + value * (load(advance(input, at), LANES) - splat(shift, LANES))
                    summed, products = summed + total(some), products + total(some_products)
                for at in range(plane + whole, plane + pixels):
                    single = total(load(advance(first, at), 1)) - first_shift
                    summed, products = summed + single, products + single * (total(load(advance(input, at), 1)) - shift)
                sums[2 * channel] += summed
                sums[2 * channel + 1] += products
        for channel in channels:
            _finish(job, channel, sums[2 * channel], sums[2 * channel + 1])
        for image in range(job.images):
            for channel in channels:
                plane = (image * job.channels + channel) * pixels
                gain, slope = splat(_row(job, GAIN)[channel], LANES), splat(_row(job, SLOPE)[channel], LANES)
                mean, offset = splat(_row(job, SHIFT)[channel], LANES), splat(_row(job, OFFSET)[channel], LANES)
                for at in range(plane, plane + whole, LANES):
                    _write(job, at, gain, slope, mean, offset)
                for at in range(plane + whole, plane + pixels):
                    _write_across(job, at, channel, splat(job.zero, 1))
    fence()


@routine(_FIELDS)
def sum_interleaved(job: Any) -> None:
    """The sums for (image, pixel, channel). The thread that ends last fills in the table.

    `gated` gets the gradient from before the activation. That follows from a clamp's `output`, or else the
    activation's input is computed again.
    """
    job = local(job)
    counters, channels, count = pointer(job.counters, np.int64), job.channels, job.images * job.pixels
    lines, registers = channels // LINE * LINE, channels // LANES * LANES
    pitch = 3 * channels + LINE  # doubles for each share, with a gap that keeps threads off each other's lines
    while True:
        share = take_number(counters)
        if share >= job.shares:
            return
        sums = advance(pointer(job.scratch, np.float64), share * pitch)
        recent = pointer(advance(sums, 2 * channels), job.zero)
        for at in range(2 * channels):
            sums[at], recent[at] = 0, 0
        end = (share + 1) * count // job.shares
        for stretch in range(share * count // job.shares, end, _FLUSH):
            for pixel in range(stretch * channels, min(stretch + _FLUSH, end) * channels, channels):
                for channel in range(0, lines, LINE):
                    _sum_across(job, pixel + channel, channel, recent, splat(job.zero, LINE))
                for channel in range(lines, registers, LANES):
                    _sum_across(job, pixel + channel, channel, recent, splat(job.zero, LANES))
                for channel in range(registers, channels):
                    _sum_across(job, pixel + channel, channel, recent, splat(job.zero, 1))
            for at in range(2 * channels):
                sums[at] += recent[at]
                recent[at] = 0
        fence()
        if take_number(advance(counters, FINISHED_SHARES)) == job.shares - 1:
            fence()
            sums = pointer(job.scratch, np.float64)
            for other_share in range(1, job.shares):
                for at in range(2 * channels):
                    sums[at] += sums[other_share * pitch + at]
            for channel in range(channels):
                _finish(job, channel, sums[channel], sums[channels + channel])


@routine(_FIELDS)
def write_interleaved(job: Any) -> None:
    job = local(job)
    channels, count = job.channels, job.images * job.pixels
    lines, registers = channels // LINE * LINE, channels // LANES * LANES
    while True:
        # From the end, which was read last and may still be in cache.
        share = job.shares - 1 - take_number(pointer(job.counters, np.int64))
        if share < 0:
            break
        for pixel in range(share * count // job.shares, (share + 1) * count // job.shares):
            for channel in range(0, lines, LINE):
                _write_across(job, pixel * channels + channel, channel, splat(job.zero, LINE))
            for channel in range(lines, registers, LANES):
                _write_across(job, pixel * channels + channel, channel, splat(job.zero, LANES))
            for channel in range(registers, channels):
                _write_across(job, pixel * channels + channel, channel, splat(job.zero, 1))
    fence()
