"""Changing weights and gradients around an optimizer's step, with no change to the training loop."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from maskconv.conv.base import MaskedLayer, masked_layers
from maskconv.conv.function import GradientRule, rewrite_gradient
from maskconv.conv.transforms import BinaryConnect
from maskconv.utils.calling import uncompiled

Hook = Callable[[], object]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class StepHooks:
    """Hooks on an optimizer, until `remove()` or the end of a `with` block."""

    def __init__(self, *handles: RemovableHandle) -> None:
        self._handles = handles

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()

    def __enter__(self) -> "StepHooks":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def attach(optimizer: Optimizer, before: Hook | None = None, after: Hook | None = None) -> StepHooks:
    """Call `before()` between the backward pass and the update, and `after()` after the update, under `no_grad`.

    `before` sees the gradients summed over all micro-batches, without a gradient scaler's factor. Neither is called
    in a step that the scaler skips. With `step(closure)`, `before` follows each call of the closure.
    """
    optimizer = _unwrapped(optimizer)
    if before is None and after is None:
        raise TypeError("attach needs a function to call: before=, after= or both.")
    for name, hook in (("before", before), ("after", after)):
        if hook is not None and not callable(hook):
            raise TypeError(f"{name} must be a function without arguments, not {type(hook).__name__}.")
    open_steps = _open_steps(optimizer)

    @uncompiled
    @torch.no_grad()
    def run_before() -> None:
        if before is not None and not _overflowed(optimizer):
            _unscale(optimizer)
            before()

    def with_before(closure: Callable[[], Any]) -> Any:
        loss = closure()
        run_before()
        return loss

    def pre_hook(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
        if len(open_steps) > 1:
            return None
        # A closure runs the backward pass inside the step, so there are no gradients yet. args[0] is the optimizer.
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": lambda: with_before(kwargs["closure"])}
        if len(args) > 1 and callable(args[1]):
            return (args[0], lambda: with_before(args[1]), *args[2:]), kwargs
        run_before()
        return None

    @uncompiled
    @torch.no_grad()
    def post_hook(*_: Any) -> None:
        if after is not None and not open_steps and not _overflowed(optimizer):
            after()

    return StepHooks(optimizer.register_step_pre_hook(pre_hook), optimizer.register_step_post_hook(post_hook))


def clip_weights(model: nn.Module, optimizer: Optimizer, limit: float = 1.0) -> StepHooks:
    """Keep the stored weights of the `BinaryConnect` layers in [-limit, limit], now and after each step."""
    optimizer = _unwrapped(optimizer)
    if not limit > 0:
        raise ValueError(f"clip_weights needs a limit above 0, not {limit}.")
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, MaskedLayer) and isinstance(layer.weight_transform, BinaryConnect)
    ]
    if not layers:
        raise ValueError("The model has no binary layer. Call convert(model, weight_transform=BinaryConnect()) first.")

    @uncompiled
    @torch.no_grad()
    def clip(*_: Any) -> None:
        for layer in layers:
            layer.weight.clamp_(-limit, limit)

    clip()
    # Clipping after a skipped step changes nothing, so unlike `attach` this need not wait for the device.
    return StepHooks(optimizer.register_step_post_hook(clip))


def rewrite_gradients(model: nn.Module, optimizer: Optimizer, rule: GradientRule) -> StepHooks:
    """Apply `rule`, then the mask, to the whole unscaled weight gradient of each masked layer before each step."""
    stepped = {parameter for group in _unwrapped(optimizer).param_groups for parameter in group["params"]}
    layers = [layer for layer in masked_layers(model).values() if layer.weight in stepped]
    if not layers:
        raise ValueError("The optimizer holds no masked layer of this model. Call convert(model) first.")

    def rewrite() -> None:
        for layer in layers:
            if (gradient := layer.weight.grad) is not None:
                gradient.copy_(rewrite_gradient(gradient, layer.weight, layer.mask, rule))

    return attach(optimizer, before=rewrite)


def _unwrapped(optimizer: Optimizer) -> Optimizer:
    """Wrappers such as Lightning's keep the optimizer that does the step as `.optimizer`."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer) and inner is not optimizer:
        optimizer = inner
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"Expected a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    return optimizer


def _overflowed(optimizer: Optimizer) -> bool:
    """A scaler calls a fused optimizer even after an overflow, and leaves `found_inf` and `grad_scale` on it."""
    return bool(getattr(optimizer, "found_inf", False))


def _unscale(optimizer: Any) -> None:
    """Do now the division that a fused optimizer would do inside its step."""
    if hasattr(optimizer, "found_inf") and (scale := getattr(optimizer, "grad_scale", None)) is not None:
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    parameter.grad.div_(scale.to(parameter.device))
        optimizer.grad_scale = None


def _open_steps(optimizer: Any) -> list[None]:
    """An entry for each step under way, if the class overrides a step: torch runs the hooks around `super()`'s too."""
    steps = {inspect.unwrap(cls.step) for cls in type(optimizer).__mro__ if issubclass(cls, Optimizer)}
    if len(steps - {Optimizer.step}) > 1 and not hasattr(optimizer, "_open_steps"):
        step, optimizer._open_steps = optimizer.step, []

        @functools.wraps(getattr(step, "__func__", step))
        def step_afresh(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            optimizer._open_steps.clear()  # an exception leaves its steps open
            return step(*args, **kwargs)

        optimizer.step = MethodType(step_afresh, optimizer)
        optimizer.register_step_pre_hook(lambda *_: optimizer._open_steps.append(None))
        optimizer.register_step_post_hook(lambda *_: optimizer._open_steps.pop())
    return getattr(optimizer, "_open_steps", [])
