import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import maskconv

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def backward(model, input, scale=lambda loss: loss):
    loss = model(input).square().sum()
    scale(loss).backward()
    return loss


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("cls", [torch.optim.SGD, torch.optim.AdamW])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_equals_a_hand_written_loop_under_a_scaler_and_accumulation(device, cls, fused, unscale_first):
    model = maskconv.prune(nn.Conv2d(2, 3, 2, device=device, dtype=torch.float32), 0.5)
    plain = copy.deepcopy(model)
    optimizer, plain_optimizer = cls(model.parameters(), 0.01, fused=fused), cls(plain.parameters(), 0.01)
    scaler, seen, expected = torch.amp.GradScaler(device, init_scale=1024), [], []

    def before(layer, log):
        log.append(layer.weight.grad.clone())
        layer.weight.grad.clamp_(-1, 1)
        layer.weight.mul_(0.9)

    maskconv.attach(optimizer, partial(before, model, seen), lambda: model.bias.add_(1))
    maskconv.attach(optimizer, before=lambda: None)  # A second hook must not unscale again.
    for overflow in (False, True, False):
        batch = torch.randn(4, 2, 3, 3, device=device)
        optimizer.zero_grad()
        for part in batch.split(2):
            backward(model, part * (1e30 if overflow else 1), scaler.scale)
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
        if not overflow:
            plain_optimizer.zero_grad()
            for part in batch.split(2):  # Under TF32, the whole batch could be rounded otherwise.
                backward(plain, part)
            with torch.no_grad():
                before(plain, expected)
                plain_optimizer.step()
                plain.bias.add_(1)
    assert scaler.get_scale() == 512
    assert_close(seen, expected)
    assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("by_keyword", [False, True])
def test_before_follows_the_backward_pass_of_a_closure(by_keyword):
    model, events = nn.Conv1d(1, 1, 2), []
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    maskconv.attach(optimizer, lambda: events.append("before"), lambda: events.append("after"))

    def closure():
        events.append("backward")
        return backward(model, torch.ones(1, 3))

    loss = optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)
    assert loss > 0
    assert events == ["backward", "before", "after"]


def test_a_subclass_that_calls_super_runs_each_hook_once():
    class Subclass(torch.optim.SGD):
        def step(self):
            events.append("step")
            super().step()

    parameters, events = [nn.Parameter(torch.ones(1))], []
    torch.optim.SGD(parameters)  # torch adds its hooks to a class when it builds the first instance.
    optimizer = Subclass(parameters)
    maskconv.attach(optimizer, lambda: events.append("before"), lambda: events.append("after"))
    optimizer.step()
    assert events == ["before", "step", "after"]


def test_hooks_can_be_removed():
    optimizer, events = torch.optim.SGD([nn.Parameter(torch.ones(1))]), []
    with maskconv.attach(optimizer, lambda: events.append("before"), lambda: events.append("after")):
        optimizer.step()
    optimizer.step()
    assert events == ["before", "after"]


def test_clip_weights_bounds_the_binary_layers_only():
    model = nn.Sequential(maskconv.MaskedConv2d(2, 2, 2, weight_transform=maskconv.BinaryConnect()), nn.Conv2d(2, 2, 2))
    nn.init.constant_(model[0].weight, 5)
    optimizer = torch.optim.SGD(model.parameters(), 100)
    maskconv.clip_weights(model, optimizer)
    assert model[0].weight.max() == 1
    backward(model, torch.randn(2, 2, 4, 4))
    optimizer.step()
    assert model[0].weight.abs().max() == 1
    assert model[0].bias.abs().max() > 1
    assert model[1].weight.abs().max() > 1


def test_rewrite_gradients_sees_the_whole_unscaled_gradient_and_masks_the_result():
    model = maskconv.prune(nn.Conv2d(2, 3, 2), 0.5)
    plain, batch = copy.deepcopy(model), torch.randn(4, 2, 3, 3)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 1, fused=True), torch.amp.GradScaler("cpu")
    maskconv.rewrite_gradients(model, optimizer, lambda gradient, weight: gradient.clamp(-3, 3) + 1)
    for part in batch.split(2):
        backward(model, part, scaler.scale)
    scaler.step(optimizer)
    backward(plain, batch)
    assert_close(model.weight, plain.weight - (plain.weight.grad.clamp(-3, 3) + 1) * plain.mask)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model, optimizer: maskconv.attach(optimizer), "needs a function"),
        (lambda model, optimizer: maskconv.attach(optimizer, after=3), "after must be a function"),
        (lambda model, optimizer: maskconv.attach(model, print), "Optimizer, not Conv1d"),
        (lambda model, optimizer: maskconv.clip_weights(model, optimizer), "no binary layer"),
        (lambda model, optimizer: maskconv.clip_weights(model, optimizer, 0), "above 0"),
        (lambda model, optimizer: maskconv.rewrite_gradients(model, optimizer, torch.add), "no masked layer"),
    ],
)
def test_misuse_is_named(call, message):
    model = nn.Conv1d(1, 1, 1)
    with pytest.raises((TypeError, ValueError), match=message):
        call(model, torch.optim.SGD(model.parameters()))


@pytest.mark.parametrize("scheduler_first", [False, True])
@pytest.mark.parametrize("inner_steps", [0, 1, 2])
def test_a_subclass_keeps_its_hooks_after_an_exception_and_beside_a_scheduler(inner_steps, scheduler_first):
    class Subclass(torch.optim.SGD):
        def step(self, fail=False):
            if fail:
                raise InterruptedError
            for _ in range(inner_steps):
                super().step()
            events.append("step")

    parameters, events = [nn.Parameter(torch.ones(1))], []
    torch.optim.SGD(parameters)
    optimizer = Subclass(parameters)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1) if scheduler_first else None
    maskconv.attach(optimizer, lambda: events.append("before"), lambda: events.append("after"))
    scheduler = scheduler or torch.optim.lr_scheduler.StepLR(optimizer, 1)
    with pytest.raises(InterruptedError):
        optimizer.step(fail=True)
    optimizer.step()
    scheduler.step()
    assert events == ["before", "before", "step", "after"]
