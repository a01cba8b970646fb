import copy
import warnings

import pytest
import torch
import torch_pruning
from torch import nn
from torchvision import models

import maskconv
from maskconv import MaskWarning, get_masks, make_masks
from maskconv.surgery.shrink import shrink

IMAGES = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def with_shifts(model):
    """Fresh norms map zero to zero, which would hide a dead channel that still reaches a reader."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.bias, std=0.5)
            nn.init.normal_(module.running_mean, std=0.5)
    return model.eval()


def shapes(model):
    return {name: module.weight.shape for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}


class Residual(nn.Sequential):
    def forward(self, input):
        return input + super().forward(input)


def resnet(**keywords):
    model = models.ResNet(models.resnet.Bottleneck, [2, 1, 1, 1], num_classes=10, **keywords)
    model.layer3, model.layer4, model.fc = nn.Identity(), nn.Identity(), nn.Linear(512, 10)
    return model


def mobilenet():
    model = models.mobilenet_v3_small()
    return nn.Sequential(model.features[:4], model.avgpool, nn.Flatten(), nn.Linear(24, 10))


def flattening():
    return nn.Sequential(nn.Conv2d(3, 8, 3, 8), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(128, 10))


@pytest.mark.parametrize(
    "build",
    [
        resnet,
        lambda: resnet(groups=4, width_per_group=4),
        lambda: models.DenseNet(4, (2, 2), 8, num_classes=10),
        mobilenet,
        flattening,
    ],
    ids=["resnet", "resnext", "densenet", "mobilenet", "flattening"],
)
def test_half_of_the_channels_can_be_removed_without_changing_the_output(build):
    model = with_shifts(build())
    reference = copy.deepcopy(model)
    classifier = [module for module in reference.modules() if isinstance(module, nn.Linear)]
    importance = torch_pruning.importance.MagnitudeImportance()
    torch_pruning.pruner.BasePruner(reference, IMAGES, importance, pruning_ratio=0.5, ignored_layers=classifier).step()
    with warnings.catch_warnings():
        warnings.simplefilter("error", MaskWarning)
        maskconv.prune(model, 0.5, pattern="channel")
    small = shrink(model, IMAGES)
    assert shapes(small) == shapes(reference)
    assert sum(mask.sum() for mask in get_masks(model).values()) == sum(s.numel() for s in shapes(reference).values())
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(small(images), model(images), rtol=1e-4, atol=1e-4)


def test_the_weakest_channels_go_from_writer_and_reader_and_outputs_stay():
    model = nn.Sequential(nn.Conv1d(2, 8, 3), nn.ReLU(), nn.ConvTranspose1d(8, 4, 3))
    strength = model[0].weight.abs().sum((1, 2)) + model[2].weight.abs().sum((1, 2))
    masks = make_masks(model, 0.25, "magnitude", pattern="channel")
    live = (strength > strength.kthvalue(2).values).view(8, 1, 1)
    assert torch.equal(masks["0"], live.expand(8, 2, 3))
    assert torch.equal(masks["2"], live.expand(8, 4, 3))


@pytest.mark.parametrize(("entry", "value"), [("bias", -50.0), ("weight", 0.0)])
def test_the_default_removes_the_large_filters_that_their_norm_switches_off(entry, value):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)).eval()
    model[0].weight.data[:4] *= 5
    getattr(model[1], entry).data[:4] = value
    default, magnitude = (maskconv.prune(copy.deepcopy(model), 0.5, s, pattern="channel") for s in (None, "magnitude"))
    torch.testing.assert_close(default(IMAGES), model(IMAGES))
    assert model(IMAGES).std(0).mean() > 0.01
    torch.testing.assert_close(magnitude(IMAGES), model[3].bias.view(4, 1, 1).expand(2, 4, 30, 30))


@pytest.mark.filterwarnings("error::maskconv.MaskWarning")
def test_behind_a_zeroed_norm_the_default_follows_magnitude():
    model = resnet(zero_init_residual=True)
    default, magnitude = (make_masks(model, 0.5, score, pattern="channel") for score in (None, "magnitude"))
    assert torch.equal(default["layer1.1.conv2"], magnitude["layer1.1.conv2"])
    assert not torch.equal(default["conv1"], magnitude["conv1"])


class Wrapped(nn.Module):
    """Its norm sees 1x1 maps, and switches the first four channels off."""

    def __init__(self, run):
        super().__init__()
        self.run, self.table = run, nn.Embedding(5, 3)
        self.body = nn.Sequential(nn.Conv2d(3, 8, 4), nn.BatchNorm2d(8), nn.Softplus(), nn.Conv2d(8, 2, 1))
        self.body[0].weight.data[:4] *= 5
        self.body[1].bias.data[:4] = -50

    def forward(self, x, extra=None):
        return self.run(self, x, extra)


ONE, TOKENS = torch.zeros(1, 3, 4, 4), torch.arange(16).view(1, 4, 4) % 5


@pytest.mark.parametrize(
    ("run", "example"),
    [
        (lambda m, x, extra: m.body(x), ONE),
        (lambda m, x, extra: {"out": m.body(x) * extra[:, None, None, None]}, (ONE, torch.tensor([2]))),
        (lambda m, x, extra: (m.body(x + extra), x.argmax(1)), {"x": ONE, "extra": ONE}),
        (lambda m, x, extra: m.body(m.table(x).permute(0, 3, 1, 2)), TOKENS),
        (lambda m, x, extra: m.body(x.view(1, 3, 4, 4)), ONE),
        (lambda m, x, extra: m.body(x * extra), (ONE, torch.ones(3, 1, 1))),
    ],
    ids=["one image", "tuple", "dict", "integers", "fixed batch", "no batch axis"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_default_takes_any_input(run, example, dtype):
    masks = make_masks(Wrapped(run).to(dtype), 0.5, pattern="channel", example_input=example)
    assert masks["body.0"].flatten(1).any(1).tolist() == [False] * 4 + [True] * 4


def test_where_noise_gives_no_finite_gradient_the_default_follows_magnitude():
    model = Wrapped(lambda m, x, extra: (m.body(x) - 1e3).sqrt())
    default, magnitude = (make_masks(model, 0.5, s, pattern="channel", example_input=ONE) for s in (None, "magnitude"))
    torch.testing.assert_close(default, magnitude)


def test_a_masked_linear_reader_loses_each_position_of_a_channel():
    masks = get_masks(maskconv.prune(flattening(), 0.5, pattern="channel", linear=True))
    assert torch.equal(masks["4"], masks["0"][:, 0, 0, 0].repeat_interleave(16).expand(10, -1))


def test_a_group_follows_its_least_sparse_writer():
    model = nn.Sequential(nn.Conv1d(2, 8, 1), Residual(nn.Conv1d(8, 8, 1), nn.Conv1d(8, 8, 1)), nn.Conv1d(8, 2, 1))
    masks = make_masks(model, 0.5, budget={"0": 0.25}, pattern="channel")
    assert {name: int(mask.any(1).sum()) for name, mask in masks.items()} == {"0": 6, "1.0": 4, "1.1": 6, "2": 2}


@pytest.mark.parametrize(
    ("start", "exclude", "reason"),
    [
        (lambda: [nn.Conv2d(8, 8, 1), nn.GroupNorm(1, 8)], [], "mixed with others"),
        (lambda: [nn.Conv2d(8, 8, 1), nn.Softmax(1)], [], "mixed with others"),
        (lambda: [nn.Conv2d(8, 8, 1), nn.LocalResponseNorm(3)], [], "through local_response_norm in '1'"),
        (lambda: [Residual(nn.Conv2d(8, 8, 1))], [], "model's input"),
        (lambda: [nn.Conv2d(8, 8, 1), Residual(nn.Conv2d(8, 8, 1))], ["0"], "'0', which is not masked"),
        (lambda: [nn.Conv2d(8, 8, 1), nn.Conv2d(8, 8, 3, padding=1)], ["1"], "'1', which is not masked"),
        (lambda: [nn.Conv2d(8, 8, 1, groups=8)], [], "model's input"),
    ],
)
def test_groups_that_cannot_be_removed_are_left_whole_and_listed(start, exclude, reason):
    model = nn.Sequential(*start(), nn.Conv2d(8, 6, 1), nn.Conv2d(6, 2, 1))
    with pytest.warns(MaskWarning, match=reason):
        masks = make_masks(model, 0.5, pattern="channel", exclude=exclude)
    assert [int(mask.sum()) for mask in masks.values()] == [24, 6]


@pytest.mark.parametrize("mode", ["reflect", "replicate", "circular"])
def test_an_excluded_reader_that_pads_with_its_input_lets_channels_go(mode):
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.Conv2d(8, 2, 3, padding=1, padding_mode=mode))
    images = torch.randn(2, 3, 5, 5)
    small = maskconv.shrink(maskconv.prune(model, 0.5, pattern="channel", exclude="1"), images)
    assert small[0].out_channels == 4
    torch.testing.assert_close(small(images), model(images))


def test_a_model_without_inner_channels_is_refused():
    with pytest.raises(ValueError, match="inputs or outputs"):
        make_masks(nn.Conv2d(4, 4, 1), 0.5, pattern="channel")


def test_a_model_that_cannot_be_traced_is_refused():
    with pytest.raises(ValueError, match=r"cannot follow.*example_input"):
        make_masks(flattening(), 0.5, pattern="channel", example_input=torch.ones(1, 5, 32, 32))
