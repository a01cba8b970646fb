"""A batch norm that keeps up with the masked convolution before it."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.jit import is_tracing

from maskconv.conv.function import is_accelerated
from maskconv.kernels import batch_norm
from maskconv.utils.private import has_tangents, is_eager


class FastBatchNorm2d(nn.BatchNorm2d):
    """An `nn.BatchNorm2d` with a faster CPU kernel for training, which agrees with the stock one to rounding.

    It uses that kernel only on the output of a convolution that has a mask and is not held to `kernel="dense"`.
    On anything else it runs the stock kernel, and is the stock layer bit for bit.
    """

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, Proxy):  # stay a leaf, like the stock layer
            tracer: Any = input.tracer
            return tracer.create_proxy("call_module", tracer.path_of_module(self), (input,), {})
        if not self.training or is_compiling() or is_tracing():
            return super().forward(input)
        if not (batch_norm.supports(input) and self._takes(input)):
            return self._with_stock_kernel(input)
        output, mean, variance = _BatchNorm.apply(input, self.weight, self.bias, self.eps)
        if self.track_running_stats:
            self._track(mean, variance, input.numel() // input.shape[1])
        return output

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

    def _takes(self, input: Tensor) -> bool:
        parameters = [tensor for tensor in (self.weight, self.bias) if tensor is not None]
        statistics = [self.running_mean, self.running_var] if self.track_running_stats else []
        return (
            is_eager(input, *parameters, *statistics)
            and is_accelerated(input)
            and self.eps > 0
            and not has_tangents()
            and all(
                tensor is not None
                and (tensor.shape, tensor.dtype, tensor.device) == (input.shape[1:2], input.dtype, input.device)
                and tensor.is_contiguous()
                for tensor in (*parameters, *statistics)
            )
        )

    def _track(self, mean: Tensor, variance: Tensor, count: int) -> None:
        assert self.running_mean is not None
        assert self.running_var is not None
        share = self.momentum or 0.0
        if self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                share = 1 / int(self.num_batches_tracked)
        # The stock kernel leaves the buffers' versions alone, and a graph of its making may have saved them.
        self.running_mean.data.lerp_(mean, share)
        self.running_var.data.lerp_(variance * (count / (count - 1)), share)


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> tuple[Tensor, ...]:
        output, mean, inverse_deviation, variance = batch_norm.forward(input, weight, bias, eps)
        ctx.eps = eps
        ctx.save_for_backward(input, weight, mean, inverse_deviation)
        ctx.mark_non_differentiable(mean, variance)
        return output, mean, variance

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, mean, inverse_deviation = ctx.saved_tensors
        needed = ctx.needs_input_grad[:3]
        is_supported = is_eager(grad_output, input) and batch_norm.supports(input)
        if torch.is_grad_enabled() or has_tangents() or not is_supported:
            gradients = torch.ops.aten.native_batch_norm_backward(
                grad_output, input, weight, None, None, mean, inverse_deviation, True, ctx.eps, list(needed)
            )
        else:
            gradients = batch_norm.backward(grad_output, input, weight, mean, inverse_deviation)
        return *(gradient if need else None for gradient, need in zip(gradients, needed, strict=True)), None
