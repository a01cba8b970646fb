"""2d batch normalisation in training mode on a CPU, which takes longer than a sparse convolution if left to torch.

A residual sum and an activation come with it for tensors that have their channels last.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maskconv.kernels.activation import IDENTITY, NONE, Activation
from maskconv.kernels.buffers import scratch, transient
from maskconv.kernels.cpu.machine import LANES, LINE, STREAMED_BYTES
from maskconv.kernels.cpu.norm_table import PRODUCT_SUM, ROWS, SUM, WAS_FAR
from maskconv.kernels.geometry import Shape, is_channels_last
from maskconv.kernels.interface import Launch
from maskconv.kernels.sparse import threads_for

SMALLEST = 1 << 17  # elements, below which the stock kernel is as fast; eight times as many with the channels last


def is_faster(input: Tensor) -> bool:
    """For a norm by itself."""
    return input.numel() >= SMALLEST * (1 if input.is_contiguous() else 8)


def supports(input: Tensor) -> bool:
    return (
        input.is_cpu
        and input.dtype in (torch.float32, torch.bfloat16)
        and input.dim() == 4
        and input.numel() > input.shape[1]
        and (input.is_contiguous() or is_channels_last(input))
    )


def forward(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: Activation,
    epsilon: float,
) -> tuple[Tensor, Tensor]:
    """The output, and a table of numbers for each channel that the other functions take."""
    passes = _passes(input, activation, epsilon)
    table, output = input.new_empty(passes.table_shape, dtype=torch.float32), torch.empty_like(input)
    # Sums of squares about a value near the mean lose no digits. If the guess was far off, the result is a better one.
    passes.guess(input, table)
    arguments = input, input, table, output, weight, bias, None, None, None, scratch(passes.scratch_size)
    if passes.sum(*arguments)[WAS_FAR]:
        passes.sum(*arguments)
    passes.write(input, None, table, output, residual)
    return output, table


def repeat(input: Tensor, table: Tensor, activation: Activation) -> Tensor:
    """The output of `forward` once more, for an input with its channels last and no residual."""
    output = _transient_like(input)
    _passes(input, activation).write(input, None, table, output, None)
    return output


def backward(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor | None,
    table: Tensor,
    activation: Activation,
    output: Tensor | None,
    residual: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the input, weight, bias and residual.

    An activation that follows a sum needs the `residual`, or if it is a ReLU, the `output`.
    """
    # Hooks may have changed a saved tensor.
    grad_output = laid_out_like(grad_output, input)
    output = None if output is None else laid_out_like(output, input)
    residual = None if residual is None else laid_out_like(residual, input)
    table = _on_host(table).clone()
    weight = None if weight is None else _on_host(weight)
    grad_input, gated = _transient_like(input), None
    if activation.kind != NONE:
        gated = grad_input if output is None and residual is None else _transient_like(input)
    # What was just read is in the cache anyway.
    passes = _passes(input, activation, backward=True, may_stream=gated is not grad_input)
    sums = scratch(passes.scratch_size)
    passes.sum(input, grad_output, table, grad_input, weight, None, residual, output, gated, sums)
    gated = grad_output if gated is None else gated
    passes.write(input, gated, table, grad_input, None)
    grad_residual = grad_output if activation.precedes_sum else gated
    return grad_input, table[PRODUCT_SUM].clone(), table[SUM].clone(), grad_residual


def _transient_like(tensor: Tensor) -> Tensor:
    return transient(tensor.shape, tensor.stride(), tensor.dtype)


def _on_host(numbers: Tensor) -> Tensor:
    return numbers.cpu().float().contiguous()


def laid_out_like(tensor: Tensor, other: Tensor) -> Tensor:
    same = (tensor.stride(), tensor.dtype) == (other.stride(), other.dtype)
    return tensor if same else torch.empty_like(other).copy_(tensor)


class _Passes(NamedTuple):
    """The routines for one kind of tensor. They are kept, as filling in their fields takes as long as a small pass."""

    guess: Launch
    sum: Launch  # fills in the table, and writes the target too unless the channels are last
    write: Launch
    table_shape: Shape
    scratch_size: int


def _passes(
    input: Tensor, activation: Activation, epsilon: float = 0, backward: bool = False, may_stream: bool = True
) -> _Passes:
    threads, is_large = threads_for(input.numel()), may_stream and input.nbytes > STREAMED_BYTES
    return _bind(input.shape, input.dtype, is_channels_last(input), is_large, threads, activation, epsilon, backward)


@functools.lru_cache(maxsize=1024)
def _bind(
    shape: Shape,
    dtype: torch.dtype,
    is_last: bool,
    is_large: bool,
    threads: int,
    activation: Activation,
    epsilon: float,
    backward: bool,
) -> _Passes:
    from maskconv.kernels.cpu import normalise

    images, channels, height, width = shape
    pixels, shares = height * width, 1 if threads == 1 else 4 * threads
    channel_step, pixel_step = (1, channels) if is_last else (pixels, 1)
    job: dict[str, Any] = {
        "images": images,
        "channels": channels,
        "pixels": pixels,
        "channel_step": channel_step,
        "centre": (height // 2 * width + width // 2) * pixel_step,
        "backward": backward,
        "streamed": is_large and (channels if is_last else pixels) % LANES == 0,
        "shares": shares,
        "together": max(min(1024 // pixels, channels // threads), 1),
    }
    guess = normalise.guess.bind(dtype, 1, IDENTITY, 0, job, "input table")
    first_pass = normalise.sum_interleaved if is_last else normalise.planar
    sum = first_pass.bind(dtype, threads, activation, epsilon, job, normalise.TO_SUM)
    sizes = (ROWS, channels), 8 * shares * (3 * channels + LINE)
    if not is_last:
        return _Passes(guess, sum, lambda *_: (), *sizes)
    ending, job = IDENTITY if backward else activation, job | {"shares": 32 * threads}
    write = normalise.write_interleaved.bind(dtype, threads, ending, 0, job, "input first table target residual")
    return _Passes(guess, sum, write, *sizes)
