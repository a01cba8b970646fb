"""Every kernel against the stock expression."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import maskconv
from maskconv.kernels import sparse
from maskconv.kernels.cpu import launch, tiling

FAST = ["compact", "sparse"]


def random_mask(shape, kind):
    if kind in ("empty", "full"):
        return torch.full(shape, kind == "full")
    mask = torch.rand(shape) < (0.1 if kind == "scarce" else 0.6)
    if kind == "structured":
        for axis, size in enumerate(shape):
            mask.movedim(axis, 0)[torch.rand(size) < 0.4] = False
    return mask


def lay_out(tensor, layout):
    if layout == "last":
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)
    if layout == "gaps":
        return torch.stack([tensor, tensor], -1)[..., 0]
    if layout == "reversed":
        axes = list(reversed(range(tensor.dim())))
        return tensor.permute(axes).contiguous().permute(axes)
    return tensor[:1].expand_as(tensor) if layout == "expanded" else tensor


@st.composite
def problems(draw):
    """A function's name, its tensors, its other arguments, a mask and the layout of the output's gradient."""
    torch.manual_seed(draw(st.integers(0, 1000)))
    dims, groups = draw(st.sampled_from([2, 2, 2, 1, 3])), draw(st.sampled_from([1, 1, 1, 2, 3, 20]))
    transposed, dtype = draw(st.sampled_from([False, False, False, True])), draw(st.sampled_from(DTYPES))

    def sizes(*values):
        return draw(st.tuples(*[st.sampled_from(values)] * dims))

    kernel = draw(st.sampled_from([(1,) * dims, sizes(1, 2, 3), sizes(3, 5) if dims < 3 else sizes(2)]))
    options = {"stride": sizes(1, 1, 2, 3), "padding": sizes(0, 1, 2), "dilation": sizes(1, 1, 2), "groups": groups}
    size = sizes(1, 2, 4, 7, 16, 19) if dims < 3 else sizes(1, 3, 4)
    reach = [d * (k - 1) + 1 - 2 * p for k, d, p in zip(kernel, options["dilation"], options["padding"], strict=True)]
    if transposed:
        options["output_padding"] = tuple(draw(st.integers(0, step - 1)) for step in options["stride"])
        assume(all((n - 1) * s + r > 0 for n, s, r in zip(size, options["stride"], reach, strict=True)))
    else:
        size = tuple(map(max, size, reach))
    inputs, outputs = (draw(st.sampled_from([1, 3, 16, 37] if groups < 20 else [1, 2])) for _ in range(2))
    shape = (groups * inputs, outputs, *kernel) if transposed else (groups * outputs, inputs, *kernel)
    layouts = st.sampled_from(["plain", "plain", "last", "last", "gaps", "reversed", "expanded"])
    x = lay_out(torch.randn(draw(st.sampled_from([1, 2, 5, 17])), groups * inputs, *size, dtype=dtype), draw(layouts))
    w = lay_out(torch.randn(shape, dtype=dtype), draw(layouts.filter(lambda layout: layout != "expanded")))
    bias = [torch.randn(groups * outputs, dtype=dtype)] if draw(st.booleans()) else []
    tensors = [x, w, *bias]
    for index in draw(st.sampled_from([range(len(tensors))] * 3 + [[0], [1], [-1]])):
        tensors[index].requires_grad_()
    mask = random_mask(shape, draw(st.sampled_from(["half", "scarce", "structured", "structured", "empty", "full"])))
    name = f"conv{'_transpose' * transposed}{dims}d"
    return name, tensors, options, lay_out(mask, draw(layouts)), draw(layouts)


DTYPES = [torch.float32, torch.float64]


def results(y, tensors, layout="plain"):
    grad_output = lay_out(torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y), layout)
    return y, *torch.autograd.grad(y, [tensor for tensor in tensors if tensor.requires_grad], grad_output)


def assert_agree(actual, expected):
    for found, wanted in zip(actual, expected, strict=True):
        scale = max(wanted.nan_to_num(0, 0, 0).abs().max().item(), 1)
        atol = {torch.float64: 1e-12, torch.float32: 2e-5}.get(wanted.dtype, 2e-2) * scale
        torch.testing.assert_close(found, wanted, rtol=0, atol=atol, equal_nan=True)


def strides_that_matter(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


@pytest.mark.parametrize("kernel", FAST)
@settings(max_examples=200)
@given(problems())
def test_equals_the_stock_expression_in_values_and_strides(kernel, problem):
    name, (x, w, *bias), options, mask, layout = problem
    exact = getattr(F, name)(x.double(), torch.where(mask, w, 0).double(), *(b.double() for b in bias), **options)
    expected = results(exact.to(x.dtype), [x, w, *bias], layout)
    stock = getattr(F, name)(x, w, *bias, **options)
    strides = strides_that_matter(stock.contiguous() if x.dim() == 3 else stock)
    w.detach()[~mask] = float("nan")
    y = getattr(maskconv, "masked_" + name)(x, w, *bias, mask=mask, kernel=kernel, **options)
    assert y.grad_fn.settings.plan.name == kernel
    assert strides_that_matter(y) == strides
    assert_agree(results(y, [x, w, *bias], layout), expected)


def layer_results(layer, x):
    x = x.detach().requires_grad_()
    return results(layer(x), [x, *layer.parameters()])


def dense_twin(layer):
    return maskconv.convert(copy.deepcopy(layer), kernel="dense")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("pool", ["openmp", "python"])
@pytest.mark.parametrize("layout", ["plain", "last"])
@pytest.mark.parametrize(("inputs", "outputs", "size"), [(1100, 1040, 1), (144, 80, 3)])
def test_wide_layers_on_many_threads_are_right_and_repeatable(
    inputs, outputs, size, layout, pool, threads, monkeypatch
):
    monkeypatch.setattr(sparse, "STREAMED_BYTES", 0)
    if pool == "python":
        monkeypatch.setattr(launch, "_openmp", lambda: None)
    layer = maskconv.MaskedConv2d(inputs, outputs, size, padding=size // 2, kernel="sparse")
    layer.set_mask(random_mask(layer.weight.shape, "scarce"))
    x = lay_out(torch.randn(3, inputs, 8, 16), layout)
    expected = layer_results(dense_twin(layer), x)
    threads(3)
    actual = layer_results(layer, x)
    assert all(map(torch.equal, actual, layer_results(layer, x)))
    threads(1)
    assert_agree(actual, expected)


@pytest.fixture(params=FAST)
def layer(request):
    layer = maskconv.MaskedConv2d(6, 8, 3, padding=1, kernel=request.param)
    mask = torch.rand(layer.weight.shape) < 0.5
    mask[0] = mask[:, 0] = False
    layer.set_mask(mask)
    return layer


@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_skipped_work_hides_no_inf_or_nan(layer, poison):
    x = torch.randn(2, 6, 5, 5)
    x[0, 0, 2, 2] = poison
    assert layer(x).isnan().any()
    torch.testing.assert_close(layer(x), dense_twin(layer)(x), equal_nan=True)

    x, grad_output = torch.randn(2, 6, 5, 5, requires_grad=True), torch.randn(2, 8, 5, 5)
    grad_output[0, 0, 2, 2] = poison
    actual, expected = (
        torch.autograd.grad(conv(x), [x, *conv.parameters()], grad_output) for conv in (layer, dense_twin(layer))
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert not actual[1][~layer.mask].any()


def test_a_rule_sees_the_gradient_of_pruned_weights(layer):
    seen, x = [], torch.randn(2, 6, 5, 5)
    layer.gradient_rule = lambda gradient, weight: seen.append(gradient) or 2 * gradient
    assert_agree(layer_results(layer, x), layer_results(dense_twin(layer), x))
    assert layer.kernel_name == layer.kernel
    assert seen[0].all()


def test_a_rule_works_when_only_the_weight_needs_a_gradient(layer):
    layer.gradient_rule, layer.bias, x = lambda gradient, weight: -gradient, None, torch.randn(2, 6, 5, 5)
    assert_agree(*(results(conv(x), [conv.weight]) for conv in (layer, dense_twin(layer))))


def test_a_transform_sees_the_masked_weight(layer):
    layer.weight_transform, x = lambda weight: weight.sign() * weight.abs().mean(), torch.randn(2, 6, 5, 5)
    assert_agree(layer_results(layer, x), layer_results(dense_twin(layer), x))
    assert layer.kernel_name == layer.kernel


def test_higher_forward_and_batched_derivatives(layer):
    def function(x, w, b):
        return maskconv.masked_conv2d(x, w, b, padding=1, mask=layer.mask, kernel=layer.kernel)

    inputs = torch.randn(2, 6, 3, 3, dtype=torch.float64, requires_grad=True), *layer.double().parameters()
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.bfloat16),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.cuda),
        pytest.param("cuda", torch.float16, marks=pytest.mark.cuda),
    ],
)
def test_under_autocast_each_kernel_runs_where_it_can(layer, device, dtype):
    layer, x = layer.to(device), torch.randn(2, 6, 5, 5, device=device, requires_grad=True)
    actual, expected = (
        results(torch.autocast(device, dtype)(conv)(x), [x, *conv.parameters()]) for conv in (layer, dense_twin(layer))
    )
    torch.testing.assert_close(actual, expected, rtol=2e-2, atol=5e-2)
    assert layer.kernel_name == (layer.kernel if device == "cpu" or layer.kernel == "compact" else "dense")


@pytest.mark.cuda
@pytest.mark.parametrize("layout", ["plain", "last"])
def test_a_planned_cuda_step_never_waits_for_the_device(layer, layout):
    layer, x = layer.cuda(), lay_out(torch.randn(2, 6, 5, 5, device="cuda"), layout).requires_grad_()
    layer(x).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        layer(x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(("shape", "bias"), [((2, 5, 5, 5), 8), ((2, 6, 2, 2), 8), ((2, 6, 5, 5), 7)])
def test_shapes_that_do_not_fit_get_the_stock_error(layer, shape, bias):
    tensors = torch.randn(shape), layer.weight, torch.randn(bias)
    with pytest.raises(RuntimeError) as stock:
        F.conv2d(*tensors)
    with pytest.raises(RuntimeError) as ours:
        maskconv.masked_conv2d(*tensors, mask=layer.mask, kernel=layer.kernel)
    assert str(ours.value) == str(stock.value)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.bfloat16, torch.float16])
def test_the_dense_kernel_clears_large_weights_like_where(dtype):
    values = lay_out(torch.randn(32, 16, 3, 3).to(dtype), "last")
    values[::2], values[::3], mask = float("nan"), -float("inf"), torch.rand(values.shape) < 0.5
    actual = maskconv.conv.mask.apply_mask(values, mask)
    torch.testing.assert_close(actual, torch.where(mask, values, 0), rtol=0, atol=0, equal_nan=True)
    assert actual.stride() == values.stride()


@pytest.mark.parametrize("function", ["conv1d", "conv_transpose1d"])
@pytest.mark.parametrize(("taps", "length", "stride"), [(40, 40, 1), (301, 400, 1), (1100, 1200, 2)])
def test_long_filters(function, taps, length, stride):
    x, w = torch.randn(2, 16, length, requires_grad=True), torch.randn(16, 16, taps, requires_grad=True)
    mask = random_mask(w.shape, "scarce")
    actual = getattr(maskconv, "masked_" + function)(x, w, stride=stride, mask=mask, kernel="sparse")
    assert_agree(results(actual, [x, w]), results(getattr(F, function)(x, w * mask, stride=stride), [x, w]))


@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_an_inf_or_nan_in_the_input_reaches_only_the_weights_that_meet_it(layer, poison):
    x = torch.randn(2, 6, 5, 5)
    x[0, 1, 0, 0] = poison
    actual, expected = (torch.autograd.grad(conv(x).sum(), conv.weight) for conv in (layer, dense_twin(layer)))
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_a_patch_embedding_makes_no_tables_that_dwarf_its_tensors(monkeypatch):
    made, make_tiles = [], sparse.make_tiles
    monkeypatch.setattr(sparse, "TABLE_BYTES", 1 << 20)
    monkeypatch.setattr(sparse, "make_tiles", lambda *key: made.append(make_tiles(*key)) or made[-1])
    layer, x = maskconv.MaskedConv2d(3, 8, 8, stride=8, kernel="sparse"), torch.randn(2, 3, 64, 64)
    layer.set_mask(random_mask(layer.weight.shape, "half"))
    assert_agree(layer_results(layer, x), layer_results(dense_twin(layer), x))
    assert max(tiles.sources.nbytes for tiles in made) <= 1 << 20


def test_the_tables_of_ever_new_sizes_are_let_go(monkeypatch):
    monkeypatch.setattr(tiling, "TABLE_BYTES", 0)
    monkeypatch.setattr(tiling, "_remembered", {})
    geometry = maskconv.kernels.Geometry((1,), (0,), (1,), False, (0,), 1)

    def table(length):
        work, _ = sparse.passes((1, 1, length), (1, 1, 1), geometry)
        return tiling.make_tiles(work, (length, length, 1), (length, length, 1)).sources

    tables = [weakref.ref(table(length)) for length in range(1000, 1040)]
    assert sum(found() is not None for found in tables) < 20
    assert tables[-10]() is table(1030)
