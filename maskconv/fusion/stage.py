"""A convolution, batch norm, sum and activation that follow each other, and how they run."""

import weakref
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskconv.conv.batch_norm import can_normalise, normalise
from maskconv.conv.functional import convolve
from maskconv.kernels import Geometry, batch_norm, last_kernel
from maskconv.kernels.activation import IDENTITY, Activation
from maskconv.kernels.geometry import is_channels_last
from maskconv.kernels.interface import Norm
from maskconv.kernels.packed import Packed, Request, with_channels_last
from maskconv.utils.private import has_tangents, is_eager, write_count

Again = Callable[[], Tensor]
"""Computes a tensor once more, from what the backward pass keeps anyway."""

_NO_NORM = Norm()


@dataclass
class Store:
    """What all stages of one model share."""

    is_frozen: bool
    # By the weight's id, which is ten times as quick to look up as a weak key.
    packed: dict[int, tuple[Packed, weakref.ref[Tensor]]] = field(default_factory=dict)
    notes: dict[int, tuple[str, str]] | None = None  # while `summary` asks: by the weight's id, a kernel and a stage

    def pack(self, weight: Tensor, mask: Tensor | None) -> Packed:
        key, packed = id(weight), Packed(weight, mask, self.is_frozen)
        self.packed[key] = packed, weakref.ref(weight, lambda _: self.packed.pop(key, None))
        return packed


@dataclass(eq=False)
class Stage:
    """`activation(norm(convolution(input)), residual)`, where any part may be missing. It holds no tensor."""

    store: Store
    dtype: torch.dtype  # of the output, which autocast may have chosen
    geometry: Geometry | None = None  # None without a convolution
    layer: Any = None  # if that is a masked one's
    uses_the_batch: bool = False  # for the norm's statistics
    activation: Activation = IDENTITY
    is_hidden: bool = False  # whether nothing that its output reaches could tell that output's layout
    stays_last: bool = False
    feeds_a_convolution: bool = False  # and nothing else
    description: str = ""

    def run(self, input: Tensor, residual: Any, weight: Any, mask: Any, bias: Any, *numbers: Any) -> Tensor:
        """`numbers` are those of a `Norm`."""
        is_ours = is_eager(input, residual) and not has_tangents()
        output = self._infer(input, residual, weight, mask, bias, *numbers) if is_ours else None
        if output is None:
            if self.geometry is not None:
                input = self._convolve(input, weight, mask, bias) if is_ours else self._layer(input, weight, mask, bias)
                if (notes := self.store.notes) is not None:
                    notes[id(weight)] = last_kernel(mask), self.description
            output = self._finish(input, residual, Norm(*numbers), is_ours)
        return output if self.stays_last else _as_stock(output)

    def _infer(self, input: Tensor, residual: Any, weight: Any, mask: Any, bias: Any, *numbers: Any) -> Tensor | None:
        """All in one, on the packed weight. None where that cannot serve. On one small image, each line here counts."""
        layer, geometry, store = self.layer, self.geometry, self.store
        if geometry is None or type(weight) is not nn.Parameter:  # a computed one would be packed in every call
            return None
        gain, offset, mean, variance, epsilon, _ = numbers or _NO_NORM
        trains = torch.is_grad_enabled() and _needs_gradient(input, residual, weight, bias, *numbers[:4])
        if trains or self.uses_the_batch or (layer is not None and layer.weight_transform is not None):
            store.packed.pop(id(weight), None)
            return None
        packed, _ = store.packed.get(id(weight), (None, None))
        if packed is None or not packed.is_of(weight, mask):
            if not Packed.takes(weight, mask):
                return None
            packed = store.pack(weight, mask)
        kernel, threads = "auto" if layer is None else layer.kernel, torch.get_num_threads()
        prepared = packed.prepared.get(key := (self, input.shape, kernel, epsilon, threads))
        if prepared is None:
            request = Request(geometry, self.dtype, kernel, self.activation, epsilon, self.is_hidden, threads)
            prepared = packed.prepare(key, input.shape, request)
        if residual is not None:
            if residual.shape != prepared.shape:
                return None
            residual = with_channels_last(residual)
        if store.notes is not None:
            store.notes[id(weight)] = prepared.kernel, self.description
        input = with_channels_last(input if input.dtype is self.dtype else input.to(self.dtype))
        return prepared.run(input, residual, bias, gain, offset, mean, variance)

    def _layer(self, input: Tensor, weight: Tensor, mask: Any, bias: Any) -> Tensor:
        assert self.geometry is not None
        stride, padding, dilation, *_, groups = self.geometry
        if self.layer is None:
            return F.conv2d(input, weight, bias, stride, padding, dilation, groups)
        return convolve_masked(self.layer, mask, input, weight, bias, stride, padding, dilation, groups)

    def _convolve(self, input: Tensor, weight: Tensor, mask: Any, bias: Any) -> Tensor:
        """The layer's own call, with the channels last."""
        again = vars(input).pop("_again", None)
        # A weight's gradient comes in the input's layout, and a rule or `autograd.grad`'s caller may `view` it.
        turns_gradient = not is_channels_last(weight)
        if turns_gradient and getattr(self.layer, "gradient_rule", None) is not None:
            input, again = _as_stock(input), None
        else:
            input = _turned_last(input)
        with nullcontext() if again is None or _saving_is_hooked() else _recomputing(input, again, mask):
            output = self._layer(input, weight, mask, bias)
        if turns_gradient and output.grad_fn is not None:
            output.grad_fn.register_hook(lambda grads, _: (grads[0], _as_stock(grads[1]), *grads[2:]))
        return output

    def _finish(self, input: Tensor, residual: Any, norm: Norm, is_ours: bool) -> Tensor:
        """What follows the convolution: in one pass if that includes the batch's statistics, or else by torch."""
        fits = is_ours and (residual is None or residual.shape == input.shape)
        residual = _turned_last(residual) if fits and residual is not None else residual
        if self.uses_the_batch and is_ours and can_normalise(norm, source := _turned_last(input)):
            if not fits:
                return self.activation(normalise(norm, source)[0], residual)
            output, table = normalise(norm, source, residual, self.activation)
            if self.feeds_a_convolution and output.requires_grad and residual is None:
                # Autograd keeps `source` and guards it from writes, so the next stage need not keep the output.
                vars(output)["_again"] = partial(batch_norm.repeat, source.detach(), table, self.activation)
            return output
        gain, offset, mean, variance, epsilon, momentum = norm
        if self.uses_the_batch or mean is not None:
            input = F.batch_norm(input, mean, variance, gain, offset, self.uses_the_batch, momentum, epsilon)
        elif gain is not None and offset is not None:
            input = input * gain + offset
        return self.activation(input, residual, may_overwrite=True)


def _needs_gradient(*tensors: Tensor | None) -> bool:
    return any(each is not None and each.requires_grad for each in tensors)


def convolve_masked(
    layer: Any, mask: Tensor | None, input: Tensor, weight: Tensor, bias: Any, *settings: Any
) -> Tensor:
    """`settings` are the stride, padding, dilation and groups, and the output padding of a transposed layer."""
    stride, padding, dilation, groups, *rest = settings
    output_padding = rest[0] if rest else None
    customs = layer.gradient_rule, layer.weight_transform, layer.kernel
    return convolve(
        weight.dim() - 2, input, weight, bias, stride, padding, dilation, groups, mask, output_padding, *customs
    )


def _as_stock(tensor: Any) -> Any:
    """`contiguous` alone keeps the strides of sizes of 1, by which the next layer would choose its layout."""
    return None if tensor is None else tensor.contiguous().to(memory_format=torch.contiguous_format)


def _turned_last(tensor: Tensor) -> Tensor:
    """Its gradient goes back in the stock layout."""
    result = tensor.contiguous(memory_format=torch.channels_last)
    if result is not tensor and result.requires_grad:
        result.register_hook(_as_stock)
    return result


def _saving_is_hooked() -> bool:
    """As under checkpointing, whose hooks ours would replace. Forbidding hooks is the one public way to ask."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def _recomputing(tensor: Tensor, again: Again, mask: Tensor | None) -> torch.autograd.graph.saved_tensors_hooks:
    """The layer with `mask` gets `again()` in place of `tensor` in the backward pass, if its kernel wins that time."""
    reference = weakref.ref(tensor)

    def pack(saved: Tensor) -> Again:
        if saved is reference() and last_kernel(mask) != "dense":
            return again
        return partial(_unchanged, saved.detach(), _writes(saved))

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed())


def _writes(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else write_count(tensor)


def _unchanged(tensor: Tensor, writes: int) -> Tensor:
    """Autograd's own check, which it skips under hooks."""
    if _writes(tensor) != writes:
        raise RuntimeError("A tensor needed for gradient computation has been modified by an inplace operation.")
    return tensor
