"""`convert(model, conv=...)`, against stock layers whose pruned weights are zero."""

import copy
import functools
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import nn
from torch.nn.utils import prune

import maskconv

CALLS = []


def product(input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1, mask=None):
    CALLS.append(weight.shape)
    assert not isinstance(padding, str)
    return F.conv2d(input, weight if mask is None else weight * mask, bias, stride, padding, dilation, groups)


def bare(x, w, *, stride, dilation, groups):
    return product(x, w, None, stride, 0, dilation, groups)


class Handwritten(torch.autograd.Function):
    @staticmethod
    def forward(ctx, input, weight, mask, bias, stride, padding, dilation, groups):
        ctx.save_for_backward(input, weight, mask)
        ctx.geometry = stride, padding, dilation, groups
        return product(input, weight, bias, *ctx.geometry, mask)

    @staticmethod
    def backward(ctx, gradient):
        input, weight, mask = ctx.saved_tensors
        grad_input = nn.grad.conv2d_input(input.shape, weight * mask, gradient, *ctx.geometry)
        grad_weight = nn.grad.conv2d_weight(input, weight.shape, gradient, *ctx.geometry) * mask
        grad_bias = gradient.sum((0, 2, 3)) if ctx.needs_input_grad[3] else None
        return grad_input, grad_weight, None, grad_bias, None, None, None, None


class Unmasked(nn.Conv2d):
    def forward(self, input):
        CALLS.append(self.weight.shape)
        return super().forward(input)


class WithBuffer(nn.Conv2d):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.register_buffer("mask", torch.ones_like(self.weight))

    def forward(self, input):
        return product(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups, self.mask)


class BuiltWithMask(Unmasked):
    def __init__(self, *args, mask, **kwargs):
        super().__init__(*args, **kwargs)
        prune.custom_from_mask(self, "weight", mask)


class Wrapper(nn.Module):
    def __init__(self, *args, **kwargs):
        super().__init__()
        self.inner = WithBuffer(*args, **kwargs)

    def set_mask(self, mask):
        self.inner.mask = mask
        self.inner.weight.data.mul_(mask)

    def forward(self, input):
        return self.inner(input)


class Renamed(nn.Conv2d):
    pass


FORMS = [product, bare, Handwritten, Handwritten.apply, functools.partial(product)]
FORMS += [Unmasked, WithBuffer, BuiltWithMask, Wrapper]


def network():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2, padding=1, bias=False),
        nn.Tanh(),
        Renamed(4, 4, (3, 1), padding=2, dilation=2, groups=2, padding_mode="reflect"),
        nn.Conv2d(4, 5, 3, padding="same"),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(-3),
    )


def assert_follows_the_rule(model, x):
    stock = network().to(x.dtype)
    stock.load_state_dict(model.state_dict(), strict=False)
    for name, mask in maskconv.get_masks(model).items():
        prune.custom_from_mask(stock.get_submodule(name), "weight", mask)
    CALLS.clear()
    results = []
    for each in (model, stock):
        output = each(x.requires_grad_())
        parameters = sorted(each.named_parameters())
        results.append((output, torch.autograd.grad(output.square().sum(), [x, *(p for _, p in parameters)])))
    assert len(CALLS) == 3
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("conv", FORMS)
def test_every_form_runs_every_convolution_under_its_mask(conv):
    stock, x = network(), torch.randn(2, 3, 9, 9)
    model = copy.deepcopy(stock)
    parameters, random_state = list(model.parameters()), torch.get_rng_state()
    maskconv.convert(model, conv=conv)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_follows_the_rule(model, x)
    maskconv.prune(model, 0.5, budget="uniform")
    model.load_state_dict(stock.state_dict())
    added = {key.partition("=")[0] for key in model.state_dict().keys() - stock.state_dict().keys()}
    assert added == {f"{index}.{name}" for index in "023" for name in ("mask", "needs conv")}
    model[0].weight.data.copy_(stock[0].weight)  # what is stored in a pruned position does not matter
    with torch.inference_mode():
        model(x)
    assert_follows_the_rule(model, x[0].detach())
    assert torch.equal(model[0].weight, stock[0].weight)
    assert_follows_the_rule(pickle.loads(pickle.dumps(copy.deepcopy(model))).double(), x.detach().double())

    expected = model(x)
    model[0].own_conv = None
    CALLS.clear()
    torch.testing.assert_close(model(x), expected)
    assert len(CALLS) == 2
    maskconv.restore(model)
    assert [(type(layer), set(vars(layer))) for layer in model] == [(type(layer), set(vars(layer))) for layer in stock]
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize("conv", [Handwritten, WithBuffer, BuiltWithMask])
def test_it_follows_a_schedule_and_passes_the_twin(conv):
    stock, x, target = network(), torch.randn(4, 3, 9, 9), torch.arange(4)
    model = maskconv.convert(copy.deepcopy(stock), conv=conv)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    schedule = maskconv.make_schedule("gradual", model, optimizer, sparsity=0.6, steps=4, every=1)
    for _ in range(4):
        F.cross_entropy(model(x), target).backward()
        optimizer.step()
        schedule.step()
    assert schedule.sparsity == pytest.approx(0.6, abs=0.01)
    assert_follows_the_rule(model, x.clone())
    stock.load_state_dict(model.state_dict(), strict=False)
    assert (report := maskconv.twin(stock, model, [(x, target)])), str(report)


@pytest.mark.parametrize("conv", [Handwritten, bare, WithBuffer])
def test_rigl_regrows_what_it_does_in_the_ordinary_layer(conv):
    def masks(conv):
        torch.manual_seed(0)
        model = maskconv.convert(network(), conv=conv)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        schedule = maskconv.make_schedule("rigl", model, optimizer, sparsity=0.7, steps=8, every=1)
        first = maskconv.get_masks(model)
        model(torch.randn(2, 3, 9, 9)).square().sum().backward()
        optimizer.step()
        schedule.step()
        assert not torch.equal(model[3].mask, first["3"])
        return maskconv.get_masks(model)

    torch.testing.assert_close(masks(conv), masks(None))


def test_the_twin_sees_a_fault_of_the_users_function():
    def leaks(input, weight, bias, stride, padding, dilation, groups, mask):
        return F.conv2d(input, weight - (weight * ~mask).detach(), bias, stride, padding, dilation, groups)

    stock = network()
    model = maskconv.prune(copy.deepcopy(stock), 0.5, budget="uniform", conv=leaks)
    assert "weight gradient is not masked" in str(
        maskconv.twin(stock, model, [(torch.randn(4, 3, 9, 9), torch.arange(4))])
    )


def doubled(input, weight, bias, stride, padding, dilation, groups):
    return 2 * F.conv2d(input, weight, bias, stride, padding, dilation, groups)


def test_restore_refuses_to_drop_a_convolution_that_computes_otherwise():
    model, x = maskconv.prune(network(), 0.5, conv=doubled), torch.randn(2, 3, 9, 9)
    expected = model(x)
    with pytest.raises(ValueError, match="doubled gives other outputs"):
        maskconv.restore(model)
    assert torch.equal(model(x), expected)


@pytest.mark.parametrize(
    "options",
    [{"conv": doubled}, {"weight_transform": maskconv.BinaryConnect()}, {"weight_transform": maskconv.Quantize(3)}],
)
def test_a_state_loads_only_where_it_gives_the_same_outputs(options):
    model, x = maskconv.convert(network(), **options), torch.randn(2, 3, 9, 9)
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    for other in (
        network(),
        maskconv.convert(network()),
        maskconv.convert(network(), weight_transform=maskconv.Quantize(4)),
    ):
        with pytest.raises(RuntimeError, match=f"0.needs {next(iter(options))}="):
            other.load_state_dict(state)
    same = maskconv.convert(network(), **options).eval()
    same.load_state_dict(network().state_dict(), assign=True)  # training may start from stock weights
    same.load_state_dict(state)
    assert torch.equal(same(x), model.eval()(x))


def test_a_hand_written_backward_works_under_autocast_and_with_a_transform():
    ours = maskconv.prune(network(), 0.5, weight_transform=maskconv.BinaryConnect(scaled=True), kernel="dense")
    theirs, x = maskconv.convert(copy.deepcopy(ours), conv=Handwritten), torch.randn(2, 3, 9, 9)
    for model in (ours, theirs):
        with torch.autocast("cpu"):
            output = model(x)
        output.float().sum().backward()
    torch.testing.assert_close(theirs[0].weight.grad, ours[0].weight.grad, rtol=0.02, atol=1e-3)


def test_a_layers_further_tensors_train_and_are_saved():
    class Scaled(nn.Conv2d):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.scale = nn.Parameter(torch.ones(()))
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, input):
            self.calls = self.calls + self.training
            return super().forward(input) * self.scale

    model, fresh = (maskconv.convert(network(), conv=Scaled) for _ in range(2))
    model.load_state_dict(network().state_dict())
    x = torch.randn(2, 3, 9, 9)
    model(x).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    fresh.load_state_dict(model.state_dict())
    assert torch.equal(fresh.eval()(x), model.eval()(x))
    assert fresh[0].own_state.scale != 1
    assert fresh[0].own_state.calls == 1
    with pytest.raises(ValueError, match="Scaled has parameters"):
        maskconv.restore(model)


@pytest.mark.parametrize(
    ("layer", "conv", "reason"),
    [
        (nn.ConvTranspose2d(3, 3, 1), product, "is transposed"),
        (Conv2dSame(3, 3, 1), product, "own forward"),
        (nn.Conv1d(3, 3, 1), WithBuffer, "is 1d"),
        (nn.Conv2d(3, 3, 1, stride=2), lambda x, w: F.conv2d(x, w), "stride=2"),
    ],
)
def test_a_layer_that_it_cannot_run_is_refused_by_name(layer, conv, reason):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), layer)
    with pytest.raises(ValueError, match=f"'1'.*{reason}"):
        maskconv.convert(model, conv=conv)
    assert type(model[0]) is nn.Conv2d
    maskconv.convert(maskconv.convert(model, exclude="1", conv=conv))
    assert [layer.own_conv for layer in model] == [conv, None]


def test_a_wrong_output_is_named():
    model = maskconv.convert(nn.Conv2d(3, 4, 1), conv=lambda input, weight: input)
    with pytest.raises(ValueError, match="with 4 channels"):
        model(torch.randn(1, 3, 2, 2))
