"""What fusion knows about the operations in a captured graph. Any other runs as it is, on the stock layout."""

import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx

from maskconv.kernels.activation import CLAMP, GELU, GELU_BY_TANH, HARDSWISH, LEAKY, SILU, Activation
from maskconv.utils.private import example_of


class Convolution(NamedTuple):
    """The arguments of `F.conv2d` and its like."""

    input: Any
    weight: Any
    bias: Any = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: Any = 1


class BatchNorm(NamedTuple):
    """The arguments of `F.batch_norm`."""

    input: Any
    running_mean: Any
    running_var: Any
    weight: Any = None
    bias: Any = None
    training: Any = False
    momentum: Any = 0.1
    eps: Any = 1e-5


# Each takes its operation's arguments. A string is the name of a tensor's method.
_ACTIVATIONS: dict[Any, Callable[..., Activation]] = {
    **dict.fromkeys(
        [F.relu, torch.relu, torch.relu_, "relu", "relu_"], lambda *_, **__: Activation(CLAMP, 0, math.nan)
    ),
    F.relu6: lambda *_, **__: Activation(CLAMP, 0, 6),
    F.hardtanh: lambda input, min_val=-1, max_val=1, inplace=False: Activation(CLAMP, min_val, max_val),
    F.leaky_relu: lambda input, negative_slope=0.01, inplace=False: Activation(LEAKY, negative_slope),
    F.hardswish: lambda *_, **__: Activation(HARDSWISH),
    F.silu: lambda *_, **__: Activation(SILU),
    F.gelu: lambda input, approximate="none": Activation(GELU if approximate == "none" else GELU_BY_TANH),
}
IN_PLACE_SUMS = operator.iadd, "add_"
SUMS = operator.add, torch.add, "add", *IN_PLACE_SUMS
PRODUCTS = operator.mul, torch.mul, "mul"

# These give the same values in any layout, and may pass it on.
_PASS_LAYOUT = {
    *_ACTIVATIONS, *SUMS, *PRODUCTS, operator.imul, operator.sub, operator.getitem, F.batch_norm,
    F.hardsigmoid, F.mish, torch.sigmoid, "sigmoid", torch.tanh, "tanh",
    torch.cat, torch.chunk, "chunk", torch.split, "split", torch.mean, "mean",
    F.max_pool2d, F.avg_pool2d, F.adaptive_avg_pool2d, F.interpolate, F.pad, F.conv_transpose2d,
}  # fmt: skip
_IGNORE_LAYOUT = "size", "dim", "new_empty"
# What a norm does before it meets its input.
_PREPARE_A_NORM = "reshape", "view", "rsqrt", "item", operator.add, operator.sub, operator.mul, operator.truediv


def is_plain(node: Any, *dtypes: torch.dtype) -> bool:
    """Whether this is an ordinary CPU tensor of one of `dtypes`."""
    return (
        isinstance(node, fx.Node) and (value := example_of(node)) is not None and value.is_cpu and value.dtype in dtypes
    )


def is_image(node: Any, *dtypes: torch.dtype) -> bool:
    return is_plain(node, *dtypes) and example_of(node).dim() == 4 and example_of(node).numel() > 0


def are_vectors(nodes: list[Any], *shapes: tuple[int, ...]) -> bool:
    """Whether each is None, or is contiguous float32 in one of `shapes`."""
    given = (node for node in nodes if node is not None)
    return all(
        is_plain(node, torch.float32) and example_of(node).shape in shapes and example_of(node).is_contiguous()
        for node in given
    )


def other_operand(node: fx.Node, operations: tuple[Any, ...], known: fx.Node) -> Any:
    """If `node` is one of `operations`, on `known` and one other value of the graph."""
    if node.target in operations and len(node.args) == len(node.all_input_nodes) == 2 and not node.kwargs:
        return node.args[node.args[0] is known]
    return None


def activation_of(node: fx.Node) -> Activation | None:
    is_known = node.target in _ACTIVATIONS and len(node.all_input_nodes) == 1
    return _ACTIVATIONS[node.target](*node.args, **node.kwargs) if is_known else None


def writes_no_floats(node: fx.Node) -> bool:
    return node.target in _PREPARE_A_NORM or (node.target == "add_" and is_plain(node.args[0], torch.int64))


def passes_layout(node: fx.Node) -> bool:
    if node.target is F.dropout:  # in training it draws in the order of memory
        return not node.kwargs.get("training", (*node.args[2:], True)[0])
    return node.target in _PASS_LAYOUT


def ignores_layout(node: fx.Node) -> bool:
    return node.target in _IGNORE_LAYOUT
