"""One call of a masked layer, and its right results by stock PyTorch and plain autograd."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

OUTPUT = "output"
INPUT_GRADIENT = "input gradient"
WEIGHT_GRADIENT = "weight gradient"
BIAS_GRADIENT = "bias gradient"
GRADIENTS = {"input": INPUT_GRADIENT, "weight": WEIGHT_GRADIENT, "bias": BIAS_GRADIENT}


@dataclass(frozen=True)
class Problem:
    """A 2D weight makes it a linear layer, and an `output_padding` a transposed convolution."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    mask: Tensor | None = None
    grad_output: Tensor | None = None
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] | str = ()
    dilation: tuple[int, ...] = ()
    groups: int = 1
    padding_mode: str = "zeros"
    output_padding: tuple[int, ...] | None = None

    def forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.mask is not None:
            weight = torch.where(self.mask, weight, 0)
        dims, padding = weight.dim() - 2, self.padding
        if dims == 0:
            return F.linear(input, weight, bias)
        if self.output_padding is not None:
            transposed = getattr(F, f"conv_transpose{dims}d")
            return transposed(
                input, weight, bias, self.stride, padding, self.output_padding, self.groups, self.dilation
            )
        if self.padding_mode != "zeros" or padding == "same":
            mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
            input, padding = F.pad(input, self._sides(), mode), (0,) * dims
        return getattr(F, f"conv{dims}d")(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def solve(self) -> dict[str, Tensor]:
        """The output and, if there is a `grad_output` that fits it, the gradients."""
        with torch.enable_grad():
            leaves = {
                name: tensor.detach().requires_grad_()
                for name in GRADIENTS
                if (tensor := getattr(self, name)) is not None
            }
            output = self.forward(leaves["input"], leaves["weight"], leaves.get("bias"))
            results = {OUTPUT: output.detach()}
            if self.grad_output is not None and self.grad_output.shape == output.shape:
                gradients = torch.autograd.grad(output, list(leaves.values()), self.grad_output, materialize_grads=True)
                results.update(zip(map(GRADIENTS.__getitem__, leaves), gradients, strict=True))
        return results

    def _sides(self) -> list[int]:
        """The padding as `F.pad` takes it."""
        if self.padding == "same":
            totals = [step * (size - 1) for size, step in zip(self.weight.shape[2:], self.dilation, strict=True)]
        else:
            totals = [0] * len(self.stride) if self.padding == "valid" else [2 * int(size) for size in self.padding]
        return [side for total in reversed(totals) for side in (total // 2, total - total // 2)]
