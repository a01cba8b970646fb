"""The attributes in which modules keep their sizes. They follow from the tensors, which are all that is stored."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from maskconv.masks.patterns import filter_shape
from maskconv.utils.private import _ConvNd, _NormBase

# What attention modules call these things. Where another name counts heads, the trial run fails and the heads stay.
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "heads")
_WIDTHS_OF_ALL_HEADS = ("attn_dim", "all_head_size", "inner_dim")
_QUERY_LAYERS = ("qkv", "q_proj", "query", "q", "to_qkv", "to_q")


def head_count(module: nn.Module) -> int | None:
    """The number of heads, if `module` is an attention module that tells it."""
    counts = (count for name in _HEAD_COUNTS if type(count := vars(module).get(name)) is int)
    return next(counts, None) if _query_width(module) else None


def _query_width(module: nn.Module) -> int:
    children = (child for name, child in module.named_children() if name in _QUERY_LAYERS)
    layers = (layer for child in children for layer in child.modules() if isinstance(layer, _ConvNd | nn.Linear))
    return next((filter_shape(layer)[0] for layer in layers), 0)


@contextmanager
def resizing(model: nn.Module) -> Iterator[None]:
    """Replace tensors of `model` by narrower ones in here, and the sizes that its modules hold follow."""
    shapes = {module: _shapes(module) for module in model.modules()}
    widths = {module: _query_width(module) for module in shapes if head_count(module)}
    yield
    for module, before in shapes.items():
        if _shapes(module) != before:
            _update_layer(module)
    for module, width in widths.items():
        for name in (*_HEAD_COUNTS, *_WIDTHS_OF_ALL_HEADS):
            if type(size := vars(module).get(name)) is int and size * _query_width(module) % width == 0:
                setattr(module, name, size * _query_width(module) // width)


def _shapes(module: nn.Module) -> list[Any]:
    return [tensor.shape for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False))]


def _update_layer(module: nn.Module) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, _ConvNd):
        module.groups = min(module.groups, len(module.weight))  # only a depthwise layer loses groups
        module.out_channels, inputs, _ = filter_shape(module)
        module.in_channels = inputs * module.groups
    elif isinstance(module, nn.PReLU):
        module.num_parameters = len(module.weight)
    elif isinstance(module, _NormBase):
        lengths = (len(tensor) for tensor in (module.weight, module.running_mean) if tensor is not None)
        module.num_features = next(lengths, module.num_features)
    elif isinstance(module, nn.GroupNorm) and module.affine:
        groups, rest = divmod(len(module.weight), module.num_channels // module.num_groups)
        module.num_groups = math.gcd(module.num_groups, len(module.weight)) if rest else groups
        module.num_channels = len(module.weight)
    elif isinstance(getattr(module, "normalized_shape", None), tuple) and hasattr(module, "weight"):  # any layer norm
        norm: Any = module
        if norm.weight is not None and norm.weight.dim() == len(norm.normalized_shape):
            norm.normalized_shape = tuple(norm.weight.shape)
