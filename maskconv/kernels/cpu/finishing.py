"""What follows a convolution, element by element: a norm with known statistics, a residual sum and an activation."""

from typing import Any

import numpy as np

from maskconv.kernels.activation import CLAMP, GELU, HARDSWISH, LEAKY, NONE, SILU
from maskconv.kernels.cpu.launch import helper, routine
from maskconv.kernels.cpu.machine import LANES, LINE
from maskconv.kernels.cpu.simd import (
    advance,
    clamp,
    exp,
    if_positive,
    load,
    local,
    pointer,
    splat,
    store,
    stream,
    take_number,
    unclamped,
)

NORM_FIELDS = "gain offset mean variance"  # each is the address of a number for each channel, or 0


@helper
def _gate(job: Any, x: Any) -> tuple[Any, Any]:
    """Each activation but the clamp is `x * gate`. Returns the gate and its derivative."""
    zero = splat(job.zero, x)
    one = zero + 1.0
    if job.activation == LEAKY:
        return if_positive(x, one, splat(job.low, x)), zero
    if job.activation == HARDSWISH:
        gate = clamp(x * (1 / 6) + 0.5, zero, one)
        return gate, unclamped(zero + 1 / 6, gate, zero, one)
    if job.activation == GELU:  # Abramowitz and Stegun, 26.2.17, which is good to 1e-7
        density, t = exp(x * x * -0.5) * 0.3989422804, one / (if_positive(x, x, zero - x) * 0.2316419 + 1.0)
        tail = density * t * ((((t * 1.330274429 - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.31938153)
        return if_positive(x, one - tail, tail), density
    steepness, slope = one, one
    if job.activation != SILU:  # the tanh in GELU's approximation, as a sigmoid
        steepness, slope = x * x * 0.0713548163 + 1.5957691216, x * x * 0.2140644488 + 1.5957691216
    gate = one / (exp(zero - x * steepness) + 1.0)
    return gate, gate * (one - gate) * slope


@helper
def before_activation(job: Any, gradient: Any, x: Any) -> Any:
    """The gradient of the activation's input `x`. For a clamp, its output will do in place of `x`."""
    if job.activation == CLAMP:
        return unclamped(gradient, x, splat(job.low, x), splat(job.high, x))
    gate, slope = _gate(job, x)
    return gradient * (gate + x * slope)


@helper
def finish(job: Any, value: Any, at: int) -> None:
    """Add the residual, apply the activation, and write to the target."""
    residual = advance(pointer(job.residual, job.stored), at)
    if job.residual and not job.precedes_sum:
        value = value + load(residual, value)
    if job.activation == CLAMP:
        value = clamp(value, splat(job.low, value), splat(job.high, value))
    elif job.activation != NONE:
        value = value * _gate(job, value)[0]
    if job.residual and job.precedes_sum:
        value = value + load(residual, value)
    if job.streamed:
        stream(advance(pointer(job.target, job.stored), at), value)
    else:
        store(advance(pointer(job.target, job.stored), at), value)


@helper
def fold(job: Any, table: Any) -> None:
    """Write each channel's scale and then each one's shift, from the bias and the norm as they are at this moment."""
    channels = job.channels
    for at in range(channels):
        table[at] = pointer(job.gain, job.zero)[at] if job.gain else job.zero + np.float32(1)
        table[channels + at] = pointer(job.bias, job.zero)[at] if job.bias else job.zero
    if job.variance:
        for at in range(channels):
            table[at] /= np.sqrt(pointer(job.variance, job.zero)[at] + np.float32(job.epsilon))
            table[channels + at] -= pointer(job.mean, job.zero)[at]
    for at in range(channels):
        table[channels + at] *= table[at]
        table[channels + at] += pointer(job.offset, job.zero)[at] if job.offset else job.zero


@helper
def _finish_across(job: Any, source: Any, scales: Any, target: int, at: int, like: Any) -> None:
    value = load(advance(source, at), like) * load(advance(scales, at), like)
    finish(job, value + load(advance(scales, job.channels + at), like), target + at)


@helper
def finish_pixel(job: Any, source: Any, table: Any, first: int, channels: int, pixel: int) -> None:
    """Of a target with its channels last, `channels` from the `first` on. `table` is that of `fold`."""
    scales, lines, registers = advance(table, first), channels // LINE * LINE, channels // LANES * LANES
    for at in range(0, lines, LINE):
        _finish_across(job, source, scales, pixel + first, at, splat(job.zero, LINE))
    for at in range(lines, registers, LANES):
        _finish_across(job, source, scales, pixel + first, at, splat(job.zero, LANES))
    for at in range(registers, channels):
        _finish_across(job, source, scales, pixel + first, at, splat(job.zero, 1))


@routine(f"target residual streamed bias {NORM_FIELDS} channels pixels shares scratch")
def finish_in_place(job: Any) -> None:
    """`scratch` has room for a table for each share."""
    job = local(job)
    while True:
        share = take_number(pointer(job.counters, np.int64))
        if share >= job.shares:
            return
        table = advance(pointer(job.scratch, job.zero), 2 * share * job.channels)
        fold(job, table)
        for pixel in range(share * job.pixels // job.shares, (share + 1) * job.pixels // job.shares):
            at = pixel * job.channels
            finish_pixel(job, advance(pointer(job.target, job.stored), at), table, 0, job.channels, at)
