import pytest
import torch
import torchvision
from torch import nn

import maskconv
from maskconv.models import build_model, check_model
from maskconv.utils.errors import UserError


def test_the_default_network_has_the_published_counts():
    with torch.device("meta"):
        model = build_model("resnet50", 100)
        assert maskconv.summary(model, torch.empty(1, 3, 32, 32)).macs == 1_298_014_208
    assert sum(layer.weight.numel() for layer in model.modules() if isinstance(layer, nn.Conv2d)) == 23_447_232


def test_the_imagenet_stem_is_the_untouched_network():
    expected = torchvision.models.resnet18(num_classes=7)
    torch.manual_seed(0)
    model = build_model("resnet18", 7, "imagenet")
    assert repr(model) == repr(expected)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(("depth", "millions"), [(20, 0.27), (32, 0.46), (44, 0.66), (56, 0.85)])
def test_cifar_resnets_have_the_sizes_that_he_et_al_give(depth, millions):
    model = build_model(f"resnet{depth}", 10)
    assert sum(parameter.numel() for parameter in model.parameters()) / 1e6 == pytest.approx(millions, abs=0.01)
    assert sum(name.endswith(("conv1", "conv2", "fc")) for name, _ in model.named_modules()) == depth
    assert model(torch.randn(1, 3, 32, 32)).shape == (1, 10)


@pytest.mark.parametrize(
    "name",
    [
        "resnext50_32x4d",
        "shufflenet_v2_x0_5",
        "densenet121",
        "efficientnet_b0",
        "mnasnet0_5",
        "mobilenet_v3_small",
        "vgg11",
    ],
)
def test_the_cifar_stem_keeps_the_resolution(name):
    with torch.device("meta"):
        model, sizes = build_model(name, 7).eval(), []
        second = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)][1]
        second.register_forward_pre_hook(lambda _, args: sizes.append(args[0].shape[-1]))
        assert model(torch.empty(2, 3, 32, 32)).shape == (2, 7)
    assert sizes == [16 if name == "vgg11" else 32]  # VGG's first stage has one layer, and ends in a pool.


@pytest.mark.parametrize(
    ("name", "stem", "message"),
    [
        ("ResNet-50", "cifar", "Did you mean resnet50"),
        ("resnet50", "small", "cifar or imagenet"),
        ("convnext_tiny", "cifar", "no CIFAR stem"),
        ("fcn_resnet50", "imagenet", "no model"),
    ],
)
def test_a_bad_name_is_named(name, stem, message):
    with pytest.raises(UserError, match=message):
        check_model(name, stem)


@pytest.mark.parametrize(("stem", "side"), [("cifar", 32), ("imagenet", 8)])
def test_the_narrow_resnets_take_either_stem(stem, side):
    model, shapes = build_model("resnet20", 10, stem), []
    model.layer1.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    model(torch.randn(2, 3, 32, 32))
    assert shapes == [(2, 16, side, side)]
