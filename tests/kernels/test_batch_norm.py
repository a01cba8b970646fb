"""The fast batch norm against the stock one."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize, prune

import maskconv
from maskconv.conv.batch_norm import FastBatchNorm2d
from maskconv.kernels import batch_norm


def behind_a_mask(channels, **options):
    return maskconv.prune(nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(channels, **options)), 0.5)[1]


def is_fast(output):
    return output.grad_fn.name() == "_BatchNormBackward"


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr(batch_norm, "SMALLEST", 0)


@settings(max_examples=80)
@given(
    shape=st.tuples(*(st.sampled_from(sizes) for sizes in ([3, 8], [1, 5, 16, 35], [1, 4, 7, 40], [2, 4, 33]))),
    formats=st.tuples(*[st.sampled_from([torch.contiguous_format, torch.channels_last])] * 2),
    options=st.fixed_dictionaries(
        {"affine": st.booleans(), "track_running_stats": st.booleans(), "momentum": st.sampled_from([0.1, None])}
    ),
    mean=st.sampled_from([0, 100]),
    streamed=st.booleans(),
    threads=st.sampled_from([1, 1, 1, 3]),
)
def test_equals_the_stock_layer_in_double_precision(shape, formats, options, mean, streamed, threads):
    torch.manual_seed(0)
    fast, stock = behind_a_mask(shape[1], **options), nn.BatchNorm2d(shape[1], **options)
    for parameter in fast.parameters():
        nn.init.normal_(parameter)
    stock.double().load_state_dict(fast.state_dict())
    before = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batch_norm, "STREAMED_BYTES", 0 if streamed else 1 << 30)
        patch.setattr(torch, "get_num_threads", lambda: max(threads, before))
        for _ in range(2):
            x = (torch.randn(shape) + mean).contiguous(memory_format=formats[0]).requires_grad_()
            grad_output = torch.randn(shape).contiguous(memory_format=formats[1])
            actual, expected = fast(x), stock(x.double()).float()
            assert is_fast(actual)
            assert actual.is_contiguous() == expected.is_contiguous()
            torch.testing.assert_close(actual, expected, rtol=1e-4, atol=2e-4)
            for found, wanted in zip(
                torch.autograd.grad(actual, [x, *fast.parameters()], grad_output),
                torch.autograd.grad(expected, [x, *stock.parameters()], grad_output),
                strict=True,
            ):
                torch.testing.assert_close(found, wanted.float(), rtol=0, atol=3e-4 * max(wanted.abs().max(), 1))
    torch.testing.assert_close(fast.state_dict(), stock.state_dict(), check_dtype=False, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("options", [{}, {"affine": False}, {"track_running_stats": False}, {"momentum": None}])
@pytest.mark.parametrize("change", ["none", "frozen statistics", "parametrized", "pruned", "no counter"])
def test_elsewhere_it_is_the_stock_layer_bit_for_bit(batch, options, change):
    def results(cls):
        torch.manual_seed(0)
        norm = cls(4, eps=0.01, **options)
        if change == "frozen statistics":
            norm.track_running_stats = False
        elif change == "no counter":
            norm.num_batches_tracked = None
        elif change == "parametrized" and norm.affine:
            parametrize.register_parametrization(norm, "weight", nn.Tanh())
        elif change == "pruned" and norm.affine:
            prune.random_unstructured(norm, "weight", 0.5)
        return [norm(torch.randn(batch, 4, 2, 2)) for _ in range(2)], norm.state_dict()

    torch.testing.assert_close(results(FastBatchNorm2d), results(nn.BatchNorm2d), rtol=0, atol=0)


@pytest.mark.parametrize(("shape", "message"), [((2, 4, 2), "expected 4D"), ((1, 4, 1, 1), "more than 1 value")])
def test_it_refuses_what_the_stock_layer_refuses(shape, message):
    with pytest.raises(ValueError, match=message):
        FastBatchNorm2d(4)(torch.randn(shape))


def test_a_gradient_penalty_equals_the_stock_one():
    x, direction = torch.randn(4, 3, 5, 5, requires_grad=True), torch.randn(4, 3, 5, 5)

    def penalty_gradients(norm):
        (gradient,) = torch.autograd.grad(norm(x).sin(), x, direction, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), [x, *norm.parameters()])

    actual, expected = penalty_gradients(behind_a_mask(3)), penalty_gradients(nn.BatchNorm2d(3))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_nan_reaches_its_whole_channel_and_no_other():
    x = torch.randn(4, 3, 5, 5)
    x[1, 1, 0, 0] = float("nan")
    y = behind_a_mask(3)(x.requires_grad_())
    assert y[:, 1].isnan().all()
    assert y[:, ::2].isfinite().all()


def test_it_runs_only_behind_a_mask_and_in_training():
    stock, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), torch.randn(2, 3, 6, 6)
    model = maskconv.convert(copy.deepcopy(stock))
    assert not is_fast(model(x))
    model[0].set_mask(torch.rand(4, 3, 3, 3) < 0.5)
    assert is_fast(model(x))
    assert not is_fast(model.eval()(x))
    assert not is_fast(maskconv.convert(model.train(), kernel="dense")(x))
    assert type(maskconv.restore(model)[1]) is nn.BatchNorm2d
    assert type(maskconv.convert(stock, exclude="1")[1]) is nn.BatchNorm2d


def test_it_stays_a_leaf_for_fx_and_compiles():
    model, x = maskconv.prune(nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)), 0.5), torch.randn(2, 3, 6, 6)
    traced = torch.fx.symbolic_trace(model)
    assert traced.get_submodule("1") is model[1]
    torch.testing.assert_close(traced(x), model(x))
    torch.testing.assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(x), model(x))


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_bright_spot_in_the_centre_costs_no_precision(memory_format):
    x = torch.zeros(2, 16, 96, 96).contiguous(memory_format=memory_format)
    x[:, :, 48, 48] = 10 + 10 * torch.rand(16)
    actual = behind_a_mask(16)(x.requires_grad_())
    assert is_fast(actual)
    torch.testing.assert_close(actual, nn.BatchNorm2d(16).double()(x.double()).float(), rtol=1e-4, atol=1e-5)


def test_like_the_stock_layer_it_ignores_a_stale_num_features():
    fast, stock, x = behind_a_mask(3), nn.BatchNorm2d(3), torch.randn(2, 3, 2, 2, requires_grad=True)
    for norm in fast, stock:
        norm.num_features = 24  # as left by code that cuts channels out of the tensors
        norm(x)
    torch.testing.assert_close(fast.state_dict(), stock.state_dict())


def test_a_saved_weight_may_come_back_with_gaps():
    norm, x, direction = behind_a_mask(3), torch.randn(2, 3, 4, 4, requires_grad=True), torch.randn(2, 3, 4, 4)
    nn.init.normal_(norm.weight)

    def with_gaps(tensor):
        return torch.stack([tensor, tensor], -1)[..., 0] if tensor.dim() == 1 else tensor

    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, with_gaps):
        hooked = norm(x)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, direction) for y in (hooked, norm(x))))
