"""A `forward` that a graph cannot replay must run as it is, with its submodules still fused."""

import copy
import random

import pytest
import torch
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint

import maskconv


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
    "runs its own code": lambda self, x: checkpoint(self.body, x, use_reentrant=x.sum() > 0),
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
def test_python_that_a_graph_would_lose_runs_in_every_call(reason):
    torch.manual_seed(0)
    reference = maskconv.prune(nn.Sequential(Wrapper(FORWARDS[reason])), 0.5)
    fast = maskconv.fuse(copy.deepcopy(reference), torch.randn(2, 3, 5, 5))

    def results(model):
        torch.manual_seed(1), random.seed(1)
        found = []
        for sign in 1, -1, 1:
            x = (sign * torch.rand(2, 3, 5, 5)).requires_grad_()
            output = model(x)
            output.square().sum().backward()
            found += [output, x.grad]
        return found

    torch.testing.assert_close(results(fast), results(reference), rtol=1e-4, atol=1e-4)
    assert fast.unfused[0].calls == reference[0].calls
    if reason not in ("has an autograd Function", "switches gradients"):  # which do nothing in inference
        rows = maskconv.summary(fast, torch.randn(2, 3, 5, 5)).layers
        assert rows["0.body.0"].fusion == "norm + activation"
        assert reason in rows["0.head"].fusion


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
        for args, kwargs in ((x,), {}), ((x, 1.5), {}), ((x,), {"twice": True, "shift": x[:, :1, :3, :3]}):
            with torch.no_grad():
                torch.testing.assert_close(fast(*args, **kwargs), model(*args, **kwargs))
    assert model.calls == 3
    assert maskconv.summary(fast, x).layers["body.0"].fusion == "norm"


@pytest.mark.parametrize("is_followed", [True, False])
def test_a_parent_that_reads_a_weight_gets_it_under_the_mask(is_followed):
    def reads(self, x):
        return self.body(x) + torch.conv2d(x, self.body[0].weight) * (1 if is_followed else x.dim() > 0 and 1)

    model, x = maskconv.prune(Wrapper(reads), 0.5, budget="uniform").eval(), torch.randn(2, 3, 5, 5)
    fast = maskconv.fuse(model, x)
    nn.init.normal_(model.body[0].weight)
    torch.testing.assert_close(fast(x), maskconv.restore(copy.deepcopy(model))(x))


def test_summary_says_what_is_left_and_why():
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 3, 1)), *(nn.Conv2d(3, 3, 1) for _ in range(3)), nn.ReLU())
    maskconv.convert(model[1], weight_transform=torch.sign)
    for hooked in model[0], model[2]:
        hooked.register_forward_hook(lambda *_: None)
    x = torch.randn(1, 3, 4, 4)
    found = maskconv.summary(maskconv.fuse(model, x), x)
    assert [row.fusion for row in found.layers.values()] == [
        "no: 0 runs its own code, as it has hooks",
        "no: it has a weight transform",
        "no: it has hooks",
        "activation",
    ]
    assert "fused with" in str(found)
    assert "fused with" not in str(maskconv.summary(model, x))


def test_a_detector_keeps_its_python_and_fuses_its_backbone():
    torch.manual_seed(0)
    detection = torchvision.models.detection
    backbone = detection.backbone_utils.resnet_fpn_backbone(backbone_name="resnet18", weights=None)
    model = detection.FCOS(
        backbone,
        3,
        min_size=32,
        max_size=48,
        score_thresh=0,
        detections_per_img=3,
        anchor_generator=detection.anchor_utils.AnchorGenerator(((8,),) * 5, ((1.0,),) * 5),
    ).eval()
    images = [torch.rand(3, 32, 40)]
    fast = maskconv.fuse(model, (images,))
    with torch.no_grad():
        torch.testing.assert_close(fast(images), model(images), rtol=1e-3, atol=1e-3)
    assert maskconv.summary(fast, (images,)).layers["backbone.body.layer1.0.conv2"].fusion == "norm + sum + activation"
