"""How each operation of torch hands channels on. A rule returns the labels of the results, or raises `Unfollowed`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from maskconv.masks.channels.cutting import channel_axis, groups_of
from maskconv.masks.channels.graph import SINGLE, Reading, Slot
from maskconv.masks.channels.ledger import Label, Ledger
from maskconv.masks.channels.sizes import head_count
from maskconv.masks.patterns import filter_shape
from maskconv.utils.calling import tensors_in
from maskconv.utils.private import _NormBase


class Unfollowed(Exception):
    """The channels that reach this operation must stay."""


class Operation:
    """One call of a function of torch. Its `name` is the same for the method and the form that works in place."""

    result: Any

    def __init__(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.function, self.args, self.kwargs = function, args, kwargs
        named = function.__self__ if getattr(function, "__name__", "") == "__get__" else function  # as for `x.T`
        self.name = getattr(named, "__name__", "").split(".")[0].strip("_")
        self.input = self.argument(0, "input", kwargs.get("tensors"))
        self.shape = self.input.shape if isinstance(self.input, Tensor) else ()  # before an operation in place
        self.keywords = {name: value for name, value in kwargs.items() if name != "input"}

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def axes(self, position: int, name: str = "dim") -> list[int]:
        """The axes that an argument names, counted from the end. Without it, all."""
        given, count = self.argument(position, name, self.kwargs.get("axis")), self.input.dim()
        if isinstance(given, bool) or given is None or given in ((), []):
            return list(range(-count, 0))
        return [axis % count - count for axis in (given if isinstance(given, Sequence) else [given])]


Labels = Sequence[Label | None]
Rule = Callable[[Ledger, Operation], Labels]
_RULES: dict[str, Rule] = {}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda", "contiguous", "detach", "data"}
_BASIC_INDICES = (int, slice, type(None), type(...))
_ESCAPES = {"item", "tolist", "numpy", "array", "dlpack", "data_ptr", "setitem", "equal", "allclose"}


def rule_for(operation: Operation) -> Rule:
    if operation.name in _RULES:
        return _RULES[operation.name]
    if not tensors_in(operation.result) and operation.name not in _ESCAPES:
        return _only_looks
    return _pointwise if _is_pointwise(operation.name) else _unknown


def _rule(names: str) -> Callable[[Rule], Rule]:
    """Register a rule. A `#` in a name stands for 1, 2 and 3."""

    def register(rule: Rule) -> Rule:
        _RULES.update((name.replace("#", digit), rule) for name in names.split() for digit in "123")
        return rule

    return register


@functools.cache
def _is_pointwise(name: str) -> bool:
    overloads: Any = getattr(torch.ops.aten, name, None)
    names = overloads.overloads() if hasattr(overloads, "overloads") else []
    return any(torch.Tag.pointwise in getattr(overloads, each).tags for each in names)


def _unknown(ledger: Ledger, operation: Operation) -> Labels:
    raise Unfollowed


def _input_label(ledger: Ledger, operation: Operation) -> Label:
    if not isinstance(operation.input, Tensor) or (label := ledger.label(operation.input)) is None:
        raise Unfollowed
    return label


@_rule("any all new_zeros new_ones new_empty new_full new_tensor")
def _only_looks(ledger: Ledger, operation: Operation) -> Labels:
    return []


@_rule("conv#d conv_transpose#d convolution linear")
def _layer(ledger: Ledger, operation: Operation) -> Labels:
    input, weight, bias = operation.input, operation.argument(1, "weight"), operation.argument(2, "bias")
    name = ledger.layer_of(weight)
    # A layer may compute its weight from its own, filter by filter, as under weight standardisation.
    computed = name is None and ledger.is_own_weight(weight)
    if (name := ledger.running if computed else name) is None:
        raise Unfollowed("its channels meet a weight that is shared or computed")
    layer: Any = ledger.modules[name]
    general = operation.name == "convolution"
    transposed = operation.argument(6, "transposed") if general else "transpose" in operation.name
    groups = operation.argument(8 if general else 6, "groups", 1)
    if (transposed, groups) != (getattr(layer, "transposed", False), groups_of(layer)):
        raise Unfollowed
    axis, (outputs, inputs, _), depthwise = channel_axis(layer), filter_shape(layer), name in ledger.depthwise
    written = ledger.written_by(name)
    read = written if depthwise else ledger.slot(Slot(name, "reads"), inputs * groups)
    if groups > 1 and not depthwise:
        ledger.balances += [read.view(groups, -1), written.view(groups, -1)]
    if computed:
        _on_axis(ledger, weight, -weight.dim(), written)
        if not depthwise:
            ledger.mix(read, operation.result)
    if outputs == 1:
        ledger.hold(written, SINGLE)
    own_bias = bias is None or ledger.layer_of(bias) == name
    if not own_bias:
        _on_axis(ledger, bias, -1, written)

    label = _on_axis(ledger, input, axis, read) or Label(axis, read, torch.zeros_like(read, dtype=torch.bool))
    values = torch.full(read.shape, torch.nan, dtype=torch.float64)
    if label.constant.any() and input.numel():
        corner = input.movedim(axis, 0)[(slice(None), *[0] * (input.dim() - 1))]
        values = corner.cpu().double().where(label.constant, values)
    padding = operation.argument(4, "padding", 0)
    padded = any(size > 1 for size in weight.shape[2:]) if padding == "same" else padding != "valid" and _any(padding)
    takes_bias = own_bias and (bias is not None or (layer.bias is None and ledger.running == name))
    reading = Reading(label.ids, label.constant, values, takes_bias and not (transposed or padded))
    ledger.read(name, reading)
    constant = (reading.foldable if depthwise else torch.tensor(False)) | ledger.dead_filters(name, layer)
    return [Label(axis, written, constant.expand(outputs)).varying(computed or not own_bias)]


def _any(sizes: Any) -> bool:
    return any(sizes) if isinstance(sizes, Sequence) else bool(sizes)


def _on_axis(ledger: Ledger, tensor: Tensor, axis: int, ids: Tensor) -> Label | None:
    """Couple `ids` to what `tensor` has on `axis`, unless it is broadcast there. Returns its label there."""
    label = ledger.label(tensor, axis)
    if label is not None and label.axis != axis:
        ledger.pin(label.ids, f"its channels lie on another axis than the rest in {ledger.place}")
        label = None
    if tensor.dim() >= -axis and tensor.shape[axis] == len(ids):
        ledger.join(ids, None if label is None else label.ids)
    return label


def _aligned(ledger: Ledger, tensors: list[Tensor]) -> Label:
    """The label that tensors share when they are laid over each other."""
    stored = [x for x in tensors if ledger.name_of(x) and x.squeeze().dim() > 1]  # whose axis the others decide
    labels = [label for x in tensors if not any(x is y for y in stored) and (label := ledger.label(x)) is not None]
    if not labels:
        raise Unfollowed
    axis, ids, constant = max(labels, key=lambda label: len(label.ids))
    for tensor in tensors:
        label = _on_axis(ledger, tensor, axis, ids)
        constant = constant & (label.constant if label else tensor.numel() == 1 and bool(ledger.name_of(tensor)))
    return Label(axis, ids, constant)


# Operators, and the functions that some release of torch does not tag as pointwise.
@_rule("radd rsub rmul rdiv rpow iadd isub imul idiv ipow truediv rtruediv itruediv multiply divide subtract invert")
@_rule("relu6 hardswish hardsigmoid hardtanh leaky_relu elu selu celu gelu silu mish softplus log_sigmoid threshold")
def _pointwise(ledger: Ledger, operation: Operation) -> Labels:
    return [_aligned(ledger, tensors_in((operation.args, operation.kwargs)))]


@_rule(" ".join(CASTS))
@_rule("requires_grad dropout dropout#d alpha_dropout feature_alpha_dropout zeros_like ones_like full_like")
def _unchanged(ledger: Ledger, operation: Operation) -> Labels:
    return [ledger.label(operation.input)] if tensors_in(operation.result) else []


@_rule("empty_like rand_like randn_like bernoulli uniform normal")
def _random(ledger: Ledger, operation: Operation) -> Labels:
    return [_aligned(ledger, tensors_in((operation.args, operation.kwargs))).varying()]


@_rule("max_pool#d max_pool#d_with_indices avg_pool#d adaptive_avg_pool#d adaptive_max_pool#d lp_pool#d")
@_rule("adaptive_max_pool#d_with_indices interpolate pad grid_sample")
def _spatial(ledger: Ledger, operation: Operation) -> Labels:
    label, name = _input_label(ledger, operation), operation.name
    if name == "pad":
        pads = list(operation.argument(1, "pad"))
        touched = any(pads[-2 * label.axis - 2 : -2 * label.axis])
        varies = operation.argument(2, "mode", "constant") == "constant"  # even by nothing, at this size
    else:
        touched = -label.axis <= next((int(digit) for digit in name if digit.isdigit()), operation.input.dim() - 2)
        padded = name.startswith("avg") and _any(operation.argument(3, "padding"))
        sums = name.startswith("lp") or (name.startswith("avg") and operation.argument(6, "divisor_override"))
        clipped = sums and operation.argument(3 if name.startswith("lp") else 4, "ceil_mode")  # at some size
        varies = name == "grid_sample" or padded or bool(clipped)
    if touched:
        raise Unfollowed
    if name == "grid_sample" and (grid := ledger.label(operation.argument(1, "grid"))):
        ledger.pin(grid.ids, f"its channels are coordinates in {ledger.place}")
    return [label.varying(varies)] * 2


@_rule("max_unpool#d")
def _unpool(ledger: Ledger, operation: Operation) -> Labels:
    label = _input_label(ledger, operation)
    _on_axis(ledger, operation.argument(1, "indices"), label.axis, label.ids)
    return [label.varying()]


@_rule("batch_norm instance_norm prelu group_norm layer_norm rms_norm")
def _norm(ledger: Ledger, operation: Operation) -> Labels:
    label, name = _input_label(ledger, operation), operation.name
    vectors = tensors_in((operation.args[1:], operation.keywords))
    trailing = name in ("layer_norm", "rms_norm")
    if trailing and label.axis < -len(operation.argument(1, "normalized_shape")):  # within each head
        for vector in vectors:
            ledger.give_up(vector, f"its channels meet the norm in {ledger.place}, which has other uses")
        return [label.varying()]
    if label.axis != (-1 if trailing else 1 - operation.input.dim()):
        raise Unfollowed
    if trailing and len(operation.argument(1, "normalized_shape")) > 1:
        raise Unfollowed
    for vector in vectors:
        _on_axis(ledger, vector, -1, label.ids)
    if not vectors and isinstance(ledger.modules[ledger.running], _NormBase):
        ledger.join(label.ids, ledger.slot(Slot(f"{ledger.running}.num_features", "holds"), len(label.ids)))
    if not trailing and name != "group_norm":
        return [label]
    groups = 1 if trailing else operation.argument(1, "num_groups")
    if ledger.exact and ledger.running in ledger.grouped_norms:  # the other groups do not miss one that goes whole
        rows = label.ids.view(groups, -1)
        ledger.join(rows, rows[:, :1])
        return [label._replace(constant=label.constant.view(groups, -1).all(1).repeat_interleave(rows.shape[1]))]
    ledger.mix(label.ids, operation.result)
    return [label.varying()]


@_rule("softmax log_softmax softmin normalize cumsum flip roll")
def _along_axes(ledger: Ledger, operation: Operation) -> Labels:
    label, name = _input_label(ledger, operation), operation.name
    if label.axis in operation.axes(
        2 if name in ("normalize", "roll") else 1, "dims" if name in ("flip", "roll") else "dim"
    ):
        if name in ("flip", "roll"):
            raise Unfollowed
        ledger.mix(label.ids, operation.result)
    return [label.varying()]


@_rule("mean amax amin max min sum var std var_mean std_mean logsumexp norm linalg_norm linalg_vector_norm")
def _reduction(ledger: Ledger, operation: Operation) -> Labels:
    if len(tensors_in((operation.args, operation.kwargs))) > 1:  # as in max(a, b)
        return _pointwise(ledger, operation)
    label, axes = _input_label(ledger, operation), operation.axes(2 if "norm" in operation.name else 1)
    if label.axis in axes:
        ledger.mix(label.ids, operation.result)
        return []
    if tensors_in(operation.result)[0].dim() < operation.input.dim():
        label = label._replace(axis=label.axis + sum(axis > label.axis for axis in axes))
    return [label.varying(operation.name not in ("mean", "amax", "amin", "max", "min"))] * 2


@_rule("matmul rmatmul bmm baddbmm scaled_dot_product_attention")
def _matrix_products(ledger: Ledger, operation: Operation) -> Labels:
    """Each matrix of a stack is multiplied by itself, so channels pass if they number the matrices, as heads do."""
    tensors = tensors_in((operation.args, operation.kwargs))
    labels = [label for x in tensors if (label := ledger.labels.get(x)) is not None]
    # Heads that share their keys have fewer of those.
    if len({(label.axis, len(label.ids)) for label in labels}) != 1 or labels[0].axis > -3:
        raise Unfollowed
    if any(x.dim() < 2 for x in tensors):
        raise Unfollowed
    return [_aligned(ledger, tensors).varying()]


@_rule("cat concat concatenate stack")
def _concatenation(ledger: Ledger, operation: Operation) -> Labels:
    count, stacks = operation.result.dim(), operation.name == "stack"
    axis = operation.argument(1, "dim", operation.kwargs.get("axis", 0)) % count - count
    tensors = [x for x in operation.input if stacks or x.dim() == count]  # cat skips empty vectors
    if not stacks and any((label := ledger.label(x)) and label.axis == axis for x in tensors if not ledger.name_of(x)):
        parts = [ledger.label(x, axis) or Label(axis, *_unknown_channels(x.shape[axis])) for x in tensors]
        if any(part.axis != axis for part in parts):
            raise Unfollowed
        return [Label(axis, torch.cat([part.ids for part in parts]), torch.cat([part.constant for part in parts]))]
    label = _aligned(ledger, tensors)
    if label.axis == axis and not stacks:
        raise Unfollowed
    return [label._replace(axis=label.axis - (stacks and axis >= label.axis)).varying()]


def _unknown_channels(count: int) -> tuple[Tensor, Tensor]:
    return torch.zeros(count, dtype=torch.int64), torch.zeros(count, dtype=torch.bool)


@_rule("getitem permute transpose swapaxes movedim moveaxis t T mT narrow select unbind chunk split tensor_split")
@_rule("split_with_sizes")
def _view(ledger: Ledger, operation: Operation) -> Labels:
    """Takes the same view of the channels' positions, which are spread over the other axes without any memory."""
    index, shape = operation.args[1] if operation.name == "getitem" else (), operation.shape
    if isinstance(index, Tensor) and index.dim() == 1:  # picks samples, or rows of a table with a column for each head
        if (label := ledger.label(operation.input, -1)) is None or -label.axis == len(shape):
            raise Unfollowed
        return [label]
    label = _input_label(ledger, operation)
    if any(type(x) not in _BASIC_INDICES for x in (index if isinstance(index, tuple) else [index])):
        raise Unfollowed
    spread = torch.arange(len(label.ids)).view(-1, *[1] * (-label.axis - 1)).expand(shape)
    labels: list[Label | None] = []
    for view in tensors_in(operation.function(spread, *operation.args[1:], **operation.keywords)):
        axes = [axis for axis in range(-view.dim(), 0) if view.stride(axis) and view.shape[axis] > 1]
        if len(axes) == 1:
            positions = torch.arange(view.shape[axes[0]]) * view.stride(axes[0]) + int(view.storage_offset())
            labels.append(label.take(positions, axes[0]))
        else:
            ledger.hold(label.ids, f"its channels are taken one by one in {ledger.place}")
            labels.append(None)
    pieces = [piece.ids for piece in labels if piece is not None and len(piece.ids) < len(label.ids)]
    equal = len(set(map(len, pieces))) == 1
    ledger.balances += [torch.stack(pieces)] if equal else [piece[None] for piece in pieces]
    return labels


@_rule("expand expand_as broadcast_to repeat tile repeat_interleave")
def _repetition(ledger: Ledger, operation: Operation) -> Labels:
    if (label := ledger.label(operation.input)) is None:
        return []
    if operation.result.dim() < operation.input.dim() or operation.result.shape[label.axis] != len(label.ids):
        raise Unfollowed
    return [label]


@_rule("view view_as reshape reshape_as flatten unflatten squeeze unsqueeze ravel")
def _reshape(ledger: Ledger, operation: Operation) -> Labels:
    if (label := ledger.label(operation.input)) is None:
        return []
    before, after = ([max(1, size) for size in shape] for shape in (operation.shape, operation.result.shape))
    # In the order of the elements, the channel changes after every `low` of them, and starts over after `high`.
    low = math.prod(before[len(before) + label.axis + 1 :])
    high = low * len(label.ids)
    steps = {axis: math.prod(after[len(after) + axis + 1 :]) for axis in range(-len(after), 0) if after[axis] > 1}
    axes = [axis for axis, step in steps.items() if step < high and step * after[axis] > low]
    if not axes or low % steps[axes[-1]] or (span := steps[axes[0]] * after[axes[0]]) % high:
        raise Unfollowed
    positions = torch.arange(len(label.ids)).repeat_interleave(low // steps[axes[-1]]).repeat(span // high)
    if len(axes) == 1:
        return [label.take(positions, axes[0])]

    # The channels now span several axes. Only one of those can get shorter, so they are coupled across the others.
    positions = positions.view([after[axis] for axis in axes])
    options = {axis: positions.movedim(index, 0).flatten(1) for index, axis in enumerate(axes)}
    last = operation.args[-1]
    asked = list(last if isinstance(last, Sequence) else operation.args[1:]) if operation.name != "unflatten" else []
    heads = [axis for axis in axes[:-1] if after[axis] == head_count(ledger.modules[ledger.running])][-1:]

    def preference(axis: int) -> tuple[bool, bool, bool, int]:
        ids, inferred = label.ids[options[axis]], len(asked) == len(after) and asked[axis] == -1
        return bool((ids == ids[:, :1]).all()), axis in heads, inferred, after[axis]

    axis = max(axes, key=preference)
    rows = options[axis]
    ledger.join(label.ids[rows], label.ids[rows[:, :1]])
    return [label.take(rows[:, 0], axis).varying(not preference(axis)[0])]


@_rule("pixel_shuffle pixel_unshuffle channel_shuffle glu")
def _regrouping(ledger: Ledger, operation: Operation) -> Labels:
    label, name = _input_label(ledger, operation), operation.name
    if name == "glu":
        axis = operation.argument(1, "dim", -1) % operation.input.dim() - operation.input.dim()
    else:
        axis = 1 - operation.input.dim() if name == "channel_shuffle" else -3
    if label.axis != axis:
        raise Unfollowed
    positions, length = torch.arange(len(label.ids)), operation.result.shape[axis]
    if name == "pixel_unshuffle":
        return [label.take(positions.repeat_interleave(length // len(positions)), axis)]
    if name == "pixel_shuffle":
        rows = positions.view(length, -1)
    else:
        rows = positions.view(2 if name == "glu" else operation.argument(1, "groups"), -1).T
    ledger.join(label.ids[rows], label.ids[rows[:, :1]])
    return [label.take(rows.flatten() if name == "channel_shuffle" else rows[:, 0], axis).varying()]
