"""The widths that the CPU kernels are built for."""

import torch

LANES = {"AVX512": 16, "AVX2": 8}.get(torch.backends.cpu.get_cpu_capability(), 4)
"""Floats in one vector register."""

LINE = 16
"""Floats in one cache line. A pass over a tensor takes a line in each turn of its loop."""

TILE = 8 * LANES
"""Pixels that are computed together. Eight registers keep two multiply-add units of latency four busy."""

TWO_REGISTERS = 2 * LANES
TILE_COSTS = {TILE: 1.0, TWO_REGISTERS: 0.45, LANES: 0.33}
"""The time for each weight on a tile of so many pixels. Inference on a small map takes a narrow one."""

STRIP = TILE // 2 if LANES == 8 else TILE
"""Pixels of a tile that the backward pass takes at once. It holds two rows of them, and AVX2 has 16 registers."""

PANEL = {16: 8192, 8: 6144, 4: 8192}[LANES]
"""Floats of input that stay in the first-level cache while the weights pass over them."""

ACCUMULATORS = {16: 65536, 8: 32768, 4: 32768}[LANES]
"""Floats of output that stay in the second-level cache meanwhile."""

STREAMED_BYTES = 6 << 20
"""A larger result would leave the caches before it is read, and so is written past them."""
