import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import maskconv
from maskconv.training.experiment import train_arms
from maskconv.training.muon import Muon, orthogonalise
from maskconv.utils.errors import UserError


def by_svd(matrix):
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values = values / values.norm(4)
    for _ in range(3):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return left * values @ right


def network():
    layers = nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Conv2d(4, 8, 2), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers).double().to(memory_format=torch.channels_last)


def step(model, optimizer, seed=0):
    optimizer.zero_grad()
    images = torch.randn(6, 3, 4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    nn.functional.cross_entropy(model(images), torch.arange(6) % 3).backward()
    optimizer.step()


@given(st.integers(1, 20), st.integers(1, 20), st.integers(-12, 6))
def test_orthogonalising_maps_each_singular_value_at_any_scale(rows, columns, power):
    matrix = torch.randn(rows, columns, dtype=torch.float64)
    assert_close(orthogonalise((matrix * 10.0**power).float()).double(), by_svd(matrix), rtol=0, atol=1e-3)


def test_a_wide_random_matrix_comes_out_nearly_orthogonal_and_zeros_stay_zeros():
    values = torch.linalg.svdvals(orthogonalise(torch.randn(64, 576)))
    assert 0.6 < values.min() < values.max() < 1.25
    assert_close(orthogonalise(torch.zeros(3, 5)), torch.zeros(3, 5))


def test_steps_are_torchs_nesterov_orthogonalised_and_torchs_adamw():
    model = network()
    ours = Muon(model.parameters(), lr=0.02, momentum=0.9, weight_decay=0.1, max_rank=4)
    first, *others = copies = [nn.Parameter(parameter.detach().clone()) for parameter in model.parameters()]
    groups = [{"params": [p], "lr": 0.002 if p.dim() > 1 else 0.02} for p in others]  # the second has rank 8
    adamw, direction = torch.optim.AdamW(groups, weight_decay=0.1), nn.Parameter(torch.zeros_like(first))
    nesterov = torch.optim.SGD([direction], lr=1, momentum=0.9, nesterov=True)
    for seed in range(3):
        step(model, ours, seed)
        for theirs, parameter in zip(copies, model.parameters(), strict=True):
            theirs.grad = parameter.grad.clone()
        direction.grad, direction.data = first.grad, torch.zeros_like(first)
        adamw.step()
        nesterov.step()
        update = by_svd(direction.detach().flatten(1)).view(first.shape)
        first.data = (1 - 0.02 * 0.1) * first.data + 0.02 * 0.2 * 27**0.5 * update
        assert_close(list(model.parameters()), copies, check_stride=False)


def test_a_pruned_weight_only_decays():
    model = maskconv.prune(network(), 0.5, budget="uniform")
    weight, mask = dict(model.named_parameters())["0.weight"], model[0].mask
    before = weight.detach().clone()
    step(model, Muon(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.5))
    assert torch.equal(torch.isclose(weight, 0.95 * before), ~mask)


def test_it_goes_on_from_its_state_dict_bit_for_bit():
    model = network()
    optimizer = Muon(model.parameters(), lr=0.02, momentum=0.9)
    step(model, optimizer)
    second = copy.deepcopy(model)
    resumed = Muon(second.parameters(), lr=0.02, momentum=0.9)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(model, optimizer, 1)
    step(second, resumed, 1)
    assert_close(second.state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("mask", ["mask=channel_50", "mask=rigl_90 mask.sparsity=0.5 mask.every=5"])
def test_a_masked_run_learns_with_it(configure, mask):
    keys = (
        "optimizer=muon optimizer.schedule=linear data.train_limit=320 data.test_limit=100 baseline=false kernel=auto"
    )
    (result,) = train_arms(configure(*keys.split(), *mask.split()))
    assert result.top1 > 25


def test_a_bad_rank_is_refused_before_training(configure):
    with pytest.raises(UserError, match="max_rank must be"):
        train_arms(configure("optimizer=muon", "+optimizer.arguments.max_rank=wide"))
