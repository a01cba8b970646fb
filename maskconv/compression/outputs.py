"""One measure for the error of a model's outputs, in which each counts alike whatever its unit."""

import torch
from torch import Tensor

_OTHER_KIND = 30  # channels whose variances differ by more are outputs of different kinds, such as boxes and scores
_FEWEST_VALUES = 8  # for a channel's variance


class Yardstick:
    """Made from the dense model's tensors for each of a few batches."""

    def __init__(self, outputs: list[list[Tensor]]) -> None:
        self._expected = [_floats(each) for each in outputs]
        flat = [tensor for each in self._expected for tensor in each]
        if not flat:
            raise ValueError(
                "The model must return floating-point tensors, such as logits, or a tuple or dict of them."
            )
        if not all(tensor.isfinite().all() for tensor in flat) or not any(tensor.any() for tensor in flat):
            raise ValueError("The model's output is zero or not finite on these batches. Check them and the weights.")
        self._scales = [_scale(alike) for alike in zip(*self._expected, strict=False)]
        if not all(scale.isfinite().all() for scale in self._scales):
            raise ValueError("The squares of the model's output overflow. Check the batches' scale.")

    def scaled(self, outputs: list[Tensor]) -> list[Tensor]:
        """The floating-point ones of `outputs`, in units in which each has a summed variance of about 1."""
        scaled = []
        for output, scale in zip(_floats(outputs), self._scales, strict=False):
            fits = scale.dim() <= output.dim() and (not scale.dim() or output.shape[-scale.dim()] == len(scale))
            scaled.append(output * (scale if fits else scale.min()) / max(output.numel(), 1) ** 0.5)
        return scaled

    def error(self, outputs: list[list[Tensor]]) -> float:
        """The squared error on the same batches, as a share of the variance."""
        errors = [
            float((found - expected).square().sum()) if found.shape == expected.shape else 1.0  # other detections
            for pair in zip(outputs, self._expected, strict=True)
            for found, expected in zip(*map(self.scaled, pair), strict=False)
        ]
        return sum(errors) / max(len(errors), 1)


def _floats(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor.float() for tensor in tensors if tensor.is_floating_point()]


def _scale(alike: tuple[Tensor, ...]) -> Tensor:
    """One over an output's deviation. That is by channel, if some axis but the batch's has channels of other kinds."""
    variance, widest = _variance(torch.cat([x.reshape(-1, 1) for x in alike]))[0], float(_OTHER_KIND)
    for axis in range(1 - min(x.dim() for x in alike), 0):
        size = alike[0].shape[axis]
        if any(x.shape[axis] != size for x in alike) or not 0 < size * _FEWEST_VALUES <= sum(map(Tensor.numel, alike)):
            continue
        variances = _variance(torch.cat([x.movedim(axis, -1).reshape(-1, size) for x in alike]))
        # A channel that hardly varies, such as a rare class, must not outweigh all the others.
        variances += 0.01 * variances.clamp(max=1).mean()
        if (spread := float(variances.max() / variances.min())) > widest:
            variance, widest = variances.view(size, *[1] * (-1 - axis)), spread
    return torch.where(variance == 0, 0, variance.rsqrt())


def _variance(columns: Tensor) -> Tensor:
    """Of each column. That of a constant is above its rounding errors."""
    count = max(len(columns), 1)
    mean = columns.sum(0) / count
    return (columns - mean).square().sum(0) / count + 1e-6 * mean.square()
