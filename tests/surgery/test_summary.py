import copy

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import maskconv


def test_published_counts_of_resnet50():
    with torch.device("meta"):
        imagenet = maskconv.summary(torchvision.models.resnet50(), torch.empty(1, 3, 224, 224))
        model = torchvision.models.resnet50(num_classes=100)
        model.conv1, model.maxpool = nn.Conv2d(3, 64, 3, padding=1, bias=False), nn.Identity()
        cifar = maskconv.summary(model, torch.empty(1, 3, 32, 32))
    assert (len(imagenet.layers), imagenet.weights, imagenet.macs) == (54, 25_502_912, 4_089_184_256)
    assert (cifar.weights - cifar.layers["fc"].weights, cifar.macs) == (23_447_232, 1_298_014_208)


@given(
    dims=st.integers(1, 3),
    transposed=st.booleans(),
    groups=st.sampled_from([1, 2, 4]),
    stride=st.integers(1, 2),
    dilation=st.integers(1, 2),
    batch=st.sampled_from([(), (1,), (3,)]),
)
def test_macs_agree_with_torchs_counter(dims, transposed, groups, stride, dilation, batch):
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{dims}d")
    layer = kind(4, 8, 2, stride, groups=groups, dilation=dilation)
    example = torch.randn(*batch, 4, *[5] * dims)
    model = nn.Sequential(layer, nn.Linear(layer(example).shape[-1], 3))
    with FlopCounterMode(display=False) as counter:
        model(example)
    assert 2 * maskconv.summary(model, example).macs == counter.get_total_flops()
    halved = maskconv.summary(maskconv.prune(model, 0.5, budget="uniform"), example).layers["0"]
    assert (halved.live_macs, halved.sparsity) == (halved.macs // 2, 0.5)


def test_shared_tied_and_unused_layers():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.twice, self.tied, self.unused = (nn.Conv2d(2, 2, 1) for _ in range(3))
            self.tied.weight = self.twice.weight

        def forward(self, first, second):
            return self.twice(first), self.twice(input=first), self.tied(second)

    first, second = torch.randn(1, 2, 3, 3), torch.randn(1, 2, 1, 1)
    for example in [(first, second), {"first": first, "second": second}]:
        result = maskconv.summary(Net(), example)
        assert [(row.name, row.calls, row.macs) for row in result.layers.values()] == [
            ("twice", 3, 76),
            ("unused", 0, 0),
        ]
        assert result.weights == 8


def test_the_table():
    model = maskconv.prune(nn.Sequential(nn.Conv2d(2, 50, 3), nn.Flatten(), nn.Linear(200, 2)), 0.9)
    example = torch.randn(1, 2, 4, 4)
    lines = [line.split() for line in str(maskconv.summary(model, example)).splitlines()]
    assert lines[2] == [
        "0",
        "50x2x3x3",
        "900",
        "90",
        "90.0%",
        "3,600",
        "360",
        getattr(model[0], "kernel_name", "dense"),
    ]
    assert lines[-2] == ["masked", "layers", "900", "90", "90.0%", "3,600", "360"]
    assert lines[-1] == ["total", "1,300", "490", "62.3%", "4,000", "760"]
    assert maskconv.summary(maskconv.restore(model), example).live_macs == 760


@pytest.mark.parametrize("channels", [3, 5], ids=["runs", "fails"])
def test_the_model_is_left_as_it_was(channels):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(), nn.BatchNorm2d(4).eval())
    model.register_forward_pre_hook(lambda _, args: args[0] + torch.rand(1))
    example = torch.randn(2, channels, 4, 4)
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    if channels == 3:
        maskconv.summary(model, example)
    else:
        with pytest.raises(RuntimeError, match="channels"):
            maskconv.summary(model, example)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert [module.training for module in model.modules()] == [True, True, True, True, False]
    assert not model[0]._forward_hooks


def test_a_shape_is_not_an_example():
    with pytest.raises(TypeError, match=r"torch\.randn"):
        maskconv.summary(nn.Conv2d(3, 4, 1), (1, 3, 8, 8))


def test_a_standardised_weight_counts_as_dense():
    from timm.layers import Conv2dSame, StdConv2d

    model = maskconv.prune(nn.Sequential(StdConv2d(3, 4, 3), Conv2dSame(4, 4, 3, 2)), 0.5, budget="uniform")
    layers = maskconv.summary(model, torch.randn(1, 3, 8, 8)).layers.values()
    assert [(layer.sparsity, layer.live_macs / layer.macs, layer.calls) for layer in layers] == [
        (0, 1, 1),
        (0.5, 0.5, 1),
    ]
