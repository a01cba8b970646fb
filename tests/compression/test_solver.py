"""Patches against torch's own layers, and the solver against least squares and exhaustive search."""

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from maskconv.compression.allocation import Point, allocate
from maskconv.compression.passes import Passes
from maskconv.compression.patches import as_matrix, from_matrix, sample_patches
from maskconv.compression.solver import Problem
from maskconv.masks.ranking import keep_best


@pytest.mark.filterwarnings("ignore:Using padding=.same")
@given(st.data(), st.integers(1, 3), st.booleans(), st.integers(1, 3), st.booleans())
def test_patches_times_filters_are_the_layers_output(data, dims, transposed, groups, batched):
    def sizes(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * dims))

    settings = {"kernel_size": sizes(1, 3), "stride": sizes(1, 2), "padding": sizes(0, 1), "dilation": sizes(1, 2)}
    if transposed:
        settings["output_padding"] = tuple(stride - 1 for stride in settings["stride"])
    else:
        settings["padding_mode"] = data.draw(st.sampled_from(["zeros", "reflect", "circular"]))
        if data.draw(st.booleans()):
            settings |= {"padding": "same", "stride": 1}
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    layer = kind(2 * groups, 3 * groups, groups=groups, bias=False, **settings)
    input = torch.randn(*[2] * batched, 2 * groups, *sizes(5, 6))
    expected = layer(input).movedim(-dims - 1, -1).flatten(0, -2)
    matrix = as_matrix(layer.weight, layer)
    (call,) = Passes(layer, [input]).calls(0, layer.weight)
    found = (sample_patches(call, 10**6, 0) @ matrix.mT).transpose(0, 1).flatten(1)
    torch.testing.assert_close(found, expected)
    assert torch.equal(from_matrix(matrix, layer), layer.weight)


def correlated(count, size):
    return (torch.randn(count, size) @ (torch.eye(size) + 0.4 * torch.randn(size, size)) + 3)[None]


def best(scores, sparsity):
    return keep_best(scores, round(scores.numel() * (1 - sparsity)))


def least_error(patches, target, live):
    """Of one filter with a bias, by torch's least squares."""
    design = torch.cat([patches[:, live], torch.ones(len(patches), 1)], 1).double()
    return float((design @ torch.linalg.lstsq(design, target.double()).solution - target).square().mean())


def error(problem, weight, patches, target):
    return float((patches @ weight.mT + problem.offset(weight) - target).square().mean())


@pytest.mark.parametrize("whole_columns", [True, False])
def test_a_fit_on_disturbed_patches_is_the_least_squares_one(whole_columns):
    weight, dense = torch.randn(1, 4, 12), correlated(4000, 12)
    patches, target = 0.7 * dense + 0.5 * torch.randn_like(dense), dense @ weight.mT
    mask = (torch.rand(1, 1 if whole_columns else 4, 12) < 0.6).expand(1, 4, 12)
    problem = Problem(weight, zip(patches.chunk(3, 1), dense.chunk(3, 1), strict=True), torch.rand(4), centred=True)
    fitted = problem.fit(mask)
    expected = sum(least_error(patches[0], target[0, :, row], mask[0, row]) for row in range(4)) / 4
    assert not fitted[~mask].any()
    assert error(problem, fitted, patches, target) == pytest.approx(expected, rel=0.02)
    torch.testing.assert_close((patches @ problem.recalibrated(fitted).mT).std(1), target.std(1), rtol=1e-3, atol=0)


def test_the_choice_is_near_the_best_of_all_and_far_from_magnitudes():
    found = optimal = by_magnitude = 0
    for _ in range(10):
        weight, patches = torch.randn(1, 1, 8), correlated(500, 8) * torch.logspace(-0.5, 0.5, 8)
        target, problem = patches @ weight.mT, Problem(weight, [(patches, patches)], torch.ones(1), centred=True)
        pruned, mask = problem.prune(best, 0.5)
        assert mask.sum() == pruned.count_nonzero() == 4
        found += error(problem, pruned, patches, target)
        optimal += min(least_error(patches[0], target.flatten(), list(c)) for c in itertools.combinations(range(8), 4))
        by_magnitude += least_error(patches[0], target.flatten(), best(weight.abs(), 0.5).flatten())
    assert found < 1.3 * optimal < by_magnitude / 2


def test_of_two_equal_channels_one_is_nearly_free_and_the_other_is_not():
    patches = torch.randn(1, 2000, 4, 3)
    patches[:, :, 1] = patches[:, :, 0]
    problem = Problem(torch.ones(1, 2, 12), [(patches.flatten(2),) * 2], torch.ones(2), centred=True)
    costs = problem.channel_costs(taps=3)
    assert costs[:2].min() < 0.3
    # A channel's cost is the variance that it gives: 2 filters of 3 taps, with a weight of 1 or of 2.
    assert [float(costs[:2].max()), *costs[2:].tolist()] == pytest.approx([24, 6, 6], rel=0.1)


@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=1, max_size=3), st.floats(0.01, 0.7))
def test_allocation_saves_what_is_asked_and_no_choice_of_levels_does_so_with_less_error(layers, share):
    levels = [0, 0.25, 0.5, 0.75]
    curves = {str(i): [Point(s, size * (1 - s), cost * s * s) for s in levels] for i, (size, cost) in enumerate(layers)}
    saving = share * sum(size for size, _ in layers)
    found = list(allocate(curves, saving, interpolate=True).values())

    def totals(sparsities):
        pairs = list(zip(layers, sparsities, strict=True))
        return sum(size * s for (size, _), s in pairs), sum(cost * s * s for (_, cost), s in pairs)

    assert totals(found)[0] == pytest.approx(saving)
    others = [totals(choice) for choice in itertools.product(levels, repeat=len(layers))]
    assert totals(found)[1] <= min(error for saved, error in others if saved >= saving) + 1e-9
