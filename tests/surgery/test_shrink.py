import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
import torch_pruning
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune as torch_prune

import maskconv


def trained(model):
    """Batch norms that turn zero into something else, as after training."""
    for module in model.modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm):
            module.bias.detach().uniform_(0.1, 0.5)
            module.running_mean.normal_(0, 0.1)
    return maskconv.convert(model.eval(), linear=True)


def kill(layer, filters=(), inputs=()):
    mask = torch.ones_like(layer.weight, dtype=torch.bool)
    mask[list(filters)] = False
    mask[:, list(inputs)] = False
    layer.set_mask(mask)


def shrunk(model, shape, other_shape=None):
    """Shrinks on zeros, which hide the most, and compares on an input that shrink has not seen."""
    small = maskconv.shrink(model, torch.zeros(shape))
    input = 3 * torch.randn(other_shape or shape)
    expected = model(input)
    torch.testing.assert_close(small(input), expected, rtol=0, atol=1e-5 * expected.abs().max().item())
    assert not maskconv.masked_layers(small)
    return small


def shapes(model):
    return {key: value.shape for key, value in model.state_dict().items()}


def test_half_of_resnet50_has_the_shapes_of_torch_prunings_own():
    model = torchvision.models.resnet50(num_classes=100)
    example = torch.zeros(1, 3, 32, 32)
    reference, full = copy.deepcopy(model), copy.deepcopy(model)
    importance = torch_pruning.importance.MagnitudeImportance()
    torch_pruning.pruner.MetaPruner(
        reference, example, importance, pruning_ratio=0.5, ignored_layers=[reference.fc]
    ).step()
    model = maskconv.restore(trained(model))
    maskconv.prune(model, 0.5, budget="uniform", pattern="channel", example_input=example)
    small = shrunk(model, example.shape, (2, 3, 40, 40))
    assert shapes(small) == shapes(reference)
    assert repr(small) == repr(reference) == repr(maskconv.load_shrunk(full, small.state_dict()))


@given(
    dims=st.integers(1, 3),
    transposed=st.tuples(st.booleans(), st.booleans()),
    groups=st.tuples(st.sampled_from([1, 2]), st.sampled_from([1, 2, 4, 8])),
    padding=st.integers(0, 1),
    bias=st.booleans(),
    activation=st.sampled_from([nn.ReLU, nn.SiLU, nn.PReLU, lambda: nn.PReLU(8), lambda: nn.Softmax(1)]),
    seed=st.integers(0, 1000),
)
def test_random_structured_masks_keep_the_outputs(dims, transposed, groups, padding, bias, activation, seed):
    def build():
        first, second, last = (getattr(nn, f"Conv{'Transpose' * flag}{dims}d") for flag in (*transposed, False))
        return nn.Sequential(
            first(4, 8, 2, groups=groups[0], bias=bias),
            getattr(nn, f"BatchNorm{dims}d")(8),
            activation(),
            second(8, 8, 3, padding=padding, groups=groups[1], bias=bias),
            activation(),
            last(8, 2, 1, bias=bias),
        ).eval()

    torch.manual_seed(seed)
    model = trained(build())
    for layer in maskconv.masked_layers(model).values():
        kill(layer, *((torch.rand(size) < 0.4).nonzero().flatten().tolist() for size in layer.weight.shape[:2]))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", maskconv.NothingToShrink)
        warnings.simplefilter("ignore", maskconv.MaskWarning)
        small = shrunk(model, (1, 4, *[4] * dims), (2, 4, *[5] * dims))
    loaded = maskconv.load_shrunk(build(), small.state_dict())
    input = torch.randn(1, 4, *[4] * dims)
    assert repr(loaded) == repr(small)
    assert torch.equal(loaded(input), small(input))


def chain(*reader):
    return trained(nn.Sequential(nn.Conv2d(3, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU(inplace=True), *reader))


@pytest.mark.parametrize(
    "reader",
    [
        lambda: [nn.Conv2d(6, 4, 1, bias=False)],
        lambda: [nn.Conv2d(6, 4, 3)],
        lambda: [nn.Conv2d(6, 4, 3, padding=1, padding_mode="reflect")],
        lambda: [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 4)],
        lambda: [nn.MaxPool2d(2), nn.Flatten(), nn.Linear(54, 4)],
        lambda: [nn.Conv2d(6, 6, 3, groups=6), nn.SiLU(), nn.Conv2d(6, 4, 1)],
    ],
    ids=["1x1", "unpadded", "reflect", "pooled", "flattened", "depthwise"],
)
def test_a_dead_filters_constant_goes_into_the_readers_bias(reader):
    model = chain(*reader())
    kill(model[0], filters=[1, 4])
    assert shrunk(model, (1, 3, 8, 8))[0].out_channels == 4


@pytest.mark.parametrize("size", [3, 8])
def test_before_zero_padding_only_a_constant_of_zero_can_go(size):
    model = chain(nn.Conv2d(6, 4, 3, padding=1))
    kill(model[0], filters=[1, 4])
    with pytest.warns(maskconv.NothingToShrink, match='pattern="channel"'):
        assert shrunk(model, (1, 3, size, size), (1, 3, 9, 9))[0].out_channels == 6
    model[1].bias.detach()[4] = -5
    with pytest.warns(maskconv.MaskWarning, match="'3' still reads"):
        assert shrunk(model, (1, 3, size, size), (1, 3, 9, 9))[0].out_channels == 5


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pad(x, [0, x.shape[3] // 20, 0, 0]),
        lambda x: F.pad(x, [0, 1, 0, 0]) if x.shape[3] % 2 else x,
        lambda x: F.lp_pool2d(x, 2, x.shape[3] // 4),
        lambda x: F.avg_pool2d(x, x.shape[3] // 4, divisor_override=1),
        lambda x: F.lp_pool2d(x, 2, 3, ceil_mode=True),
        lambda x: x / x.shape[3],
        lambda x: x.unflatten(3, (2, -1)).flatten(3) / x.shape[3],
    ],
    ids=["padding of nothing", "padding if odd", "lp pool", "sum pool", "clipped", "scaled", "scaled and even"],
)
def test_a_constant_that_depends_on_the_size_is_not_folded(function):
    model = chain(Applying(function), nn.Conv2d(6, 4, 1), nn.Conv2d(4, 2, 1))
    kill(model[0], filters=[1, 4])
    kill(model[4], filters=[0])
    with pytest.warns(maskconv.MaskWarning, match="'0': "):
        small = shrunk(model, (1, 3, 8, 8), (1, 3, 21, 24))
    assert (small[0].out_channels, small[4].out_channels) == (6, 3)


def test_a_live_filter_that_is_off_for_the_example_stays():
    model = chain(nn.Conv2d(6, 4, 1))
    kill(model[0], filters=[0])
    model[1].bias.detach()[1] = -50
    small = shrunk(model, (1, 3, 8, 8))
    loud = 1000 * torch.randn(1, 3, 8, 8)
    torch.testing.assert_close(small(loud), model(loud), rtol=1e-4, atol=1e-2)
    assert small[0].out_channels == 5


def test_a_filter_that_only_fed_removed_ones_goes_too():
    model = chain(nn.Conv2d(6, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 2, 3, padding=1))
    mask = torch.ones_like(model[3].weight)
    mask[1:, :2] = 0
    model[3].set_mask(mask)
    kill(model[5], inputs=[0])
    small = shrunk(model, (1, 3, 8, 8))
    assert (small[0].out_channels, small[3].out_channels) == (4, 3)


def test_groups_stay_equal_and_keep_their_own_channels():
    model = chain(nn.Conv2d(6, 4, 3, padding=1, groups=2))
    mask = torch.ones_like(model[3].weight)
    mask[:2, :2] = mask[2:, 2] = 0
    model[3].set_mask(mask)
    assert shrunk(model, (1, 3, 8, 8))[3].weight.shape == (4, 2, 3, 3)


class Branches(nn.Module):
    def __init__(self, join, width):
        super().__init__()
        self.left, self.right, self.join = nn.Conv2d(3, 4, 1), nn.Conv2d(3, 4, 1), join
        self.middle, self.last = nn.Conv2d(width, 5, 3, padding=1), nn.Conv2d(5, 2, 3, padding=1)

    def forward(self, input):
        return self.last(self.middle(self.join(self.left(input), self.right(input))).relu())


@pytest.mark.parametrize(
    ("join", "width", "unread", "left", "right"),
    [
        (torch.add, 4, [1], 3, 3),
        (lambda a, b: torch.cat([a, b], 1), 8, [1, 4, 7], 3, 2),
        (lambda a, b: (a + b).roll(1, 1), 4, [1], 4, 4),
        (lambda a, b: a + b + 1e-6 * b.mean(1, keepdim=True), 4, [1], 4, 4),
        (lambda a, b: (a + b).view(-1, 4, 5, 5), 4, [1], 4, 4),
        (lambda a, b: a.float() + b.float(), 4, [1], 3, 3),
    ],
    ids=["add", "concatenate", "shuffle", "faint mixing", "fixed width", "no float64"],
)
def test_a_group_that_cannot_be_cut_does_not_stop_the_others(join, width, unread, left, right):
    model = trained(Branches(join, width))
    kill(model.middle, inputs=unread)
    kill(model.last, inputs=[0, 2])
    small = shrunk(model, (1, 3, 5, 5))
    assert (small.left.out_channels, small.right.out_channels, small.last.in_channels) == (left, right, 3)


def test_a_model_that_defeats_the_trace_comes_back_whole():
    def refuse_tracing(module, args):
        assert not torch.overrides.has_torch_function(args)

    model = chain(nn.Conv2d(6, 4, 1))
    model[2].register_forward_pre_hook(refuse_tracing)
    kill(model[0], filters=[1])
    with pytest.warns(maskconv.NothingToShrink, match="cannot be followed.*AssertionError"):
        assert shrunk(model, (1, 3, 8, 8))[0].out_channels == 6


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_use_that_the_trace_cannot_see_is_caught_by_the_outputs():
    hidden = torch.jit.trace(lambda x: x.mean(1, keepdim=True), torch.zeros(1, 4, 5, 5))
    model = trained(Branches(lambda a, b: a + b + hidden(b), 4))
    kill(model.left, filters=[1])
    kill(model.middle, inputs=[1])
    kill(model.last, inputs=[0, 2])
    with pytest.warns(maskconv.MaskWarning, match="'left': removing its channels changes the outputs"):
        small = shrunk(model, (1, 3, 5, 5))
    assert (small.left.out_channels, small.last.in_channels) == (4, 3)


def test_dead_filters_that_stay_are_named_with_their_reason():
    model = chain(nn.Conv2d(6, 4, 3, padding=1), nn.Conv2d(4, 2, 1))
    kill(model[0], filters=[1])
    kill(model[3], filters=[1])
    with pytest.warns(maskconv.MaskWarning, match="'0': '3' still reads its channels"):
        assert shrunk(model, (1, 3, 8, 8))[3].out_channels == 3


def test_a_layer_that_is_all_dead_keeps_one_channel():
    model = chain(nn.Conv2d(6, 4, 1))
    kill(model[0], filters=range(6))
    with pytest.warns(maskconv.MaskWarning, match="only one channel"):
        assert shrunk(model, (1, 3, 8, 8))[0].out_channels == 1


@pytest.mark.parametrize("context", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_live_model_is_untouched_and_the_copy_keeps_its_settings(context):
    model = chain(nn.Dropout(), nn.Conv2d(6, 4, 3)).to(torch.float64, memory_format=torch.channels_last)
    model.train().requires_grad_(False)
    kill(model[0], filters=[1, 4])
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    with context():
        small = maskconv.shrink(model, torch.ones(1, 3, 8, 8, dtype=torch.float64))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training for module in [*model.modules(), *small.modules()])
    assert {(parameter.dtype, parameter.requires_grad) for parameter in small.parameters()} == {(torch.float64, False)}
    assert small[4].weight.shape == (4, 4, 3, 3)
    assert small[4].weight.is_contiguous(memory_format=torch.channels_last)


def test_an_example_that_gives_nan_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        maskconv.shrink(chain(), torch.full((1, 3, 4, 4), torch.nan))


def test_another_networks_weights_are_refused_before_any_change():
    model = nn.Sequential(nn.Conv2d(3, 6, 3), nn.Conv2d(6, 2, 3))
    with pytest.raises(ValueError, match=r"1\.weight has shape \(2, 4, 1, 1\)"):
        maskconv.load_shrunk(model, nn.Sequential(nn.Conv2d(3, 4, 3), nn.Conv2d(4, 2, 1)).state_dict())
    assert model[0].weight.shape == (6, 3, 3, 3)


@pytest.mark.cuda
def test_on_cuda():
    model = chain(nn.Conv2d(6, 4, 1, bias=False)).cuda()
    kill(model[0], filters=[1, 4])
    input = torch.randn(2, 3, 8, 8, device="cuda")
    small = maskconv.shrink(model, input)
    assert small[0].out_channels == 4
    torch.testing.assert_close(small(input), model(input), rtol=1e-2, atol=1e-2)


def test_a_model_pruned_by_torch_shrinks_and_keeps_its_hooks():
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 3))
    torch_prune.ln_structured(model[0], "weight", amount=0.5, n=1, dim=0)
    small = shrunk(model, (1, 3, 6, 6))
    assert small[0].out_channels == 4
    assert torch_prune.is_pruned(model)
    assert not torch_prune.is_pruned(small)


def test_a_model_with_the_users_own_convolution_shrinks():
    def my_conv(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
        return torch.conv2d(x, weight if mask is None else weight * mask, bias, stride, padding, dilation, groups)

    model, x = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 4, 1)), torch.randn(2, 3, 6, 6)
    small = maskconv.shrink(maskconv.prune(model, 0.5, pattern="channel", example_input=x, conv=my_conv), x)
    assert small[0].out_channels == 4
    torch.testing.assert_close(small(x), model(x))


@pytest.mark.filterwarnings("ignore::maskconv.NothingToShrink")
def test_a_constant_that_holds_only_from_the_examples_size_up_is_not_folded():
    class PadsSmallMaps(nn.Module):
        def forward(self, x):
            return nn.functional.pad(x, (0, 1)) if x.shape[-1] < 8 else x

    model = nn.Sequential(nn.Conv2d(3, 8, 1), PadsSmallMaps(), nn.Conv2d(8, 4, 1)).requires_grad_(False)
    model[0].weight[:4], model[0].bias[:4] = 0, 1
    images = torch.randn(1, 3, 6, 6)
    torch.testing.assert_close(maskconv.shrink(model, torch.randn(1, 3, 8, 8))(images), model(images))
