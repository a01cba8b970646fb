"""A pruned model under the rest of PyTorch, against a stock model whose pruned weights are zero."""

import copy

import pytest
import timm
import torch
import torch.fx
import torch.nn.functional as F
from safetensors.torch import load_file, load_model, save_file, save_model
from torch import nn
from torch.ao import quantization
from torch.ao.quantization.quantize_fx import prepare_fx
from torch.func import functional_call, grad, jvp, vmap
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.feature_extraction import create_feature_extractor

import maskconv


def network():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1, padding_mode="reflect"),
        nn.GroupNorm(2, 4),
        nn.Tanh(),
        nn.Conv2d(4, 4, 2, padding="valid", groups=2, bias=False),
        nn.Tanh(),
        nn.ConvTranspose2d(4, 2, 2, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(2, 3),
    )


def prune_beside_stock(stock, **options):
    """A pruned copy of `stock`, with ones in the pruned positions so that a bypassed mask shows."""
    model = maskconv.prune(copy.deepcopy(stock), 0.5, budget="uniform", **options)
    with torch.no_grad():
        for name, mask in maskconv.get_masks(model).items():
            stock.get_submodule(name).weight.mul_(mask)
            model.get_submodule(name).weight.masked_fill_(~mask, 1)
    return model, stock


@pytest.fixture
def pair():
    return prune_beside_stock(network(), linear=True)


@pytest.fixture
def input():
    return torch.randn(3, 2, 5, 5)


@pytest.fixture(params=["rule", "transform", "quadratic"])
def custom(request):
    first = maskconv.QuadraticConv2d if request.param == "quadratic" else nn.Conv2d
    options = {
        "rule": {"gradient_rule": maskconv.CenterGradient()},
        "transform": {"weight_transform": maskconv.BinaryConnect(scaled=True)},
    }
    model = nn.Sequential(first(2, 4, 2), nn.Tanh(), nn.Conv2d(4, 2, 2))
    return maskconv.prune(model, 0.5, budget="uniform", **options.get(request.param, {}))


def gradients(model, output):
    parameters = dict(model.named_parameters())
    values = torch.autograd.grad(output.square().sum(), list(parameters.values()), materialize_grads=True)
    return dict(zip(parameters, values, strict=True))


def masked(tensors, model):
    masks = {f"{name}.weight": mask for name, mask in maskconv.get_masks(model).items()}
    return {name: tensor * masks.get(name, 1) for name, tensor in tensors.items()}


def assert_acts_as_stock(forward, pair, input, **tolerances):
    model, stock = pair
    actual, expected = forward(input), stock(input)
    assert_close(actual, expected, **tolerances)
    assert_close(gradients(model, actual), masked(gradients(stock, expected), model), **tolerances)


def compiled(model, **options):
    return torch.compile(model, fullgraph=True, **options)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_compile_with_inductor(input, device):
    model, stock = prune_beside_stock(nn.Sequential(nn.Conv2d(2, 4, 3)).to(device))
    assert_acts_as_stock(compiled(model), (model, stock), input.to(device), atol=1e-2, rtol=1e-3)


def test_compile_has_no_graph_break_and_follows_new_masks_and_sizes(pair, input):
    model, stock = pair
    forward = compiled(model, backend="aot_eager")
    assert_acts_as_stock(forward, pair, input)
    mask = model[0].mask & (torch.rand_like(model[0].weight) < 0.5)
    model[0].set_mask(mask)
    stock[0].weight.detach().mul_(mask)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_acts_as_stock(forward, pair, input)
    assert_acts_as_stock(forward, pair, torch.randn(4, 2, 5, 5))


def test_compile_custom_convolutions(custom, input):
    actual, expected = compiled(custom, backend="aot_eager")(input), custom(input)
    assert_close(actual, expected)
    assert_close(gradients(custom, actual), gradients(custom, expected))


@pytest.mark.parametrize("strict", [False, True])
def test_export_with_a_dynamic_batch(pair, input, strict, tmp_path):
    model, stock = pair
    program = torch.export.export(model, (input,), dynamic_shapes=[{0: torch.export.Dim("batch")}], strict=strict)
    torch.export.save(program, tmp_path / "model.pt2")
    larger = torch.randn(5, 2, 5, 5)
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(larger), stock(larger))


def test_export_custom_convolutions(custom, input):
    program = torch.export.export(custom, (input,), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    assert_close(program.module()(input[:2]), custom(input[:2]))


def test_fx(pair, input):
    assert_acts_as_stock(torch.fx.symbolic_trace(pair[0]), pair, input)


def test_fx_custom_convolutions(custom, input):
    actual, expected = torch.fx.symbolic_trace(custom)(input), custom(input)
    assert_close(actual, expected)
    assert_close(gradients(custom, actual), gradients(custom, expected))


def test_feature_extractor(pair, input):
    actual, expected = (create_feature_extractor(model, ["0", "3", "5"])(input) for model in pair)
    assert_close(actual, expected)


def per_sample_gradients(model, input):
    def loss(parameters, sample):
        return functional_call(model, parameters, sample[None]).square().sum()

    return vmap(grad(loss), in_dims=(None, 0))(dict(model.named_parameters()), input)


def test_func_grad(pair, input):
    model, stock = pair
    actual = grad(lambda values: functional_call(model, values, input).square().sum())(dict(model.named_parameters()))
    assert_close(actual, masked(gradients(stock, stock(input)), model))


def test_func_per_sample_gradients(pair, input):
    model, stock = pair
    assert_close(per_sample_gradients(model, input), masked(per_sample_gradients(stock, input), model))


def test_func_per_sample_gradients_of_custom_convolutions(custom, input):
    batched = per_sample_gradients(custom, input)
    for index, sample in enumerate(input):
        assert_close({name: values[index] for name, values in batched.items()}, gradients(custom, custom(sample[None])))


def test_func_jvp(pair, input):
    def derivative(model, directions):
        primals = dict(model.named_parameters()), input
        return jvp(lambda values, x: functional_call(model, values, x), primals, (directions, input.cos()))

    model, stock = pair
    directions = {name: torch.randn_like(value) for name, value in model.named_parameters()}
    assert_close(derivative(model, directions), derivative(stock, masked(directions, model)))


def test_gradient_penalty(pair, input):
    def penalty_gradients(model):
        (slope,) = torch.autograd.grad(model(input.requires_grad_()).sum(), input, create_graph=True)
        return gradients(model, slope.flatten(1).norm(dim=1) - 1)

    model, stock = pair
    assert_close(penalty_gradients(model), masked(penalty_gradients(stock), model))


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pair, input, reentrant):
    model, stock = pair
    checkpoint(model, input.requires_grad_(), use_reentrant=reentrant).square().sum().backward()
    actual = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_close(actual, masked(gradients(stock, stock(input)), model))


def test_inference_mode_and_training_after_it(pair, input):
    model, stock = pair
    with torch.inference_mode():
        model[0].set_mask(model[0].mask.clone())
        assert_close(model(input), stock(input))
    assert_acts_as_stock(model, pair, input)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"multi_avg_fn": get_ema_multi_avg_fn(0.9)},
        {"multi_avg_fn": get_ema_multi_avg_fn(0.9), "use_buffers": True},
        {"use_buffers": True},
    ],
)
def test_averaged_model(pair, input, options):
    averages = [AveragedModel(model, **options) for model in pair]
    maskconv.follow_masks(averages[0], pair[0])
    for average, model in zip(averages, pair, strict=True):
        for _ in range(3):
            for parameter in model.parameters():
                parameter.detach().mul_(1.1)
            average.update_parameters(model)
    assert_close(averages[0](input), averages[1](input))
    assert_close(maskconv.get_masks(averages[0].module), maskconv.get_masks(pair[0]))


def test_safetensors(pair, input, tmp_path):
    model, stock = pair
    save_file(model.state_dict(), tmp_path / "state.safetensors")
    save_model(model, tmp_path / "model.safetensors")
    first, second = (maskconv.convert(network(), linear=True) for _ in range(2))
    first.load_state_dict(load_file(tmp_path / "state.safetensors"))
    load_model(second, tmp_path / "model.safetensors")
    for loaded in (first, second):
        assert_close(maskconv.get_masks(loaded), maskconv.get_masks(model))
        assert_close(loaded(input), stock(input))


@pytest.mark.parametrize(
    ("name", "subclass"),
    [
        ("test_resnet", "MaskedConv2d"),
        ("test_nfnet", "MaskedScaledStdConv2d"),
        ("tf_efficientnet_b0", "MaskedConv2dSame"),
    ],
)
def test_timm(name, subclass):
    stock = timm.create_model(name, num_classes=3).double()
    for parameter in stock.parameters():
        parameter.detach().add_(0.1 * torch.randn_like(parameter))  # Residual branches start switched off.
    model, stock = prune_beside_stock(stock)
    assert subclass in {type(layer).__name__ for layer in maskconv.masked_layers(model).values()}
    assert len(maskconv.get_masks(model)) == sum(isinstance(layer, nn.Conv2d) for layer in stock.modules())
    input = torch.randn(4, 3, 33, 33, dtype=torch.float64)
    assert_acts_as_stock(model, (model, stock), input)
    assert_close(maskconv.restore(model).state_dict(), stock.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_lightning_trains_with_step_hooks_and_reloads_the_masks(input, tmp_path):
    lightning = pytest.importorskip("lightning")
    seen = []

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = maskconv.convert(network())

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            maskconv.attach(optimizer, before=lambda: seen.append(self.net[0].weight.grad.clone()))
            return optimizer

    module, labels = maskconv.prune(Classifier(), 0.5), torch.arange(3)
    start = copy.deepcopy(module)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=2, accumulate_grad_batches=3, default_root_dir=tmp_path, **quiet
    )
    trainer.fit(module, torch.utils.data.DataLoader(torch.utils.data.TensorDataset(input, labels)))

    start.training_step((input, labels)).backward()
    assert len(seen) == 2
    assert_close(seen[0], start.net[0].weight.grad)
    loaded = Classifier.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, weights_only=True)
    assert_close(maskconv.get_masks(loaded), maskconv.get_masks(start))
    assert torch.equal(loaded.net[0].weight != start.net[0].weight, start.net[0].mask)


@pytest.mark.parametrize("linear", [False, True])
def test_folding_a_batch_norm(linear, input):
    layers = (nn.Linear(50, 4), nn.BatchNorm1d(4)) if linear else (nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4))
    model, _ = prune_beside_stock(nn.Sequential(*layers), linear=True)
    input = input.flatten(1) if linear else input
    model(input)
    folded = (nn.utils.fuse_linear_bn_eval if linear else nn.utils.fuse_conv_bn_eval)(*model.eval())
    assert_close(folded(input), model(input))


@pytest.mark.parametrize("options", [None, {"conv": F.conv2d}, {"weight_transform": maskconv.BinaryConnect()}])
def test_folding_into_another_kind_of_convolution_is_refused(options):
    layer = maskconv.QuadraticConv2d(2, 4, 3) if options is None else maskconv.convert(nn.Conv2d(2, 4, 3), **options)
    with pytest.raises(ValueError, match="cannot be folded"):
        nn.utils.fuse_conv_bn_eval(layer.eval(), nn.BatchNorm2d(4).eval())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_traces_and_points_to_restore_for_scripting(pair, input):
    model, stock = pair
    assert_close(torch.jit.trace(model, input)(input), stock(input))
    with pytest.raises(TypeError, match="restore"):
        torch.jit.script(model)
    assert_close(torch.jit.script(maskconv.restore(model))(input), stock(input))


def quantisable():
    body = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 4, 3), nn.Flatten(), nn.Linear(4, 3)
    return nn.Sequential(quantization.QuantStub(), *body, quantization.DeQuantStub())


quietly = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")


@quietly
@pytest.mark.parametrize("training", [False, True])
def test_quantising_points_to_restore_and_then_keeps_the_zeros(training, input):
    model, engine = maskconv.prune(quantisable(), 0.5, linear=True).train(training), torch.backends.quantized.engine
    masks, prepare = maskconv.get_masks(model), quantization.prepare_qat if training else quantization.prepare
    model.qconfig = (quantization.get_default_qat_qconfig if training else quantization.get_default_qconfig)(engine)
    with pytest.raises(TypeError, match="restore"):
        prepare(model)
    prepared = prepare(maskconv.restore(model))
    for name, mask in masks.items():
        prepared.get_submodule(name).weight.register_hook(mask.mul)
    prepared(input).square().sum().backward()
    torch.optim.AdamW(prepared.parameters(), 0.01).step()
    quantised = quantization.convert(prepared.eval())
    for name, mask in masks.items():
        integers = quantised.get_submodule(name).weight().int_repr()
        assert integers[mask].any()
        assert not integers[~mask].any()


@quietly
@pytest.mark.parametrize("which", [None, {nn.Linear}])
def test_dynamic_quantising_takes_stock_layers_beside_masked_ones_and_passes_over_none(which):
    with pytest.raises(TypeError, match="restore"):
        quantization.quantize_dynamic(maskconv.prune(network(), 0.5, linear=True), which)
    assert not isinstance(quantization.quantize_dynamic(maskconv.prune(network(), 0.5), which)[-1], nn.Linear)


@quietly
@pytest.mark.parametrize("layer", [lambda: nn.Conv2d(2, 4, 3), lambda: nn.Linear(4, 4)])
def test_fx_quantising_points_to_restore(layer):
    model, example = maskconv.prune(nn.Sequential(layer()).eval(), 0.5, linear=True), (torch.randn(1, 2, 4, 4),)
    with pytest.raises(TypeError, match="restore"):
        prepare_fx(model, quantization.get_default_qconfig_mapping(), example)
    prepare_fx(maskconv.restore(model), quantization.get_default_qconfig_mapping(), example)


@quietly
def test_prepare_qat_points_to_restore_for_a_transform():
    model = maskconv.convert(quantisable(), weight_transform=maskconv.BinaryConnect())
    model.qconfig = quantization.get_default_qat_qconfig()
    with pytest.raises(TypeError, match="restore"):
        quantization.prepare_qat(model)
