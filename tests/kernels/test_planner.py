"""The choice of kernel, and the life of a plan."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import maskconv


def structured_mask(shape):
    mask = torch.rand(shape) < 0.5
    mask[torch.randperm(shape[0])[:3]] = False
    return mask


@pytest.fixture(params=["compact", "sparse"])
def layer(request):
    return maskconv.MaskedConv2d(6, 8, 3, padding=1, mask=structured_mask((8, 6, 3, 3)), kernel=request.param)


@pytest.fixture
def x():
    return torch.randn(2, 6, 5, 5, requires_grad=True)


def expression(layer, x):
    return F.conv2d(x, torch.where(layer.mask, layer.weight, 0), layer.bias, padding=1)


def plan_of(layer, x):
    return layer(x).grad_fn.settings.plan


CHANGES = {
    "set_mask": lambda layer, mask: layer.set_mask(mask),
    "assignment": lambda layer, mask: setattr(layer, "mask", mask),
    "in place": lambda layer, mask: layer.mask.copy_(mask),
    "through data": lambda layer, mask: layer.mask.data.copy_(mask),
    "new data": lambda layer, mask: setattr(layer.mask, "data", mask),
    "through numpy": lambda layer, mask: layer.mask.numpy().__setitem__(..., mask.numpy()),
    "load_state_dict": lambda layer, mask: layer.load_state_dict(layer.state_dict() | {"mask": mask}),
    "to": lambda layer, mask: layer.to(memory_format=torch.channels_last),
}


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_the_mask_renews_the_plan(layer, x, change):
    before = plan_of(layer, x)
    CHANGES[change](layer, structured_mask(layer.weight.shape))
    assert plan_of(layer, x) not in (before, None)
    torch.testing.assert_close(layer(x), expression(layer, x))


def test_a_plan_lasts_as_long_as_its_mask(layer, x):
    plan = weakref.ref(plan_of(layer, x))
    layer.mask.copy_(layer.mask.clone())  # as a broadcast of buffers does
    assert plan_of(layer, x) is plan()
    layer.set_mask(None)
    gc.collect()
    assert plan() is None


@pytest.mark.cuda
def test_a_plan_on_a_device_sees_a_write_through_data():
    layer = maskconv.MaskedConv2d(6, 8, 3, mask=torch.arange(8).view(8, 1, 1, 1) < 4, kernel="compact").cuda()
    x = torch.randn(2, 6, 5, 5).cuda()
    assert plan_of(layer, x) is plan_of(layer, x) is not None
    layer.mask.data.fill_(True)
    layer.weight.data.normal_()
    torch.testing.assert_close(layer(x), expression(layer, x), rtol=1e-2, atol=1e-2)  # TF32


@pytest.mark.parametrize("dtype", [torch.bool, torch.float32])
def test_the_functional_form_keeps_and_renews_plans_too(layer, x, dtype):
    mask = layer.mask.to(dtype)

    def function(x):
        return maskconv.masked_conv2d(x, layer.weight, layer.bias, padding=1, mask=mask, kernel=layer.kernel)

    assert plan_of(function, x) is plan_of(function, x) is not None
    mask[:] = layer.mask[:] = True
    torch.testing.assert_close(function(x), expression(layer, x))


def test_saved_tensors_of_another_dtype_never_reach_the_machine_code(layer, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.half() if t.is_floating_point() else t, lambda t: t):
        y = layer(x)
    with pytest.raises(RuntimeError, match=r"(?i)half|type"):
        y.sum().backward()


def test_a_plan_made_in_inference_mode_serves_training(layer, x):
    with torch.inference_mode():
        layer(x)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sum(), [x, layer.weight]) for y in (layer(x), expression(layer, x)))
    )


def test_plans_are_not_stored(layer, x):
    size, keys = len(pickle.dumps(layer)), set(layer.state_dict())
    assert layer.kernel_name == "dense"
    layer(x)
    assert layer.kernel_name == layer.kernel
    assert (len(pickle.dumps(layer)), set(layer.state_dict())) == (size, keys)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))


def counted(layer, x):
    with FlopCounterMode(display=False) as counter:
        y = layer(x)
    assert counter.get_total_flops() == 2 * y.numel() * layer.weight[0].numel()
    return y


MODES = {
    "compile": lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager")(x),
    "export": lambda layer, x: torch.export.export(layer, (x,)).module()(x),
    "fx": lambda layer, x: torch.fx.symbolic_trace(layer)(x),
    "vmap": lambda layer, x: torch.vmap(layer)(x),
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "dispatch mode": counted,
}


@pytest.mark.parametrize("mode", MODES)
def test_a_planned_layer_works_under_the_rest_of_torch(layer, x, mode):
    layer(x)
    actual, expected = MODES[mode](layer, x), expression(layer, x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (actual, expected)))


def test_meta_tensors_take_the_dense_kernel(layer, x):
    assert layer.to("meta")(x.to("meta")).shape == (2, 8, 5, 5)
    assert layer.kernel_name == "dense"


@pytest.mark.parametrize(
    ("channels", "size", "groups", "density", "expected"),
    [
        (128, 8, 1, 0.1, "sparse"),
        (128, 8, 1, 0.98, "dense"),
        (128, 8, 128, 0.5, "dense"),
        (4, 4, 1, 0.1, "dense"),
    ],
)
def test_auto_goes_by_shape_and_density(channels, size, groups, density, expected):
    layer = maskconv.MaskedConv2d(channels, channels, 3, padding=1, groups=groups)
    layer.set_mask(torch.rand(layer.weight.shape) < density)
    layer(torch.randn(32, channels, size, size))
    assert layer.kernel_name == expected


@pytest.mark.parametrize(
    ("settings", "shape", "density", "dtype"),
    [
        ({"kernel_size": 7, "padding": 3, "groups": 256}, (32, 256, 14, 14), 0.7, torch.float32),
        ({"kernel_size": 3, "padding": 1, "groups": 256, "stride": 2}, (8, 256, 32, 32), 0.7, torch.bfloat16),
        ({"kernel_size": 1}, (256, 1024, 2, 2), 0.5, torch.bfloat16),
    ],
)
def test_auto_avoids_a_slow_dense_weight_gradient_only_in_training(monkeypatch, settings, shape, density, dtype):
    monkeypatch.setattr(maskconv.kernels.dense, "cpu_has_bfloat16", lambda: True)
    monkeypatch.setattr(maskconv.kernels.dense, "cpu_has_matrix_units", lambda: False)
    layer = maskconv.MaskedConv2d(shape[1], shape[1], **settings).to(dtype)
    layer.set_mask(torch.rand(layer.weight.shape) < density)
    x = torch.randn(shape, dtype=dtype).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        layer(x)
    assert layer.kernel_name == "dense"
    layer(x)
    assert layer.kernel_name == "sparse"


def test_auto_skips_taps_that_meet_only_padding():
    layer = maskconv.MaskedConv2d(512, 512, 3, padding=1, mask=torch.ones(()))
    layer(torch.randn(32, 512, 1, 1))
    assert layer.kernel_name != "dense"


def test_a_layer_without_a_mask_stays_dense(layer, x):
    layer.set_mask(None)
    assert torch.equal(layer(x), F.conv2d(x, layer.weight, layer.bias, padding=1))
    assert layer.kernel_name == "dense"


@pytest.mark.parametrize(
    "call",
    [
        lambda: maskconv.MaskedConv2d(1, 1, 1, kernel="fast"),
        lambda: maskconv.convert(nn.Conv2d(1, 1, 1), kernel="fast"),
        lambda: maskconv.masked_conv2d(torch.ones(1, 1, 1), torch.ones(1, 1, 1, 1), kernel="fast"),
    ],
)
def test_an_unknown_kernel_is_named(call):
    with pytest.raises(ValueError, match=r"'fast'.*auto, dense, compact, sparse"):
        call()


def test_importing_the_package_does_not_load_numba():
    subprocess.run([sys.executable, "-c", "import sys, maskconv; sys.exit('numba' in sys.modules)"], check=True)


class Shifted:
    """A plan whose results show that it ran."""

    name = "shifted"

    def __init__(self, call):
        self.mask, self.geometry = torch.tensor(call.mask.copy()), call.geometry

    def forward(self, input, weight, bias):
        return torch.convolution(input, weight * self.mask, bias, *self.geometry) + 1

    def backward(self, grad_output, input, weight, needed):
        return None


@pytest.mark.parametrize(
    ("kernel", "cost", "supported", "runs"),
    [
        ("shifted", 1e30, True, True),
        ("shifted", 0, False, False),
        ("auto", 0, True, True),
        ("auto", 0, False, False),
        ("auto", 1e30, True, False),
    ],
)
def test_a_registered_kernel_runs_when_named_or_cheapest(monkeypatch, configure, kernel, cost, supported, runs):
    entry = maskconv.kernels.Kernel(lambda input: supported, lambda call: cost, Shifted)
    monkeypatch.setitem(maskconv.kernels.REGISTRY, "shifted", entry)
    assert configure(f"kernel={kernel}").kernel == kernel
    layer = maskconv.MaskedConv2d(32, 32, 3, padding=1, mask=torch.rand(32, 32, 3, 3) < 0.98, kernel=kernel)
    x = torch.randn(16, 32, 8, 8, requires_grad=True)
    actual, expected = layer(x), expression(layer, x)
    assert layer.kernel_name == ("shifted" if runs else "dense")
    torch.testing.assert_close(actual, expected + runs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (actual, expected)))
