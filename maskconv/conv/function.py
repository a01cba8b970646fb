"""The autograd Function behind every masked convolution."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, convolution, is_grad_enabled
from torch.compiler import is_compiling
from torch.jit import is_tracing

from maskconv import kernels
from maskconv.conv.guard import mark_as_masked
from maskconv.conv.mask import apply_mask
from maskconv.kernels import Geometry, Gradients, Needed, Plan, dense
from maskconv.utils.private import has_tangents, is_eager, is_exporting, is_transformed

GradientRule = Callable[[Tensor, Tensor], Tensor]
"""`rule(gradient, weight)`: rewrites the stock weight gradient. The mask is applied to what it returns."""

WeightTransform = Callable[[Tensor], Tensor]
"""`transform(weight)`: the weight that the forward pass uses. Its gradient passes straight through."""


@dataclass(slots=True)
class Settings:
    """The arguments of the Function that are not tensors."""

    geometry: Geometry
    gradient_rule: GradientRule | None = None
    weight_transform: WeightTransform | None = None
    kernel: str = "dense"
    plan: Plan | None = None


def effective_weight(weight: Tensor, mask: Tensor | None, transform: WeightTransform | None) -> Tensor:
    """The weight that meets the input. Pruned positions are zero both before and after the transform."""
    weight = apply_mask(weight, mask)
    if transform is None:
        return weight
    value = weight.detach()
    return apply_mask(transform(value).detach(), mask) + (weight - value)


def rewrite_gradient(gradient: Tensor, weight: Tensor, mask: Tensor | None, rule: GradientRule | None) -> Tensor:
    """Turn the stock weight gradient into the layer's: the rule, then the mask."""
    if rule is not None:
        gradient = rule(gradient, apply_mask(weight, mask))
        if not isinstance(gradient, Tensor) or gradient.shape != weight.shape:
            found = f"shape {tuple(gradient.shape)}" if isinstance(gradient, Tensor) else type(gradient).__name__
            raise ValueError(f"A gradient rule must return a tensor of shape {tuple(weight.shape)}, not {found}.")
    return apply_mask(gradient, mask)


class MaskedConvolution(torch.autograd.Function):
    """`conv(input, where(mask, weight, 0)) + bias` on a batch, in any number of spatial dimensions.

    It computes in the input's dtype, by the plan in `settings` or else densely. The dense backward pass is made of
    differentiable operations, which gives the higher derivatives.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(input: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, settings: Settings) -> Tensor:
        if settings.plan is not None:
            output = settings.plan.forward(input, _weight_for_plan(weight, mask, settings).to(input.dtype), bias)
            if output is not None:
                return output
        weight = effective_weight(weight, mask, settings.weight_transform).to(input.dtype)
        return dense.forward(input, weight, bias, settings.geometry)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        input, weight, _, mask, ctx.settings = inputs
        # The masked weight is made again in backward: keeping it would hold a second copy of the model.
        ctx.save_for_backward(input, weight, mask)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mask = ctx.saved_tensors
        settings: Settings = ctx.settings
        arguments = grad_output, input, weight, mask, settings, ctx.needs_input_grad[:3]
        return *(_planned_backward(*arguments) or _dense_backward(*arguments)), None, None


def _weight_for_plan(weight: Tensor, mask: Tensor | None, settings: Settings) -> Tensor:
    """A plan never reads pruned positions, but a transform might."""
    return weight if settings.weight_transform is None else effective_weight(weight, mask, settings.weight_transform)


def _dense_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, mask: Tensor | None, settings: Settings, needed: Needed
) -> Gradients:
    # Only the input gradient reads the weight's values.
    used = (effective_weight(weight, mask, settings.weight_transform) if needed[0] else weight).to(input.dtype)
    grad_input, grad_weight, grad_bias = dense.backward(grad_output, input, used, settings.geometry, needed)
    if grad_weight is not None:
        grad_weight = rewrite_gradient(grad_weight.to(weight.dtype), weight, mask, settings.gradient_rule)
    return grad_input, grad_weight, grad_bias


def _planned_backward(
    grad_output: Tensor, input: Tensor, weight: Tensor, mask: Tensor | None, settings: Settings, needed: Needed
) -> Gradients | None:
    """None where the plan cannot serve, as when the backward pass is itself to be differentiated."""
    if settings.plan is None or is_grad_enabled() or has_tangents() or not is_eager(grad_output, input, weight):
        return None
    # A rule gets the whole gradient, with the pruned positions that a plan skips.
    for_rule = needed[1] and settings.gradient_rule is not None
    used = _weight_for_plan(weight, mask, settings).to(input.dtype)
    gradients = settings.plan.backward(grad_output, input, used, (needed[0], needed[1] and not for_rule, needed[2]))
    if gradients is None:
        return None
    grad_input, grad_weight, grad_bias = gradients
    if for_rule:
        grad_weight = _dense_backward(grad_output, input, weight, mask, settings, (False, True, False))[1]
    if grad_weight is not None and mask is not None:
        grad_weight = grad_weight.to(weight.dtype)
        mark_as_masked(grad_weight, mask)
    return grad_input, grad_weight, grad_bias


class MaskedConvolutionWithJvp(MaskedConvolution):
    """Adds forward-mode derivatives. It stands apart because `torch.compile` refuses a Function with a `jvp`."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        MaskedConvolution.setup_context(ctx, inputs, output)
        input, weight, _, mask, _ = inputs
        ctx.save_for_forward(input, weight, mask)

    @staticmethod
    def jvp(ctx: Any, d_input: Tensor, d_weight: Tensor, d_bias: Tensor | None, *_: Any) -> Tensor:
        input, weight, mask = ctx.saved_tensors
        settings = replace(ctx.settings, plan=None)
        through_input = MaskedConvolution.forward(d_input, weight, d_bias, mask, settings)
        d_weight = apply_mask(d_weight, mask).to(input.dtype)
        return through_input + dense.forward(input, d_weight, None, settings.geometry)


class EagerMaskedConvolution(torch.autograd.Function):
    """Without `setup_context`, for which `apply` binds a signature. That takes as long as a small convolution."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        output = MaskedConvolution.forward(*inputs)
        MaskedConvolution.setup_context(ctx, inputs, output)
        return output

    backward = staticmethod(MaskedConvolution.backward)


class LeanMaskedConvolution(torch.autograd.Function):
    """The Function for the usual call on a GPU: eager and dense, with no rule or transform.

    Such a step is bound by the host, so each call here counts, and `setup_context` would add several.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, settings: Settings
    ) -> Tensor:
        is_cast = weight.dtype is not input.dtype
        used = weight.type_as(input) if is_cast else weight
        if mask is not None:
            ctx.zero_pruned = zero_pruned = dense.quickest_zeroing(weight)
            used = zero_pruned(used, mask)
        ctx.settings = settings
        # The stock layer also keeps a cast weight.
        ctx.save_for_backward(input, weight, mask, used if is_cast else None)
        return convolution(input, used, bias, *settings.geometry)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mask, used = ctx.saved_tensors
        needed = for_input, for_weight, for_bias = ctx.needs_input_grad[:3]
        if used is None or is_grad_enabled():  # a higher derivative needs its history
            used = ctx.zero_pruned(weight, mask) if mask is not None and for_input else weight
            if used.dtype != input.dtype:
                used = used.to(dtype=input.dtype)
        bias_shape = [grad_output.shape[1]] if for_bias else None
        grad_input, grad_weight, grad_bias = dense.convolution_backward(
            grad_output, input, used, bias_shape, *ctx.settings.geometry, needed
        )
        if for_weight and mask is not None:
            grad_weight = ctx.zero_pruned(grad_weight, mask).type_as(weight)  # autograd's cast would lose the mark
            mark_as_masked(grad_weight, mask)
        # Autograd casts each to its tensor's dtype, and drops one that it did not ask for, unless there is no tensor.
        return grad_input, grad_weight, grad_bias if for_bias else None, None, None


def run(input: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, settings: Settings) -> Tensor:
    """Apply the Function in the form that the caller's mode can take."""
    compiling = is_compiling()
    if is_tracing() or (compiling and is_exporting()):
        # An exported graph cannot hold a Python backward; autograd derives the same one from the expression.
        return MaskedConvolution.forward(input, weight, bias, mask, settings)
    if compiling:
        return MaskedConvolution.apply(input, weight, bias, mask, settings)
    if mask is not None and (plan := kernels.plan(input, weight, bias, mask, settings.geometry, settings.kernel)):
        settings = replace(settings, plan=plan)
    elif settings.gradient_rule is None and settings.weight_transform is None and not is_transformed():
        return LeanMaskedConvolution.apply(input, weight, bias, mask, settings)
    if not (is_grad_enabled() or has_tangents()):
        return MaskedConvolution.forward(input, weight, bias, mask, settings)
    return (MaskedConvolutionWithJvp if is_transformed() else EagerMaskedConvolution).apply(
        input, weight, bias, mask, settings
    )
