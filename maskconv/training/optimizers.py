"""The optimizer and its learning rate."""

import math

import torch
from torch import nn

from maskconv.config.schema import OptimizerConfig


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> torch.optim.Optimizer:
    parameters = list(model.parameters())
    groups = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},  # norms and biases
    ]
    fused = parameters[0].device.type in ("cuda", "cpu")
    if config.name == "adamw":
        return torch.optim.AdamW(groups, config.lr, betas=(config.momentum, 0.999), fused=fused)
    optimizer = torch.optim.SGD(groups, config.lr, config.momentum, nesterov=config.momentum > 0, fused=fused)
    if config.momentum:
        # Fused SGD leaves these uninitialised if a gradient scaler skips the first step. Zeros change no update.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate for `step` of `steps`, counted from 0: a linear warm-up, then constant or a cosine to zero."""
    warmup = round(config.warmup * steps)
    if step < warmup:
        return config.lr * (step + 1) / warmup
    if config.schedule == "constant":
        return config.lr
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2
