"""The right results by the user's own reference, for a convolution that is not meant to be a plain one."""

from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.func import functional_call

from maskconv.checks.problem import Problem
from maskconv.conv.adapter import SETTINGS, ConvClass, ConvFunction, as_written
from maskconv.conv.stored import stored_tensor


@dataclass(frozen=True, kw_only=True)
class ReferenceProblem(Problem):
    """`extras` are the subject's further parameters, which a reference class shares by name."""

    reference: ConvFunction | ConvClass
    extras: dict[str, Tensor] = field(default_factory=dict)

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        reference, mask = self.reference, self.mask
        if mask is not None and "mask" not in reference.takes:
            weight = torch.where(mask, weight, 0)
        full = torch.ones_like(weight, dtype=torch.bool) if mask is None else mask
        settings = {name: as_written(getattr(self, name)) for name in SETTINGS}
        if isinstance(reference, ConvFunction):
            if self.padding_mode == "zeros":
                del settings["padding_mode"]
            tensors = {"input": input, "weight": weight, "bias": bias, "mask": full if reference.needs_mask else mask}
            return reference(settings | tensors)
        layer = reference.build(settings | {"bias": bias is not None}, full)
        layer.double()
        if "mask" in reference.takes:
            reference.give_mask(layer, full, weight.dtype)
        given = {stored_tensor(layer, "weight"): weight}
        given[stored_tensor(layer, "bias")] = weight.new_zeros(len(weight)) if bias is None else bias
        named = {name: given.get(own, self.extras.get(name, own)) for name, own in layer.named_parameters()}
        return functional_call(layer, named, (input,))

    def extra_gradients(self) -> dict[str, Tensor]:
        """Of those of `extras` that the reference uses."""
        output = self.forward(self.input, self.weight, self.bias)
        if not (self.extras and output.requires_grad):
            return {}
        gradients = torch.autograd.grad(output, list(self.extras.values()), self.grad_output, allow_unused=True)
        return {name: gradient for name, gradient in zip(self.extras, gradients, strict=True) if gradient is not None}
