"""Measure what common faults cost in accuracy on CIFAR-100: the table of docs/stuck.md."""

from typing import Any

import torch
import torch.nn.functional as F
from study import accuracy, difference, parse_overrides, print_table, train_case
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

import maskconv
from maskconv.runs.results import RunResult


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


def faulty_conv(
    input: Tensor, weight: Tensor, *, stride: Any, padding: Any, dilation: Any, groups: int, mask: Tensor
) -> Tensor:
    return UnmaskedInputGradient.apply(input, weight, mask, (stride, padding, dilation, groups))


class KeepPrunedValues(maskconv.Schedule):
    """Fixed masks over the weights as they are. Zeroing the pruned ones, as `set_masks` does, would hide the fault."""

    def __init__(self, *args: Any, **keywords: Any) -> None:
        super().__init__(*args, **keywords)
        self.begin()

    def update(self) -> None:
        if self.steps_done == 0:
            for name, mask in self.method.masks().items():
                self.layers[name].set_mask(mask)


def faulty_overrides(percent: int) -> list[str]:
    """The audit and the twin would both refuse this run."""
    parts = [f"mask.conv='{__file__}:faulty_conv'", f"mask.schedule='{__file__}:KeepPrunedValues'"]
    names = [f"mask=magnitude_{percent}", f"mask.name=unmasked_input_gradient_{percent}"]
    return [*names, *parts, "audit=false", "twin_steps=0"]


def main() -> None:
    overrides = parse_overrides(__doc__)

    def train(*case: str) -> list[RunResult]:
        return train_case([*case, *overrides])

    def with_faulty_gradient(percent: int) -> list[RunResult]:
        return train(*faulty_overrides(percent))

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
