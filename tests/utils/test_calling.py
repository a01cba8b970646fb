"""Scoring, surgery and the checks take the same models and inputs, and leave the same things alone."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn

import maskconv


class Net(nn.Module):
    """Keeps its activations, as for a feature loss, and draws from every generator."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(4, 5, 3)

    def forward(self, x):
        self.draws = random.random(), np.random.rand(), torch.rand(())
        self.features = self.first(x)
        self.outputs = {"all": [self.second(self.features)]}
        return self.outputs["all"][0].mean((2, 3))


class TwoInputs(Net):
    def forward(self, image, noise):
        return super().forward(image + noise)


class OneDict(Net):
    def forward(self, batch):
        return super().forward(batch["image"] + batch["noise"])


class OnePair(Net):
    def forward(self, pair):
        return super().forward(sum(pair))


USES = {
    "snip": lambda model, batches, path: maskconv.make_masks(model, 0.5, "snip", batches=batches),
    "channel": lambda model, batches, path: maskconv.make_masks(model, 0.5, pattern="channel", batches=batches),
    "summary": lambda model, batches, path: maskconv.summary(model, batches[0][0]),
    "shrink": lambda model, batches, path: maskconv.shrink(model, batches[0][0]),
    "compact": lambda model, batches, path: maskconv.save_compact(model, path / "compact.pt"),
}


def random_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        torch.get_rng_state().tolist(),
    )


@pytest.mark.parametrize("use", USES)
def test_a_model_that_keeps_its_activations_is_taken_and_no_generator_moves(use, tmp_path):
    input = torch.randn(2, 3, 6, 6)
    model = maskconv.prune(Net(), 0.5, pattern="channel")
    model(input)
    with pytest.raises(RuntimeError, match="deepcopy"):
        copy.deepcopy(model)
    before = random_state()
    USES[use](model, [(input, torch.tensor([0, 1]))], tmp_path)
    assert random_state() == before


@pytest.mark.parametrize(("cls", "form"), [(TwoInputs, tuple), (TwoInputs, dict), (OneDict, dict), (OnePair, tuple)])
def test_a_tuple_or_dict_is_spread_unless_the_model_takes_it_whole(cls, form):
    image, noise, target = torch.randn(2, 3, 6, 6), torch.randn(2, 3, 6, 6), torch.tensor([0, 1])
    input = (image, noise) if form is tuple else {"image": image, "noise": noise}
    plain, model, candidate = Net(), cls(), cls()
    for other in (model, candidate):
        other.load_state_dict(plain.state_dict())
    maskconv.prune(candidate, 0.5, "snip", batches=[(input, target)])
    expected = maskconv.make_masks(plain, 0.5, "snip", batches=[(image + noise, target)])
    torch.testing.assert_close(maskconv.get_masks(candidate), expected)
    assert maskconv.summary(model, input).macs == maskconv.summary(plain, image).macs
    assert maskconv.twin(model, candidate, [(input, target)]).ok
