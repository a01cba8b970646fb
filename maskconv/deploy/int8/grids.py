"""The 256 values that an int8 activation can take."""

from dataclasses import dataclass

import torch
from torch import Tensor

_BINS = 4096
_SHARES = 0.99999 * 2 ** -(torch.arange(33) / 8)  # of an extreme; runtimes drop a clip only if the grid is inside it


@dataclass(frozen=True)
class Grid:
    """`scale * (level - zero)`, for levels from 0 to 255."""

    scale: float
    zero: int

    def snap(self, values: Tensor) -> Tensor:
        return (values / self.scale).round_().clamp_(-self.zero, 255 - self.zero).mul_(self.scale)


def choose_grid(batches: list[Tensor], symmetric: bool) -> Grid:
    """The grid with the least squared error: a narrower one clips the rare large values, and is finer for the rest."""
    extremes = torch.tensor([[0.0, 0.0], *(batch.aminmax() for batch in batches if batch.numel())])
    if not extremes.isfinite().all():
        raise ValueError("The model computes NaN or infinite values on these batches. Check their scale.")
    low, high = float(extremes.min()), float(extremes.max())
    if high - low < 1e-20:
        return Grid(1e-3, 128 if symmetric else 0)
    counts = torch.stack([batch.histc(_BINS, low, high) for batch in batches]).sum(0)
    centres = low + (torch.arange(_BINS) + 0.5) * (high - low) / _BINS
    centres[min(int(-low / (high - low) * _BINS), _BINS - 1)] = 0  # behind a ReLU, most of that bin is exactly zero
    if symmetric:
        scales = _SHARES * max(-low, high) / 127
        zeros = torch.full_like(scales, 128)
    else:
        lows, highs = torch.cartesian_prod((low * _SHARES).unique(), (high * _SHARES).unique()).T
        scales = (highs - lows) / 255
        zeros = (-lows / scales).round()
    steps = (centres / scales[:, None]).round().clamp(-zeros[:, None], 255 - zeros[:, None])
    best = ((steps * scales[:, None] - centres).div(high - low).square() @ counts).argmin()
    return Grid(float(scales[best]), int(zeros[best]))
