"""Masked counterparts of `torch.nn.functional`'s convolutions."""

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Concatenate, ParamSpec

import torch
import torch.nn.functional as F
from torch import Tensor, get_autocast_dtype, is_autocast_enabled
from torch.utils.weak import WeakTensorKeyDictionary

from maskconv.conv.capture import between_graphs
from maskconv.conv.function import GradientRule, Settings, WeightTransform, run
from maskconv.conv.mask import as_mask
from maskconv.kernels import Geometry, check_kernel
from maskconv.utils.private import is_eager

Size = int | Sequence[int]
P = ParamSpec("P")
_bool_masks = WeakTensorKeyDictionary()


def convolve(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Size,
    padding: Size | str,
    dilation: Size,
    groups: int,
    mask: Tensor | None,
    output_padding: Size | None = None,
    gradient_rule: GradientRule | None = None,
    weight_transform: WeightTransform | None = None,
    kernel: str = "auto",
) -> Tensor:
    """Bring the arguments into the one form that the Function takes. `output_padding` makes it transposed."""
    batched, shape = input.ndim == dims + 2, weight.shape
    if not batched or len(shape) != dims + 2:
        _check_tensors(dims, input, weight)
        input = input.unsqueeze(0)
    if kernel != "auto":
        check_kernel(kernel)
    if mask is not None and not (
        type(mask) is Tensor and mask.dtype is torch.bool and mask.shape == shape and mask.device == weight.device
    ):
        mask = _with_its_plans(as_mask(mask, shape, f"masked_conv{dims}d").to(weight.device), mask)
    if not (  # as a layer holds them
        type(stride) is tuple
        and type(padding) is tuple
        and type(dilation) is tuple
        and len(stride) == len(padding) == len(dilation) == dims
    ):
        stride, dilation = per_dimension(stride, dims, "stride"), per_dimension(dilation, dims, "dilation")
        if isinstance(padding, str):
            input, padding = _resolve_named_padding(padding, input, shape[2:], stride, dilation)
        padding = per_dimension(padding, dims, "padding")
    extra = (0,) * dims if output_padding is None else per_dimension(output_padding, dims, "output_padding")
    geometry = Geometry(stride, padding, dilation, output_padding is not None, extra, groups)
    settings = Settings(geometry, gradient_rule, weight_transform, kernel)
    device = "cuda" if input.is_cuda else "cpu" if input.is_cpu else input.device.type  # which is slow to ask
    lowered = get_autocast_dtype(device) if device != "meta" and is_autocast_enabled(device) else None
    if bias is None and input.dtype is lowered and weight.dtype is torch.float32:  # as in most layers of a network
        output = run(input, weight, None, mask, settings)
    else:
        input, bias = _cast(input, weight, bias, lowered)
        if bias is not None and bias.dtype is not input.dtype and output_padding is None:  # transposed, stock casts it
            raise RuntimeError(f"The input is {input.dtype} but the bias is {bias.dtype}. Cast the bias.")
        output = (_run_complex if input.dtype.is_complex else run)(input, weight, bias, mask, settings)
    return output if batched else output.squeeze(0)


def _with_its_plans(converted: Tensor, given: Tensor) -> Tensor:
    """Plans hang on the bool mask, so a mask of another dtype gets the same bool tensor until it changes."""
    if not is_eager(given) or converted is given or not converted.is_cpu:
        return converted
    earlier = _bool_masks.get(given)
    if earlier is None or earlier.is_inference() or not torch.equal(earlier, converted):
        _bool_masks[given] = converted
    return _bool_masks[given]


def _check_tensors(dims: int, input: Tensor, weight: Tensor) -> None:
    if input.dim() not in (dims + 1, dims + 2):
        raise RuntimeError(
            f"A {dims}d convolution takes a {dims + 1}D (unbatched) or {dims + 2}D (batched) input, "
            f"not one of shape {tuple(input.shape)}."
        )
    if weight.dim() != dims + 2:
        raise RuntimeError(f"A {dims}d convolution takes a {dims + 2}D weight, not one of shape {tuple(weight.shape)}.")


def per_dimension(size: Size, dims: int, name: str) -> tuple[int, ...]:
    sizes = tuple(size) if isinstance(size, Sequence) else (operator.index(size),)
    if len(sizes) not in (1, dims):
        raise ValueError(f"{name}={size} does not fit a {dims}d convolution. Give one number or {dims}.")
    return sizes * dims if len(sizes) == 1 else sizes


def _resolve_named_padding(
    name: str, input: Tensor, kernel_size: Sequence[int], stride: tuple[int, ...], dilation: tuple[int, ...]
) -> tuple[Tensor, Size]:
    if name == "valid":
        return input, 0
    if name != "same":
        raise ValueError(f"Unknown padding {name!r}. Use 'same', 'valid' or numbers.")
    if any(step != 1 for step in stride):
        raise ValueError(f"padding='same' needs stride 1, not {stride}. Give the padding as numbers.")
    totals = [spacing * (size - 1) for size, spacing in zip(kernel_size, dilation, strict=True)]
    if any(total % 2 for total in totals):
        # Like the stock layer, put the odd element at the far end.
        input = F.pad(input, [side for total in reversed(totals) for side in (0, total % 2)])
    return input, [total // 2 for total in totals]


def _cast(
    input: Tensor, weight: Tensor, bias: Tensor | None, lowered: torch.dtype | None
) -> tuple[Tensor, Tensor | None]:
    """Follow autocast. The weight is cast inside the Function, so that a gradient rule works in full precision."""
    given, stored = input.dtype, weight.dtype
    dtype = _compute_dtype(given, lowered)
    if dtype != _compute_dtype(stored, lowered):
        raise RuntimeError(f"The input is {given} but the weight is {stored}. Cast one to the other's type.")
    if bias is not None and lowered is not None:
        bias = bias.to(dtype=_compute_dtype(bias.dtype, lowered))
    return input if given == dtype else input.to(dtype=dtype), bias


def autocast(input: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """The arguments of a convolution in the dtypes in which autocast would run it."""
    device = input.device.type
    lowered = get_autocast_dtype(device) if device != "meta" and is_autocast_enabled(device) else None
    input, bias = _cast(input, weight, bias, lowered)
    return input, weight.to(input.dtype), bias


def _compute_dtype(dtype: torch.dtype, lowered: torch.dtype | None) -> torch.dtype:
    return lowered if lowered is not None and dtype.is_floating_point and dtype != torch.float64 else dtype


def _run_complex(input: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, settings: Settings) -> Tensor:
    """Three real convolutions, by Gauss's trick, as in the stock layer: no backend has a complex one."""
    if settings.gradient_rule is not None or settings.weight_transform is not None:
        raise TypeError("Gradient rules and weight transforms need real weights. Remove them from complex layers.")
    real_bias, summed_bias = (None, None) if bias is None else (bias.real, bias.real + bias.imag)
    real = run(input.real, weight.real, real_bias, mask, settings)
    imaginary = run(input.imag, weight.imag, None, mask, settings)
    summed = run(input.real + input.imag, weight.real + weight.imag, summed_bias, mask, settings)
    return torch.complex(real - imaginary, summed - real - imaginary)


def _masked_conv(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size | str = 0,
    dilation: Size = 1,
    groups: int = 1,
    mask: Tensor | None = None,
    *,
    gradient_rule: GradientRule | None = None,
    weight_transform: WeightTransform | None = None,
    kernel: str = "auto",
) -> Tensor:
    sizes = stride, padding, dilation, groups
    return convolve(dims, input, weight, bias, *sizes, mask, None, gradient_rule, weight_transform, kernel)


def _masked_conv_transpose(
    dims: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Size = 1,
    padding: Size = 0,
    output_padding: Size = 0,
    groups: int = 1,
    dilation: Size = 1,
    mask: Tensor | None = None,
    *,
    gradient_rule: GradientRule | None = None,
    weight_transform: WeightTransform | None = None,
    kernel: str = "auto",
) -> Tensor:
    sizes = stride, padding, dilation, groups
    return convolve(dims, input, weight, bias, *sizes, mask, output_padding, gradient_rule, weight_transform, kernel)


def _with_dims(form: Callable[Concatenate[int, P], Tensor], dims: int) -> Callable[P, Tensor]:
    @between_graphs
    def function(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        return form(dims, *args, **kwargs)

    stock_name = f"{form.__name__.removeprefix('_masked_')}{dims}d"
    function.__name__ = function.__qualname__ = f"masked_{stock_name}"
    function.__signature__ = inspect.signature(functools.partial(form, dims))  # type: ignore[attr-defined]
    function.__doc__ = f"""`torch.nn.functional.{stock_name}` with the weight `where(mask, weight, 0)`.

    `mask` is bool or 0/1 and broadcasts to the weight. The weight gradient is exactly zero where it is false.
    `gradient_rule(gradient, weight)` rewrites the weight gradient before the mask is applied to it.
    `weight_transform(weight)` gives the weight of the forward pass, with a straight-through gradient.
    `kernel` is "auto", "dense", "compact" or "sparse". Its plan is kept while the same `mask` is passed again.
    """
    return function


masked_conv1d = _with_dims(_masked_conv, 1)
masked_conv2d = _with_dims(_masked_conv, 2)
masked_conv3d = _with_dims(_masked_conv, 3)
masked_conv_transpose1d = _with_dims(_masked_conv_transpose, 1)
masked_conv_transpose2d = _with_dims(_masked_conv_transpose, 2)
masked_conv_transpose3d = _with_dims(_masked_conv_transpose, 3)
