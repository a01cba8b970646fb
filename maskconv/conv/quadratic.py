"""A second-order (Volterra) convolution."""

import inspect
import math
from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.conv.base import MaskedLayer, weight_for_autograd
from maskconv.conv.guard import release
from maskconv.conv.layers import MaskedConv2d
from maskconv.conv.quadratic_form import quadratic_form, upper_triangular


class QuadraticConv2d(MaskedConv2d):
    """For each patch x, xᵀQx + wᵀx + b. It takes `MaskedConv2d`'s arguments, and `quadratic_mask`.

    `weight`, `bias` and `mask` are those of the linear part. The child `quadratic` is a masked layer of its own,
    whose weight holds the upper triangle of each filter's Q. A gradient rule or weight transform goes to both.
    """

    def __init__(self, *args: Any, quadratic_mask: Tensor | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.weight.is_complex():
            raise TypeError(f"QuadraticConv2d needs real weights, not {self.weight.dtype}.")
        size = math.prod(self.weight.shape[1:])
        self.quadratic = PairConvolution(
            self.groups * size * (size + 1) // 2,
            self.out_channels,
            kernel_size=1,
            groups=self.groups,
            bias=False,
            device=self.weight.device,
            dtype=self.weight.dtype,
            mask=quadratic_mask,
            gradient_rule=self.gradient_rule,
            weight_transform=self.weight_transform,
        )

    @classmethod
    def from_conv(cls, conv: nn.Conv2d) -> "QuadraticConv2d":
        """A layer with `conv`'s own parameters and mask, and Q = 0, so the same outputs. Draws no random numbers."""
        if type(conv) not in (nn.Conv2d, MaskedConv2d) or not isinstance(conv.weight, nn.Parameter):
            raise TypeError(
                f"from_conv takes a plain nn.Conv2d or MaskedConv2d, without a parametrization or weight hook, and "
                f"cannot keep the behaviour of this {type(conv).__name__}. Build the layer and copy the weights."
            )
        names = [name for name in inspect.signature(nn.Conv2d).parameters if name not in ("bias", "device", "dtype")]
        if isinstance(conv, MaskedLayer):
            names += ["gradient_rule", "weight_transform", "kernel"]
        layer = cls(**{name: getattr(conv, name) for name in names}, device="meta", dtype=conv.weight.dtype)
        release(conv.weight)  # the new layer's mask holds from now on
        layer.weight, layer.bias = conv.weight, conv.bias
        layer.quadratic.weight = nn.Parameter(conv.weight.new_zeros(layer.quadratic.weight.shape))
        if isinstance(conv, MaskedLayer):
            layer.set_mask(conv.mask)
        return layer.train(conv.training)

    def forward(self, input: Tensor) -> Tensor:
        linear = super().forward(input)
        mode = "constant" if self.padding_mode == "zeros" else self.padding_mode
        padded = F.pad(input, self._reversed_padding_repeated_twice, mode=mode)
        # The linear part has the dtype that autocast chose.
        patches = F.unfold(padded.to(linear.dtype), self.kernel_size, self.dilation, 0, self.stride)
        return linear + self.quadratic(patches).reshape_as(linear)

    def _is_unfoldable(self) -> bool:
        return True

    def matrices(self) -> Tensor:
        """Each filter's upper triangular Q, as the forward pass uses it. Rows follow `weight[0].flatten()`."""
        triangles = weight_for_autograd(self.quadratic, self.quadratic.weight).flatten(1)
        return upper_triangular(triangles, math.prod(self.weight.shape[1:]))


class PairConvolution(MaskedConv2d):
    """A 1×1 convolution over the products of each two entries of a patch. It takes the patches, as from `F.unfold`."""

    def forward(self, input: Tensor) -> Tensor:
        return _convolve_pairs(input, weight_for_autograd(self, self.weight), self.groups)


@torch.fx.wrap
def _convolve_pairs(patches: Tensor, weight: Tensor, groups: int) -> Tensor:
    by_entry = patches.movedim(-2, 0)
    vectors = by_entry.flatten(1).unflatten(0, (groups, -1))
    triangles = weight.to(patches.dtype).flatten(1).unflatten(0, (groups, -1))
    return quadratic_form(vectors, triangles).reshape(weight.shape[0], *by_entry.shape[1:]).movedim(0, -2)
