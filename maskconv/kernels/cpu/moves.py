"""The routines that rearrange and compare the sparse kernel's weights and tensors."""

from typing import Any

import numpy as np

from maskconv.kernels.cpu.launch import routine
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


@routine("first second size")
def compare(job: Any) -> None:
    """Whether `size` bytes differ anywhere."""
    first, second, size = pointer(job.first, np.uint8), pointer(job.second, np.uint8), job.size
    while True:
        start = take_number(pointer(job.counters, np.int64)) * 4 * STRETCH
        if start >= size:
            return
        differs = False
        for at in range(start, min(start + 4 * STRETCH, size)):
            differs |= first[at] != second[at]
        if differs:
            pointer(job.counters, np.int64)[DIFFERS] = 1
