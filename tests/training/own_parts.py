"""A user's file. The tests copy it into their current folder as mine.py."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.grad import conv2d_input, conv2d_weight


class Net(nn.Sequential):
    def __init__(self, num_classes, width=8):
        layers = [nn.Conv2d(3, width, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.Dropout(0.1)]
        layers += [nn.Conv2d(width, width, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, num_classes))


class Conv(torch.autograd.Function):
    """It ignores its bias, which `Net` does not have."""

    calls, slip = 0, 1

    @classmethod
    def forward(cls, ctx, input, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
        Conv.calls += 1
        ctx.save_for_backward(input, weight)
        ctx.geometry = stride, padding, dilation, groups
        return F.conv2d(input, weight, None, *ctx.geometry)

    @classmethod
    def backward(cls, ctx, grad):
        input, weight = ctx.saved_tensors
        grad_weight = cls.slip * conv2d_weight(input, weight.shape, grad, *ctx.geometry)
        return conv2d_input(input.shape, weight, grad, *ctx.geometry), grad_weight, *[None] * 5


class WrongConv(Conv):
    slip = 2


def score(weight):
    return weight.abs()


def linear(step, steps):
    return 1 - step / steps


def scaled_loss(logits, targets, factor):
    return factor * F.cross_entropy(logits, targets)


def slow_body(model, lr):
    *body, weight, bias = model.parameters()
    return torch.optim.SGD([{"params": body, "lr": lr / 10}, {"params": [weight, bias]}], lr)


def fixed_head(num_classes):
    return Net(7)


def no_classes():
    return Net(10)


def not_a_module(num_classes):
    return num_classes


class Auxiliary(Net):
    def forward(self, images):
        return (super().forward(images), None) if self.training else super().forward(images)


class Forgetful(torch.optim.SGD):
    def state_dict(self):
        return super().state_dict() | {"steps": range(3)}


def each_loss(logits, targets):
    return F.cross_entropy(logits, targets, reduction="none")


def negative(step, steps):
    return 1 if step < steps - 1 else -1


def flat_conv(input, weight):
    return F.conv2d(input, weight).flatten(1)


def broken(*args, **kwargs):
    raise ValueError("my own mistake")


def broken_score(weight):
    broken()


def missing_file(num_classes):
    raise FileNotFoundError("my own mistake")


class Broken(Net):
    def forward(self, images):
        raise RuntimeError("my own mistake")


def grey(num_classes):
    return nn.Sequential(nn.Conv2d(1, num_classes, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


class Viewing(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.conv, self.fc = nn.Conv2d(3, 4, 3), nn.LazyLinear(num_classes)

    def forward(self, images):
        return self.fc(self.conv(images).view(len(images), -1))


def viewing_conv(input, weight, padding=0):
    return F.conv2d(input, weight.view(len(weight), -1).view_as(weight), padding=padding)
