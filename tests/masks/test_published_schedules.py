"""AC/DC, GraNet, ST-3 and Feather, each beside its authors' rule on a stock model."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call

import maskconv
from maskconv import get_masks, make_schedule
from tests.masks.test_schedules import SETTINGS, Run, batch, counts, same

NAMES = ("0", "2", "4")
METHODS = ("acdc", "granet", "st3", "feather")
SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9, weight_decay=0.01)
ADAMW = partial(torch.optim.AdamW, lr=0.01, weight_decay=0.1)


def stock_network():
    """Its layers' weights are of one size, so that no ranking empties a layer."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(8, 4)).double()
    for name in NAMES:
        nn.init.normal_(model.get_submodule(name).weight, std=0.5 if name == "4" else 0.3)
    return model


class Pair:
    """Our schedule on a converted model, and a stock copy for the rule to train."""

    def __init__(self, name, optimizer, **keywords):
        self.stock = stock_network()
        self.weights = {name: self.stock.get_submodule(name).weight for name in NAMES}
        self.model = maskconv.convert(copy.deepcopy(self.stock), linear=True)
        self.ours, self.theirs = optimizer(self.model.parameters()), optimizer(self.stock.parameters())
        self.schedule = make_schedule(name, self.model, self.ours, **keywords)

    def backward(self, step, used):
        """Take our whole step. Return the stock model's gradients for `used`, the weights that it computes with."""
        input, target = batch(step)
        self.ours.zero_grad()
        F.cross_entropy(self.model(input.double()), target).backward()
        self.ours.step()
        self.schedule.step()
        self.theirs.zero_grad()
        leaves = {f"{name}.weight": used[name].detach().clone().requires_grad_() for name in NAMES}
        F.cross_entropy(functional_call(self.stock, leaves, input.double()), target).backward()
        return {name: leaves[f"{name}.weight"].grad for name in NAMES}

    def step(self, gradients):
        for name in NAMES:
            self.weights[name].grad = gradients[name]
        self.theirs.step()

    def zero_outside(self, masks):
        for name, weight in self.weights.items():
            weight.detach().mul_(masks[name])
            self.theirs.state[weight]["momentum_buffer"].mul_(masks[name])

    def assert_weights(self, expected):
        for name in NAMES:
            torch.testing.assert_close(self.model.get_submodule(name).weight, expected[name], rtol=1e-7, atol=1e-9)


def largest_pruned(weights, sparsity):
    sizes = torch.cat([weight.detach().abs().flatten() for weight in weights]).sort().values
    return sizes[count - 1] if (count := round(sparsity * len(sizes))) else sizes.new_zeros(())


def by_magnitude(weights, sparsity):
    threshold = largest_pruned(weights.values(), sparsity)
    return {name: weight.abs() > threshold for name, weight in weights.items()}


def test_acdc_follows_its_authors_imagenet_recipe():
    pair = Pair("acdc", SGD, sparsity=0.75, steps=100)
    masks = dense = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in pair.weights.items()}
    chosen = []
    for step in range(1, 101):
        gradients = pair.backward(step, pair.weights)
        pair.step({name: gradients[name] * masks[name] for name in NAMES})
        if step in (10, 20, 30, 40, 50, 60, 70, 85):
            chosen.append(masks := by_magnitude(pair.weights, 0.75))
            pair.zero_outside(masks)
        if step in (15, 25, 35, 45, 55, 65, 75):
            masks = dense
            pair.theirs.state.clear()
        assert same(get_masks(pair.model), masks)
        pair.assert_weights(pair.weights)
    assert not same(chosen[0], chosen[-1])


def test_acdc_restarts_adams_momentum_and_keeps_its_scale():
    run = Run("acdc", **SETTINGS["acdc"]).train(3)
    state = run.optimizer.state[run.model[5].bias]
    assert not state["exp_avg"].any()
    assert state["exp_avg_sq"].all()


def test_granet_prunes_along_the_cubic_and_regenerates_to_the_end():
    pair = Pair("granet", SGD, sparsity=0.75, steps=30, end=0.5, every=3)
    masks = {name: torch.ones_like(weight, dtype=torch.bool) for name, weight in pair.weights.items()}
    for step in range(1, 31):
        gradients, before = pair.backward(step, pair.weights), dict(masks)
        pair.step({name: gradients[name] * masks[name] for name in NAMES})
        if step % 3 == 0 and step < 30:
            if step <= 15:
                masks = by_magnitude(pair.weights, 0.75 - 0.75 * (1 - step / 15) ** 3)
                pair.zero_outside(masks)
            for name, weight in pair.weights.items():
                live = masks[name].flatten().clone()
                count = int(0.5 * (1 + math.cos(math.pi * step / 30)) / 2 * int(live.sum()))
                live[weight.abs().flatten().where(live, torch.inf).argsort()[:count]] = False
                live[gradients[name].abs().flatten().where(~live, -1).argsort(descending=True)[:count]] = True
                masks[name] = live.view_as(weight)
            pair.zero_outside(masks)
            assert any((masks[name] & ~before[name]).any() for name in NAMES) or step == 3
        assert same(get_masks(pair.model), masks)
        pair.assert_weights(pair.weights)
    assert pair.schedule.sparsity == 0.75


def st3(weight, threshold):
    rows, kept = weight.flatten(1), weight.flatten(1).abs() > threshold
    share = ((rows.abs() * kept).mean(1) + 1e-6) / (rows.abs().mean(1) + 1e-6)
    return (F.softshrink(rows, float(threshold)) * (1.01 / (share + 0.01))[:, None]).view_as(weight)


def feather(weight, threshold):
    return torch.where(weight.abs() > threshold, weight.sign() * (weight.abs() ** 3 - threshold**3) ** (1 / 3), 0)


@pytest.mark.parametrize("optimizer", [SGD, ADAMW], ids=["sgd", "adamw"])
@pytest.mark.parametrize("budget", ["global", "uniform"])
@pytest.mark.parametrize(("rule", "sparsity", "theta"), [(st3, 0.75, 1), (feather, 0.75, 1), (feather, 0.96875, 0.5)])
def test_thresholding_follows_its_authors_rule(rule, sparsity, theta, budget, optimizer):
    pair = Pair(rule.__name__, optimizer, sparsity=sparsity, steps=20, start=0.1, budget=budget)
    used, returned = pair.weights, 0
    for step in range(1, 21):
        gradients, before = pair.backward(step, used), used
        pair.step({name: gradients[name].where(used[name] != 0, theta * gradients[name]) for name in NAMES})
        now = sparsity * (1 - (1 - min(max(step - 2, 0), 8) / 8) ** 3)
        rivals = {name: pair.weights.values() if budget == "global" else [pair.weights[name]] for name in NAMES}
        used = {name: rule(pair.weights[name].detach(), largest_pruned(rivals[name], now)) for name in NAMES}
        pair.assert_weights(used)
        assert pair.schedule.sparsity == pytest.approx(now, abs=0.002)
        returned += sum(int(((before[name] == 0) & (used[name] != 0)).sum()) for name in NAMES)
    assert returned
    assert same(get_masks(pair.model), {name: used[name] != 0 for name in NAMES})


@pytest.mark.parametrize("name", ["st3", "feather"])
def test_weights_that_tie_with_the_threshold_leave_the_count_exact(name):
    layer = maskconv.convert(nn.Conv2d(4, 4, 2))
    nn.init.constant_(layer.weight, -0.5)
    make_schedule(name, layer, SGD(layer.parameters()), sparsity=0.75, steps=1).step()
    assert int(layer.mask.sum()) == 16
    assert torch.equal(layer.weight < 0, layer.mask)


@pytest.mark.parametrize("name", ["st3", "feather"])
def test_thresholding_follows_a_table_and_keeps_an_earlier_mask(name):
    model = maskconv.prune(Run("fixed", sparsity=0).model, 0.25, "random", "uniform")
    earlier = get_masks(model)
    model[0].weight.detach().masked_fill_(~earlier["0"], 100)
    run = Run(name, model, sparsity=0.5, budget={"3": 0.75}).train(9)
    assert [int(model[index].weight.count_nonzero()) for index in (0, 3, 5)] == [144, 144, 16]
    assert counts(run.train().model) == {"0": 144, "3": 144, "5": 16}
    assert not any((mask & ~earlier[name]).any() for name, mask in get_masks(model).items())


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", METHODS)
def test_under_autocast_and_overflows_they_end_as_ordinary_masked_models(name, fused):
    run = Run(name, optimizer=partial(torch.optim.AdamW, fused=fused), **SETTINGS[name])
    scaler, layers = torch.amp.GradScaler("cpu", init_scale=8.0), run.schedule.layers.values()
    for step in range(12):  # two steps beyond the schedule
        input, target = batch(step)
        run.optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            loss = F.cross_entropy(run.model(input), target)
        scaler.scale(loss * (math.inf if step == 7 else 1)).backward()
        assert not any(layer.weight.grad[~layer.mask].any() for layer in layers)
        before = copy.deepcopy(run.schedule.state_dict().get("dense", {}))
        scaler.step(run.optimizer)
        scaler.update()
        assert step != 7 or same(before, run.schedule.state_dict().get("dense", {}))
        run.schedule.step()
    assert run.schedule.sparsity == 0.75
    assert all(torch.equal(layer.weight != 0, layer.mask) for layer in layers)
    assert all(layer.gradient_rule is None and layer.weight_transform is None for layer in layers)
    assert torch.equal(run.model(input), maskconv.restore(copy.deepcopy(run.model))(input))


def test_thresholding_names_a_layer_that_has_diverged():
    run = Run("st3").train(2)
    run.model[3].weight.grad.fill_(math.nan)
    run.optimizer.step()
    with pytest.raises(ValueError, match="'3' has NaN"):
        run.schedule.step()


@pytest.mark.parametrize("name", ["st3", "feather"])
def test_thresholding_refuses_a_second_evaluation_in_one_step(name):
    with pytest.raises(ValueError, match="L-BFGS"):
        Run(name, optimizer=torch.optim.LBFGS)
    run = Run(name).train(2)
    run.optimizer.step()
    with pytest.raises(RuntimeError, match="one optimizer step"):
        run.optimizer.step()


@pytest.mark.parametrize("name", ["st3", "feather"])
def test_thresholding_takes_a_write_to_the_dense_weights_and_refuses_one_that_it_would_lose(name):
    run = Run(name)
    maskconv.attach(run.optimizer, after=lambda: run.model[0].weight.clamp_(-0.1, 0.1))
    run.train(3).model.eval().train()
    assert run.train(4).schedule.state_dict()["dense"]["0"].abs().max() == 0.1
    run.model[3].weight.data.mul_(0.5)
    for step in (run.optimizer.step, run.schedule.step):  # a gradient scaler may skip the first
        with pytest.raises(ValueError, match="weight of '3' was changed"):
            step()
