"""Measure what common faults cost in accuracy on CIFAR-100: the table of docs/stuck.md."""

from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from study import accuracy, difference, parse_overrides, print_table, train_case
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

import maskconv
from maskconv.runs.identity import Run
from maskconv.runs.results import RunResult
from maskconv.training.arms import Learner, Session, starting_model
from maskconv.training.optimizers import build_optimizer


class UnmaskedInputGradient(torch.autograd.Function):
    """Wrong on purpose: the input gradient goes back through the pruned weights too."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, mask: Tensor, geometry: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(input, weight, mask)
        ctx.geometry = geometry
        return F.conv2d(input, weight * mask, None, *geometry)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mask = ctx.saved_tensors
        needed = ctx.needs_input_grad[0]
        grad_input = conv2d_input(input.shape, weight, grad_output, *ctx.geometry) if needed else None
        return grad_input, conv2d_weight(input, weight.shape, grad_output, *ctx.geometry) * mask, None, None


class FaultyConv2d(maskconv.MaskedConv2d):
    def forward(self, input: Tensor) -> Tensor:
        geometry = (self.stride, self.padding, self.dilation, self.groups)
        return UnmaskedInputGradient.apply(input, self.weight, self.mask, geometry)


def faulty_learner(run: Run, session: Session) -> Learner:
    model = maskconv.convert(starting_model(run, session), kernel="dense")
    masks = maskconv.make_masks(model, run.config.mask.sparsity)
    for name, layer in maskconv.masked_layers(model).items():
        # Not set_masks: zeroing the pruned weights would hide the fault.
        layer.set_mask(masks[name])
        layer.__class__ = FaultyConv2d
    return Learner(model, build_optimizer(model, run.config.optimizer))


def main() -> None:
    overrides = parse_overrides(__doc__)

    def train(*case: str) -> list[RunResult]:
        return train_case([*case, *overrides])

    def with_faulty_gradient(percent: int) -> list[RunResult]:
        with mock.patch("maskconv.training.loop.build_learner", faulty_learner):
            return train(f"mask=magnitude_{percent}", f"mask.name=unmasked_input_gradient_{percent}")

    stock = train("mask=stock")
    masked = {percent: train(f"mask=magnitude_{percent}") for percent in (50, 90)}
    full_size = ("mask=stock", "data.resize=null", "epochs=5")
    cases = [
        *((f"A correct mask at {percent}%", stock, runs) for percent, runs in masked.items()),
        *((f"Unmasked input gradient at {key}%", runs, with_faulty_gradient(key)) for key, runs in masked.items()),
        ("No augmentation", stock, train("mask=stock", "augment.crop=0", "augment.flip=false")),
        ("ImageNet stem on 32 pixels, 5 epochs", train(*full_size), train(*full_size, "model.stem=imagenet")),
    ]
    rows = [[name, accuracy(without), accuracy(runs), difference(runs, without)] for name, without, runs in cases]
    print_table(["Cause", "Top-1 without it", "Top-1 with it", "Difference"], rows)


if __name__ == "__main__":
    main()
