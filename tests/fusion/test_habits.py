"""Ways in which people write and use models, each of which must work fused as it does unfused."""

import copy
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskconv
from maskconv.kernels import batch_norm


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def layers(*more):
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), *more)


class Penalised(nn.Module):
    penalty = 0

    def forward(self, x):
        self.penalty = x.square().mean()
        return x


class Ramp:
    value = 1

    def __call__(self):
        self.value += 1
        return self.value


class Net(nn.Module):
    def __init__(self, code, prepare=None):
        super().__init__()
        self.body, self.code = layers(Penalised()), code
        self.kept, self.last, self.ramp = {}, None, Ramp()
        if prepare:
            prepare(self)

    def forward(self, x):
        return self.code(self, x)


class ByType(Net):
    def forward(self, x):
        return [x for layer in self.body if (x := layer(x)) is not None and type(layer) is nn.ReLU]


class ByTypeInAMethod(Net):
    def first(self, x):
        return x[0] if type(x) is torch.Tensor else x

    def forward(self, x):
        return self.first(self.body(x))


def into_a_dict(self):
    self.body[0].register_forward_hook(lambda _, __, output: self.kept.update(first=output))


def into_an_attribute(self):
    self.body[0].register_forward_hook(lambda _, __, output: setattr(self, "last", output))


HABITS = {
    "a hook fills a dict": lambda: Net(lambda self, x: (self.body(x), dict(self.kept)), into_a_dict),
    "a hook sets an attribute": lambda: Net(lambda self, x: (self.body(x), self.last), into_an_attribute),
    "a child leaves a result": lambda: Net(lambda self, x: self.body(x) + self.body[4].penalty),
    "a callable with a state": lambda: Net(lambda self, x: self.body(x) * self.ramp()),
    "the device's type": lambda: Net(lambda self, x: self.body(x) * (2 if x.device.type == "cpu" else 1)),
    "a size in a set": lambda: Net(lambda self, x: self.body(x) * (2 if x.dim() in {3, 4} else 1)),
    "a layer's identity": lambda: Net(lambda self, x: self.body(x) * sum(each is self.body[0] for each in self.body)),
    "a layer's type": lambda: ByType(None),
    "a value's type": lambda: ByTypeInAMethod(None),
    "settings as numbers": lambda: Net(
        lambda self, x: self.body(x), lambda self: vars(self.body[0]).update(stride=2, padding=3, dilation=[2])
    ),
    "padding named later": lambda: Net(
        lambda self, x: self.body(x), lambda self: setattr(self.body[0], "padding", "same")
    ),
    "a fused part": lambda: Net(
        lambda self, x: self.body(x), lambda self: setattr(self, "body", maskconv.Fused(layers()))
    ),
}


@pytest.mark.parametrize("habit", HABITS)
@torch.no_grad()
def test_each_call_gives_its_own_result(habit):
    model, reference = HABITS[habit]().eval(), HABITS[habit]().eval()
    reference.load_state_dict(model.state_dict())
    fast = maskconv.Fused(model)
    for x in torch.randn(2, 2, 3, 7, 7):
        close(fast(x), reference(x))


def test_statistics_are_read_after_their_update():
    def code(self, x):
        y = self.body[1](self.body[0](x))
        twice = 2 * self.body[1].running_mean
        return y.relu(), twice

    model = Net(code)
    _, twice = maskconv.Fused(model)(1 + torch.randn(2, 3, 7, 7))
    close(twice, 2 * model.body[1].running_mean)


@torch.no_grad()
def test_clipped_or_transposed_weights_are_noticed():
    model, x = layers().eval(), torch.randn(2, 3, 7, 7)
    fast, weight = maskconv.fuse(model, x), model[0].weight
    weight.data.clamp_(-0.1, 0.1)
    close(fast(x), model(x))
    weight.data = weight.data.transpose(2, 3)
    close(fast(x), model(x))


LAYOUTS = {
    "two stages": layers,
    "a norm of its own": lambda: layers(nn.MaxPool2d(1), nn.BatchNorm2d(4)),
    "one pixel": lambda: layers(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 4, 2)),
    "from one pixel": lambda: LAYOUTS["one pixel"]().append(nn.Conv2d(4, 4, 1)),
    "one channel": lambda: layers(nn.Conv2d(4, 1, 1), nn.Conv2d(1, 4, 3, padding=1, padding_mode="reflect")),
}


@pytest.mark.parametrize(
    ("name", "last"), [*((name, None) for name in LAYOUTS), ("two stages", "input"), ("one pixel", "model")]
)
def test_outputs_have_the_stock_layout(name, last):
    model, x = LAYOUTS[name](), torch.randn(3, 3, 7, 7)
    x = x.to(memory_format=torch.channels_last) if last == "input" else x
    fast = maskconv.fuse(model.to(memory_format=torch.channels_last) if last == "model" else model, x)
    for training in True, False:
        with torch.set_grad_enabled(training):
            assert fast.train(training)(x).stride() == model(x).stride()


@pytest.mark.parametrize("kernel", [None, "dense", "sparse"])
@pytest.mark.parametrize("starts_with_a_norm", [False, True])
def test_gradients_can_be_viewed(kernel, starts_with_a_norm):
    model = layers().insert(0, nn.BatchNorm2d(3) if starts_with_a_norm else nn.Identity())
    x = torch.randn(2, 3, 7, 7, requires_grad=True)
    if kernel:
        maskconv.prune(model, 0.5, budget="uniform", kernel=kernel)
        model[4].gradient_rule = lambda gradient, _: gradient.view(-1).tanh().view_as(gradient)

    def gradients(net):
        return torch.cat([each.view(-1) for each in torch.autograd.grad(net(x).square().sum(), [x, *net.parameters()])])

    close(gradients(maskconv.fuse(model, x)), gradients(model))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity])
def test_the_gradient_of_a_residual_input_has_the_stock_layout(norm):
    model, x = Net(lambda self, x: self.body(self.first(x) + x)), torch.randn(2, 3, 7, 7, requires_grad=True)
    model.first = nn.Sequential(nn.Conv2d(3, 3, 1), norm(3))
    assert torch.autograd.grad(maskconv.fuse(model, x)(x).sum(), x)[0].is_contiguous()


@pytest.mark.parametrize("is_sparse", [False, True])
def test_an_input_that_stock_does_not_keep_may_be_overwritten(is_sparse):
    model = nn.Sequential(nn.BatchNorm2d(3, affine=False), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    if is_sparse:
        maskconv.prune(model, 0.5, kernel="sparse")

    def gradient(net):
        x = torch.arange(150.0).sin().view(2, 5, 5, 3).movedim(3, 1)
        output = net(x)
        x.zero_()
        return torch.autograd.grad(output.sin().sum(), model[1].weight)

    close(gradient(maskconv.Fused(model)), gradient(model))


def test_a_residual_may_be_overwritten_after_its_sum():
    def code(self, x):
        residual = self.body[0](x)
        return nn.functional.silu(self.body[1](self.last(x)) + residual) + residual.mul_(2)

    model, x = Net(code), torch.randn(2, 3, 7, 7)
    model.last = nn.Conv2d(3, 4, 3)
    model.to(memory_format=torch.channels_last)
    close(*(torch.autograd.grad(net(x).sum(), model.last.weight) for net in (maskconv.Fused(model), model)))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_checkpointing_frees_the_activations(is_sparse, monkeypatch):
    model, x, inputs = layers(nn.BatchNorm2d(4)), torch.randn(2, 3, 7, 7), []
    if is_sparse:
        maskconv.prune(model, 0.5, kernel="sparse")
    forward = batch_norm.forward
    monkeypatch.setattr(
        batch_norm,
        "forward",
        lambda input, *rest: inputs.append(weakref.ref(input.untyped_storage())) or forward(input, *rest),
    )
    output = checkpoint(maskconv.fuse(copy.deepcopy(model), x), x.requires_grad_(), use_reentrant=False)
    assert inputs[0]() is None
    close(*(torch.autograd.grad(each.sin().sum(), x) for each in (output, model(x))))


def test_a_norm_outlives_the_restoring_of_the_layer_before_it():
    model, x = maskconv.prune(layers(), 0.5, budget="uniform"), torch.randn(2, 3, 7, 7)
    expected = model(x)
    maskconv.restore(model[0])
    close(model(x), expected)
