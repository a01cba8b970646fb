"""Keeping exactly the best `count` of some scores, in linear time on a CPU. Among equal scores, the earlier stays."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from maskconv.utils.transfer import read_together

_SAMPLE_SIZE = 2**14
_MARGIN = 256  # four standard deviations of a rank in the sample
_PIECE = 2**17  # scores that are compared at a time, so that they stay in the cache


def keep_best(scores: Tensor, count: int | Tensor) -> Tensor:
    """A bool tensor of the shape of `scores` that is true at the `count` highest. It never waits for a device."""
    if not scores.is_cpu:
        return _keep_best_by_sorting(scores, count)
    count = int(count)
    if count <= 0 or count >= scores.numel():
        return torch.full(scores.shape, count > 0, device=scores.device)
    flat = scores.reshape(-1)
    threshold = _threshold([flat], count)
    keep = flat >= threshold
    if surplus := int(keep.count_nonzero()) - count:
        keep[(flat == threshold).nonzero()[-surplus:, 0]] = False
    return keep.view(scores.shape)


def _keep_best_by_sorting(scores: Tensor, count: int | Tensor) -> Tensor:
    flat = scores.reshape(-1)
    places = torch.arange(len(flat), device=flat.device)
    threshold = flat.sort(descending=True).values.masked_fill_(places >= count, torch.inf).min()
    above, tied = flat > threshold, flat == threshold
    return (above | (tied & (tied.cumsum(0) + above.sum() <= count))).view(scores.shape)


def count_best(layers: Sequence[Tensor], count: int) -> list[int]:
    """How many of the `count` highest scores of all `layers` fall to each, after each has been given its best one."""
    if count == len(layers):
        return [1] * count
    if any(scores.dtype == torch.float64 for scores in layers):
        layers = [scores.double() for scores in layers]
    threshold = _threshold(layers, count)
    above, at_least = _counts(layers, threshold, strictly=True), _counts(layers, threshold, strictly=False)
    # The layers share the places that are left in proportion to their ties.
    spare, all_tied = count - sum(above), sum(at_least) - sum(above)
    for index, limit in enumerate(at_least):
        if tied := limit - above[index]:
            share = (spare * tied + all_tied // 2) // all_tied
            above[index], spare, all_tied = above[index] + share, spare - share, all_tied - tied
    return above


def best_left_out(layers: Sequence[Tensor], count: int) -> float:
    """The highest score that `count_best` leaves out, or 0 if it leaves out none."""
    return _threshold(layers, count + 1) if count < sum(map(torch.numel, layers)) else 0.0


def _counts(layers: Sequence[Tensor], threshold: float, strictly: bool) -> list[int]:
    """How many scores of each layer pass `threshold`, but at least one."""
    if all(scores.is_cpu for scores in layers):
        compare, arrays = np.greater if strictly else np.greater_equal, [scores.numpy().ravel("K") for scores in layers]
        counts = [sum(int(np.count_nonzero(compare(piece, threshold))) for piece in _pieces(each)) for each in arrays]
    else:
        counts = read_together((scores > threshold if strictly else scores >= threshold).sum() for scores in layers)
    return [max(1, count) for count in counts]


def _threshold(layers: Sequence[Tensor], count: int) -> float:
    """The `count`-th highest score, after the best of each layer has been moved to the top."""
    if count == 1:
        return layers[0].max().item()
    if not all(scores.is_cpu for scores in layers):
        return _threshold_by_sorting(layers, count)
    # `kthvalue` and `topk` allocate three times their input. A sample tells which few scores need a closer look.
    arrays = [scores.numpy().ravel("K") for scores in layers]
    if (stride := sum(map(len, arrays)) // _SAMPLE_SIZE | 1) > 8:
        sample = np.sort(np.concatenate([array[stride // 2 :: stride] for array in arrays]))
        sample = np.pad(sample, 1, constant_values=(-np.inf, np.inf))
        middle = len(sample) - count // stride
        low, high = sample.take([middle - _MARGIN, middle + _MARGIN], mode="clip")
        if (found := _threshold_between(arrays, count, low, high)) is not None:
            return found
    found = _threshold_between(arrays, count, -np.inf, np.inf)
    assert found is not None
    return found


def _threshold_by_sorting(layers: Sequence[Tensor], count: int) -> float:
    others = torch.cat([scores.flatten().sort().values[:-1].to(layers[0].device) for scores in layers])
    return (others if len(layers) == 1 else others.sort().values)[len(layers) - count].item()


def _threshold_between(arrays: Sequence[np.ndarray], count: int, low: float, high: float) -> float | None:
    """`_threshold`, if it lies from `low` to `high`."""
    candidates = []
    for array in arrays:
        higher = sum(int(np.count_nonzero(piece > high)) for piece in _pieces(array))
        between = np.concatenate([piece[(piece >= low) & (piece <= high)] for piece in _pieces(array)])
        if not higher and len(between):
            between = np.delete(between, between.argmax())
        count -= max(1, higher)
        candidates.append(between)
    pool = np.concatenate(candidates)
    if not 0 < count <= len(pool):
        return None
    pool.partition(-count)
    return float(pool[-count])


def _pieces(array: np.ndarray) -> list[np.ndarray]:
    return [array[start : start + _PIECE] for start in range(0, len(array), _PIECE)]
