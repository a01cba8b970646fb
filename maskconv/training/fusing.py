"""Which runs use `maskconv.fuse`."""

import torch
from torch import nn

import maskconv
from maskconv.config.schema import Config
from maskconv.machine.hardware import Hardware


def fused_if_masked(model: nn.Module, masked: nn.Module, config: Config, hardware: Hardware) -> nn.Module:
    """`masked` is `model`, or the model of which that is a copy. Without masks, a run stays bit for bit stock."""
    has_masks = any(layer.mask is not None for layer in maskconv.masked_layers(masked).values())
    is_fusable = hardware.device.type == "cpu" and hardware.dtype != torch.float16 and config.kernel != "dense"
    computes_otherwise = config.compile or config.cuda_graphs or config.mask.conv is not None or config.mask.quadratic
    return maskconv.Fused(model) if has_masks and is_fusable and not computes_otherwise else model
