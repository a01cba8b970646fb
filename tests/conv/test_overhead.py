"""The counts of scripts/benchmark_overhead.py. Its timings are no matter for a test."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import maskconv


@pytest.fixture(scope="module")
def script():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "benchmark_overhead.py")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_mask_adds_one_operation_to_each_pass(script, device):
    def operations(model):
        model = model[:6].append(torch.nn.Flatten()).to(device)
        step = script.training_step(model, script.sgd(model), torch.randn(2, 2, 4, 4).to(device))
        step()
        return script.count_operations(step)

    assert operations(maskconv.prune(script.blocks(), 0.5)) - operations(script.blocks()) == 2 * 2


@pytest.mark.cuda
def test_a_rigl_update_of_resnet50_waits_three_times(script):
    assert script.count_waits(torch.device("cuda")) == 3


@pytest.mark.cuda
def test_a_gradual_update_waits_no_more_often_for_more_layers(script):
    def waits(blocks):
        model = maskconv.convert(script.blocks()[: 3 * blocks]).cuda()
        schedule = maskconv.make_schedule("gradual", model, script.sgd(model), sparsity=0.5, steps=10, every=1)
        schedule.step()
        with script.Waits() as waits:
            schedule.step()
        return waits.count

    assert waits(2) == waits(8) > 0
