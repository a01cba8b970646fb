"""2d batch normalisation in training mode on a CPU, which takes longer than a sparse convolution if left to torch."""

import math

import numpy as np
import torch
from torch import Tensor

from maskconv.kernels.cpu.machine import LANES, STREAMED_BYTES
from maskconv.kernels.geometry import is_channels_last

SMALLEST = 1 << 17  # elements, below which the stock kernel is as fast


def supports(input: Tensor) -> bool:
    return (
        input.is_cpu
        and input.dtype == torch.float32
        and input.numel() >= SMALLEST
        and input.dim() == 4
        and input.numel() > input.shape[1]
        and (input.is_contiguous() or is_channels_last(input))
    )


def forward(
    input: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, and each channel's mean, inverse deviation and biased variance."""
    from maskconv.kernels.cpu import normalise

    table = input.new_zeros(8, input.shape[1])
    guess, mean = table[normalise.FIRST_SHIFT], table[normalise.SHIFT]
    inverse_deviation = table[normalise.INVERSE_DEVIATION]
    # The sample is the central pixel of a few images.
    mean.copy_(input[:: math.ceil(len(input) / 8), :, input.shape[2] // 2, input.shape[3] // 2].mean(0))
    # Sums of squares about a value near the mean lose no digits. If the sample was far off, the result is a better one.
    for _ in range(2):
        guess.copy_(mean)
        output = _run(input, input, table, weight=weight, bias=bias, epsilon=np.array(epsilon, np.float64))
        if not ((mean - guess).abs() * inverse_deviation > 4).any():
            break
    return output, mean, inverse_deviation, table[normalise.PRODUCT_SUM]


def backward(
    grad_output: Tensor, input: Tensor, weight: Tensor | None, mean: Tensor, inverse_deviation: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    from maskconv.kernels.cpu import normalise

    if grad_output.stride() != input.stride():
        grad_output = torch.empty_like(input).copy_(grad_output)
    table = input.new_zeros(8, input.shape[1])
    table[normalise.SHIFT], table[normalise.INVERSE_DEVIATION] = mean, inverse_deviation
    weight = None if weight is None else weight.to(input).contiguous()  # hooks may have changed a saved tensor
    grad_input = _run(grad_output, input, table, weight=weight, backward=True)
    return grad_input, table[normalise.PRODUCT_SUM].clone(), table[normalise.SUM].clone()


def _run(first: Tensor, input: Tensor, table: Tensor, **arguments: Tensor | np.ndarray | int | None) -> Tensor:
    from maskconv.kernels.cpu import normalise

    images, channels, pixels = len(input), input.shape[1], math.prod(input.shape[2:])
    target, threads = torch.empty_like(input), torch.get_num_threads()
    planar = input.is_contiguous() and pixels > 1
    streamed = (pixels if planar else channels) % LANES == 0 and target.nbytes > STREAMED_BYTES
    arguments |= {"first": first, "input": input, "target": target, "streamed": streamed, "table": table}
    arguments |= {"images": images, "channels": channels, "pixels": pixels}
    if planar:
        together = max(min(1024 // pixels, channels // threads), 1)
        normalise.planar(input.dtype, threads, sums=np.zeros((channels, 2)), together=together, **arguments)
    else:
        shares = 4 * threads
        sums, recent = np.zeros((shares, 2, channels)), input.new_zeros(shares, 2, channels)
        normalise.sum_interleaved(input.dtype, threads, sums=sums, recent=recent, shares=shares, **arguments)
        normalise.write_interleaved(input.dtype, threads, shares=8 * shares, **arguments)
    return target
