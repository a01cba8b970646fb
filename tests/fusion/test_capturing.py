"""Whatever a `forward` does, and whatever changes later, the fused model does the same."""

import copy
import enum
import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskconv
from maskconv.fusion import model as fused_model


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def counts(self, x):
    self.calls += 1
    return self.body(x) * self.calls


def collects(self, x):
    self.seen.append(self.body(x))
    return sum(each.detach() for each in self.seen) + self.seen[-1]


def without_gradients(self, x):
    with torch.no_grad():
        gate = x.abs().mean()
    return self.body(x) * gate


def catches(self, x):
    y = self.body(x)
    try:
        return y + x
    except RuntimeError:
        return y


def switches_the_transform(self, x):
    self.body[0].weight_transform = torch.sign
    y = self.body(x)
    self.body[0].weight_transform = None
    return y + self.body(x)


def sets_the_mask(self, x):
    self.body[0].set_mask(self.body[0].mask.roll(1, 1))
    return self.body(x)


def calls_the_function(self, x):
    layer = self.body[0]
    return self.body(x) + maskconv.masked_conv2d(x, layer.weight + 1, mask=layer.mask)


FORWARDS = {
    "decides by a tensor": lambda self, x: self.body(x) if x.sum() > 0 else -self.body(x),
    "sets the attribute calls": counts,
    "has a list or a dict that others could fill": collects,
    "changes a list": lambda self, x: self.sizes.append(2) or self.body(x) * len(self.sizes),
    "switches gradients": without_gradients,
    "has an autograd Function": lambda self, x: Reverse.apply(self.body(x)),
    "asks for the type": lambda self, x: self.body(x) * (2 if torch.is_tensor(x) else 1),
    "draws random numbers": lambda self, x: self.body(x) * random.random(),
    "makes a tensor": lambda self, x: self.body(x) + torch.randn(1),
    "reads .logits": lambda self, x: self.body(x) * (2 if hasattr(x, "logits") else 1),
    "draws from NumPy": lambda self, x: self.body(x) * float(np.random.rand()),
    "is checkpointed": lambda self, x: checkpoint(self.body[:1], x, use_reentrant=False) + self.body(x),
    "catches an error": catches,
    "switches a transform": switches_the_transform,
    "sets a mask": sets_the_mask,
    "calls the functional form": calls_the_function,
}


class Wrapper(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.head = nn.Conv2d(4, 2, 1)
        self.code, self.calls, self.seen, self.sizes = code, 0, [], [1]

    def forward(self, x):
        return self.head(self.code(self, x))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("reason", FORWARDS)
def test_python_acts_in_every_call(reason):
    torch.manual_seed(0)
    reference = maskconv.prune(nn.Sequential(Wrapper(FORWARDS[reason])), 0.5)
    fast = maskconv.fuse(copy.deepcopy(reference), torch.randn(2, 3, 5, 5))

    def results(model):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        found = []
        for sign in 1, -1:
            x = (sign * torch.rand(2, 3, 5, 5)).requires_grad_()
            output = model(x)
            output.square().sum().backward()
            found += [output, x.grad]
        return found

    torch.testing.assert_close(results(fast), results(reference), rtol=1e-4, atol=1e-4)
    assert fast.unfused[0].calls == reference[0].calls
    assert maskconv.summary(fast, torch.randn(2, 3, 5, 5)).layers["0.body.0"].fusion.startswith(("norm", "alone"))


Head = enum.Enum("Head", "FEATURES LOGITS")


@torch.no_grad()
def test_branches_follow_arguments_classes_and_other_objects():
    class Ramp:
        value = 1.0

        def get(self):
            return self.value

    class Branching(Wrapper):
        export = False

        def forward(self, batch, head):
            y = self.body(batch["image"]) * self.alpha()
            y = y.softmax(1) if batch["target"] is None else y
            y = self.head(y) if head is Head.LOGITS else y
            return y.sigmoid() if self.export else y

    model, x, ramp = Branching(None).eval(), torch.randn(2, 3, 5, 5), Ramp()
    model.alpha, args = ramp.get, [{"image": x, "target": x}, Head.FEATURES]
    fast = maskconv.fuse(model, tuple(args))
    for change in (
        lambda: args[0].update(target=None),
        lambda: args.__setitem__(1, Head.LOGITS),
        lambda: setattr(ramp, "value", 3.0),
        lambda: setattr(Branching, "export", True),
        lambda: fast.apply(lambda module: isinstance(module, Branching) and setattr(module, "export", False)),
        lambda: [setattr(module, "export", True) for module in fast.modules() if isinstance(module, Branching)],
    ):
        before = model(*args)
        change()
        assert not torch.equal(model(*args), before)
        torch.testing.assert_close(fast(*args), model(*args))


@pytest.fixture
def captures(monkeypatch):
    graphs, rewrite = [], fused_model.rewrite
    monkeypatch.setattr(fused_model, "rewrite", lambda graph, *rest: graphs.append(graph) or rewrite(graph, *rest))
    return graphs


def test_a_steady_loop_is_not_captured_again(captures):
    model = maskconv.prune(Wrapper(counts), 0.5)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    schedule = maskconv.make_schedule("rigl", model, optimizer, sparsity=0.5, steps=24, every=2)
    for step in range(12):
        captures[:] = [] if step == 3 else captures
        maskconv.Fused(model)(torch.randn(2 + step, 3, 5 + step, 6 + step)).mean().backward()
        optimizer.step(), schedule.step()
        assert bool(captures) == (step < 3)


@torch.no_grad()
def test_a_bad_input_gets_the_models_error_and_leaves_it_fused(captures):
    model, x = Wrapper(lambda self, x: self.body(x)).eval(), torch.randn(2, 3, 5, 5)
    fast = maskconv.fuse(model, x)
    with pytest.raises(RuntimeError, match=r"^Given groups=1"):
        fast(x[:, :2])
    assert maskconv.summary(fast, x).layers["body.0"].fusion == "norm + activation"
    assert len(captures) == 1


@torch.no_grad()
def test_a_model_that_cannot_be_captured_runs_as_it_is(monkeypatch):
    monkeypatch.setattr(fused_model, "rewrite", lambda *_: 1 / 0)
    model, x = maskconv.prune(Wrapper(counts), 0.5).eval(), torch.randn(2, 3, 5, 5)
    reference, fast = copy.deepcopy(model), maskconv.Fused(model)
    for _ in range(3):
        torch.testing.assert_close(fast(x), reference(x))


def test_torchs_caches_do_not_keep_the_model():
    model, x = maskconv.prune(Wrapper(FORWARDS["decides by a tensor"]), 0.5).eval(), torch.randn(2, 3, 5, 5)
    maskconv.fuse(model, x)
    weight = weakref.ref(model.head.weight)
    del model
    gc.collect()
    assert weight() is None


def test_attributes_and_switches_are_read_anew():
    class Scaled(Wrapper):
        def forward(self, x, shift=None, *, twice=False):
            y = self.body[:2](x) * self.calls * sum(self.seen) * self.gain
            return (y if shift is None else y + shift) * (2 if twice else 1)

    model, x = Scaled(None).eval(), torch.randn(2, 3, 5, 5)
    model.gain, model.calls, model.seen = torch.ones(1), 1, [1.0]
    fast = maskconv.fuse(model, x)
    for change in "fast.calls = 3", "model.seen.append(2.0)", "model.gain *= 2", "model.gain = -model.gain":
        exec(change)
        with torch.no_grad():
            torch.testing.assert_close(fast(x), model(x))
    for args, kwargs in ((x, 1.5), {}), ((x,), {"twice": True, "shift": x[:, :1, :3, :3]}):
        torch.testing.assert_close(fast(*args, **kwargs), model(*args, **kwargs))
    assert model.calls == 3
    assert maskconv.summary(fast, x).layers["body.0"].fusion == "norm"


def test_summary_says_what_is_left_and_why():
    model = nn.Sequential(
        *(nn.Conv2d(4, 4, 1), nn.GroupNorm(2, 4)),
        *(nn.Conv2d(4, 4, 1), nn.SiLU()),
        nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 4, 1)),
        nn.ConvTranspose2d(4, 4, 1),
        nn.Conv2d(4, 4, 1),
    )
    maskconv.convert(model[2], weight_transform=torch.sign)
    maskconv.convert(model[-1], conv=torch.conv2d)
    x = torch.randn(1, 4, 4, 4)
    found = maskconv.summary(maskconv.fuse(model, x), x)
    assert [row.fusion for row in found.layers.values()][2:] == [
        "no: it computes its weight in each call",
        "no: it is not a Conv2d",
        "no: it runs your own convolution",
    ]
    found = maskconv.summary(maskconv.fuse(model[:4], x), x)
    assert [row.fusion for row in found.layers.values()] == ["alone: its output goes to group_norm", "activation"]
    assert "fused with" in str(found)
    assert "fused with" not in str(maskconv.summary(model, x))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_other_masked_layers_keep_their_kernels(dims):
    plain, transposed = (getattr(nn, f"Conv{kind}{dims}d") for kind in ("", "Transpose"))
    model = nn.Sequential(
        plain(2, 4, 3, padding=1, padding_mode="reflect"), transposed(4, 4, 3, 2, 1, 1, 2, dilation=2)
    )
    model, x = maskconv.prune(model, 0.5, budget="uniform", kernel="sparse"), torch.randn(2, 2, *[4] * dims)
    reference = maskconv.convert(copy.deepcopy(model), kernel="dense")
    torch.testing.assert_close(maskconv.Fused(model)(x), reference(x))
    assert [layer.kernel_name for layer in model] == ["sparse", "sparse"]


def test_timms_norm_with_its_activation_is_fused():
    timm = pytest.importorskip("timm")
    block = timm.models._efficientnet_blocks.InvertedResidual(8, 8, exp_ratio=2, act_layer=nn.SiLU).eval()
    x = torch.randn(1, 8, 5, 5)
    rows = maskconv.summary(maskconv.fuse(block, x), x).layers.values()
    assert [row.fusion for row in rows] == ["norm + activation", "norm + activation", "norm + sum"]
