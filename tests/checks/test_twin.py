import copy
import random

import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import maskconv
from maskconv.checks import twin


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 6, 3, padding=1)
        self.norm = nn.BatchNorm2d(6)
        self.relu = nn.ReLU(inplace=True)
        self.conv = nn.Conv2d(6, 6, 3, padding=2, dilation=2, groups=2, padding_mode="reflect")
        self.act = nn.GELU()
        self.pool = nn.MaxPool2d(2)
        self.up = nn.ConvTranspose2d(6, 4, 2, stride=2)
        self.drop = nn.Dropout(0.3)
        self.head = nn.Linear(4, 5)

    def forward(self, x):
        x = self.relu(self.norm(self.stem(x)))
        x = self.block(x)
        return self.head(self.drop(self.up(self.pool(x))).mean((2, 3)))

    def block(self, x):
        return self.act(self.conv(x)) + x


def batches(count=2, size=8, samples=4, classes=5):
    return [(torch.randn(samples, 3, size, size), torch.randint(classes, (samples,))) for _ in range(count)]


def masked_copy(model, **options):
    """The pruned weights keep their values, so that a layer which reads them shows it."""
    candidate = maskconv.convert(copy.deepcopy(model), linear=True, **options)
    for layer in maskconv.masked_layers(candidate).values():
        dense = layer.weight.detach().clone()
        layer.set_mask(torch.rand_like(layer.weight) < 0.5)
        layer.weight.data.copy_(dense)  # so that a bypassed mask shows
    return candidate


class Own(nn.Module):
    """A user's masked layer, with a fault on request."""

    def __init__(self, layer, fault=None):
        super().__init__()
        self.weight, self.bias, self.fault = layer.weight, layer.bias, fault
        self.mask = layer.mask.float()
        self.first_mask = (torch.rand_like(self.mask) < 0.5).float()

    def forward(self, x):
        fault, weight = self.fault, self.weight * self.mask
        if fault == "unmasked gradient":
            weight = self.weight + (weight - self.weight).detach()
        weight = {
            "no mask": self.weight,
            "stale": self.weight * self.first_mask,
            "flipped": weight.flip(2, 3),
            "mean": weight.detach() + (weight - weight.detach()) / len(x),
            "detached weight": weight.detach(),
        }.get(fault, weight)
        if fault == "decays":
            self.bias.data = self.bias.data * 0.99999 + 1e-5
        x = x.detach() if fault == "detached input" else x
        x = F.pad(x, (2,) * 4, "constant" if fault == "zero padding" else "reflect")
        dilation = 1 if fault == "no dilation" else 2
        output = F.conv2d(x, weight, None if fault == "no bias" else self.bias, dilation=dilation, groups=2)
        if fault == "unmasked weight":
            leak = F.conv2d(x, (self.weight - weight).detach(), dilation=2, groups=2)
            output = output + (leak - leak.detach())
        return output.view(-1, 7) if fault == "raises" else output


def own(fault):
    return lambda net: setattr(net, "conv", Own(net.conv, fault))


def scale_gradient(x):
    return x.detach() + 0.9 * (x - x.detach())


def double_variance(layer, args, output):
    layer.running_var.data.mul_(2)


FAULTS = {
    # name: what plants it, the wrong quantity, the layer, the cause
    "no mask": (own("no mask"), "output", "conv", "mask is ignored"),
    "no bias": (own("no bias"), "output", "conv", "bias is ignored"),
    "flipped": (own("flipped"), "output", "conv", "kernel is flipped"),
    "stale": (own("stale"), "output", "conv", "mask is stale"),
    "zero padding": (own("zero padding"), "output", "conv", "padding_mode is ignored"),
    "no dilation": (own("no dilation"), "output", "conv", "dilation is ignored"),
    "unmasked weight": (own("unmasked weight"), "input gradient", "conv", "uses the unmasked weight"),
    "unmasked gradient": (own("unmasked gradient"), "weight gradient", "conv", "gradient is not masked"),
    "mean": (own("mean"), "weight gradient", "conv", "scaled by 1/batch"),
    "detached weight": (own("detached weight"), "weight gradient", "conv", "not computed"),
    "detached input": (own("detached input"), "input gradient", "conv", "not computed"),
    "decays": (own("decays"), "update", "conv", "writes to the parameter"),
    "raises": (own("raises"), "exception", "conv", None),
    "dropped dilation": (lambda net: setattr(net.conv, "dilation", (1, 1)), "setting", "conv", "dilation was not"),
    "dropped mode": (lambda net: setattr(net.conv, "padding_mode", "zeros"), "setting", "conv", "padding_mode was"),
    "dropped bias": (lambda net: setattr(net.stem, "bias", None), "parameter", "stem", "bias was dropped"),
    "re-initialised": (lambda net: net.conv.reset_parameters(), "parameter", "conv", "re-initialised"),
    "lost mask": (lambda net: maskconv.restore(net.conv), "parameter", "conv", "mask was lost"),
    "renamed": (lambda net: net._modules.update(down=net._modules.pop("up")), "layer", "up", "missing or renamed"),
    "frozen": (lambda net: net.up.requires_grad_(False), "parameter", "up", "layer is frozen"),
    "dtype": (lambda net: net.up.double(), "parameter", "up", "dtype was not"),
    "eval": (lambda net: net.norm.eval(), "setting", "norm", "in eval mode"),
    "momentum": (lambda net: setattr(net.norm, "momentum", 0.5), "setting", "norm", "momentum was not"),
    "statistics": (lambda net: net.norm.running_var.mul_(2), "buffer", "norm", "not copied"),
    "activation": (lambda net: setattr(net, "act", nn.ReLU()), "output", "act", "ReLU does not do"),
    "gradient hook": (
        lambda net: net.norm.weight.register_hook(lambda gradient: gradient * 2),
        "weight gradient",
        "norm",
        "scaled by 2",
    ),
    "norm backward": (
        lambda net: net.norm.register_forward_pre_hook(lambda layer, args: scale_gradient(args[0])),
        "input gradient",
        "norm",
        "scaled by 0.9",
    ),
    "lost residual": (
        lambda net: setattr(net, "block", lambda x: net.act(net.conv(x))),
        "input",
        "pool",
        "between 'act' and this layer",
    ),
    "damped residual": (
        lambda net: setattr(net, "block", lambda x: scale_gradient(net.act(net.conv(x))) + x),
        "output gradient",
        "act",
        "between this layer and 'pool'",
    ),
    "skipped": (lambda net: setattr(net, "block", lambda x: x), "calls", "conv", "layer is skipped"),
    "buffer update": (
        lambda net: net.norm.register_forward_hook(double_variance),
        "buffer",
        "norm",
        None,
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_located_and_named(name):
    plant, quantity, layer, cause = FAULTS[name]
    reference = Net()
    candidate = masked_copy(reference)
    plant(candidate)
    report = twin(reference, candidate, batches())
    assert not report.ok
    first = report.findings[0]
    assert (first.quantity, first.where) == (quantity, layer), str(report)
    assert first.cause is None if cause is None else cause in (first.cause or ""), str(report)


@pytest.mark.parametrize(
    "name", ["no mask", "no bias", "stale", "unmasked weight", "unmasked gradient", "mean", "norm backward"]
)
def test_faults_show_through_bfloat16(name):
    plant, quantity, layer, cause = FAULTS[name]
    reference = Net()
    candidate = masked_copy(reference)
    plant(candidate)
    first = twin(reference, candidate, batches(), autocast=torch.bfloat16).findings[0]
    assert (first.quantity, first.where) == (quantity, layer)
    assert cause in first.cause


def test_a_fault_in_every_layer_is_one_finding():
    reference = Net()
    candidate = masked_copy(reference)
    for layer in (candidate.stem, candidate.conv, candidate.up):
        layer.weight.register_hook(torch.neg)
    (finding,) = twin(reference, candidate, batches()).findings
    assert (finding.where, finding.also, finding.cause) == ("up", ("conv", "stem"), "gradient has the wrong sign")


def test_a_weight_that_is_cached_shows_at_the_second_step():
    class Caching(nn.Conv2d):
        def forward(self, x):
            old = self.__dict__.setdefault("old", self.weight.detach().clone())
            return self._conv_forward(x, self.weight + (old - self.weight).detach(), self.bias)

    reference = Net()
    candidate = copy.deepcopy(reference)
    candidate.conv.__class__ = Caching
    report = twin(reference, candidate, batches(5))
    assert report.findings[0].where == "conv"
    assert report.coverage != "at step 1"
    assert not hasattr(candidate.conv, "old")


def test_a_batch_norm_still_sees_which_convolution_came_before_it():
    seen = []

    class Choosy(nn.BatchNorm2d):
        def forward(self, x):
            seen.append(x.grad_fn.settings.geometry.padding)
            return super().forward(x)

    reference = Net()
    candidate = masked_copy(reference)
    candidate.norm.__class__ = Choosy
    assert (report := twin(reference, candidate, batches(1))), str(report)
    assert seen == [(1, 1)]


def test_untied_weights_and_a_lost_hook():
    reference = nn.Sequential(nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), nn.Flatten())
    reference[1].weight = reference[0].weight
    candidate = masked_copy(reference)
    assert (report := twin(reference, candidate, batches())), str(report)
    reference[1].register_forward_hook(lambda layer, args, output: output.tanh())
    assert "hook of the reference's layer was lost" in str(twin(reference, candidate, batches()))
    candidate[1].weight = nn.Parameter(candidate[0].weight.detach().clone())
    assert "tied weights were untied" in str(twin(reference, candidate, batches()))


def test_layers_that_are_called_twice_or_work_in_place():
    conv, relu = nn.Conv2d(3, 3, 3, padding=1), nn.LeakyReLU(inplace=True)
    reference = nn.Sequential(conv, relu, conv, nn.Dropout(0.2, inplace=True), nn.Identity(), relu, nn.Flatten())
    candidate = maskconv.prune(copy.deepcopy(reference), 0.5)
    assert (report := twin(reference, candidate, batches())), str(report)
    candidate[0].weight.register_hook(torch.neg)
    assert [finding.where for finding in twin(reference, candidate, batches()).findings] == ["0"]


def test_optimizers():
    reference = Net()
    candidate = masked_copy(reference)
    ours, theirs = (torch.optim.AdamW(model.parameters(), lr=0.01) for model in (reference, candidate))
    assert (report := twin(reference, candidate, batches(3), optimizers=(ours, theirs))), str(report)
    assert not theirs.state
    candidate.conv.weight = nn.Parameter(candidate.conv.weight.detach().clone())
    (finding,) = twin(reference, candidate, batches(), optimizers=(ours, theirs)).findings
    assert (finding.quantity, finding.where) == ("update", "conv")
    assert "optimizer does not hold" in finding.cause


class PreciseConv(maskconv.MaskedConv2d):
    def forward(self, x):
        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
        tensors = (None if t is None else t.to(dtype).double() for t in (x, self.weight * self.mask, self.bias))
        return F.conv2d(*tensors, self.stride, self.padding, self.dilation, self.groups).to(dtype)


class PreciseNorm(nn.BatchNorm2d):
    def forward(self, x):
        super().forward(x)  # for the running statistics
        return F.batch_norm(x.double(), None, None, self.weight.double(), self.bias.double(), True, 0, self.eps).to(x)


@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
@pytest.mark.parametrize(
    "build",
    [
        lambda: torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [1] * 4, 5, width_per_group=8),
        lambda: torchvision.models.mobilenet_v3_small(num_classes=5),
        lambda: torchvision.models.ConvNeXt(
            [
                torchvision.models.convnext.CNBlockConfig(8, 16, 2),
                torchvision.models.convnext.CNBlockConfig(16, None, 2),
            ],
            stochastic_depth_prob=0.5,
            num_classes=5,
        ),
    ],
    ids=["resnet", "mobilenet", "convnext"],
)
def test_no_alarm_on_real_architectures(build, autocast):
    """The last batch norms see two values a channel, which is the worst case for rounding."""
    reference = build()
    candidate = masked_copy(reference)
    for layer in candidate.modules():
        for stock, precise in ((nn.Conv2d, PreciseConv), (nn.BatchNorm2d, PreciseNorm)):
            if isinstance(layer, stock):
                layer.__class__ = precise
    assert (report := twin(reference, candidate, batches(size=32, samples=2), autocast=autocast)), str(report)


class Marked(torch.Tensor):
    pass


class Multiply(nn.Module):
    def forward(self, weight):
        return weight * self.mask


class Wrapper(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.register_buffer("mask", layer.mask)
        self.inner = maskconv.restore(layer)

    def forward(self, x):
        return self.inner._conv_forward(x, self.inner.weight * self.mask, self.inner.bias)


def wrapped(net):
    net.conv = Wrapper(net.conv)


def odd_outputs(net):
    net.stem.register_forward_hook(lambda layer, args, y: y.permute(1, 2, 3, 0).contiguous().permute(3, 0, 1, 2))
    net.up.register_forward_hook(lambda layer, args, y: y.mT.contiguous().mT.as_subclass(Marked))
    net.norm.__class__ = type("FastNorm", (nn.BatchNorm2d,), {})


def parametrized(net):
    maskconv.restore(net)
    multiply = Multiply()
    multiply.register_buffer("mask", torch.rand_like(net.conv.weight) < 0.5)
    parametrize.register_parametrization(net.conv, "weight", multiply)


@pytest.mark.parametrize(
    "change",
    [own(None), odd_outputs, wrapped, lambda net: net.stem.weight.data.masked_fill_(~net.stem.mask, torch.nan)],
)
def test_no_alarm_on_sound_variants(change):
    reference = Net()
    candidate = masked_copy(reference)
    change(candidate)
    assert (report := twin(reference, candidate, batches())), str(report)


def test_torch_prune_and_parametrizations_on_either_side():
    stock = Net()
    pruned, ours, other = (copy.deepcopy(stock) for _ in range(3))
    prune.l1_unstructured(pruned.conv, "weight", 0.5)
    maskconv.convert(ours).conv.set_mask(pruned.conv.weight_mask)
    parametrized(other)
    for reference, candidate in ((stock, pruned), (pruned, ours), (ours, pruned), (stock, other)):
        assert (report := twin(reference, candidate, batches())), str(report)
    ours.conv.set_mask(~ours.conv.mask)
    assert "different masks" in str(twin(pruned, ours, batches()))


def test_rules_and_transforms():
    class Noisy:
        calls = 0

        def __call__(self, gradient, weight):
            self.calls += 1
            return gradient.sign() + torch.randn_like(gradient)

    reference, rule = Net(), Noisy()
    candidate = masked_copy(reference, gradient_rule=rule, weight_transform=torch.sign)
    assert (report := twin(reference, candidate, batches())), str(report)
    assert candidate.conv.gradient_rule is rule
    assert rule.calls == 0
    candidate.conv.weight.register_hook(torch.neg)
    assert twin(reference, candidate, batches()).findings[0].where == "conv"
    candidate = masked_copy(reference, gradient_rule=lambda gradient, weight: gradient / 0)
    assert "inf or NaN" in str(twin(reference, candidate, batches()))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_pythons_random(reentrant):
    class Checkpointed(Net):
        def block(self, x):
            return checkpoint(super().block, x, use_reentrant=reentrant) * random.random()

    reference = Checkpointed()
    assert (report := twin(reference, masked_copy(reference), batches())), str(report)


@pytest.mark.parametrize("fault", [None, "raises"])
def test_leaves_everything_as_it_was(fault):
    reference, data = Net(), batches()
    candidate = masked_copy(reference)
    own(fault)(candidate)
    reference(data[0][0]).sum().backward()
    candidate.load_state_dict(reference.state_dict())
    models = nn.ModuleList([reference, candidate])

    def state():
        gradients = [parameter.grad for parameter in models.parameters()]
        return copy.deepcopy((models.state_dict(), gradients, torch.get_rng_state(), data))

    before, parameters = state(), list(models.parameters())
    with torch.no_grad(), torch.autocast("cpu"):
        report = twin(reference, candidate, torch.utils.data.DataLoader(data, None, shuffle=True))
    assert report.ok is (fault is None), str(report)
    assert_close(state(), before, rtol=0, atol=0)
    assert all(now is then for now, then in zip(models.parameters(), parameters, strict=True))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in models.modules())


def test_other_losses():
    reference = nn.Conv2d(3, 2, 1)
    candidate, x = masked_copy(reference), torch.randn(2, 3, 4, 4)
    assert twin(reference, candidate, [(x, torch.randn(2, 2, 4, 4))])
    assert twin(reference, candidate, [(x, torch.randint(2, (2, 4, 4)))])
    assert twin(reference, candidate, [(x, None)], loss=lambda output, _: output.square().mean())
    assert "reference itself fails" in str(twin(reference, candidate, [(x * torch.nan, torch.randn(2, 2, 4, 4))]))


def test_bad_arguments():
    reference = Net()
    candidate = masked_copy(reference)
    with pytest.raises(ValueError, match="deepcopy"):
        twin(reference, reference, batches())
    with pytest.raises(ValueError, match="empty"):
        twin(reference, candidate, [])
    with pytest.raises(TypeError, match=r"\[\(input, target\)\]"):
        twin(reference, candidate, batches()[0])
    with pytest.raises(ValueError, match="Pass loss="):
        twin(reference, candidate, [(batches()[0][0], None)])
    with pytest.raises(ValueError, match="no gradient"):
        twin(reference, candidate, batches(), loss=lambda output, _: output.sum().detach())


@pytest.mark.cuda
@pytest.mark.parametrize("autocast", [None, torch.bfloat16, torch.float16])
def test_on_cuda(autocast):
    reference = Net().cuda()
    candidate = masked_copy(reference)
    state = torch.cuda.get_rng_state()
    assert (report := twin(reference, candidate, batches(), autocast=autocast)), str(report)
    assert torch.equal(torch.cuda.get_rng_state(), state)
    own("unmasked weight")(candidate)
    assert "unmasked weight" in str(twin(reference, candidate, batches(), autocast=autocast))
