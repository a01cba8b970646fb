"""What `prune` masks, `shrink` removes: operation by operation, and on whole detectors."""

import copy
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from timm.layers import LayerNorm2d, StdConv2d
from torch import nn
from torchvision.models import detection
from torchvision.ops import FrozenBatchNorm2d

import maskconv
from maskconv import CoupledChannels, MaskWarning
from maskconv.masks.channels.graph import components

pytestmark = pytest.mark.filterwarnings("error::maskconv.MaskWarning")
IMAGES = torch.randn(2, 3, 6, 6, generator=torch.Generator().manual_seed(0))


class Around(nn.Module):
    """`between` gets 16 channels. The two last layers give the model a group that can always go."""

    def __init__(self, between, finish=lambda x: x):
        super().__init__()
        self.first, self.between, self.finish = nn.Conv2d(3, 16, 1), between, finish
        width = between(self.first(IMAGES)).shape[1]
        self.second, self.last = nn.Conv2d(width, 6, 3, padding=1), nn.Conv2d(6, 3, 1)

    def forward(self, x):
        return self.finish(self.last(self.second(self.between(self.first(x))).tanh()))


class With(nn.Module):
    def __init__(self, function, *shape):
        super().__init__()
        self.function, self.held = function, nn.Parameter(torch.randn(shape))

    def forward(self, x):
        return self.function(x, self.held)


def unsettled(model):
    """Fresh norms treat all channels alike, which would hide a wrong cut."""
    for tensor in model.state_dict().values():
        if tensor.dim() == 1 and tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return model.eval()


def halved(model, example=IMAGES, exact=True, **keywords):
    """The shrunk model, after checking that it gives the masked one's outputs, reloads and trains."""
    full = copy.deepcopy(unsettled(model))
    maskconv.prune(model, 0.5, pattern=CoupledChannels(exact=exact), example_input=example, **keywords)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MaskWarning)
        small = maskconv.shrink(model, example, exact=exact)
    images = 2 * torch.randn_like(example)
    if exact:
        torch.testing.assert_close(small(images), model(images), rtol=1e-4, atol=1e-4)
    assert all(layer.weight.flatten(1).any(1).all() for layer in small.modules() if isinstance(layer, nn.Conv2d))
    loaded = maskconv.load_shrunk(full, small.state_dict())
    assert torch.equal(loaded(images), small(images))
    loaded.train()(images).sum().backward()
    assert loaded.first.weight.grad.any()
    return small


def shuffle(x):
    return x.view(len(x), 2, x.shape[1] // 2, 6, 6).transpose(1, 2).reshape(len(x), -1, 6, 6)


def gated(x):
    value, gate = x.chunk(2, 1)
    return value * gate.sigmoid()


FOLLOWED = {
    "frozen norm": lambda: FrozenBatchNorm2d(16),
    "group norm": lambda: nn.GroupNorm(4, 16),
    "instance norm": lambda: nn.InstanceNorm2d(16, affine=True),
    "pixel shuffle": lambda: nn.PixelShuffle(2),
    "pixel unshuffle": lambda: nn.PixelUnshuffle(2),
    "channel shuffle": lambda: nn.ChannelShuffle(2),
    "shuffle by views": lambda: shuffle,
    "glu": lambda: nn.GLU(1),
    "chunk and gate": lambda: gated,
    "chunk and cat": lambda: lambda x: torch.cat([*x.chunk(4, 1)[::-1], x], 1),
    "split by shape": lambda: lambda x: torch.cat(x.split(x.shape[1] // 2, 1)[::-1], 1),
    "slices by shape": lambda: lambda x: torch.cat([x[:, x.shape[1] // 4 :], x[:, : x.shape[1] // 4]], 1),
    "focus": lambda: lambda x: torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2]], 1),
    "stack": lambda: lambda x: torch.stack([x, 1 - x.square()], -1).amax(-1),
    "tokens": lambda: lambda x: x.flatten(2).mT.roll(1, 1).softmax(1).mT.unflatten(2, (6, 6)),
    "a stack of matrices": lambda: lambda x: x @ x,
    "in place": lambda: lambda x: x.clone().unsqueeze_(2).transpose_(1, 2).relu_()[:, 0],
    "other samples": lambda: lambda x: x + x[torch.arange(len(x)).flip(0)],
    "pooled": lambda: lambda x: x * F.interpolate(F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 4), size=6),
    "unpooled": lambda: lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "layer scale": lambda: With(lambda x, scale: x * scale[:, None, None], 16),
    "channels last": lambda: With(lambda x, scale: (x.permute(0, 2, 3, 1) * scale).movedim(3, 1), 1, 1, 1, 16),
    "position embedding": lambda: With(torch.add, 1, 16, 6, 6),
}


@pytest.mark.parametrize("between", FOLLOWED)
def test_half_of_the_channels_go_exactly(between):
    assert halved(Around(FOLLOWED[between]())).first.out_channels == 8


def asserting(x):
    assert x.shape[1] == 16
    return x


def overwriting(x):
    x[:, 3] = 0
    return x


PINNED = {
    "view": (lambda x: x.view(-1, 16, 6, 6), "fixed by the code"),
    "split": (lambda x: torch.cat(x.split([4, 12], 1)[::-1], 1), "fixed by the code"),
    "split by a number": (lambda x: torch.cat(x.split(8, 1)[::-1], 1), "fixed by the code"),
    "slices": (lambda x: torch.cat([x[:, 8:], x[:, :8]], 1), "fixed by the code"),
    "every other": (lambda x: torch.cat([x[:, ::2], x[:, 1::2]], 1), "fixed by the code"),
    "assertion": (asserting, "fixed by the code"),
    "one channel": (lambda x: x * x[:, 3:4], "one by one"),
    "index": (lambda x: x[:, list(range(16))[::-1]], "through getitem"),
    "assignment": (overwriting, "through setitem"),
    "padded channels": (lambda x: F.pad(x, (0, 0, 0, 0, 1, 1)), "through pad"),
    "matrix product": (lambda x: (x.movedim(1, 3) @ torch.ones(16, 16)).movedim(3, 1), "through matmul"),
    "plain tensor": (lambda x: x * torch.arange(16).view(16, 1, 1), "tensor that cannot be cut"),
    "mean": (lambda x: x - x.mean(1, keepdim=True), r"mixed with others.*CoupledChannels\(exact=False\)"),
}


@pytest.mark.parametrize("between", PINNED)
def test_what_cannot_go_is_not_masked_but_named(between):
    function, reason = PINNED[between]
    with pytest.warns(MaskWarning, match=f"'first': .*{reason}"):
        small = halved(Around(function))
    assert (small.first.out_channels, small.second.out_channels) == (16, 3)


@pytest.mark.parametrize(
    "between",
    [partial(LayerNorm2d, 16), partial(nn.GroupNorm, 1, 16), partial(StdConv2d, 16, 16, 3, padding=1)],
    ids=["layer norm", "one group", "standardised weight"],
)
def test_mixed_channels_go_only_on_request(between):
    with pytest.warns(MaskWarning, match="exact=False"):
        assert halved(Around(between())).first.out_channels == 16
    model = Around(between())
    assert halved(model, exact=False).first.out_channels == 8
    with pytest.warns(MaskWarning, match="'first': .*needs exact=False"):
        assert maskconv.shrink(model, IMAGES).first.out_channels == 16


def test_a_group_norm_loses_whole_groups_or_on_request_any_channels():
    assert repr(halved(Around(nn.GroupNorm(4, 16))).between) == repr(nn.GroupNorm(2, 8))
    model = Around(nn.GroupNorm(4, 16))
    full = copy.deepcopy(model)
    maskconv.prune(model, 0.375, pattern=CoupledChannels(exact=False), example_input=IMAGES)
    small = maskconv.shrink(model, IMAGES, exact=False)
    assert repr(small.between) == repr(maskconv.load_shrunk(full, small.state_dict()).between)
    assert (small.between.num_groups, small.between.num_channels) == (2, 10)


def test_an_unmasked_layer_behind_a_spatial_gate_keeps_its_channels():
    class Gate(nn.Conv2d):
        def forward(self, x):
            return x * super().forward(x).sigmoid()

    model = Around(nn.Sequential(Gate(16, 1, 1), nn.Conv2d(16, 4, 1)))
    with pytest.warns(MaskWarning, match=r"'first'.*meet 'between\.1', which is not masked"):
        assert halved(model, exclude="between.1").first.out_channels == 16


@pytest.mark.parametrize(("multiple", "widths"), [(1, [28, 50, 17]), (8, [32, 48, 16]), (16, [32, 48, 16])])
def test_widths_are_rounded_to_the_nearest_multiple(multiple, widths):
    model = nn.Sequential(*(nn.Conv2d(*sizes, 1) for sizes in [(3, 40), (40, 72), (72, 24), (24, 5)]))
    maskconv.prune(model, 0.3, pattern=CoupledChannels(multiple=multiple))
    assert [layer.out_channels for layer in maskconv.shrink(model, IMAGES)] == [*widths, 5]


def test_each_chunk_is_rounded_and_a_narrow_layer_is_named():
    model = nn.Sequential(nn.Conv2d(3, 48, 1), nn.GLU(1), nn.Conv2d(24, 8, 1), nn.Conv2d(8, 2, 1))
    with pytest.warns(MaskWarning, match="'2': it has too few channels to keep a multiple of 8"):
        maskconv.prune(model, 0.5, pattern=CoupledChannels(multiple=8))
    assert maskconv.shrink(model, IMAGES)[2].in_channels == 16
    with pytest.raises(ValueError, match="multiple"):
        CoupledChannels(multiple=0)


def test_compress_rounds_too():
    model = nn.Sequential(nn.Conv2d(3, 43, 1), nn.ReLU(), nn.Conv2d(43, 5, 1))
    maskconv.compress(model, [torch.randn(16, 3, 6, 6)], macs=0.4, pattern=CoupledChannels(multiple=8), progress=False)
    assert maskconv.shrink(model, IMAGES)[0].out_channels == 24


@dataclass(slots=True)
class Result:
    scores: torch.Tensor


@pytest.mark.parametrize(
    "finish",
    [torch.detach, Result, lambda y: y.argmax(1), lambda y: [SimpleNamespace(top=y[y > 1e9])], lambda y: y.softmax(1)],
    ids=["detached", "dataclass", "labels", "empty", "softmax"],
)
def test_outputs_of_any_kind_keep_their_channels(finish):
    model = maskconv.prune(Around(nn.ReLU(), finish), 0.5, pattern="channel", example_input=IMAGES)
    small = maskconv.shrink(model, IMAGES)
    assert [layer.out_channels for layer in (small.first, small.second, small.last)] == [8, 3, 3]


class Auxiliary(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 4, 1)
        self.extra = nn.Sequential(nn.Conv2d(16, 8, 4), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(8, 4))

    def forward(self, x):
        x = self.first(x).relu()
        if not self.training:
            return self.last(x)
        return self.last(x).mean((2, 3)) + self.extra(x)


def test_a_head_that_runs_only_in_training_is_cut_to_fit():
    small = halved(Auxiliary())
    assert (small.extra[0].weight.shape, small.extra[3].in_features) == ((4, 8, 4, 4), 4)
    model = maskconv.compress(Auxiliary(), [torch.randn(16, 3, 6, 6)], macs=0.4, pattern="channel", progress=False)
    small = maskconv.shrink(model, IMAGES[:1])
    assert small.first.out_channels == small.extra[0].in_channels < 16


class Unreached(Auxiliary):
    def forward(self, x, target=None):
        assert target is not None or not self.training
        return super().forward(x)


def test_channels_stay_for_a_head_that_the_example_does_not_reach():
    with pytest.raises(ValueError, match=r"'first': its channels may reach 'extra\.0', which never ran"):
        maskconv.prune(Unreached(), 0.5, pattern="channel", example_input=IMAGES)
    example = IMAGES, torch.zeros(2, 4)
    model = maskconv.prune(Unreached(), 0.5, pattern="channel", example_input=example)
    with pytest.warns(maskconv.NothingToShrink, match=r"'first': .*'extra\.0', which never ran"):
        maskconv.shrink(model, IMAGES).train()(*example)
    small = maskconv.shrink(model, example)
    assert small.first.out_channels == 8
    small.train()(*example)


class BySize(nn.Module):
    """Large images take another layer, which reads more channels than any tensor on the other path has."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 16, 1))
        self.heads = nn.ModuleList([nn.Conv2d(16, 4, 1), nn.Conv2d(32, 4, 3, padding=1)])

    def forward(self, x):
        x = self.body(x)
        return self.heads[1](torch.cat([x, x.relu()], 1)) if x.shape[-1] > 16 else self.heads[0](x)


def test_only_the_channels_next_to_an_unreached_layer_stay_until_an_input_reaches_it():
    large = torch.randn(1, 3, 20, 20)
    with pytest.warns(MaskWarning, match=r"'body\.2': its channels may reach 'heads\.1'"):
        few = maskconv.prune(BySize(), 0.5, pattern="channel", example_input=IMAGES)
    many = maskconv.prune(BySize(), 0.5, pattern=CoupledChannels(other_inputs=[large]), example_input=IMAGES)
    for model, others, widths in [(few, [], [4, 16]), (many, [large], [4, 8])]:
        small = maskconv.shrink(model, IMAGES, other_inputs=others)
        assert [layer.out_channels for layer in small.body[::2]] == widths
        torch.testing.assert_close([small(IMAGES), small(large)], [model(IMAGES), model(large)])
    with pytest.raises(TypeError, match="other_inputs must be a list"):
        maskconv.shrink(many, IMAGES, other_inputs=large)


def backbone():
    layers = nn.Sequential(nn.Conv2d(3, 16, 3, 4), FrozenBatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 64, 3, 2))
    layers.out_channels = 64
    return layers


def anchors(*ratios):
    return detection.anchor_utils.AnchorGenerator(((8,),), (ratios,))


@pytest.mark.parametrize(
    "build",
    [
        lambda **sizes: detection.FasterRCNN(
            backbone(), 3, rpn_anchor_generator=anchors(0.5, 1.0), rpn_post_nms_top_n_test=20, **sizes
        ),
        lambda **sizes: detection.RetinaNet(backbone(), 3, anchor_generator=anchors(0.5, 1), score_thresh=0, **sizes),
        lambda **sizes: detection.FCOS(backbone(), 3, anchor_generator=anchors(1.0), score_thresh=0, **sizes),
    ],
    ids=["Faster R-CNN", "RetinaNet", "FCOS"],
)
def test_a_detector_shrinks_reloads_and_trains(build):
    images = [torch.rand(3, 40, 48), torch.rand(3, 48, 40)]
    model = build(min_size=40, max_size=48).eval()
    full = copy.deepcopy(model)
    with pytest.warns(MaskWarning, match="roi_align") if hasattr(model, "roi_heads") else nullcontext():
        maskconv.prune(model, 0.5, pattern="channel", example_input=images)
    small = maskconv.shrink(model, images)
    convolutions = [layer for layer in small.modules() if isinstance(layer, nn.Conv2d)]
    assert sum(layer.weight.numel() for layer in convolutions) == sum(
        mask.sum() for mask in maskconv.get_masks(model).values()
    )
    assert (small.backbone[0].out_channels, convolutions[-1].in_channels) == (8, 32)
    loaded = maskconv.load_shrunk(full, small.state_dict())
    torch.testing.assert_close(loaded(images)[0]["scores"], model(images)[0]["scores"], rtol=1e-4, atol=1e-4)
    target = {"boxes": torch.tensor([[4.0, 4.0, 14.0, 14.0]]), "labels": torch.tensor([1])}
    sum(loaded.train()(images, [target] * 2).values()).backward()
    assert loaded.backbone[0].weight.grad.any()


@pytest.mark.cuda
def test_on_cuda():
    model, images = Around(nn.Sequential(FrozenBatchNorm2d(16), nn.GroupNorm(4, 16))).cuda(), IMAGES.cuda()
    small = maskconv.shrink(maskconv.prune(model, 0.5, pattern="channel", example_input=images), images)
    assert small.first.out_channels == 8
    torch.testing.assert_close(small(images), model(images), rtol=1e-2, atol=1e-2)


def test_synflow_takes_a_list_of_images():
    class Stacking(nn.Conv2d):
        def forward(self, images):
            return super().forward(torch.stack(images))

    model, plain = Stacking(3, 4, 3), nn.Conv2d(3, 4, 3)
    plain.load_state_dict(model.state_dict())
    found = maskconv.make_masks(model, 0.5, "synflow", example_input=list(IMAGES), iterations=2)
    torch.testing.assert_close(found, maskconv.make_masks(plain, 0.5, "synflow", example_input=IMAGES, iterations=2))


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 29)), max_size=40))
def test_components_are_scipys(pairs):
    left, right = torch.tensor(pairs, dtype=torch.int64).view(-1, 2).T
    _, labels = connected_components(coo_array(([1] * len(pairs), (left.numpy(), right.numpy())), (30, 30)), False)
    assert components(30, [(left, right)]).tolist() == [labels.tolist().index(label) for label in labels]
