"""2d batch normalisation in training mode on a CPU, which takes longer than a sparse convolution if left to torch.

A residual sum and an activation come with it for tensors that have their channels last.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from maskconv.kernels.activation import IDENTITY, NONE, Activation
from maskconv.kernels.cpu.machine import LANES, STREAMED_BYTES
from maskconv.kernels.geometry import is_channels_last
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
    from maskconv.kernels.cpu import normalise

    table, output = input.new_zeros(normalise.ROWS, input.shape[1], dtype=torch.float32), torch.empty_like(input)
    # Sums of squares about a value near the mean lose no digits. The first guess is from the central pixel of a few
    # images, and if that was far off, the result is a better one.
    sample = input[:: math.ceil(len(input) / 8), :, input.shape[2] // 2, input.shape[3] // 2]
    torch.mean(sample, 0, dtype=torch.float32, out=table[normalise.SHIFT])
    for _ in range(2):
        counters = _sum(input, table, IDENTITY, first=input, target=output, weight=weight, bias=bias, epsilon=epsilon)
        if not counters[normalise.WAS_FAR]:
            break
    return _write(input, table, activation, output, residual=residual), table


def statistics(table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, inverse deviation and biased variance."""
    from maskconv.kernels.cpu import normalise

    return table[normalise.SHIFT], table[normalise.INVERSE_DEVIATION], table[normalise.PRODUCT_SUM]


def repeat(input: Tensor, table: Tensor, activation: Activation) -> Tensor:
    """The output of `forward` once more, for an input with its channels last and no residual."""
    return _write(input, table, activation, torch.empty_like(input))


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
    from maskconv.kernels.cpu import normalise

    # Hooks may have changed a saved tensor.
    grad_output = laid_out_like(grad_output, input)
    output, residual = (None if each is None else laid_out_like(each, input) for each in (output, residual))
    table = table.to("cpu", torch.float32, copy=True, memory_format=torch.contiguous_format)
    weight = None if weight is None else weight.to(table).contiguous()
    grad_input, gated = torch.empty_like(input), None
    if activation.kind != NONE:
        gated = grad_input if output is None and residual is None else torch.empty_like(input)
    arguments = {"weight": weight, "backward": True, "gated": gated, "output": output, "residual": residual}
    _sum(input, table, activation, first=grad_output, target=grad_input, **arguments)
    gated = grad_output if gated is None else gated
    _write(input, table, IDENTITY, grad_input, first=gated, backward=True)
    grad_residual = grad_output if activation.precedes_sum else gated
    return grad_input, table[normalise.PRODUCT_SUM].clone(), table[normalise.SUM].clone(), grad_residual


def laid_out_like(tensor: Tensor, other: Tensor) -> Tensor:
    same = (tensor.stride(), tensor.dtype) == (other.stride(), other.dtype)
    return tensor if same else torch.empty_like(other).copy_(tensor)


def _is_planar(input: Tensor) -> bool:
    return not is_channels_last(input)


def _describe(input: Tensor, table: Tensor) -> dict[str, Any]:
    images, channels, pixels = len(input), input.shape[1], math.prod(input.shape[2:])
    streamed = (pixels if _is_planar(input) else channels) % LANES == 0 and input.nbytes > STREAMED_BYTES
    sizes = {"images": images, "channels": channels, "pixels": pixels}
    return {"input": input, "table": table, "streamed": streamed, **sizes}


def _sum(input: Tensor, table: Tensor, activation: Activation, **arguments: Any) -> Sequence[int]:
    """Fill in `table`. A planar tensor's target is written in the same pass."""
    from maskconv.kernels.cpu import normalise

    arguments |= _describe(input, table)
    channels, threads = input.shape[1], threads_for(input.numel())
    if _is_planar(input):
        together = max(min(1024 // arguments["pixels"], channels // threads), 1)
        sums = input.new_zeros(channels, 2, dtype=torch.float64)
        return normalise.planar(input.dtype, threads, sums=sums, together=together, **arguments)
    shares = 1 if threads == 1 else 4 * threads
    sums, recent = input.new_zeros(shares, 2, channels, dtype=torch.float64), table.new_zeros(shares, 2, channels)
    arguments |= {"sums": sums, "recent": recent, "shares": shares}
    return normalise.sum_interleaved(input.dtype, threads, activation, **arguments)


def _write(input: Tensor, table: Tensor, activation: Activation, target: Tensor, **arguments: Any) -> Tensor:
    from maskconv.kernels.cpu import normalise

    if not _is_planar(input):
        threads, arguments = threads_for(input.numel()), _describe(input, table) | arguments
        arguments["streamed"] &= arguments.get("first") is not target  # what was just read is in the cache anyway
        normalise.write_interleaved(input.dtype, threads, activation, target=target, shares=32 * threads, **arguments)
    return target
