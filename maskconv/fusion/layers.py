"""What fusion knows about modules and operations. Anything else runs as it is, on tensors in the stock layout."""

import math
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from maskconv.conv import MaskedConv2d
from maskconv.conv.batch_norm import FastBatchNorm2d
from maskconv.kernels.interface import Bounds
from maskconv.utils.private import has_hooks

_RELU, _RELU6 = (0.0, math.nan), (0.0, 6.0)
_CLAMPS = {nn.ReLU: _RELU, F.relu: _RELU, torch.relu: _RELU, torch.relu_: _RELU, "relu": _RELU, "relu_": _RELU}
_CLAMPS[F.relu6] = _RELU6
IN_PLACE_SUMS = operator.iadd, "add_"
_SUMS = operator.add, torch.add, "add", *IN_PLACE_SUMS
_NORMS = nn.BatchNorm2d, FastBatchNorm2d

# These give the same values in any layout, and may pass it on. Dropout does not: it draws in the order of memory.
_PASS_LAYOUT = {
    *_CLAMPS, *_SUMS, *_NORMS, torch.cat, torch.mul, operator.mul, operator.sub, operator.getitem,
    nn.ReLU6, nn.Hardtanh, nn.LeakyReLU, nn.SiLU, nn.GELU, nn.Hardswish, nn.Hardsigmoid, nn.Sigmoid, nn.Tanh, nn.Mish,
    F.leaky_relu, F.silu, F.gelu, F.hardswish, torch.sigmoid, "sigmoid",
    nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d, nn.Upsample, nn.ConvTranspose2d,
    F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.interpolate, F.pad,
}  # fmt: skip


def holds_convolutions(module: nn.Module) -> bool:
    return not isinstance(module, nn.Conv2d) and any(isinstance(each, nn.Conv2d) for each in module.modules())


def obstacle(layer: Any) -> str | None:
    """Why `layer` cannot be the convolution of a chain."""
    if type(layer) not in (nn.Conv2d, MaskedConv2d):
        return "is not a plain Conv2d"
    if has_hooks(layer) or "forward" in vars(layer):
        return "has hooks"
    if getattr(layer, "weight_transform", None) is not None:
        return "has a weight transform"
    if layer.padding_mode != "zeros" or (layer.padding == "same" and any(size % 2 == 0 for size in layer.kernel_size)):
        return "pads unevenly or not with zeros"
    return None


def _operation(node: fx.Node) -> Any:
    """A function, a method's name or a module's class. None for a module that does more than its class says."""
    target = node.target
    if not isinstance(target, nn.Module):
        return target if node.op.startswith("call") else None
    return None if has_hooks(target) or "forward" in vars(target) else type(target)


def _takes_one_tensor(node: fx.Node) -> bool:
    return len(node.all_input_nodes) == 1 and node.args[:1] == tuple(node.all_input_nodes)


def is_convolution(node: fx.Node) -> bool:
    return obstacle(node.target) is None and _takes_one_tensor(node)


def is_norm(node: fx.Node) -> bool:
    kind = _operation(node)
    is_frozen = (
        isinstance(kind, type) and f"{kind.__module__}.{kind.__name__}" == "torchvision.ops.misc.FrozenBatchNorm2d"
    )
    return (kind in _NORMS or is_frozen) and _takes_one_tensor(node)


def is_sum(node: fx.Node) -> bool:
    return _operation(node) in _SUMS and len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs


def bounds_of(node: fx.Node) -> Bounds | None:
    """Those of an activation that only clamps."""
    if not _takes_one_tensor(node):
        return None
    if _operation(node) in (nn.ReLU6, nn.Hardtanh):
        return node.target.min_val, node.target.max_val  # type: ignore[union-attr]
    return _CLAMPS.get(_operation(node))


def is_known(node: fx.Node) -> bool:
    return is_convolution(node) or is_norm(node) or passes_layout(node) or ends_layout(node)


def passes_layout(node: fx.Node) -> bool:
    return _operation(node) in _PASS_LAYOUT


def enlarges(node: fx.Node) -> bool:
    """Its input may be a single pixel, on which stock layers lose the channels-last layout."""
    return _operation(node) in (nn.Upsample, nn.ConvTranspose2d, F.interpolate, F.pad)


def ends_layout(node: fx.Node) -> bool:
    """Whether the result is the same, in its layout too, whatever the input's."""
    kind, rest = _operation(node), node.args[1:]
    if kind in (torch.flatten, "flatten"):
        return rest == (1,) and not node.kwargs
    if kind is nn.Flatten:
        return (node.target.start_dim, node.target.end_dim) == (1, -1)  # type: ignore[union-attr]
    return kind in ("size", "dim") or (kind is getattr and rest == ("shape",))
