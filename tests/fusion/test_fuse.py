"""Fused models against the same models layer by layer, in double precision where rounding could hide a fault."""

import copy
import io
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchvision.ops import FrozenBatchNorm2d

import maskconv
from maskconv.checks.twinning.fused import compare_fused
from maskconv.kernels import batch_norm, sparse
from maskconv.kernels.activation import IDENTITY, Activation


def close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(
        actual, expected.to(actual.dtype), rtol=0, atol=tolerance * max(1e-2, expected.abs().max().item())
    )


def randomised(model):
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d | FrozenBatchNorm2d):
            for name, tensor in norm.state_dict().items():
                if tensor.is_floating_point():
                    tensor.uniform_(*((0.5, 1.5) if name in ("weight", "running_var") else (-0.5, 0.5)))
    return model


def block(channels=8, sparsity=0.6):
    model = nn.Sequential(nn.Conv2d(3, channels, 3), nn.BatchNorm2d(channels), nn.ReLU(), nn.Conv2d(channels, 4, 1))
    return maskconv.prune(randomised(model), sparsity, budget="uniform", kernel="sparse")


ACTIVATIONS = [nn.Identity(), nn.ReLU(inplace=True), F.relu, nn.ReLU6(), nn.Hardtanh(-0.3, 0.4), nn.Tanh()]
ACTIVATIONS += [nn.SiLU(inplace=True), nn.Hardswish(), nn.GELU(), nn.GELU("tanh"), nn.LeakyReLU(0.1)]
NORMS = [
    nn.Identity,
    nn.BatchNorm2d,
    nn.BatchNorm2d,
    FrozenBatchNorm2d,
    lambda channels: nn.BatchNorm2d(channels, affine=False, momentum=None),
    lambda channels: nn.BatchNorm2d(channels, track_running_stats=False),
]
STEP = st.fixed_dictionaries(
    {
        "source": st.sampled_from([-1, -1, -1, 0, 1]),
        "other": st.integers(0, 5),
        "join": st.sampled_from([None, None, "add", "iadd", "into", "cat", "broadcast", "view", "after"]),
        "filters": st.sampled_from([(1, 0, 1), (3, 1, 1), (3, "same", 2), ((1, 2), "same", 1), None]),
        "depthwise": st.sampled_from([False, False, False, True]),
        "bias": st.booleans(),
        "norm": st.sampled_from(NORMS),
        "keeps_statistics": st.sampled_from([False, False, False, True]),
        "activation": st.sampled_from(ACTIVATIONS),
        "hooked": st.sampled_from([None, None, None, None, "convs", "norms"]),
    }
)


class Drawn(nn.Module):
    """A stem of some stride, then steps that each take earlier results."""

    def __init__(self, steps, width, stride):
        super().__init__()
        self.steps, self.stem = lambda: steps, nn.Conv2d(3, width, 3, stride, 1)
        self.convs, self.norms = nn.ModuleList(), nn.ModuleList()
        for step in steps:
            size, padding, dilation = step["filters"] or (1, 0, 1)
            wide = width * (2 if step["join"] == "cat" else 1)
            conv = nn.Conv2d(wide, width, size, 1, padding, dilation, width if step["depthwise"] else 1, step["bias"])
            self.convs.append(conv if step["filters"] or wide > width else nn.Upsample(scale_factor=1))
            self.norms.append(step["norm"](width))
            if step["hooked"]:
                getattr(self, step["hooked"])[-1].register_forward_hook(lambda _, __, output: 2 * output)

    def train(self, mode=True):
        super().train(mode)
        for step, norm in zip(self.steps(), self.norms, strict=True):
            norm.train(mode and not step["keeps_statistics"])
        return self

    def forward(self, x):
        results = [self.stem(x)]
        for step, conv, norm in zip(self.steps(), self.convs, self.norms, strict=True):
            x, other = (results[step[key] % len(results)] for key in ("source", "other"))
            y = norm(conv(torch.cat([x, other], 1) if step["join"] == "cat" else x))
            if step["join"] == "add":
                y = other + y
            elif step["join"] == "iadd":
                y += other
            elif step["join"] == "into":
                held = alias = other * 1
                alias += y
                y = held
            elif step["join"] == "broadcast":
                y = y + other.mean((2, 3), keepdim=True)
            elif step["join"] == "view":
                y = y.view(y.size(0), -1).roll(1, 1).view_as(y)
            y = step["activation"](y)
            results.append(other + y if step["join"] == "after" else y)
        return {"last": results[-1], "first": results[1]}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=20)
@given(
    steps=st.lists(STEP, min_size=2, max_size=3),
    width=st.sampled_from([3, 8, 19]),
    stride=st.sampled_from([1, 2]),
    shape=st.tuples(st.sampled_from([2, 5]), st.just(3), st.sampled_from([3, 8]), st.sampled_from([4, 13])),
    kernel=st.sampled_from(["sparse", "sparse", "auto", "restored"]),
    autocast=st.sampled_from([False, False, True]),
)
def test_any_small_graph_equals_the_unfused_one(steps, width, stride, shape, kernel, autocast):
    torch.manual_seed(0)
    model = randomised(Drawn(steps, width, stride))
    maskconv.prune(model, 0.4, budget="uniform", kernel=kernel.replace("restored", "auto"))
    reference = maskconv.convert(copy.deepcopy(model), kernel="dense").double()
    if kernel == "restored":
        maskconv.restore(model), maskconv.restore(reference)
    x = torch.randn(shape, requires_grad=True)
    fast, lowered = maskconv.Fused(model), copy.deepcopy(reference).float()

    def results(net, x, training):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast), torch.set_grad_enabled(training):
            outputs = list(net.train(training)(x).values())
        assert all(each.is_contiguous() for each in outputs)
        directions = [torch.arange(each.numel()).sin().view_as(each).to(each) for each in outputs]
        leaves = [x, *net.parameters()]
        gradients = torch.autograd.grad(outputs, leaves, directions, materialize_grads=True) if training else outputs
        return [torch.cat([each.flatten() for each in part]) for part in (outputs, gradients)]

    for training in True, False:
        expected = results(reference, x.double(), training)
        for found, wanted, stock in zip(
            results(fast, x, training), expected, results(lowered, x, training), strict=True
        ):
            assert found.dtype == stock.dtype
            if autocast:  # about as near to the truth as torch's own layers in bfloat16
                assert (found - wanted).norm() < 2 * (stock - wanted).norm() + 2**-8 * wanted.norm()
            else:
                close(found, wanted)
    tolerance = 1e-2 if autocast else 1e-5
    torch.testing.assert_close(fast.state_dict(), reference.state_dict(), check_dtype=False, rtol=1e-4, atol=tolerance)
    assert id(model.stem.weight) in fast._graphs.store.packed


class UNet(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.down, self.middle, self.up = (
            nn.Sequential(
                *(nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()),
                *(nn.Conv2d(after, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()),
            )
            for before, after in ((3, width), (width, 2 * width), (2 * width, width))
        )
        self.spread, self.head = nn.ConvTranspose2d(2 * width, width, 2, 2), nn.Conv2d(width, 2, 1)

    def forward(self, x):
        skip = self.down(x)
        x = self.spread(self.middle(F.max_pool2d(skip, 2)))
        if x.shape != skip.shape:
            x = F.interpolate(x, skip.shape[2:])
        return self.head(self.up(torch.cat([skip, x], 1)))


class YoloBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.split, self.first, self.second, self.join = (
            torchvision.ops.Conv2dNormActivation(*sizes, activation_layer=nn.SiLU)
            for sizes in ((3, 16, 1), (8, 8, 3), (8, 8, 3), (24, 8, 1))
        )

    def forward(self, x):
        parts = list(self.split(x).chunk(2, 1))
        return self.join(torch.cat([*parts, parts[1] + self.second(self.first(parts[1]))], 1))


def resnext():
    shortcut = nn.Sequential(nn.Conv2d(16, 64, 1, 2, bias=False), nn.BatchNorm2d(64))
    blocks = (torchvision.models.resnet.Bottleneck(*each, 4, 16) for each in ((16, 16, 2, shortcut), (64, 16, 1, None)))
    return nn.Sequential(nn.Conv2d(3, 16, 3, 2), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 5))


def efficientnet():
    blocks = torchvision.models.efficientnet
    block = blocks.MBConv(blocks.MBConvConfig(4, 3, 1, 8, 8, 1), 0, nn.BatchNorm2d)
    return nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), block, nn.Dropout(0.2))


# The real architectures' code, with few blocks.
MODELS = {
    "resnext": resnext,
    "densenet": lambda: torchvision.models.DenseNet(8, (2,), 16, num_classes=5),
    "efficientnet": efficientnet,
    "unet": UNet,
    "yolo": YoloBlock,
}


@pytest.mark.parametrize("name", MODELS)
def test_real_architectures_train_and_infer_as_before(name):
    model = maskconv.prune(randomised(MODELS[name]()), 0.8, budget="uniform", kernel="sparse")
    reference, x = maskconv.convert(copy.deepcopy(model), kernel="dense").double(), torch.randn(4, 3, 35, 41)
    fast = maskconv.fuse(model, x)

    def run(net, x):
        torch.manual_seed(1)
        return net(x)

    actual, expected = run(fast, x), run(reference, x.double())
    close(actual, expected)
    direction = torch.randn(actual.shape)
    actual.backward(direction), expected.backward(direction.double())
    found, wanted = (torch.cat([each.grad.flatten() for each in net.parameters()]) for net in (model, reference))
    # By the norm, as a ReLU whose input rounds to the other side of zero changes single gradients.
    assert (found - wanted).norm() < 5e-3 * wanted.norm()
    torch.testing.assert_close(fast.state_dict(), reference.state_dict(), check_dtype=False, rtol=1e-4, atol=1e-5)
    with torch.inference_mode():
        close(run(fast.eval(), x[:1]), run(reference.eval(), x[:1].double()))
        layers = maskconv.summary(fast, x[:1]).layers
    rows = [row for row in layers.values() if len(row.shape) == 4 and row.name != "spread"]
    assert {row.kernel for row in rows} == {"sparse"}
    assert sum("norm" in row.fusion for row in rows) >= 0.4 * len(rows)
    assert name != "yolo" or layers["second.0"].fusion == "norm + activation + sum"


def fused_step(model, x):
    model(x).square().sum().backward()
    torch.optim.SGD(model.parameters(), 0.01, fused=True).step()


def live(layer):
    return layer.mask.flatten().nonzero().flatten().tolist()


CHANGES = {
    "in place": lambda model, x: model[0].weight.detach().view(-1)[int(model[0].mask.byte().argmax())].add_(1),
    "through data": lambda model, x: model[0].weight.data.mul_(2),
    "one filter through data": lambda model, x: model[3].weight.data[2].zero_(),
    "a threshold through data": lambda model, x: model[3].weight.data.copy_(F.hardshrink(model[3].weight, 0.3)),
    "one weight through NumPy": lambda model, x: model[3].weight.detach().numpy().reshape(-1).put(live(model[3])[3], 2),
    "new data": lambda model, x: setattr(model[0].weight, "data", torch.randn(8, 3, 3, 3)),
    "a new parameter": lambda model, x: setattr(model[3], "bias", nn.Parameter(torch.ones(4))),
    "a fused optimizer": fused_step,
    "a checkpoint": lambda model, x: model.load_state_dict(block().state_dict()),
    "a new mask": lambda model, x: model[0].set_mask(model[0].mask.roll(1, 0)),
    "no mask": lambda model, x: (model[0].set_mask(None), model[0].weight.data.add_(1)),
    "a mask in place": lambda model, x: model[0].mask[:, 1].zero_(),
    "a mask through data": lambda model, x: model[0].mask.data[5:].zero_(),
    "statistics": lambda model, x: model[1].running_mean.data.add_(1),
    "recalibration": lambda model, x: maskconv.recalibrate(model, [3 * x]),
    "a setting": lambda model, x: setattr(model[1], "eps", 1.0),
    "a mode": lambda model, x: model[1].train(),
    "a stride": lambda model, x: setattr(model[0], "stride", 4),
    "a transform": lambda model, x: setattr(model[0], "weight_transform", torch.sign),
    "a module": lambda model, x: model.__setitem__(2, nn.Tanh()),
    "a hook": lambda model, x: model[1].register_forward_hook(lambda _, __, output: -output),
    "a forward": lambda model, x: setattr(model[2], "forward", torch.tanh),
    "shared memory": lambda model, x: model.share_memory()[0].weight.data.mul_(2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_is_followed(change):
    model, x = block().eval(), torch.randn(2, 3, 6, 6)
    fast = maskconv.fuse(model, x)
    with torch.no_grad():
        before = fast(x)
    CHANGES[change](model, x)
    with torch.no_grad():
        assert not torch.allclose(model(x), before)
        close(fast(x), model(x))


@torch.no_grad()
def test_a_hook_on_all_modules_is_followed():
    model, x = block().eval(), torch.randn(2, 3, 6, 6)
    fast = maskconv.fuse(model, x)
    with nn.modules.module.register_module_forward_hook(lambda module, _, y: -y if module is model[1] else y):
        close(fast(x), model(x))


@torch.no_grad()
def test_a_frozen_model_is_a_copy_that_stays_in_evaluation_mode():
    model, other, x = block(), block().eval(), torch.randn(2, 3, 6, 6)
    with torch.inference_mode():
        frozen = maskconv.fuse(model, x, frozen=True)
    expected = copy.deepcopy(model).eval()(x)
    assert model.training
    model[0].weight.mul_(2)
    close(frozen.train()(x), expected)
    assert not any(each.requires_grad for each in frozen.parameters())
    assert not copy.deepcopy(frozen).train().training
    frozen.unfused[3].weight.mul_(2)
    close(frozen(x), expected)
    for layer in 0, 3:
        other[layer].set_mask(model[layer].mask)
    frozen.load_state_dict({name: each for name, each in other.state_dict().items() if not name.endswith("mask")})
    close(frozen(x), other(x))


@pytest.mark.parametrize("kernel", ["sparse", "dense"])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_input_spreads_as_in_the_dense_expression(kernel, value):
    model, x = maskconv.convert(block(), kernel=kernel).eval(), torch.randn(2, 3, 6, 6)
    x[1, 1, 0, 0] = value
    with torch.no_grad():
        assert model(x).isnan().any()
        torch.testing.assert_close(maskconv.fuse(model, x)(x), model(x), equal_nan=True)


def test_threads_share_one_model():
    model = block(channels=40).eval()
    inputs = [torch.randn(1 + index % 2, 3, 24, 24) for index in range(4)]
    fast, start = maskconv.fuse(model, inputs[0]), threading.Barrier(4)

    @torch.no_grad()
    def serve(x):
        start.wait()
        return torch.stack([fast(x) for _ in range(10)])

    with ThreadPoolExecutor(4) as pool:
        for x, outputs in zip(inputs, list(pool.map(serve, inputs)), strict=True):
            close(outputs, model(x).detach().expand_as(outputs))


def test_distributed_training_gives_the_models_gradients():
    model, x = block(), torch.randn(2, 3, 6, 6)
    reference = copy.deepcopy(model)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = nn.parallel.DistributedDataParallel(maskconv.fuse(model, x))
        for net in [wrapped, reference] * 3:  # it sorts its buckets anew in the second step
            net(x).square().sum().backward()
    finally:
        torch.distributed.destroy_process_group()
    close(*(torch.cat([each.grad.flatten() for each in net.parameters()]) for net in (model, reference)))


def test_several_cores_share_one_tile(monkeypatch):
    model, x = block(channels=70).eval(), torch.randn(1, 3, 6, 6)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with torch.no_grad():
        close(maskconv.fuse(model, x)(x), maskconv.restore(copy.deepcopy(model))(x))


def test_it_is_the_same_model():
    model, x = block(), torch.randn(2, 3, 6, 6)
    fast = maskconv.fuse(model, x)
    assert [*map(id, fast.parameters())] == [*map(id, model.parameters())]
    assert list(fast.state_dict()) == list(model.state_dict())
    other = block()
    fast.load_state_dict(other.state_dict())
    assert torch.equal(model[0].mask, other[0].mask)
    assert not fast.eval().training
    assert not model.training
    torch.save(fast, file := io.BytesIO())
    for twin in copy.deepcopy(fast), torch.load(io.BytesIO(file.getvalue()), weights_only=False):
        assert isinstance(twin, maskconv.Fused)
        assert next(twin.parameters()) is not model[0].weight
        close(twin(x), model(x))
    close(fast.double()(x.double()), other.eval()(x))


def test_a_compact_file_leads_to_the_sparse_kernel(tmp_path):
    def network():
        return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU()).eval()

    pruned, model, x = maskconv.prune(network(), 0.9), network(), torch.randn(1, 64, 56, 56)
    maskconv.save_compact(pruned, tmp_path / "model.pt")
    model.load_state_dict(maskconv.load_compact(tmp_path / "model.pt"))
    fast = maskconv.fuse(model, x)
    row = maskconv.summary(fast, x).layers["0"]
    assert (row.kernel, row.fusion) == ("sparse", "norm + activation")
    assert maskconv.summary(maskconv.fuse(network(), x), x).layers["0"].kernel == "dense"
    with torch.no_grad():
        close(fast(x), pruned(x))


def test_activations_between_convolutions_are_not_kept(monkeypatch):
    model, x, inputs = block().append(nn.BatchNorm2d(4)), torch.randn(4, 3, 8, 8), []
    forward = sparse.SparsePlan.forward
    monkeypatch.setattr(
        sparse.SparsePlan,
        "forward",
        lambda plan, input, *rest: inputs.append(weakref.ref(input.untyped_storage())) or forward(plan, input, *rest),
    )
    for net, is_kept in (model, True), (maskconv.fuse(model, x), False):
        output = net(x)
        assert (inputs[-1]() is not None) == is_kept
        output.sum().backward()


def test_a_weight_changed_before_the_backward_pass_is_an_error():
    model, x = block(), torch.randn(2, 3, 6, 6)
    output = maskconv.fuse(model, x)(x)
    model[3].weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()


def test_a_constant_channel_is_normalised_exactly():
    model, x = block(channels=16)[:3], torch.randn(60, 3, 32, 32)
    model[0].set_mask(model[0].mask & (torch.arange(16) > 3).view(-1, 1, 1, 1))
    close(maskconv.Fused(model)(x), copy.deepcopy(model).double()(x.double()), 1e-6)


def test_second_derivatives_and_other_modes():
    model, x = block(), torch.randn(2, 3, 6, 6, requires_grad=True)
    fast = maskconv.fuse(model, x)

    def penalty_gradients(net):
        (slope,) = torch.autograd.grad(net(x).square().sum(), x, create_graph=True)
        return torch.cat([each.flatten() for each in torch.autograd.grad(slope.square().sum(), [*net.parameters()])])

    close(penalty_gradients(fast), penalty_gradients(model))
    fast.eval()
    close(torch.func.grad(lambda x: fast(x).sum())(x), torch.autograd.grad(model(x).sum(), x)[0])
    close(torch.compile(fast, fullgraph=True, backend="eager")(x), model(x))


@pytest.mark.parametrize(
    ("fault", "kernel"),
    [(None, "auto"), (None, "sparse"), ("repeat", "sparse"), ("backward", "auto"), ("backward", "sparse")],
)
def test_the_twin_checks_the_fused_path(fault, kernel, monkeypatch):
    stock, x = MODELS["resnext"](), torch.randn(4, 3, 33, 33)
    fast = maskconv.fuse(maskconv.prune(copy.deepcopy(stock), 0.8, budget="uniform", kernel=kernel), x)
    if fault:  # the activation is forgotten
        right = getattr(batch_norm, fault)
        monkeypatch.setattr(
            batch_norm, fault, lambda *args: right(*(IDENTITY if type(a) is Activation else a for a in args))
        )
    report = maskconv.twin(stock, fast, [(x, torch.arange(4))])
    assert [finding.cause for finding in report.findings] == ["a fault in maskconv.fuse"] * bool(fault)


def test_the_twin_does_not_blame_fusion_for_a_loss_that_is_not_finite():
    fast, x = maskconv.Fused(block()), torch.randn(2, 3, 6, 6)
    assert not list(compare_fused(fast, lambda net: net(x).sum() * torch.nan, 1e-4))


def test_bad_input():
    model, x = block().eval(), torch.randn(2, 3, 6, 6)
    with pytest.raises(TypeError, match="Fuse the model inside it"):
        maskconv.fuse(nn.DataParallel(model), x)
    with pytest.raises(RuntimeError, match="to have 3 channels"):
        maskconv.fuse(model, x[:, :2])
    with torch.no_grad():
        close(maskconv.fuse(model, x)(x[0:0]).sum(), torch.zeros(()))
