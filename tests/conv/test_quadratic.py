import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.func import functional_call
from torch.testing import assert_close

import maskconv
from maskconv import QuadraticConv2d
from maskconv.conv import quadratic_form


@st.composite
def cases(draw, largest_kernel=3):
    torch.manual_seed(draw(st.integers(0, 99)))
    groups = draw(st.integers(1, 2))
    padding = draw(st.sampled_from([0, 1, (1, 0), "same", "valid"]))
    layer = QuadraticConv2d(
        groups * draw(st.integers(1, 2)),
        groups * draw(st.integers(1, 2)),
        draw(st.tuples(*[st.integers(1, largest_kernel)] * 2)),
        stride=1 if padding == "same" else draw(st.sampled_from([1, 2, (2, 1)])),
        padding=padding,
        dilation=draw(st.sampled_from([1, 2, (1, 2)])),
        groups=groups,
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
        dtype=torch.float64,
    )
    for part in (layer, layer.quadratic):
        if draw(st.booleans()):
            part.set_mask(torch.rand_like(part.weight) < 0.6)
    batch = draw(st.sampled_from([(2,), (1,), ()]))
    side = 2 * largest_kernel - 1
    return layer, torch.randn(*batch, layer.in_channels, side, side + 1, dtype=torch.float64, requires_grad=True)


def live(layer):
    return layer.weight if layer.mask is None else torch.where(layer.mask, layer.weight, 0)


def reference(layer, input):
    """The definition under plain autograd. A stock convolution with one-hot filters picks out the patches."""
    size, groups = layer.weight[0].numel(), layer.groups
    geometry = {name: getattr(layer, name) for name in ("kernel_size", "stride", "padding", "dilation", "padding_mode")}
    picker = nn.Conv2d(layer.in_channels, groups * size, groups=groups, bias=False, **geometry)
    one_hot = torch.eye(size).to(input).repeat(groups, 1).reshape_as(picker.weight)
    x = functional_call(picker, {"weight": one_hot}, input).unflatten(-3, (groups, size))
    q = input.new_zeros(layer.out_channels, size, size)
    q[:, torch.ones(size, size, dtype=torch.bool).triu()] = live(layer.quadratic).flatten(1)
    output = torch.einsum("...gihw,goij,...gjhw->...gohw", x, q.unflatten(0, (groups, -1)), x)
    output = output + torch.einsum("goi,...gihw->...gohw", live(layer).reshape(groups, -1, size), x)
    return output.flatten(-4, -3) + (0 if layer.bias is None else layer.bias[:, None, None])


def assert_matches_reference(layer, input):
    actual, expected = layer(input), reference(layer, input)
    assert_close(actual, expected)
    wanted, grad_output = [input, *layer.parameters()], torch.randn_like(expected)
    assert_close(torch.autograd.grad(actual, wanted, grad_output), torch.autograd.grad(expected, wanted, grad_output))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@given(cases())
def test_equals_the_definition_whatever_pruned_positions_hold(case):
    layer, input = case
    for part in (layer, layer.quadratic):
        if part.mask is not None:
            part.weight.detach().masked_fill_(~part.mask, torch.nan)
    assert_matches_reference(layer, input)


@settings(max_examples=12)
@given(cases(largest_kernel=2))
def test_derivatives_match_finite_differences(case):
    layer, input = case
    parameters = dict(layer.named_parameters())

    def function(input, *values):
        return functional_call(layer, dict(zip(parameters, values, strict=True)), input)

    arguments = (input, *parameters.values())
    assert torch.autograd.gradcheck(function, arguments, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, arguments, fast_mode=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_slices_join_up(monkeypatch, device):
    monkeypatch.setattr(quadratic_form, "_slice_width", lambda *_: 7)
    layer = QuadraticConv2d(4, 6, 3, padding=1, groups=2, dtype=torch.float64, device=device)
    assert_matches_reference(layer, torch.randn(3, 4, 5, 5, dtype=torch.float64, device=device, requires_grad=True))


def test_stores_only_the_triangle_and_shows_the_matrix():
    layer = QuadraticConv2d(2, 4, 3, quadratic_mask=torch.rand(4, 171, 1, 1) < 0.5)
    assert layer.quadratic.weight.numel() == 4 * 18 * 19 // 2
    patch, matrices = torch.randn(2, 3, 3), layer.matrices()
    x = patch.flatten()
    assert torch.equal(matrices, matrices.triu())
    assert_close(layer(patch).flatten(), matrices @ x @ x + layer.weight.flatten(1) @ x + layer.bias)


def test_keeps_no_pair_products_for_backward():
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
        QuadraticConv2d(1, 2, 3, padding=1)(torch.randn(4, 1, 8, 8, requires_grad=True))
    assert max(sizes) == 9 * 4 * 8 * 8


def test_pruned_gradient_is_zero_under_a_non_finite_grad_output():
    layer = maskconv.prune(QuadraticConv2d(1, 2, 2), 0.5, budget="uniform")
    layer(torch.randn(1, 1, 3, 3)).backward(torch.full((1, 2, 2, 2), torch.inf))
    assert not layer.quadratic.weight.grad[~layer.quadratic.mask].any()


def test_takes_empty_and_channels_last_batches():
    layer, input = QuadraticConv2d(2, 4, 3), torch.randn(2, 2, 5, 5)
    empty = layer(input[:0])
    empty.sum().backward()
    assert empty.shape == (0, 4, 3, 3)
    assert not layer.quadratic.weight.grad.any()
    expected = layer(input)
    actual = layer.to(memory_format=torch.channels_last)(input.contiguous(memory_format=torch.channels_last))
    assert_close(actual, expected)
    assert actual.is_contiguous(memory_format=torch.channels_last)


def test_follows_autocast():
    layer, input = QuadraticConv2d(2, 4, 3), torch.randn(2, 2, 6, 6, requires_grad=True)
    wanted = [input, *layer.parameters()]
    expected = torch.autograd.grad(layer(input).sum(), wanted)
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(input)
    assert output.dtype == torch.bfloat16
    assert_close(torch.autograd.grad(output.sum(), wanted), expected, atol=0.2, rtol=0.03)


def test_leaves_no_tensor_on_the_cpu():
    input = torch.empty(2, 2, 5, 5, device="meta", requires_grad=True)
    QuadraticConv2d(2, 4, 3, device="meta")(input).sum().backward()
    assert input.grad.is_meta


def test_both_weights_are_pruned_counted_and_checkpointed():
    def build():
        return nn.Sequential(QuadraticConv2d(2, 4, 3))

    model, input = maskconv.prune(build(), 0.5, budget="uniform"), torch.randn(1, 2, 5, 5)
    assert {name: int(mask.sum()) for name, mask in maskconv.get_masks(model).items()} == {"0": 36, "0.quadratic": 342}
    assert maskconv.summary(model, input).live_macs == (36 + 342) * 9
    loaded = build()
    loaded.load_state_dict(model.state_dict())
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(maskconv.get_masks(twin), maskconv.get_masks(model))
        assert torch.equal(twin(input), model(input))


@pytest.mark.parametrize("by_convert", [False, True])
def test_a_rule_and_a_transform_reach_both_weights(by_convert):
    custom = {"gradient_rule": maskconv.ScaleGradient(3), "weight_transform": maskconv.BinaryConnect()}
    layer = maskconv.convert(QuadraticConv2d(1, 2, 2), **custom) if by_convert else QuadraticConv2d(1, 2, 2, **custom)
    plain, input = QuadraticConv2d(1, 2, 2), torch.randn(2, 1, 4, 4)
    plain.load_state_dict({key: value if key == "bias" else value.sign() for key, value in layer.named_parameters()})
    for model in (layer, plain):
        model(input).square().sum().backward()
    assert_close(layer.weight.grad, 3 * plain.weight.grad)
    assert_close(layer.quadratic.weight.grad, 3 * plain.quadratic.weight.grad)


@pytest.mark.parametrize("masked", [False, True])
def test_from_conv_keeps_the_convolution_and_draws_nothing(masked):
    conv = nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2, bias=masked, padding_mode="reflect").double().eval()
    if masked:
        maskconv.convert(conv, weight_transform=maskconv.Quantize(4), kernel="dense")
        conv.set_mask(torch.rand_like(conv.weight) < 0.5)
    input, state = torch.randn(2, 4, 6, 6, dtype=torch.float64), torch.get_rng_state()
    layer = QuadraticConv2d.from_conv(conv)
    assert torch.equal(torch.get_rng_state(), state)
    assert (layer.weight is conv.weight, layer.bias is conv.bias, layer.training) == (True, True, False)
    assert layer.kernel == ("dense" if masked else "auto")
    assert torch.equal(layer(input), conv(input))
    layer(input).sum().backward()
    assert layer.quadratic.weight.grad.all()


@pytest.mark.parametrize("layer", [nn.Conv1d(1, 1, 1), nn.LazyConv2d(1, 1), QuadraticConv2d(1, 1, 1)])
def test_from_conv_refuses_what_it_would_change(layer):
    with pytest.raises(TypeError, match=type(layer).__name__):
        QuadraticConv2d.from_conv(layer)


def test_restore_refuses_to_drop_the_quadratic_part():
    with pytest.raises(ValueError, match="QuadraticConv2d"):
        maskconv.restore(QuadraticConv2d(1, 1, 2))


def test_learns_a_product_of_neighbours():
    layer, input = QuadraticConv2d(1, 1, (1, 2)), torch.randn(16, 1, 4, 4)
    optimizer = torch.optim.SGD(layer.parameters(), 0.15)
    for _ in range(100):
        optimizer.zero_grad()
        F.mse_loss(layer(input), input[..., :-1] * input[..., 1:]).backward()
        optimizer.step()
    assert_close(layer.matrices(), torch.tensor([[[0.0, 1], [0, 0]]]), atol=1e-3, rtol=0)
