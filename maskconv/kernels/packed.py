"""A CPU convolution for inference, whose weight is rearranged once.

The bias and the norm after it are not folded into the weight. They are applied as the output is written, from their
tensors as they are in that call.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskconv.kernels import costs, dense, planner, sparse
from maskconv.kernels.activation import IDENTITY, Activation
from maskconv.kernels.buffers import scratch, shared_buffers
from maskconv.kernels.cpu.machine import TILE_COSTS
from maskconv.kernels.cpu.tiling import Blocks, Pass, make_tiles
from maskconv.kernels.geometry import Geometry, Shape, is_channels_last
from maskconv.kernels.interface import Call
from maskconv.utils.private import packed_convolution

_TENSORS = "target scratch residual bias gain offset mean variance"
_FORWARD_SHARES = {"dense product": 1 / 4, "dense element": 1 / 3, "dense weight": 1 / 15}  # of a training step
_REMEMBERED_CALLS = 16  # images of ever new sizes must not fill the memory


class Request(NamedTuple):
    """All but the input's shape on which a prepared convolution depends."""

    geometry: Geometry
    dtype: torch.dtype  # of the input, the residual and the output
    kernel: str
    activation: Activation
    epsilon: float
    lends: bool  # whether the output may be in memory that is used again, as it never reaches the user's code
    threads: int


class Prepared(NamedTuple):
    kernel: str
    shape: Shape  # of the output
    run: Callable[..., Tensor | None]
    """`run(input, residual, bias, *norm.vectors)`, which any thread may call. None if it meets an inf or a NaN.

    Images have their channels last, and vectors are contiguous, in float32.
    """


class Packed:
    """`where(mask, weight, 0)` at this moment. Without a mask, the weights that are zero count as pruned."""

    def __init__(self, weight: Tensor, mask: Tensor | None, is_constant: bool) -> None:
        """Unless the two are constant, it keeps copies, by which `is_of` notices any change."""
        self._weight = weight.detach() if is_constant else weight.detach().clone()
        self._is_unchanged = None if is_constant else _comparison(self._weight, None if mask is None else mask.clone())
        # Plans hang on the layer's own mask, and so outlast a change of the weight.
        self._given, self._mask = mask, self._weight != 0 if mask is None else mask
        self.prepared: dict[Hashable, Prepared] = {}
        self._values: dict[tuple[int, torch.dtype], tuple[Blocks, Tensor]] = {}
        self._dense: dict[tuple[Geometry, torch.dtype], Callable[[Tensor], Tensor]] = {}
        self._buffers = shared_buffers()

    @staticmethod
    def takes(weight: Tensor, mask: Tensor | None) -> bool:
        """Whether they are without gaps, and the mask is as `set_mask` leaves it."""
        given = [each for each in (weight, mask) if each is not None]
        fits = mask is None or (mask.dtype, mask.shape, mask.device) == (torch.bool, weight.shape, weight.device)
        return fits and all(each.is_contiguous() or is_channels_last(each) for each in given)

    def is_of(self, weight: Tensor, mask: Tensor | None) -> bool:
        return mask is self._given and (self._is_unchanged is None or self._is_unchanged(weight, mask))

    def prepare(self, key: Hashable, shape: Shape, request: Request) -> Prepared:
        """It is then in `prepared` under `key`, which must tell it from any other shape and request."""
        if len(self.prepared) >= _REMEMBERED_CALLS:
            self.prepared.clear()
        work = _forward_pass(tuple(shape), tuple(self._weight.shape), request.geometry)
        prepared = self.prepared[key] = self._prepare_sparse(work, request) or self._prepare_dense(work, request)
        return prepared

    def _prepare_sparse(self, work: Pass, request: Request) -> Prepared | None:
        from maskconv.kernels.cpu.products import NOT_FINITE, convolve

        geometry, dtype, kernel, activation, epsilon, lends, threads = request
        call = Call(self._weight.new_empty((), dtype=dtype).expand(work.source), self._mask.numpy(), geometry, {})
        is_chosen = kernel == "sparse" or (kernel == "auto" and _sparse_is_faster(call, work))
        if not (is_chosen and sparse.has_room(work, dtype.itemsize)):
            return None
        plan = planner.plan(call.input, self._weight, None, self._mask, geometry, "sparse")
        like = torch.empty((), dtype=dtype, device="meta")
        source, target = sparse.empty(work.source, like, True), sparse.empty(work.target, like, True)
        tiles = make_tiles(work, source.stride(), target.stride())
        if not (isinstance(plan, sparse.SparsePlan) and tiles.complete):
            return None
        blocks = plan.blocks(work, self._weight.stride(), parts=math.ceil(threads / len(tiles.targets)))
        if (id(blocks), dtype) not in self._values:
            values = self._weight.as_strided([self._weight.numel()], [1]).numpy().take(blocks.positions)
            self._values[id(blocks), dtype] = blocks, torch.from_numpy(values).to(dtype).float()
        groups = min(len(tiles.targets), 32 * threads)
        workers = min(threads, groups * len(blocks.chunks))
        job = sparse.describe(work, source, target, tiles, blocks, workers)
        job |= {"values": self._values[id(blocks), dtype][1], "tile_groups": groups}
        launch = convolve.bind(dtype, workers, activation, epsilon, job, f"source {_TENSORS}")
        size, allocate = workers * job["scratch_pitch"], self._buffers.allocator(target, lends)

        def run(input: Tensor, *others: Tensor | None) -> Tensor | None:
            output = allocate()
            return None if launch(input, output, scratch(size), *others)[NOT_FINITE] else output

        return Prepared("sparse", work.target, run)

    def _prepare_dense(self, work: Pass, request: Request) -> Prepared:
        """The vendor's kernel could apply a ReLU too, but turns a NaN into zero."""
        from maskconv.kernels.cpu.finishing import finish_in_place

        geometry, dtype, _, activation, epsilon, *_ = request
        if (geometry, dtype) not in self._dense:
            weight = dense.zero_pruned(self._weight, self._mask).to(dtype)
            self._dense[geometry, dtype] = packed_convolution(weight, geometry, work.source)
        convolve, channels, elements = self._dense[geometry, dtype], work.target[1], math.prod(work.target)
        threads = sparse.threads_for(elements)
        job: dict[str, Any] = {"channels": channels, "pixels": elements // channels, "shares": threads}
        launch = finish_in_place.bind(dtype, threads, activation, epsilon, job, _TENSORS)

        def run(input: Tensor, *others: Tensor | None) -> Tensor:
            output = with_channels_last(convolve(sparse.arranged(input, True)))
            launch(output, scratch(8 * channels * threads), *others)
            return output

        return Prepared("dense", work.target, run)


def with_channels_last(image: Tensor) -> Tensor:
    """In memory, whatever the strides of its sizes of 1."""
    return image if image.is_contiguous(memory_format=torch.channels_last) else sparse.arranged(image, True)


def _comparison(weight_copy: Tensor, mask_copy: Tensor | None) -> Callable[[Tensor, Tensor | None], bool]:
    """Bit for bit. torch counts writes, but not those through `.data`, through NumPy or by a fused optimizer."""
    from maskconv.kernels.cpu.moves import DIFFERS, compare

    job: dict[str, Any] = {"weight_copy": weight_copy, "weight_size": weight_copy.nbytes}
    job |= {} if mask_copy is None else {"mask_copy": mask_copy, "mask_size": mask_copy.nbytes}
    launch = compare.bind(torch.float32, sparse.threads_for(weight_copy.numel()), IDENTITY, 0, job, "weight mask")
    layouts = _layout(weight_copy), _layout(mask_copy)
    return lambda weight, mask: (_layout(weight), _layout(mask)) == layouts and not launch(weight, mask)[DIFFERS]


def _layout(tensor: Tensor | None) -> object:
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype)


def _forward_pass(input_shape: Shape, weight_shape: Shape, geometry: Geometry) -> Pass:
    """With the tile that wastes least."""
    work, _ = sparse.passes(input_shape, weight_shape, geometry)
    choices = (dataclasses.replace(work, tile=tile) for tile in TILE_COSTS)
    return min(choices, key=lambda each: sparse.tile_count(each) * TILE_COSTS[each.tile])


def _sparse_is_faster(call: Call, work: Pass) -> bool:
    """From the prices of a training step, whose three products take two sparse passes in all."""
    ours, theirs = sparse.count_work(call, [work], True), dense.work(call)
    ours |= {"sparse product": ours["sparse product"] * 2 / 3, "sparse weight": 0}
    theirs = {item: theirs[item] * share for item, share in _FORWARD_SHARES.items()} | {"packed call": 1}
    return costs.nanoseconds(ours) < costs.nanoseconds(theirs)
