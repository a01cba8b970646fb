"""One layer's least-squares problem: which weights to keep, and their values, so that its output stays the same.

Choice and values alternate by ADMM while the sparsity rises (Boža 2024, "Fast and Effective Weight Update for Pruned
Large Language Models"). Matrices are (group, filter, entry of a patch).
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor

Select = Callable[[Tensor, float], Tensor]
"""From scores and a sparsity to a mask."""
Pair = tuple[Tensor, ...]
"""Patches, the dense model's from the same places, and optionally what the output should gain there."""

_BAND = 384  # rows of a covariance that are summed at once
_PENALTY = 0.7  # ADMM's rho, beside a diagonal of ones
_RELAXATION = 1.5  # each round overshoots by this factor, which saves a third of them
_ROUNDS = 16


class Problem:
    """Find `w` with `w @ patch` near `weight @ dense_patch`, from `pairs` of (patches, dense patches).

    Args:
        importance: What a squared error in each filter's output costs.
        centred: The layer has a bias, or a batch norm after it, that can take up the mean error.
        unseen: Pairs from other samples, for `unseen_error`. They are read after `pairs`.
        changed: False promises that the patches are the dense ones, which saves time.
    """

    def __init__(
        self,
        weight: Tensor,
        pairs: Iterable[Pair],
        importance: Tensor,
        centred: bool,
        unseen: Iterable[Pair] = (),
        changed: bool = True,
    ) -> None:
        self.weight = weight
        gram, cross, dense_variance, count = self._gather(pairs, centred, changed)
        self._unseen = [(patches, sum((x.mT for x in gain), weight @ dense.mT)) for patches, dense, *gain in unseen]
        # In these units every entry has a variance near 1 and every filter counts alike, so magnitudes can be compared.
        self._rows = _floored_root(importance).view(*weight.shape[:2], 1)
        columns = _floored_root((gram.diagonal(dim1=1, dim2=2)[:, None] + dense_variance) / 2)
        self._units = self._rows * columns
        self._start = weight * self._units
        # Damping holds the weights near the trained ones, the more so the fewer patches there are for each.
        self._damping = 0.02 + 0.3 * weight.shape[2] / count
        self._hessian = gram.div_(columns).div_(columns.mT)
        self._hessian.diagonal(dim1=1, dim2=2).add_(self._damping)
        self._pull = cross * self._rows / columns + self._damping * self._start
        if not self._pull.isfinite().all():
            raise ValueError("A layer's inputs or gradients overflow. Check the batches' scale, and avoid float16.")

    def _gather(self, pairs: Iterable[Pair], centred: bool, changed: bool) -> tuple[Tensor, Tensor, Tensor, int]:
        """The patches' covariance with themselves and with the dense output, and the dense patches' variance."""
        groups, _, size = self.weight.shape
        gram, cross = self.weight.new_zeros(groups, size, size), torch.zeros_like(self.weight)
        origins, sums = self.weight.new_zeros(2, 2, groups, 1, size)
        squares, output_squares, count = torch.zeros_like(sums[0]), torch.zeros_like(self.weight[..., :1]), 0
        gains = torch.zeros_like(output_squares)
        for pair in pairs:
            if centred and not count:  # squares about a point near the mean lose no digits
                origins = torch.stack([each.mean(1, keepdim=True) for each in pair[:2]])
            patches, dense = both = torch.stack(pair[:2]).sub_(origins)
            for start in range(0, size, _BAND):  # the upper triangle is enough
                band = patches[..., start : start + _BAND]
                gram[:, start : start + _BAND, start:].baddbmm_(band.mT, patches[..., start:])
            if changed:
                output = self.weight @ dense.mT
                output_squares += output.square().sum(2, keepdim=True)
                for gain in pair[2:]:
                    output += gain.mT
                    gains += centred * gain.mT.sum(2, keepdim=True)
                cross.baddbmm_(output, patches)
            sums += centred * both.sum(2, keepdim=True)
            squares += dense.square().sum(1, keepdim=True)
            count += patches.shape[1]
        count = max(count, 1)  # a pruned model may no longer take the branch, and damping then keeps the weights
        gram.triu_().add_(gram.triu(1).mT)
        if not changed:
            cross = self.weight @ gram
            output_squares = (cross * self.weight).sum(2, keepdim=True)
        mean, dense_mean = sums / count
        output_mean = self.weight @ dense_mean.mT
        self._means, self._output_variance = origins + sums / count, output_squares / count - output_mean.square()
        gram.div_(count).baddbmm_(mean.mT, mean, alpha=-1)
        self._mean_gain = gains / count
        cross.div_(count).baddbmm_(output_mean + self._mean_gain, mean, alpha=-1)
        return gram, cross, squares / count - dense_mean.square(), count

    def path(
        self, select: Select, sparsities: Iterable[float], relaxation: float = _RELAXATION
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The weights and their mask after one round at each of `sparsities`."""
        identity = torch.eye(self._hessian.shape[1], device=self._hessian.device)
        factor = torch.linalg.cholesky(identity.mul_(_PENALTY) + self._hessian)
        sparse, debt = self._start, torch.zeros_like(self._start)
        for sparsity in sparsities:
            best = _solve(torch.add(self._pull, sparse - debt, alpha=_PENALTY), factor)
            wish = sparse.lerp(best, relaxation).add_(debt)
            mask = select(wish.square(), sparsity)
            sparse = wish * mask
            debt = wish.sub_(sparse)
            yield sparse / self._units, mask

    def prune(self, select: Select, sparsity: float) -> tuple[Tensor, Tensor]:
        ramp = [sparsity * (1 - (1 - step / _ROUNDS) ** 3) for step in range(1, _ROUNDS + 1)]
        weight, mask = deque(self.path(select, ramp), maxlen=1).pop()
        return self._refine(weight, mask, 3), mask

    def fit(self, mask: Tensor) -> Tensor:
        """The best weights under `mask`, exactly so if it removes whole filters and whole entries of the patch."""
        used = mask.any(1, keepdim=True)
        hessian = self._hessian * used * used.mT
        hessian.diagonal(dim1=1, dim2=2).add_(~used[:, 0])
        weight = _solve(self._pull * used, torch.linalg.cholesky(hessian)) / self._units * mask
        return weight if torch.equal(mask, used & mask.any(2, keepdim=True)) else self._refine(weight, mask, 40)

    def _refine(self, weight: Tensor, mask: Tensor, rounds: int) -> Tensor:
        """Conjugate gradients, for each filter on its live weights."""
        scaled = weight * self._units
        direction = residual = (self._pull - scaled @ self._hessian) * mask
        norm = residual.square().sum(2, keepdim=True)
        for _ in range(rounds):
            if norm.sum() < 1e-8 * self._pull.square().sum():
                break
            curved = direction @ self._hessian * mask
            step = (norm / (direction * curved).sum(2, keepdim=True)).nan_to_num(0, 0, 0)
            scaled, residual = scaled + step * direction, residual - step * curved
            norm, previous = residual.square().sum(2, keepdim=True), norm
            direction = residual + (norm / previous).nan_to_num(0, 0, 0) * direction
        return scaled / self._units

    def recalibrated(self, weight: Tensor) -> Tensor:
        """`weight` with each filter's output as widely spread as the dense one's, by a factor of at most 2.

        Least squares narrow it, and behind each ReLU a narrower signal is also a lower one.
        """
        scaled = weight * self._units
        variance = ((scaled @ self._hessian - self._damping * scaled) * scaled).sum(2, keepdim=True) / self._rows**2
        return weight * (self._output_variance / variance).nan_to_num(1, 1, 1).clamp(1, 4).sqrt()

    def error(self, weight: Tensor, step: int = 1) -> float:
        """The weighted squared error of every `step`th filter at one position, if the patches are the dense ones."""
        change = (weight * self._units - self._start)[:, ::step]
        return float((change @ self._hessian * change).sum())

    def unseen_error(self, weight: Tensor, offset: Tensor) -> float:
        """The weighted squared error of `weight`, with `offset` added, on the samples that no fit has seen."""
        offset = offset.view_as(self._rows)
        misses = (torch.baddbmm(offset - output, weight, patches.mT) for patches, output in self._unseen)
        return sum(float((miss * self._rows).square().sum()) for miss in misses)

    def curvature(self) -> Tensor:
        """`C`, as (group, entry, entry): a change `d` of a filter costs in proportion to `d @ C @ d`."""
        columns = self._units[:, :1] / self._rows[:, :1]
        return self._hessian * columns * columns.mT

    def offset(self, weight: Tensor) -> Tensor:
        """What each filter's output lacks on average with `weight`."""
        return (self.weight @ self._means[1].mT - weight @ self._means[0].mT + self._mean_gain).flatten()

    def channel_costs(self, taps: int) -> Tensor:
        """What removing each input channel adds to the error, when the cheapest go first and the rest make up for them.

        This is the optimal brain surgeon (Hassibi and Stork 1993) for all of a channel's weights at once.
        """
        costs = []
        for weight, hessian in zip(self._start, self._hessian, strict=True):
            inverse = _solve(torch.eye(len(hessian), device=weight.device), torch.linalg.cholesky(hessian))
            left = torch.arange(len(hessian) // taps, device=weight.device)
            cost, at_once = weight.new_zeros(len(left)), max(1, len(left) // 24)
            while len(left):
                blocks = inverse.view(len(left), taps, len(left), taps).diagonal(dim1=0, dim2=2).movedim(-1, 0)
                by_channel = weight.T.reshape(len(left), taps, -1)
                cost[left] = (torch.linalg.solve(blocks, by_channel) * by_channel).sum((1, 2))
                stays = torch.ones_like(left, dtype=torch.bool).index_fill_(0, cost[left].argsort()[:at_once], False)
                kept, left = stays.repeat_interleave(taps), left[stays]
                coupling = inverse[~kept]
                correction = torch.linalg.solve(coupling[:, ~kept], coupling[:, kept])
                weight = weight[:, kept] - weight[:, ~kept] @ correction
                inverse = inverse[kept][:, kept].addmm_(coupling[:, kept].T, correction, alpha=-1)
            costs.append(cost)
        return torch.cat(costs)


def _solve(rows: Tensor, factor: Tensor) -> Tensor:
    """`rows` times the inverse of the matrix with this Cholesky factor. MPS has no `cholesky_solve` in torch 2.9."""
    half = torch.linalg.solve_triangular(factor, rows.mT, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).mT


def _floored_root(squares: Tensor) -> Tensor:
    """Dead channels must not divide by zero."""
    squares = squares.clamp(min=0)
    return (squares + 1e-4 * squares.mean() + 1e-16).sqrt()
