"""The routines that rearrange and compare the sparse kernel's weights and tensors."""

from typing import Any

import numpy as np

from maskconv.kernels.cpu.launch import helper, routine
from maskconv.kernels.cpu.machine import LANES
from maskconv.kernels.cpu.simd import advance, load, pointer, store, take_number, transpose_square

STRETCH = 16384  # weights that a thread takes at a time
DIFFERS = 1  # the counter that `compare` sets


@routine("weight positions values count groups")
def weights(job: Any) -> None:
    """`values = weight[positions]`, or with `groups`, `weight[positions] =` the sum of that many rows of values."""
    weight, values = pointer(job.weight, job.stored), pointer(job.values, job.zero)
    positions, count = pointer(job.positions, np.int32), job.count
    while True:
        first = take_number(pointer(job.counters, np.int64)) * STRETCH
        if first >= count:
            return
        stretch = range(first, min(first + STRETCH, count))
        if job.groups:
            for group in range(1, job.groups):
                for at in stretch:
                    values[at] += values[group * count + at]
            for at in stretch:
                store(advance(weight, positions[at]), load(advance(values, at), 1))
        else:
            for at in stretch:
                store(advance(values, at), load(advance(weight, positions[at]), 1))


@routine("source target images rows columns")
def transpose(job: Any) -> None:
    """target[image, column, row] = source[image, row, column]"""
    rows, columns = job.rows, job.columns
    whole_rows, whole_columns = rows // LANES * LANES, columns // LANES * LANES
    while True:
        image = take_number(pointer(job.counters, np.int64))
        if image >= job.images:
            return
        source = advance(pointer(job.source, job.stored), image * rows * columns)
        target = advance(pointer(job.target, job.stored), image * rows * columns)
        # Writing is the dearer side, so it is the one that goes in order.
        for column in range(0, whole_columns, LANES):
            for row in range(0, whole_rows, LANES):
                square = advance(source, row * columns + column)
                transpose_square(square, columns, advance(target, column * rows + row), rows)
        for row in range(rows):
            for column in range(whole_columns if row < whole_rows else 0, columns):
                target[column * rows + row] = source[row * columns + column]


@routine("weight weight_copy weight_size mask mask_copy mask_size")
def compare(job: Any) -> None:
    """Whether the weight or the mask differs from its copy in any byte."""
    counters = pointer(job.counters, np.int64)
    while True:
        start = take_number(counters) * 4 * STRETCH
        if start >= job.weight_size:  # the mask is never larger
            return
        differs = _differ(job.weight, job.weight_copy, start, job.weight_size)
        if differs or _differ(job.mask, job.mask_copy, start, job.mask_size):
            counters[DIFFERS] = 1


@helper
def _differ(first: int, second: int, start: int, size: int) -> bool:
    ours, theirs, differs = pointer(first, np.uint8), pointer(second, np.uint8), False
    for at in range(start, min(start + 4 * STRETCH, size)):
        differs |= ours[at] != theirs[at]
    return differs
