"""How masked layers appear while `fuse` has `torch.compile` capture a model."""

import functools
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_dynamo_compiling

P = ParamSpec("P")
R = TypeVar("R")


class _Thread(threading.local):
    is_fusing = False  # true during a fused model's call


thread = _Thread()

# This marks a stock convolution's result as a masked layer's. It has no implementation, so a graph that has not been
# rewritten fails, and cannot compute without the mask.
torch.library.define("maskconv::masked", "(Tensor stock, Tensor? mask, int layer_id) -> Tensor")
torch.library.register_fake("maskconv::masked", lambda stock, mask, layer_id: torch.empty_like(stock))
MARK = torch.ops.maskconv.masked.default


def marked(layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None, padding: Any, output_padding: Any) -> Tensor:
    """The stock convolution, from which the capture learns shapes and settings, under the mark."""
    dims, stride, dilation, groups = len(layer.kernel_size), layer.stride, layer.dilation, layer.groups
    if output_padding is None:
        stock = (F.conv1d, F.conv2d, F.conv3d)[dims - 1](input, weight, bias, stride, padding, dilation, groups)
    else:
        transposed = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[dims - 1]
        stock = transposed(input, weight, bias, stride, padding, output_padding, groups, dilation)
    return MARK(stock, layer._buffers["mask"], id(layer))


def between_graphs(function: Callable[P, R]) -> Callable[P, R]:
    """In a fused model, `function` runs as plain Python, after what came before it and before what follows."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        is_captured = is_dynamo_compiling() and thread.is_fusing
        return (torch.compiler.disable(function) if is_captured else function)(*args, **kwargs)

    return wrapper
