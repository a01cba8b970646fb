"""The Function against the stock expression and finite differences."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize, prune
from torch.utils._python_dispatch import TorchDispatchMode

import maskconv

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@st.composite
def layer_pairs(draw):
    """A stock layer, its masked twin and an input, over everything that the stock layer takes."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    dims, groups = draw(st.sampled_from([2, 2, 1, 3])), draw(st.integers(1, 2))
    transposed = draw(st.sampled_from([False, False, False, True]))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * dims))

    kernel, dilation = sizes(1, 3 if dims < 3 else 2), sizes(1, 2)
    padding = sizes(0, 1) if transposed else draw(st.sampled_from(["same", "valid", sizes(0, 2)]))
    stride = (1,) * dims if padding == "same" else sizes(1, 2)
    options = {"groups": groups, "bias": draw(st.booleans()), "dtype": torch.float64}
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in stride)
    else:
        options["padding_mode"] = draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
    channels = groups * draw(st.integers(1, 2)), groups * draw(st.integers(1, 2))
    name = f"Conv{'Transpose' if transposed else ''}{dims}d"
    stock, masked = (
        cls(*channels, kernel, stride, padding, dilation=dilation, **options)
        for cls in (getattr(nn, name), getattr(maskconv, "Masked" + name))
    )
    masked.load_state_dict(stock.state_dict())
    batch = draw(st.sampled_from([(2,), (1,), (), (0,)]))
    size = [max(3, d * (k - 1) + 1) + extra for k, d, extra in zip(kernel, dilation, sizes(0, 1), strict=True)]
    x = torch.randn(*batch, channels[0], *size, dtype=torch.float64)
    if dims == 2 and batch and draw(st.booleans()):
        x = x.contiguous(memory_format=torch.channels_last)
        stock.to(memory_format=torch.channels_last)
        masked.to(memory_format=torch.channels_last)
    return stock, masked, x.requires_grad_()


def outputs_and_gradients(forward, x, layer):
    y = forward(x)
    grad_output = torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y)
    return y, *torch.autograd.grad(y, [x, *layer.parameters()], grad_output)


def under_mask(stock, mask):
    return lambda x: functional_call(stock, {"weight": torch.where(mask, stock.weight, 0)}, x)


@settings(max_examples=150)
@given(layer_pairs())
def test_equals_the_stock_expression_whatever_pruned_positions_hold(pair):
    stock, masked, x = pair
    mask = torch.rand(stock.weight.shape) > 0.5
    masked.set_mask(mask)
    with torch.no_grad():
        masked.weight[~mask] = float("nan")
    expected = outputs_and_gradients(under_mask(stock, mask), x, stock)
    torch.testing.assert_close(outputs_and_gradients(masked, x, masked), expected)


@settings(max_examples=150)
@given(layer_pairs(), st.sampled_from([torch.float64, torch.float32, torch.bfloat16, torch.float16]))
def test_without_a_mask_is_bit_for_bit_stock(pair, dtype):
    stock, masked, x = (item.to(dtype) for item in pair)
    actual, expected = outputs_and_gradients(masked, x, masked), outputs_and_gradients(stock, x, stock)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_stride=x.numel() > 0)


@settings(max_examples=100)
@given(layer_pairs())
def test_first_and_second_derivatives_match_finite_differences(pair):
    _, masked, x = pair
    masked.set_mask(torch.rand(masked.weight.shape) > 0.4)
    names, parameters = zip(*masked.named_parameters(), strict=True)

    def function(x, *values):
        return functional_call(masked, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(function, (x, *parameters), fast_mode=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, (x, *parameters), fast_mode=True)


@pytest.fixture
def tensors():
    x, w, b = (torch.randn(shape, requires_grad=True) for shape in [(2, 3, 6, 5), (4, 3, 3, 3), (4,)])
    return x, w, b, torch.rand(w.shape) > 0.5


def test_forward_adds_the_bias(tensors):
    x, w, b, mask = tensors
    y = maskconv.masked_conv2d(torch.zeros_like(x), w, b, mask=mask)
    assert torch.equal(y, b.view(1, 4, 1, 1).expand_as(y))


def test_input_gradient_uses_the_masked_weight(tensors):
    x, w, b, mask = tensors
    mask[:, 1] = False
    maskconv.masked_conv2d(x, w, b, mask=mask).sum().backward()
    assert not x.grad[:, 1].any()
    assert x.grad[:, 0].any()


def test_bias_gradient_reaches_the_bias(tensors):
    x, w, b, mask = tensors
    y = maskconv.masked_conv2d(x, w, b, mask=mask)
    grad_output = torch.randn_like(y)
    y.backward(grad_output)
    torch.testing.assert_close(b.grad, grad_output.sum((0, 2, 3)))


@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_pruned_gradient_is_zero_under_a_non_finite_grad_output(tensors, poison):
    x, w, b, mask = tensors
    y = maskconv.masked_conv2d(x, w, b, mask=mask)
    y.backward(torch.full_like(y, poison))
    assert (w.grad[~mask] == 0).all()
    assert not w.grad[mask].isfinite().any()


@pytest.mark.parametrize("wanted", [0, 1, 2])
def test_computes_only_the_gradients_asked_for(tensors, wanted):
    requested = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.convolution_backward.default:
                requested.append(list(args[-1]))
            return function(*args, **(kwargs or {}))

    inputs = [tensor.detach().requires_grad_(index == wanted) for index, tensor in enumerate(tensors[:3])]
    y = maskconv.masked_conv2d(*inputs, mask=tensors[3])
    with Spy():
        y.sum().backward()
    assert requested == [[index == wanted for index in range(3)]]


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.cuda),
        pytest.param("cuda", torch.float16, marks=pytest.mark.cuda),
    ],
)
def test_autocast_gives_the_stock_values_and_dtypes(device, dtype):
    stock = nn.Conv2d(3, 4, 3, device=device)
    masked = maskconv.MaskedConv2d(3, 4, 3, device=device)
    masked.load_state_dict(stock.state_dict())
    masked.set_mask(torch.rand(4, 3, 3, 3) > 0.5)
    x = torch.randn(2, 3, 6, 6, device=device, requires_grad=True)
    autocast = torch.autocast(device, dtype)
    actual = outputs_and_gradients(autocast(masked), x, masked)
    assert actual[0].dtype == dtype
    torch.testing.assert_close(actual, outputs_and_gradients(autocast(under_mask(stock, masked.mask)), x, stock))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("channels", [3, 32])  # a CPU clears small and large weights in different ways
def test_under_autocast_second_derivatives_are_the_expressions_whatever_is_pruned(device, channels):
    x, w = (torch.randn(shape).to(device) for shape in [(2, channels, 4, 4), (channels, channels, 3, 3)])
    mask = w > 0
    w = w.masked_fill(~mask, torch.nan).masked_fill(w < -1, torch.inf)
    inputs = x.requires_grad_(), w.requires_grad_()

    def derivatives(conv):
        y = torch.autocast(device, torch.bfloat16)(conv)()
        first = torch.autograd.grad(y.sum(), inputs, create_graph=True)
        return y, first, torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    actual = derivatives(lambda: maskconv.masked_conv2d(x, w, mask=mask))
    torch.testing.assert_close(actual, derivatives(lambda: F.conv2d(x, torch.where(mask, w, 0))))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_saves_no_more_for_backward_than_the_stock_layer(tensors, dtype):
    x, w, b, mask = tensors

    def saved_bytes(conv):
        saved = []
        hooks = torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor), lambda _: None)
        with hooks, torch.autocast("cpu", dtype, enabled=dtype is not None):
            conv()
        return sum(tensor.nbytes for tensor in saved if tensor is not w and tensor is not mask)

    assert saved_bytes(lambda: maskconv.masked_conv2d(x, w, b, mask=mask)) == saved_bytes(lambda: F.conv2d(x, w, b))


def test_a_mask_set_between_the_passes_is_a_write_that_autograd_refuses(tensors):
    x, _, _, mask = tensors
    layer = maskconv.MaskedConv2d(3, 4, 3, mask=mask)
    y = layer(x)
    layer.eval().train()
    y.sum().backward(retain_graph=True)
    layer.set_mask(~mask)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda layer: parametrize.register_parametrization(layer, "weight", nn.Tanh()),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
        lambda layer: prune.l1_unstructured(layer, "bias", 0.5),
    ],
)
def test_a_layer_computes_with_what_torch_puts_in_place_of_a_parameter(tensors, wrap):
    x, _, _, mask = tensors
    layer = wrap(maskconv.MaskedConv2d(3, 4, 3, mask=mask))
    torch.testing.assert_close(layer(x), F.conv2d(x, layer.weight * mask, layer.bias))


def test_complex_layers_equal_the_stock_expression():
    stock = nn.Conv2d(3, 4, 3, dtype=torch.complex128)
    masked = maskconv.MaskedConv2d(3, 4, 3, dtype=torch.complex128, mask=torch.rand(4, 3, 3, 3) > 0.5)
    masked.load_state_dict(stock.state_dict())
    x = torch.randn(2, 3, 5, 5, dtype=torch.complex128, requires_grad=True)
    expected = outputs_and_gradients(under_mask(stock, masked.mask), x, stock)
    torch.testing.assert_close(outputs_and_gradients(masked, x, masked), expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float16, torch.float64])
@pytest.mark.parametrize("shape", [(4, 3, 3, 3), (4, 1, 1, 1), (3, 3), ()])
def test_masks_of_any_dtype_broadcast(tensors, dtype, shape):
    x, w, b, _ = tensors
    mask = torch.rand(shape) > 0.4
    torch.testing.assert_close(maskconv.masked_conv2d(x, w, b, mask=mask.to(dtype)), F.conv2d(x, w * mask, b))


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(4, 3), r"MaskedConv2d\(3, 4.*shape \(4, 3\).*shape \(4, 3, 3, 3\)"),
        (torch.ones(1, 4, 3, 3, 3), r"\(1, 4, 3, 3, 3\)"),
        (torch.full((3, 3), 0.5), r"MaskedConv2d\(3, 4.*holds 0.5"),
        (torch.full((3, 3), float("nan")), "holds nan"),
        (torch.full((3, 3), -1), "holds -1"),
    ],
)
def test_a_bad_mask_is_named(mask, message):
    with pytest.raises(ValueError, match=message):
        maskconv.MaskedConv2d(3, 4, 3).set_mask(mask)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"padding": "full"}, "Unknown padding"),
        ({"padding": "same", "stride": 2}, "needs stride 1"),
        ({"stride": (1, 1, 1)}, "stride="),
    ],
)
def test_bad_arguments_are_named(tensors, options, message):
    with pytest.raises(ValueError, match=message):
        maskconv.masked_conv2d(*tensors[:3], **options)


def test_mixed_dtypes_are_refused_outside_autocast(tensors):
    with pytest.raises(RuntimeError, match=r"float64 but the weight is torch\.float32"):
        maskconv.masked_conv2d(tensors[0].double(), tensors[1])


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("dtype", [torch.int64, torch.bfloat16, torch.float32, torch.float64, torch.complex64])
def test_a_bias_of_another_dtype_is_refused_as_by_stock(dims, dtype):
    x, weight = torch.ones(1, 2, *[4] * dims, dtype=dtype), torch.ones(3, 2, *[3] * dims, dtype=dtype)
    for other in {torch.int64, torch.float32, torch.float64, torch.complex128} - {dtype}:
        with pytest.raises(RuntimeError):
            getattr(F, f"conv{dims}d")(x, weight, torch.ones(3, dtype=other))
        for mask in (None, weight != 0):
            with pytest.raises(RuntimeError, match="Cast the bias"):
                getattr(maskconv, f"masked_conv{dims}d")(x, weight, torch.ones(3, dtype=other), mask=mask)
