"""Code that reads `layer.weight` and never calls the layer, against stock layers whose pruned weights are zero."""

import copy
import io
import pickle
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrize
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchvision.models.resnet import BasicBlock
from torchvision.models.swin_transformer import SwinTransformer

import maskconv


def decode_with(layer, code):
    return F.conv_transpose2d(code, layer.weight)


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 3)

    def decode(self, code):
        return decode_with(self.conv, code)

    def forward(self, x):
        return self.decode(self.conv(x).tanh())


class Checkpointed(Autoencoder):
    def forward(self, x):
        return checkpoint(decode_with, self.conv, self.conv(x), use_reentrant=False)


class Constrained(Autoencoder):
    def forward(self, x):
        self.conv.weight.data = self.conv.weight.data.renorm(2, 0, 0.3)
        self.conv.weight.data.clamp_(max=0.1)
        with torch.no_grad():
            self.conv.weight.clamp_(min=-0.05)
        return super().forward(x.to(self.conv.weight.dtype))


class Clamped(Autoencoder):
    def forward(self, x):
        weight = self.conv.weight
        weight.data.clamp_(max=0.1)
        with torch.no_grad():
            weight.mul_(2).clamp_(min=-0.05)
            weight[0].mul_(0.5)
        return F.conv2d(x, weight) + self.conv(x)


class WrittenThroughViews(Autoencoder):
    def forward(self, x):
        weight = self.conv.weight
        weight.data.view(-1)[:20] *= 3
        weight.data[1].zero_()
        torch._foreach_mul_([weight.data], 2)
        return F.conv2d(x, weight) + self.conv(x)


class Assigning(Autoencoder):
    def forward(self, x):
        self.conv.weight.data[0] = 0
        self.conv.weight.data.view(-1)[30:50] *= 3
        with torch.no_grad():
            self.conv.weight[2, 1] = 0
        return super().forward(x)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        return None, gradient * ctx.saved_tensors[0]


class WithFunction(Autoencoder):
    def forward(self, x):
        return Product.apply(x.mean(), self.conv.weight)


class MaxNorm(nn.Conv2d):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        return super().forward(x)


IMAGES = (2, 3, 8, 8)
MODELS = {
    "autoencoder": (Autoencoder, IMAGES),
    "checkpointed": (Checkpointed, IMAGES),
    "constrained": (Constrained, IMAGES),
    "clamped": (Clamped, IMAGES),
    "views": (WrittenThroughViews, IMAGES),
    "max norm": (lambda: MaxNorm(3, 4, 3), IMAGES),
    "swin": (lambda: SwinTransformer([2, 2], 8, [2], [2], [2, 2], num_classes=4, stochastic_depth_prob=0), IMAGES),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), (2, 5, 8)),
}


def pair(stock, **options):
    """A pruned model that has loaded a dense checkpoint, and the stock one with zeros."""
    model = maskconv.prune(copy.deepcopy(stock), 0.5, budget="uniform", linear=True, **options)
    model.load_state_dict(stock.state_dict())
    for name, mask in maskconv.get_masks(model).items():
        stock.get_submodule(name).weight.detach().mul_(mask)
    return model, stock


def assert_same(model, stock, forward, stock_forward=None):
    actual, expected = forward(model), (stock_forward or forward)(stock)
    assert_close(actual, expected)
    direction = torch.randn_like(actual)
    actual.backward(direction)
    expected.backward(direction)
    for name, mask in maskconv.get_masks(model).items():
        ours, theirs = (each.get_submodule(name)._parameters["weight"].grad for each in (model, stock))
        assert_close(ours, theirs * mask)


@pytest.mark.parametrize("name", MODELS)
def test_the_rule_holds_in_training_and_evaluation(name):
    build, shape = MODELS[name]
    (model, stock), x = pair(build()), torch.randn(shape)
    assert_same(model, stock, lambda each: each(x))
    with torch.inference_mode():
        assert_close(model.eval()(x), stock.eval()(x))
    assert_close(maskconv.restore(model).state_dict(), stock.state_dict())


def test_the_rule_holds_in_a_method_that_is_called_by_itself():
    (model, stock), code = pair(Autoencoder()), torch.randn(2, 4, 3, 3)
    assert_same(model, stock, lambda each: each.decode(code))
    maskconv.set_masks(model, maskconv.get_masks(model))
    assert_same(model, stock, lambda each: each.decode(code))


@pytest.mark.parametrize(
    "trace", [lambda model: torch.compile(model, backend="aot_eager", fullgraph=True), torch.fx.symbolic_trace]
)
def test_the_rule_holds_in_a_graph(trace):
    x = torch.randn(IMAGES)
    assert_same(*pair(Autoencoder()), lambda model: trace(model)(x), lambda stock: stock(x))


@pytest.mark.parametrize(
    ("build", "whole"),
    [(Clamped, True), (Assigning, True), (WithFunction, True), (MODELS["max norm"][0], False)],
)
def test_a_compiled_forward_writes_to_the_parameter(build, whole):
    torch.compiler.reset()
    (model, stock), x = pair(build()), torch.randn(IMAGES)
    assert_same(model, stock, lambda each: torch.compile(each, backend="aot_eager", fullgraph=whole)(x), lambda s: s(x))
    assert_close(maskconv.restore(model).state_dict(), stock.state_dict())


def test_a_forward_that_constrains_a_transformed_layer_keeps_its_real_valued_weights():
    class Clipping(Autoencoder):
        def forward(self, x):
            self.conv.weight.data = self.conv.weight.data.clamp(-0.1, 0.1)
            with torch.no_grad():
                self.conv.weight[0] *= 2

    model, stock = pair(Clipping(), weight_transform=maskconv.BinaryConnect())
    model(None), stock(None)
    assert_close(model.conv.weight * model.conv.mask, stock.conv.weight)


def test_a_forward_writes_to_the_weight_that_functional_call_gives_it():
    (model, stock), x = pair(Clamped()), torch.randn(IMAGES)
    given = [{"conv.weight": each.conv.weight.detach().clone()} for each in (model, stock)]
    assert_close(
        *(torch.func.functional_call(each, weights, x) for each, weights in zip((model, stock), given, strict=True))
    )
    assert_close(given[0]["conv.weight"] * model.conv.mask, given[1]["conv.weight"])


def test_a_forward_may_differentiate_by_the_weight_and_optimise_it():
    class Adapting(Autoencoder):
        def forward(self, x):
            optimizer = torch.optim.SGD([self.conv.weight], 0.1, weight_decay=0.5)
            (self.conv.weight.grad,) = torch.autograd.grad(self.conv(x).square().mean(), self.conv.weight)
            optimizer.step()

    model, x = maskconv.prune(Adapting(), 0.5), torch.randn(IMAGES)
    weight = model.conv.weight
    expected = 0.95 * weight - 0.1 * torch.autograd.grad(model.conv(x).square().mean(), weight)[0]
    model(x)
    assert_close(weight, expected)


def test_a_forward_may_hand_the_weight_to_a_compiled_function():
    class Partly(Autoencoder):
        def forward(self, x):
            return torch.compile(lambda x, weight: F.conv2d(x, weight), backend="aot_eager")(x, self.conv.weight)

    x = torch.randn(IMAGES)
    assert_same(*pair(Partly()), lambda each: each(x))


CUSTOM = [{"weight_transform": maskconv.BinaryConnect()}, {"gradient_rule": maskconv.ScaleGradient(3)}]


@pytest.mark.parametrize("options", CUSTOM)
@pytest.mark.parametrize(("name", "layer"), [("autoencoder", "'conv'"), ("checkpointed", "'conv'"), ("swin", "qkv'")])
@pytest.mark.parametrize("gradients", [False, True])
def test_a_transform_or_rule_that_a_parent_would_miss_is_refused_by_name(options, name, layer, gradients):
    model = maskconv.convert(MODELS[name][0](), linear=True, **options)
    for each in (model, model, pickle.loads(pickle.dumps(model))):
        with torch.set_grad_enabled(gradients), pytest.raises(ValueError, match=layer):
            each(torch.randn(IMAGES))
    assert not torch.overrides.has_torch_function((torch.ones(()),))
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in maskconv.restore(model).modules())


@pytest.mark.parametrize("options", CUSTOM)
def test_a_compiled_parent_is_refused_too_and_a_sound_one_stays_one_graph(options):
    with pytest.raises(RuntimeError, match="weight of 'conv'"):  # the compiler wraps the error
        torch.compile(maskconv.convert(Autoencoder(), **options), backend="eager")(torch.randn(IMAGES))
    model, x = maskconv.convert(BasicBlock(3, 3), **options), torch.randn(IMAGES)
    expected = copy.deepcopy(model)
    assert_close(torch.compile(model, backend="aot_eager", fullgraph=True)(x=x), expected(x))
    assert_close(model.state_dict(), expected.state_dict())


def test_the_watch_ends_in_every_thread_and_after_an_interrupt():
    class Pausing(Autoencoder):
        def forward(self, x, meanwhile):
            meanwhile()
            return self.conv(x)

    def in_another_thread():
        thread = threading.Thread(target=model, args=(x, int))
        thread.start()
        thread.join()

    def interrupt():
        x.clone().apply_(lambda _: signal.default_int_handler(signal.SIGINT, None))

    model, x = maskconv.convert(Pausing(), **CUSTOM[0]), torch.randn(IMAGES)
    with pytest.raises(KeyboardInterrupt):
        model(x, interrupt)
    F.conv2d(x, model.conv.weight)
    with pytest.raises(ValueError, match="'conv'"):
        maskconv.convert(Autoencoder(), **CUSTOM[0])(x)
    model(x, in_another_thread)
    assert not torch.overrides.has_torch_function((x,))
    assert not model._forward_hooks


def test_a_module_may_be_the_transform():
    layer, x = maskconv.convert(nn.Conv2d(3, 4, 3), weight_transform=nn.Tanh()), torch.randn(IMAGES)
    assert_close(layer(x), F.conv2d(x, layer.weight.tanh(), layer.bias))


@pytest.mark.parametrize("options", CUSTOM)
def test_torchs_attention_is_refused_before_it_runs(options):
    with pytest.raises(ValueError, match=r"'self_attn.out_proj'.* is read by its parent"):
        maskconv.convert(MODELS["attention"][0](), linear=True, **options)


@pytest.mark.parametrize("options", CUSTOM)
def test_a_parent_may_look_at_a_customised_weight_and_is_watched_only_once(options):
    class Looking(Autoencoder):
        def forward(self, x):
            weight = self.conv.weight
            weight.data = weight.data.clamp(-1, 1) * torch.ones_like(weight)
            with torch.no_grad():
                weight.mul_(torch.ones(weight.shape))
            x = x.to(weight).type_as(weight) + weight.new_zeros(IMAGES)
            return self.conv.forward(x) + self.conv(x) + weight.abs().sum()

    class Outer(nn.Sequential):
        def forward(self, x):
            with torch.device("cpu"):  # another mode, between the watch and the layer
                return super().forward(x)

    model, x = maskconv.prune(Outer(Looking()), 0.5, **options), torch.randn(IMAGES)
    assert torch.equal(model(x), model(x))
    for module in model.modules():
        assert not module._forward_hooks | module._forward_pre_hooks | module._forward_hooks_always_called


class Mixing(torch.optim.Optimizer):
    """Like Muon, it moves a weight that has no gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter -= 0.1 * (parameter.grad + parameter.grad.roll(1))


OPTIMIZERS = [
    lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, fused=True),
    lambda parameters: torch.optim.AdamW(parameters, 0.01),
    Mixing,
]


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
@pytest.mark.parametrize("compiled", [False, True])
def test_the_rule_holds_under_any_optimizer_and_its_old_momentum(make_optimizer, compiled):
    model, x = Autoencoder(), torch.randn(IMAGES)
    optimizer = make_optimizer(model.parameters())
    model(x).square().mean().backward()
    optimizer.step()
    mask = maskconv.prune(model, 0.5).conv.mask
    forward = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    for _ in range(3):
        weight = model.conv.weight.detach().clone().requires_grad_()
        expected = F.conv_transpose2d(F.conv2d(x, weight * mask, model.conv.bias.detach()).tanh(), weight * mask)
        optimizer.zero_grad()
        for output in (expected, actual := forward(x)):
            output.square().mean().backward()
        assert_close((actual, model.conv.weight.grad), (expected, weight.grad))
        optimizer.step()


@pytest.mark.parametrize("make_optimizer", OPTIMIZERS)
def test_a_weight_that_is_only_called_stays_zero_too_under_new_masks_and_a_loaded_state(make_optimizer):
    layer, x = nn.Conv2d(3, 4, 3), torch.randn(IMAGES)
    optimizer = make_optimizer(layer.parameters())

    def train():
        for _ in range(3):
            optimizer.zero_grad()
            layer(x).square().mean().backward()
            optimizer.step()
            assert torch.equal(layer.weight != 0, getattr(layer, "mask", torch.ones(4, 3, 3, 3).bool()))

    train()
    dense_state = copy.deepcopy(optimizer.state_dict())
    for sparsity in (0.3, 0.6):
        maskconv.prune(layer, sparsity)
        train()
    optimizer.load_state_dict(dense_state)
    train()


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def loaded(model, **options):
    dense = Autoencoder().to(model.conv.weight.dtype).state_dict()
    model.load_state_dict(dense, **options)
    assert dense["conv.weight"].all()
    return model


def with_new_weight(model):
    model.conv.weight = nn.Parameter(torch.randn_like(model.conv.weight))
    return model


def initialised(model):
    model.conv.weight.data.normal_()
    return model.train(model.training)


def masked_while_frozen(model):
    model.requires_grad_(False).conv.set_mask(torch.rand_like(model.conv.weight) < 0.5)
    return model.requires_grad_()


def with_assigned_mask(model):
    model.conv.mask = torch.rand_like(model.conv.weight) < 0.5
    return model


def swapped(model):
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        return loaded(model).float()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


def built_on_meta(model):
    with torch.device("meta"):
        empty = maskconv.convert(Autoencoder())
    empty.load_state_dict(model.state_dict(), assign=True)
    return empty


CHANGES = [copy.deepcopy, saved_and_loaded, loaded, with_new_weight, initialised, masked_while_frozen, built_on_meta]
CHANGES += [with_assigned_mask, swapped, nn.Module.double, nn.Module.eval, lambda model: loaded(model, assign=True)]


@given(st.lists(st.sampled_from(CHANGES), max_size=4))
def test_the_weight_and_its_gradient_are_zero_where_pruned_after_any_history(changes):
    model = maskconv.prune(Autoencoder(), 0.5)
    for change in changes:
        model = change(model)
    weight, mask = model.conv.weight, model.conv.mask
    model.zero_grad()
    model(torch.randn(IMAGES, dtype=weight.dtype)).sum().backward()
    assert torch.equal(weight.grad != 0, mask)
    assert not weight[~mask].any()
    assert len(weight._backward_hooks) == 1


def test_a_restored_weight_trains_densely():
    model = maskconv.restore(maskconv.prune(Autoencoder(), 0.5))
    model(torch.randn(IMAGES)).sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert model.conv.weight.all()
    assert not model.conv.weight._backward_hooks


def test_one_weight_cannot_have_two_masks():
    first, second = (maskconv.prune(nn.Conv2d(3, 4, 3), 0.5) for _ in range(2))
    before = first.weight.detach().clone()
    with pytest.raises(ValueError, match="another mask"):
        second.weight = first.weight
    assert torch.equal(first.weight, before)


def test_a_subclass_obeys_the_mask_whatever_is_stored_and_under_torch_func():
    class Direct(nn.Conv2d):
        def forward(self, x):
            return F.conv2d(x, self.weight)

    layer, x = maskconv.prune(Direct(3, 4, 3), 0.5), torch.randn(IMAGES)
    weight = layer.weight.data.normal_().clone()
    assert_close(layer(x), F.conv2d(x, weight * layer.mask))
    gradient = torch.func.grad(lambda given: torch.func.functional_call(layer, {"weight": given}, x).sum())(weight)
    assert torch.equal(gradient != 0, layer.mask)
    lent, own = nn.Parameter(weight.clone()), layer.weight.detach().clone()
    assert_close(torch.func.functional_call(layer, {"weight": lent}, x), layer(x))
    assert not torch.func.functional_call(layer, {"mask": ~layer.mask}, x).any()
    assert_close((lent, layer.weight), (weight, own))


def test_a_parametrization_is_still_used():
    layer = maskconv.prune(nn.Conv2d(3, 4, 3), 0.5)
    weight, x = layer.weight.detach().clone(), torch.randn(IMAGES)
    parametrize.register_parametrization(layer, "weight", nn.Sigmoid())
    assert_close(layer(x), F.conv2d(x, weight.sigmoid() * layer.mask, layer.bias))


def test_every_reader_gets_the_parameter():
    class Noting(Autoencoder):
        def forward(self, x):
            seen.append(self.conv.weight)
            return self.conv(x)

    model, seen = maskconv.prune(Noting(), 0.5), []
    model.conv.register_forward_hook(lambda layer, *_: seen.append(layer.weight))
    model(torch.randn(IMAGES))
    torch.compile(model, backend="eager")(torch.randn(IMAGES))
    assert [weight is next(model.parameters()) for weight in seen] == [True] * 4


def test_one_threads_forward_pass_does_not_touch_anothers():
    entered, resume = threading.Event(), threading.Event()

    class Pausing(nn.Conv2d):
        def forward(self, x, meanwhile):
            meanwhile()
            return F.conv2d(x, self.weight, self.bias)

    (layer, stock), x, outputs = pair(Pausing(3, 4, 3)), torch.randn(IMAGES), []
    infer = torch.no_grad()(lambda: outputs.append(layer(x, lambda: entered.set() or resume.wait(10))))
    thread = threading.Thread(target=infer)

    def let_it_in():
        thread.start()
        entered.wait(10)

    assert_same(layer, stock, lambda each: each(x, let_it_in), lambda each: each(x, int))
    assert isinstance(layer.weight, nn.Parameter)
    resume.set()
    thread.join()
    assert_close(outputs, [stock(x, int)])


def test_a_subclass_that_calls_the_layers_forward_keeps_the_fast_kernels():
    layer = maskconv.prune(MaxNorm(8, 8, 3), 0.9, kernel="compact")
    layer.set_mask(torch.arange(8).view(8, 1, 1, 1) < 2)
    layer(torch.randn(2, 8, 5, 5))
    assert layer.kernel_name == "compact"


def test_step_hooks_and_schedules_reach_the_parameter_in_a_compiled_step():
    def run(wrap):
        torch.manual_seed(0)
        layer = maskconv.convert(nn.Conv2d(3, 4, 3), weight_transform=maskconv.BinaryConnect())
        optimizer = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9)
        schedule = maskconv.make_schedule("gradual", layer, optimizer, sparsity=0.5, steps=2, every=1)
        maskconv.clip_weights(layer, optimizer, 0.1)
        maskconv.attach(optimizer, before=lambda: layer.weight.grad.mul_(0.01))
        step = wrap(lambda: (optimizer.step(), schedule.step()))
        for _ in range(2):
            layer(torch.randn(IMAGES)).sum().backward()
            step()
        return layer.state_dict(), optimizer.state_dict()["state"]

    assert_close(run(lambda step: torch.compile(step, backend="eager")), run(lambda step: step))
