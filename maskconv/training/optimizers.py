"""The optimizer and its learning rate."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from maskconv.config.names import check_call, is_own, resolve_callable, takes
from maskconv.config.schema import OptimizerConfig
from maskconv.training.muon import Muon
from maskconv.utils.errors import UserError

# A group's learning rate over optimizer.lr, where the groups have different ones.
LR_SCALE = "maskconv_lr_scale"
# The defaults of torch's OneCycleLR: the share of the steps that rise, and the first and last rate over the highest.
_RISE, _FIRST, _LAST = 0.3, 1 / 25, 1 / 25 / 1e4
# Under a relative rate: the least size, so that weights that start at zero learn too, and that of norms and biases.
_SMALLEST_SIZE, _VECTOR_SIZE = 0.01, 0.2


def build_optimizer(model: nn.Module, config: OptimizerConfig) -> Optimizer:
    parameters = list(model.parameters())
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": config.weight_decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},  # norms and biases
    ]
    if is_own(config.name):
        return _own_optimizer(model, [group for group in groups if group["params"]], config)
    if config.name == "muon":
        return _call(Muon, groups, config, momentum=config.momentum)
    if config.relative:
        weights, vectors = groups
        groups = [weights | {"params": [p], LR_SCALE: _size(p)} for p in weights["params"]]
        groups.append(vectors | {LR_SCALE: _VECTOR_SIZE})
    options: dict[str, Any] = {"fused": parameters[0].device.type in ("cuda", "cpu")}
    if config.name == "adamw":
        return _call(torch.optim.AdamW, groups, config, betas=(config.momentum, 0.999), **options)
    optimizer = _call(
        torch.optim.SGD, groups, config, momentum=config.momentum, nesterov=config.momentum > 0, **options
    )
    if config.momentum:
        # Fused SGD leaves these uninitialised if a gradient scaler skips the first step. Zeros change no update.
        for parameter in parameters:
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


@torch.no_grad()
def _size(parameter: Tensor) -> float:
    """The root mean square of the values that are not pruned."""
    return max(_SMALLEST_SIZE, float(parameter.norm() / parameter.count_nonzero().clamp(min=1).sqrt()))


def _call(build: Callable[..., Any], first: Any, config: OptimizerConfig, **options: Any) -> Any:
    options = {"lr": config.lr, **options, **config.arguments}
    check_call(f"optimizer.name={config.name}", build, "parameters", **options)
    try:
        return build(first, **options)
    except (ValueError, RuntimeError) as error:
        raise UserError(f"optimizer.name={config.name} refuses its settings: {error}") from error


def _own_optimizer(model: nn.Module, groups: list[dict[str, Any]], config: OptimizerConfig) -> Optimizer:
    build = resolve_callable("optimizer.name", config.name)
    options = {name: getattr(config, name) for name in ("momentum", "weight_decay") if takes(build, name)}
    optimizer = _call(build, model if takes(build, "model") else groups, config, **options)
    if not isinstance(optimizer, Optimizer):
        raise UserError(f"optimizer.name={config.name} must return a torch Optimizer, not {type(optimizer).__name__}.")
    check_call(f"The step of optimizer.name={config.name}", optimizer.step)
    for group in optimizer.param_groups:
        group[LR_SCALE] = float(group.get("lr", config.lr)) / config.lr if config.lr else 1.0
    return optimizer


def learning_rates(config: OptimizerConfig, steps: int) -> Callable[[int], float]:
    """The rate as a function of the step alone, so that resuming and rewinding need no state."""
    if not is_own(config.schedule):
        return partial(learning_rate, config, steps=steps)
    setting, factor = f"optimizer.schedule={config.schedule}", resolve_callable("optimizer.schedule", config.schedule)
    if inspect.isclass(factor):
        raise UserError(f"{setting} is a class. Name a function of (step, steps) that returns a factor of the rate.")
    check_call(setting, factor, "step", "steps")

    def rate(step: int) -> float:
        value = factor(step, steps)
        if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
            raise UserError(
                f"{setting} returns {value!r} at step {step} of {steps}. It must return a number from 0 up."
            )
        return _warming(config, step, steps) * float(value)

    return rate


def learning_rate(config: OptimizerConfig, step: int, steps: int) -> float:
    """The rate of a registered schedule for `step` of `steps`, counted from 0."""
    if config.schedule == "one_cycle":
        peak = _RISE * steps - 1
        if step <= peak:
            return config.lr * _ease(_FIRST, 1, step / peak)
        return config.lr * _ease(1, _LAST, (step - peak) / (steps - 1 - peak))
    if config.schedule == "step":
        passed = sum(step >= round(milestone * steps) for milestone in config.milestones)
        return _warming(config, step, steps) * config.gamma**passed
    warmup = round(config.warmup * steps)
    if step < warmup or config.schedule == "constant":
        return _warming(config, step, steps)
    if config.schedule == "linear":
        return config.lr * (steps - step) / max(1, steps - warmup)
    return config.lr * (1 + math.cos(math.pi * (step - warmup) / max(1, steps - warmup))) / 2


def _warming(config: OptimizerConfig, step: int, steps: int) -> float:
    warmup = round(config.warmup * steps)
    return config.lr * (step + 1) / warmup if step < warmup else config.lr


def _ease(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2
