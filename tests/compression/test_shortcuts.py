"""The last layer of a residual branch makes up for what pruning took from its shortcut."""

import pytest
import torch
from torch import nn

from maskconv.compression.compressor import Compressor
from maskconv.compression.goals import in_proportion


class Sum(nn.Module):
    """Both layers are linear in the input, so the second can give back all that the first loses."""

    def __init__(self, layer, norm, also_returned=False):
        super().__init__()
        self.shortcut, self.branch, self.norm, self.also_returned = layer(), layer(), norm, also_returned
        for tensor in (*norm.parameters(), *norm.buffers()):
            tensor.detach().copy_(1 + 2 * torch.rand(tensor.shape))

    def forward(self, x):
        shortcut, branch = self.shortcut(x), self.norm(self.branch(x))
        return [branch + shortcut, *[branch] * self.also_returned]


@torch.no_grad()
def errors(model, shape):
    """Of each output on fresh inputs, as shares of its variance, if only the shortcut loses 70% of its weights."""
    batches, x = (torch.randn(1024, *shape) + 1).split(256), torch.randn(256, *shape) + 1
    compressor = Compressor(model.eval(), batches, pattern="unstructured", linear=True, progress=False)
    pruned = compressor.compressed(in_proportion("", 0.7, 1, {"shortcut": 1}))
    assert (pruned.shortcut.sparsity, pruned.branch.sparsity) == pytest.approx((0.7, 0), abs=0.01)
    return [float((a - b).square().mean() / b.var(0).mean()) for a, b in zip(pruned(x), model(x), strict=True)]


@pytest.mark.parametrize(
    ("layer", "norm", "shape"),
    [
        (lambda: nn.Conv2d(8, 12, 3, 2, 1, groups=2, bias=False), nn.BatchNorm2d(12), (8, 6, 5)),
        (lambda: nn.ConvTranspose1d(8, 12, 3, 2), nn.Identity(), (8, 7)),
        (lambda: nn.Linear(16, 12), nn.Identity(), (5, 16)),
    ],
)
def test_the_sum_is_restored(layer, norm, shape):
    assert errors(Sum(layer, norm), shape)[0] < 0.003


def test_a_branch_with_another_reader_keeps_its_own_output():
    of_sum, of_branch = errors(Sum(lambda: nn.Conv2d(8, 12, 3), nn.BatchNorm2d(12), also_returned=True), (8, 6, 5))
    assert of_branch < 1e-6
    assert of_sum > 0.05
