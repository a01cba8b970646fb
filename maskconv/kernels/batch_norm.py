"""2d batch normalisation in training mode on a CPU, which takes longer than a sparse convolution if left to torch.

A residual sum and an activation come with it for tensors that have their channels last.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from maskconv.kernels.cpu.machine import LANES, STREAMED_BYTES
from maskconv.kernels.geometry import is_channels_last
from maskconv.kernels.interface import UNBOUNDED, Bounds

SMALLEST = 1 << 17  # elements, below which the stock kernel is as fast; eight times as many with the channels last


def supports(input: Tensor) -> bool:
    return (
        input.is_cpu
        and input.dtype == torch.float32
        and input.dim() == 4
        and input.numel() >= SMALLEST * (1 if input.is_contiguous() else 8)
        and input.numel() > input.shape[1]
        and (input.is_contiguous() or is_channels_last(input))
    )


def forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, bounds: Bounds, epsilon: float
) -> tuple[Tensor, Tensor]:
    """The output, and a table of numbers for each channel that the other functions take."""
    from maskconv.kernels.cpu import normalise

    table, output = input.new_zeros(8, input.shape[1]), torch.empty_like(input)
    guess, mean = table[normalise.FIRST_SHIFT], table[normalise.SHIFT]
    # The sample is the central pixel of a few images.
    mean.copy_(input[:: math.ceil(len(input) / 8), :, input.shape[2] // 2, input.shape[3] // 2].mean(0))
    arguments = {"first": input, "weight": weight, "bias": bias, "epsilon": np.array(epsilon, np.float64)}
    # Sums of squares about a value near the mean lose no digits. If the sample was far off, the result is a better one.
    for _ in range(2):
        guess.copy_(mean)
        _sum(input, table, UNBOUNDED, target=output, **arguments)
        if not ((mean - guess).abs() * table[normalise.INVERSE_DEVIATION] > 4).any():
            break
    guess.zero_()
    return _write(input, table, bounds, output, residual=residual), table


def statistics(table: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's mean, inverse deviation and biased variance."""
    from maskconv.kernels.cpu import normalise

    return table[normalise.SHIFT], table[normalise.INVERSE_DEVIATION], table[normalise.PRODUCT_SUM]


def repeat(input: Tensor, table: Tensor, bounds: Bounds) -> Tensor:
    """The output of `forward` once more, for an input with its channels last and no residual."""
    return _write(input, table, bounds, torch.empty_like(input))


def backward(
    grad_output: Tensor, input: Tensor, weight: Tensor | None, table: Tensor, bounds: Bounds, output: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of the input, weight, bias and residual. `output` is needed if there were bounds and a residual."""
    from maskconv.kernels.cpu import normalise

    grad_output, output = laid_out_like(grad_output, input), output if output is None else laid_out_like(output, input)
    table, grad_input = table.to(input, copy=True, memory_format=torch.contiguous_format), torch.empty_like(input)
    weight = None if weight is None else weight.to(input).contiguous()  # hooks may have changed a saved tensor
    gated = None if all(map(math.isnan, bounds)) else grad_input if output is None else torch.empty_like(input)
    arguments = {"weight": weight, "backward": True, "gated": gated, "output": output}
    _sum(input, table, bounds, first=grad_output, target=grad_input, **arguments)
    gated = grad_output if gated is None else gated
    _write(input, table, UNBOUNDED, grad_input, first=gated, backward=True)
    return grad_input, table[normalise.PRODUCT_SUM].clone(), table[normalise.SUM].clone(), gated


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


def _sum(input: Tensor, table: Tensor, bounds: Bounds, **arguments: Any) -> None:
    """Fill in `table`. A planar tensor's target is written in the same pass."""
    from maskconv.kernels.cpu import normalise

    arguments |= _describe(input, table)
    channels, threads = input.shape[1], torch.get_num_threads()
    if _is_planar(input):
        together = max(min(1024 // arguments["pixels"], channels // threads), 1)
        normalise.planar(input.dtype, threads, sums=np.zeros((channels, 2)), together=together, **arguments)
    else:
        shares = 4 * threads
        sums, recent = np.zeros((shares, 2, channels)), input.new_zeros(shares, 2, channels)
        normalise.sum_interleaved(input.dtype, threads, bounds, sums=sums, recent=recent, shares=shares, **arguments)


def _write(input: Tensor, table: Tensor, bounds: Bounds, target: Tensor, **arguments: Any) -> Tensor:
    from maskconv.kernels.cpu import normalise

    if not _is_planar(input):
        threads, arguments = torch.get_num_threads(), _describe(input, table) | arguments
        arguments["streamed"] &= arguments.get("first") is not target  # what was just read is in the cache anyway
        normalise.write_interleaved(input.dtype, threads, bounds, target=target, shares=32 * threads, **arguments)
    return target
