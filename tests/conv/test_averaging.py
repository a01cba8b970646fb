import copy
import pickle

import pytest
import torch
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close

import maskconv


class ParametersOnly(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.module = copy.deepcopy(model)

    def update(self, model):
        for average, value in zip(self.parameters(), model.parameters(), strict=True):
            average.detach().lerp_(value.detach(), 0.1)


AVERAGES = {
    "equal": lambda model: AveragedModel(model, use_buffers=True),
    "exponential": lambda model: AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.9), use_buffers=True),
    "timm 2": ModelEmaV2,
    "timm 3": ModelEmaV3,
    "own": ParametersOnly,
}


def build():
    model = maskconv.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Conv2d(8, 4, 1)))
    return model, torch.optim.SGD(model.parameters(), 0.1)


def train(schedule, after_step):
    for _ in range(schedule.steps):
        schedule.model(torch.randn(4, 3, 5, 5)).square().mean().backward()
        schedule.optimizers[0].step()
        schedule.step()
        after_step()


@pytest.mark.parametrize("name", ["gradual", "rigl", "st3"])
@pytest.mark.parametrize("kind", AVERAGES)
def test_any_average_has_the_masks_after_every_step(kind, name):
    model, optimizer = build()
    average = maskconv.follow_masks(AVERAGES[kind](model), model)
    keywords = {"every": 2} if name == "rigl" else {}
    schedule = maskconv.make_schedule(name, model, optimizer, sparsity=0.75, steps=6, **keywords)

    def update():
        (average.update_parameters if isinstance(average, AveragedModel) else average.update)(model)
        assert_close(maskconv.get_masks(average.module), maskconv.get_masks(model))

    train(schedule, update)
    assert average.module[0].sparsity > 0.5
    assert not torch.equal(average.module[0].weight, model[0].weight)


def test_any_other_copy_is_a_snapshot():
    model, optimizer = build()
    schedule = maskconv.make_schedule("gradual", model, optimizer, sparsity=0.75, steps=8, every=1)
    average = maskconv.follow_masks(ModelEmaV2(model), model)
    snapshots = copy.deepcopy(model), copy.deepcopy(average).module, pickle.loads(pickle.dumps(model))
    train(schedule, lambda: average.update(model))
    assert [snapshot[0].sparsity for snapshot in snapshots] == [0, 0, 0]


def test_a_copy_from_before_the_conversion_is_refused():
    model = nn.Conv2d(3, 3, 1)
    average = AveragedModel(model)
    with pytest.raises(ValueError, match="Convert the model first"):
        maskconv.follow_masks(average, maskconv.convert(model))
