"""What a replayed pass delivers, against a hook on the model itself."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from maskconv.compression.passes import Passes


def scripted(x):
    """Like TorchScript or a C++ extension, it calls no torch function that Python could see."""
    with torch._C.DisableTorchFunction():
        return x.tanh() * 2


def through_a_view(x, net):
    x[:, :2].mul_(3)
    return x


def kept_on_the_module(x, net):
    net.kept = x.sin()
    return x


# What may run between two layers. The first few can be replayed on any input.
REPLAYED = {
    "in place": lambda x, net: x.relu_(),
    "view": through_a_view,
    "kept": kept_on_the_module,
    "skip": lambda x, net: x + net.kept,
    "shapes": lambda x, net: torch.cat(x.view(len(x), 2, -1).unbind(1)[::-1], 1),
    "constant": lambda x, net: x * torch.tensor([1.0, 2, 3, 4]) + net.table,
}
OTHERS = {
    "branch": lambda x, net: x if x[0, 0] > 0 else -x,
    "number": lambda x, net: x - x.mean().item(),
    "rows": lambda x, net: x / (1 + len(x[x > 0])),
    "slice": lambda x, net: x + x[: (x > 0).sum() % 3 + 1].sum(),
    "numpy": lambda x, net: torch.from_numpy(x.numpy() * 2),
    "scripted": lambda x, net: scripted(x),
    "kept script": lambda x, net: setattr(net, "kept", scripted(x)) or net.kept + 1,
    "scratch": lambda x, net: net.scratch.copy_(x) + 1,
    "old scratch": lambda x, net: x + net.scratch,
    "noise": lambda x, net: x + torch.randn_like(x),
    "again": lambda x, net: net.layers[0](x),
}


class Chain(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.runs = [(REPLAYED | OTHERS)[step] for step in steps], 0
        self.layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(len(steps) + 1))
        self.table, self.scratch = torch.randn(4), torch.zeros(5, 4)

    def forward(self, x):
        self.runs, self.kept = self.runs + 1, x
        if OTHERS["scratch"] in self.steps:
            self.scratch.zero_()
        for layer, step in zip(self.layers, self.steps, strict=False):
            x = step(layer(x), self)
        return self.layers[-1](x)


def by_hook(model, layer, input):
    seen = []
    with torch.random.fork_rng(), layer.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone())):
        return seen, model(input.clone())


@torch.no_grad()
def check(model, inputs):
    """Each layer is changed once its inputs are known, as in a fit."""
    passes = Passes(model, inputs)
    for layer in model.layers:
        for batch, input in enumerate(inputs):
            found = [call.input for call in passes.calls(batch, layer.weight)]
            torch.testing.assert_close(found, by_hook(model, layer, input)[0])
        layer.weight.add_(torch.randn(4, 4) / 4)
        torch.testing.assert_close(passes.outputs(1, layer.weight), [by_hook(model, layer, inputs[1])[1]])


@pytest.mark.parametrize("step", REPLAYED | OTHERS)
def test_each_kind_of_step(step):
    check(Chain(["kept", step, "skip"]), list(torch.randn(6, 5, 4)))


@given(st.lists(st.sampled_from(list(REPLAYED | OTHERS)), max_size=5))
def test_any_chain_of_steps(steps):
    check(Chain(steps), list(torch.randn(3, 5, 4)))


@torch.no_grad()
def test_the_model_runs_twice_for_each_shape_however_deep_it_is():
    model, inputs = Chain(list(REPLAYED) * 3), [{"x": torch.randn(size, 4)} for size in (5, 5, 5, 5, 2)]
    passes = Passes(model, inputs)
    for layer in model.layers:
        assert [len(passes.calls(batch, layer.weight)) for batch in range(5)] == [1] * 5
        passes.outputs(0, layer.weight)
    assert model.runs == 4


@torch.no_grad()
def test_a_waiting_pass_holds_only_what_is_still_needed():
    model = Chain(["kept", "in place", "skip", "in place"])
    held = Passes(model, [torch.randn(5, 4)]).tape(0).held
    assert [held[id(layer.weight)] // 80 for layer in model.layers] == [1, 2, 2, 1, 1]
