"""A batch norm that keeps up with the masked convolution before it."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.jit import is_tracing

from maskconv.kernels import batch_norm
from maskconv.kernels.interface import UNBOUNDED, Bounds
from maskconv.utils.private import has_tangents, is_eager


class FastBatchNorm2d(nn.BatchNorm2d):
    """An `nn.BatchNorm2d` with a faster CPU kernel for training, which agrees with the stock one to rounding.

    It uses that kernel only if the masked layer before it in the model has a mask and is not held to `kernel="dense"`.
    Otherwise it runs the stock kernel, and is the stock layer bit for bit.
    """

    _after: tuple[Any, ...] = ()  # that layer, which `convert` names. A tuple hides it from `nn.Module`.

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):  # stay a leaf, like the stock layer
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        if not self.training or is_compiling() or is_tracing():
            return super().forward(input)
        # That layer may have been restored since.
        is_sparse = (getattr(each, "mask", None) is not None and each.kernel != "dense" for each in self._after)
        if not (can_normalise(self, input) and any(is_sparse)):
            return self._with_stock_kernel(input)
        return normalise(self, input)[0]

    def _with_stock_kernel(self, input: Tensor) -> Tensor:
        """The stock layer's usual call in training, without the Python before it, which a GPU would wait for."""
        parameters: dict[str, Any] = self._parameters
        buffers: dict[str, Any] = self._buffers
        shape, momentum, eps = input.shape, self.momentum, self.eps
        steps = buffers.get("num_batches_tracked")
        if not (
            "weight" in parameters
            and "bias" in parameters
            and steps is not None
            and self.track_running_stats
            and momentum is not None
            and eps > 0
            and len(shape) == 4
            and shape[0] > 1
        ):
            return super().forward(input)
        steps.add_(1)
        weight, bias = parameters["weight"], parameters["bias"]
        mean, variance = buffers["running_mean"], buffers["running_var"]
        return torch.batch_norm(input, weight, bias, mean, variance, True, momentum, eps, cudnn.enabled)


def can_normalise(norm: nn.BatchNorm2d, input: Tensor) -> bool:
    if not (norm.training and batch_norm.supports(input)):
        return False
    parameters = [tensor for tensor in (norm.weight, norm.bias) if tensor is not None]
    statistics = [norm.running_mean, norm.running_var] if norm.track_running_stats else []
    return (
        is_eager(input, *parameters, *statistics)
        and norm.eps > 0
        and not has_tangents()
        and all(
            tensor is not None
            and (tensor.shape, tensor.dtype, tensor.device) == (input.shape[1:2], input.dtype, input.device)
            and tensor.is_contiguous()
            for tensor in (*parameters, *statistics)
        )
    )


def normalise(
    norm: nn.BatchNorm2d, input: Tensor, residual: Tensor | None = None, bounds: Bounds = UNBOUNDED
) -> tuple[Tensor, Tensor]:
    """`(norm(input) + residual).clamp(*bounds)` in training, and the kernel's table.

    For a residual or bounds, the input must have its channels last.
    """
    output, table = _BatchNorm.apply(input, norm.weight, norm.bias, residual, bounds, norm.eps)
    if norm.track_running_stats:
        assert norm.running_mean is not None
        assert norm.running_var is not None
        mean, _, variance = batch_norm.statistics(table)
        share, count = norm.momentum or 0.0, input.numel() // input.shape[1]
        if norm.num_batches_tracked is not None:
            norm.num_batches_tracked.add_(1)
            if norm.momentum is None:
                share = 1 / int(norm.num_batches_tracked)
        # The stock kernel leaves the buffers' versions alone, and a graph of its making may have saved them.
        norm.running_mean.data.lerp_(mean, share)
        norm.running_var.data.lerp_(variance * (count / (count - 1)), share)
    return output, table


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.bounds, ctx.eps = settings
        residual = None if residual is None else batch_norm.laid_out_like(residual, input)
        output, table = batch_norm.forward(input, weight, bias, residual, *settings)
        ctx.clamps = not all(map(math.isnan, ctx.bounds))
        ctx.save_for_backward(input, weight, table, output if ctx.clamps and residual is not None else None)
        ctx.mark_non_differentiable(table)
        return output, table

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, table, output = ctx.saved_tensors
        needed = ctx.needs_input_grad[:4]
        if ctx.clamps:  # hooks may have changed a saved tensor
            input = input.to(table.dtype).contiguous(memory_format=torch.channels_last)
        is_supported = is_eager(grad_output, input) and batch_norm.supports(input)
        if torch.is_grad_enabled() or has_tangents() or not is_supported:
            if ctx.clamps:
                output = batch_norm.repeat(input, table.contiguous(), ctx.bounds) if output is None else output
                grad_output = grad_output.where(~((output <= ctx.bounds[0]) | (output >= ctx.bounds[1])), 0)
            mean, inverse_deviation, _ = batch_norm.statistics(table)
            gradients = (
                *torch.ops.aten.native_batch_norm_backward(
                    grad_output, input, weight, None, None, mean, inverse_deviation, True, ctx.eps, list(needed[:3])
                ),
                grad_output,
            )
        else:
            gradients = batch_norm.backward(grad_output, input, weight, table, ctx.bounds, output)
        return *(gradient if need else None for gradient, need in zip(gradients, needed, strict=True)), None, None
