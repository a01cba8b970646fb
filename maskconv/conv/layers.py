"""Masked counterparts of `torch.nn`'s convolution and linear layers.

Each takes its stock class's arguments, and the keywords `mask`, `gradient_rule`, `weight_transform` and `kernel`.
"""

from typing import Any

import torch
import torch.fx
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from maskconv.conv.base import MaskedLayer, weight_for_autograd
from maskconv.conv.capture import marked, thread
from maskconv.conv.functional import convolve
from maskconv.conv.readers import own_use
from maskconv.utils.private import _ConvNd, _ConvTransposeNd

_convolve_customised = own_use(convolve)
# Leaves for symbolic tracing, which cannot follow the checks of shapes.
torch.fx.wrap("convolve")
torch.fx.wrap("_convolve_customised")


def _refuse_quantising(input: Proxy) -> None:
    if type(input.tracer).__name__ == "QuantizationTracer":
        raise TypeError(
            "FX quantisation would leave masked layers in floating point. Call maskconv.restore(model) first."
        )


class _MaskedConvNd(MaskedLayer, _ConvNd):
    _is_replica = False  # `nn.DataParallel` sets it on its copies

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None, output_padding: Any = None) -> Tensor:
        if isinstance(input, Proxy):
            _refuse_quantising(input)
        padding: Any = self.padding
        if self.padding_mode != "zeros":
            input, padding = F.pad(input, self._reversed_padding_repeated_twice, mode=self.padding_mode), 0
        if is_dynamo_compiling() and thread.is_fusing:
            return marked(self, input, weight, bias, padding, output_padding)
        rule, transform = self.gradient_rule, self.weight_transform
        return (convolve if rule is None and transform is None else _convolve_customised)(
            len(self.kernel_size),
            input,
            weight,
            bias,
            self.stride,
            padding,
            self.dilation,
            self.groups,
            self._buffers["mask"],
            output_padding,
            rule,
            transform,
            # `nn.DataParallel` copies the mask for every call, so no plan would last.
            "dense" if self._is_replica else self.kernel,
        )

    def forward(self, input: Tensor) -> Tensor:
        parameters: dict[str, Any] = self._parameters  # `self.weight` is slow
        if type(self) in _PLAIN_CLASSES and "weight" in parameters and "bias" in parameters:
            return self._conv_forward(input, parameters["weight"], parameters["bias"])
        return super().forward(input)


class MaskedConv1d(_MaskedConvNd, nn.Conv1d):
    """An `nn.Conv1d` that computes with `where(mask, weight, 0)`."""


class MaskedConv2d(_MaskedConvNd, nn.Conv2d):
    """An `nn.Conv2d` that computes with `where(mask, weight, 0)`."""


class MaskedConv3d(_MaskedConvNd, nn.Conv3d):
    """An `nn.Conv3d` that computes with `where(mask, weight, 0)`."""


_PLAIN_CLASSES = MaskedConv1d, MaskedConv2d, MaskedConv3d


class _MaskedConvTransposeNd(_MaskedConvNd, _ConvTransposeNd):
    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        sizes: Any = (self.stride, self.padding, self.kernel_size, len(self.kernel_size), self.dilation)
        output_padding = self._output_padding(input, output_size, *sizes)
        return self._conv_forward(input, self.weight, self.bias, output_padding)


class MaskedConvTranspose1d(_MaskedConvTransposeNd, nn.ConvTranspose1d):
    """An `nn.ConvTranspose1d` that computes with `where(mask, weight, 0)`."""


class MaskedConvTranspose2d(_MaskedConvTransposeNd, nn.ConvTranspose2d):
    """An `nn.ConvTranspose2d` that computes with `where(mask, weight, 0)`."""


class MaskedConvTranspose3d(_MaskedConvTransposeNd, nn.ConvTranspose3d):
    """An `nn.ConvTranspose3d` that computes with `where(mask, weight, 0)`."""


class MaskedLinear(MaskedLayer, nn.Linear):
    """An `nn.Linear` that computes with `where(mask, weight, 0)`."""

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):
            _refuse_quantising(input)
        return F.linear(input, weight_for_autograd(self, self.weight), self.bias)
