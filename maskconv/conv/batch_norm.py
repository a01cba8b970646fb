"""A batch norm that keeps up with the masked convolution before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.backends import cudnn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.jit import is_tracing

from maskconv.kernels import batch_norm
from maskconv.kernels.activation import IDENTITY, NONE, Activation
from maskconv.kernels.cpu.norm_table import INVERSE_DEVIATION, PRODUCT_SUM, SHIFT
from maskconv.kernels.interface import Norm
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
        if not (input.is_cpu and batch_norm.is_faster(input) and any(is_sparse)):
            return self._with_stock_kernel(input)
        mean, variance = (self.running_mean, self.running_var) if self.track_running_stats else (None, None)
        norm = Norm(self.weight, self.bias, mean, variance, self.eps, self.momentum or 0.0)
        if not can_normalise(norm, input):
            return self._with_stock_kernel(input)
        if self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                norm = norm._replace(momentum=1 / int(self.num_batches_tracked))
        return normalise(norm, input)[0]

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


def can_normalise(norm: Norm, input: Tensor) -> bool:
    vectors = [each for each in norm.vectors if each is not None]
    return (
        batch_norm.supports(input)
        and is_eager(input, *vectors)
        and not has_tangents()
        and norm.epsilon > 0
        and (norm.mean is None) == (norm.variance is None)
        and all(
            each.is_cpu and each.dtype == torch.float32 and each.shape == input.shape[1:2] and each.is_contiguous()
            for each in vectors
        )
    )


def normalise(
    norm: Norm, input: Tensor, residual: Tensor | None = None, activation: Activation = IDENTITY
) -> tuple[Tensor, Tensor]:
    """`activation(norm(input), residual)` by the batch's statistics, and the kernel's table.

    For a residual or an activation, the input must have its channels last.
    """
    if residual is not None and activation.needs_residual:
        residual = residual.clone()  # torch's sum would not keep it, so its owner may overwrite it
    output, table = _BatchNorm.apply(input, norm.gain, norm.offset, residual, activation, norm.epsilon)
    if norm.mean is not None and norm.variance is not None:
        # The stock kernel leaves the buffers' versions alone, and a graph of its making may have saved them.
        norm.mean.data.lerp_(table[SHIFT], norm.momentum)
        norm.variance.data.lerp_(table[PRODUCT_SUM], norm.momentum)
    return output, table


class _BatchNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *settings: Any
    ) -> tuple[Tensor, Tensor]:
        ctx.activation, ctx.eps = activation, _ = settings
        added = None if residual is None else batch_norm.laid_out_like(residual, input)
        output, table = batch_norm.forward(input, weight, bias, added, *settings)
        # After a sum, a ReLU's gradient follows from its output, which the next layer keeps anyway.
        kept: tuple[Tensor | None, ...] = None, None
        if residual is not None and activation.kind != NONE and not activation.precedes_sum:
            kept = (None, residual) if activation.needs_residual else (output, None)
        ctx.save_for_backward(input, weight, None if activation.kind == NONE else bias, table, *kept)
        ctx.mark_non_differentiable(table)
        ctx.set_materialize_grads(False)
        return output, table

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad_output is None:
            return (None,) * 6
        input, weight, bias, table, output, residual = ctx.saved_tensors
        needed, activation = ctx.needs_input_grad[:4], ctx.activation
        if activation.kind != NONE:  # hooks may have changed a saved tensor
            input = input.to(grad_output.dtype).contiguous(memory_format=torch.channels_last)
        is_supported = is_eager(grad_output, input) and batch_norm.supports(input) and input.dtype == grad_output.dtype
        gradients: tuple[Tensor, ...]
        if is_supported and not (torch.is_grad_enabled() or has_tangents()):
            gradients = batch_norm.backward(grad_output, input, weight, table, activation, output, residual)
        else:  # by differentiable operations
            gated = grad_output
            if activation.kind != NONE:
                met = F.batch_norm(input, None, None, weight, bias, True, 0, ctx.eps) if output is None else output
                (gated,) = torch.func.vjp(activation, met if residual is None else met + residual)[1](grad_output)
            mean, inverse_deviation = table[SHIFT], table[INVERSE_DEVIATION]
            gradients = (
                *torch.ops.aten.native_batch_norm_backward(
                    gated, input, weight, None, None, mean, inverse_deviation, True, ctx.eps, list(needed[:3])
                ),
                grad_output if activation.precedes_sum else gated,
            )
        return *(gradient if need else None for gradient, need in zip(gradients, needed, strict=True)), None, None
