"""The counts of scripts/speed/overhead.py. Its timings are no matter for a test."""

import pytest
import torch

import maskconv
from scripts.speed import overhead


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_mask_adds_one_operation_to_each_pass(device):
    def operations(model):
        model = model[:6].append(torch.nn.Flatten()).to(device)
        step = overhead.training_step(model, overhead.sgd(model), torch.randn(2, 2, 4, 4).to(device))
        step()
        return overhead.count_operations(step)

    assert operations(maskconv.prune(overhead.blocks(), 0.5)) - operations(overhead.blocks()) == 2 * 2


@pytest.mark.cuda
def test_a_rigl_update_of_resnet50_waits_three_times():
    assert overhead.count_waits(torch.device("cuda")) == 3


@pytest.mark.cuda
def test_a_gradual_update_waits_no_more_often_for_more_layers():
    def waits(blocks):
        model = maskconv.convert(overhead.blocks()[: 3 * blocks]).cuda()
        schedule = maskconv.make_schedule("gradual", model, overhead.sgd(model), sparsity=0.5, steps=10, every=1)
        schedule.step()
        with overhead.Waits() as waits:
            schedule.step()
        return waits.count

    assert waits(2) == waits(8) > 0
