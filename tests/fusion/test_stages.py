"""One stage at a time, without a capture, against torch's operations in double precision."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import maskconv
from maskconv.fusion.stage import Stage, Store
from maskconv.kernels import Geometry, activation, batch_norm, buffers, sparse
from maskconv.kernels.activation import Activation

ACTIVATIONS = {
    "none": (Activation(), lambda x: x),
    "relu": (Activation(activation.CLAMP, 0, math.nan), F.relu),
    "hardtanh": (Activation(activation.CLAMP, -0.5, 0.75), lambda x: F.hardtanh(x, -0.5, 0.75)),
    "leaky": (Activation(activation.LEAKY, 0.1), lambda x: F.leaky_relu(x, 0.1)),
    "hardswish": (Activation(activation.HARDSWISH), F.hardswish),
    "silu": (Activation(activation.SILU), F.silu),
    "gelu": (Activation(activation.GELU), F.gelu),
    "gelu by tanh": (Activation(activation.GELU_BY_TANH), lambda x: F.gelu(x, approximate="tanh")),
}


def error(found, wanted):
    return float((found - wanted).detach().norm() / wanted.detach().norm().clamp_min(1e-2))


@settings(max_examples=200)
@given(
    name=st.sampled_from(list(ACTIVATIONS)),
    sums=st.sampled_from([None, "before", "after"]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    mode=st.sampled_from(["training", "training", "inference", "inference", "second derivatives"]),
    kernel=st.sampled_from(["sparse", "sparse", "dense"]),
    shape=st.tuples(*map(st.sampled_from, ([1, 3], [3, 16, 21], [1, 2, 4, 9], [2, 3, 4, 17]))),
    filters=st.tuples(st.sampled_from([5, 16, 35]), st.sampled_from([1, 3]), st.sampled_from([1, 1, 2])),
    streamed=st.booleans(),
)
def test_a_stage_equals_its_operations(name, sums, dtype, mode, kernel, shape, filters, streamed):
    torch.manual_seed(0)
    (ours, stock), (channels, size, stride), trains = ACTIVATIONS[name], filters, mode != "inference"
    layer = maskconv.prune(nn.Conv2d(shape[1], channels, size, stride, size // 2), 0.5, kernel=kernel)

    def exact_in_dtype(*shape):
        return torch.randn(shape).to(dtype).float()

    x = exact_in_dtype(shape[0] + 4 * trains, *shape[1:]).to(dtype)
    layer.weight.data, layer.bias.data = exact_in_dtype(*layer.weight.shape) / 4, exact_in_dtype(channels)
    gain, offset, mean, variance = 1 + torch.rand(channels), torch.randn(channels), *(0.5 + torch.rand(2, channels))
    residual = exact_in_dtype(*layer(x.float()).shape).to(dtype)
    leaves = [each.requires_grad_() for each in (x, layer.weight, gain, offset, *[residual] * bool(sums))]

    def rounded(value):  # as a convolution's output is, before a pass of its own
        return value + (value.to(dtype) - value).detach() if trains or kernel == "dense" else value

    statistics, weight = [mean.double(), variance.double()], torch.where(layer.mask, layer.weight, 0).double()
    bias = layer.bias.double().view(-1, 1, 1)
    expected = F.conv2d(x.double(), weight, None, stride, size // 2)
    expected = rounded(expected + bias) if trains else rounded(expected) + bias
    expected = F.batch_norm(expected, *statistics, gain.double(), offset.double(), trains, 0.1, 1e-3)
    expected = stock(expected + residual * (sums == "before")) + residual * (sums == "after")

    geometry = Geometry(layer.stride, layer.padding, (1, 1), False, (0, 0), 1)
    stage = Stage(Store(False), dtype, geometry, layer, trains, ours._replace(precedes_sum=sums == "after"))
    with pytest.MonkeyPatch.context() as patch:
        for module in batch_norm, sparse:
            patch.setattr(module, "STREAMED_BYTES", 0 if streamed else 1 << 30)
        patch.setattr(buffers, "_LEAST_TRANSIENT", 0 if streamed else 1 << 30)
        with torch.set_grad_enabled(trains), torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16):
            norm = gain, offset, mean, variance, 1e-3, 0.1
            actual = stage.run(x, residual if sums else None, layer.weight, layer.mask, layer.bias, *norm)
        assert actual.dtype == dtype
        assert error(actual, expected) < (2**-8 if dtype == torch.bfloat16 else 1e-5)
        assert max(map(error, (mean, variance), statistics)) < (1e-3 if dtype == torch.bfloat16 else 1e-6)
        if not trains:
            return
        direction, is_second = exact_in_dtype(*actual.shape), mode == "second derivatives" and dtype == torch.float32

        def gradients(output):
            found = torch.autograd.grad(output, leaves, direction.to(output.dtype), create_graph=is_second)
            if is_second:
                found = torch.autograd.grad(found[0].square().sum(), leaves, materialize_grads=True)
            return torch.cat([each.flatten().double() for each in found])

        assert error(gradients(actual), gradients(expected)) < (2e-5 if dtype == torch.float32 else 2**-6)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_over_the_whole_range(name):
    ours, stock = ACTIVATIONS[name]
    x = torch.cat([torch.linspace(-12, 12, 997), torch.tensor([-1e6, -200, -90, 0, 90, 200, 1e6, math.nan])])
    stage = Stage(Store(False), torch.float32, Geometry((1, 1), (0, 0), (1, 1), False, (0, 0), 1), activation=ours)
    weight = nn.Parameter(torch.ones(9, 1, 1, 1), requires_grad=False)
    actual = stage.run(x.view(1, 1, 1, -1), None, weight, None, None)
    torch.testing.assert_close(
        actual, stock(x.double()).float().expand_as(actual), rtol=1e-6, atol=1e-6, equal_nan=True
    )
