"""A CPU convolution for inference, whose weights are scaled and packed once."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from maskconv.kernels import costs, dense, planner, sparse
from maskconv.kernels.buffers import scratch_address
from maskconv.kernels.cpu.tiling import Blocks, Pass, make_tiles
from maskconv.kernels.geometry import Geometry, Shape
from maskconv.kernels.interface import Bounds, Call
from maskconv.utils.private import packed_convolution


class Prepared(NamedTuple):
    """For inputs of one shape. All tensors have their channels last, and any thread may run it."""

    kernel: str
    shape: Shape  # of the output
    run: Callable[..., Tensor | None]
    """`run(output, input, residual=None)`. Only the sparse kernel needs `output`. It gives None for an inf or NaN."""


class Folded:
    """`(conv(input, where(mask, weight, 0) * scale) + bias + residual).clamp(*bounds)`.

    Without a mask, the weights that are zero count as pruned.
    """

    def __init__(
        self,
        weight: Tensor,
        mask: Tensor | None,
        scale: Tensor,
        bias: Tensor,
        geometry: Geometry,
        bounds: Bounds,
        kernel: str,
    ) -> None:
        self._weight, self._scale, self._bias = weight, scale.view(-1, 1, 1, 1), bias
        self._mask = weight != 0 if mask is None else mask
        self._geometry, self._bounds, self._kernel = geometry, bounds, kernel
        self._values: dict[int, tuple[Blocks, Tensor]] = {}
        self._packed: Callable[[Tensor], Tensor] | None = None

    def prepare(self, shape: Shape) -> Prepared | None:
        """None if the convolution does not take that shape."""
        if not self._geometry.fits(shape, self._weight.shape):
            return None
        work, _ = sparse.passes(shape, tuple(self._weight.shape), self._geometry)
        call = Call(self._bias.new_empty(()).expand(shape), self._mask.numpy(), self._geometry, {})
        is_sparse = self._kernel == "sparse" or (self._kernel == "auto" and _sparse_is_faster(call, work))
        if is_sparse and sparse.has_room(work, self._weight.itemsize):
            # The layer's own plan, which outlasts a change of the weights.
            plan = planner.plan(call.input, self._weight, None, self._mask, self._geometry, "sparse")
            if isinstance(plan, sparse.SparsePlan) and (run := self._prepare_sparse(work, plan)):
                return Prepared("sparse", work.target, run)
        if self._packed is None:
            self._packed = packed_convolution(self._scaled(), self._bias, self._geometry, shape)
        return Prepared("dense", work.target, partial(_run_dense, self._packed, *self._bounds))

    def _scaled(self) -> Tensor:
        return torch.mul(dense.zero_pruned(self._weight, self._mask), self._scale, out=torch.empty_like(self._weight))

    def _prepare_sparse(self, work: Pass, plan: sparse.SparsePlan) -> Callable[..., Tensor | None] | None:
        from maskconv.kernels.cpu.products import NOT_FINITE, convolve

        like, threads = torch.empty_like(self._weight, device="meta"), torch.get_num_threads()
        source, target = sparse.empty(work.source, like, True), sparse.empty(work.target, like, True)
        tiles = make_tiles(work, source.stride(), target.stride())
        if not tiles.complete:
            return None
        blocks = plan.blocks(work, like.stride(), parts=math.ceil(threads / len(tiles.targets)))
        if id(blocks) not in self._values:
            scaled = self._scaled().as_strided([like.numel()], [1])
            self._values[id(blocks)] = blocks, torch.from_numpy(scaled.numpy().take(blocks.positions))
        groups = min(len(tiles.targets), 32 * threads)
        workers = min(threads, groups * len(blocks.chunks))
        job = sparse.describe(work, source, target, tiles, blocks, workers)
        job |= {"values": self._values[id(blocks)][1], "bias": self._bias, "tile_groups": groups}
        launch = convolve.bind(like.dtype, workers, self._bounds, job, "target source residual scratch")
        size = workers * job["scratch_pitch"]

        def run(output: Tensor, input: Tensor, residual: Tensor | None = None) -> Tensor | None:
            added = 0 if residual is None else residual.data_ptr()
            counters = launch(output.data_ptr(), input.data_ptr(), added, scratch_address(size))
            return None if counters[NOT_FINITE] else output

        return run


def _run_dense(
    convolve: Callable[[Tensor], Tensor],
    low: float,
    high: float,
    _: None,
    input: Tensor,
    residual: Tensor | None = None,
) -> Tensor:
    output = sparse.arranged(convolve(input), True)
    if residual is not None:
        output += residual
    # The vendor's kernel could do this too, but turns a NaN into zero.
    return output if math.isnan(low) else output.clamp_(low, None if math.isnan(high) else high)


def _sparse_is_faster(call: Call, work: Pass) -> bool:
    """From the prices of a training step, whose three products take one dense pass each, or two sparse ones in all."""
    ours, theirs = sparse.count_work(call, [work], True), dense.work(call)
    ours |= {"sparse product": ours["sparse product"] * 2 / 3, "sparse weight": 0}
    theirs = {item: count / 3 for item, count in theirs.items()} | {"dense weight": 0, "packed call": 1}
    return costs.nanoseconds(ours) < costs.nanoseconds(theirs)
