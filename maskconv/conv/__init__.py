"""The autograd Function, its functional forms and the layers."""

from maskconv.conv.averaging import follow_masks
from maskconv.conv.base import MaskedLayer, masked_layers
from maskconv.conv.function import GradientRule, WeightTransform
from maskconv.conv.functional import (
    masked_conv1d,
    masked_conv2d,
    masked_conv3d,
    masked_conv_transpose1d,
    masked_conv_transpose2d,
    masked_conv_transpose3d,
)
from maskconv.conv.hooks import StepHooks, attach, clip_weights, rewrite_gradients
from maskconv.conv.layers import (
    MaskedConv1d,
    MaskedConv2d,
    MaskedConv3d,
    MaskedConvTranspose1d,
    MaskedConvTranspose2d,
    MaskedConvTranspose3d,
    MaskedLinear,
)
from maskconv.conv.quadratic import QuadraticConv2d
from maskconv.conv.rules import AddGradientNoise, CenterGradient, ClipGradient, ScaleGradient
from maskconv.conv.transforms import BinaryConnect, Quantize

__all__ = [
    "AddGradientNoise",
    "BinaryConnect",
    "CenterGradient",
    "ClipGradient",
    "GradientRule",
    "MaskedConv1d",
    "MaskedConv2d",
    "MaskedConv3d",
    "MaskedConvTranspose1d",
    "MaskedConvTranspose2d",
    "MaskedConvTranspose3d",
    "MaskedLayer",
    "MaskedLinear",
    "QuadraticConv2d",
    "Quantize",
    "ScaleGradient",
    "StepHooks",
    "WeightTransform",
    "attach",
    "clip_weights",
    "follow_masks",
    "masked_conv1d",
    "masked_conv2d",
    "masked_conv3d",
    "masked_conv_transpose1d",
    "masked_conv_transpose2d",
    "masked_conv_transpose3d",
    "masked_layers",
    "rewrite_gradients",
]
