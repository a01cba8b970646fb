"""The back end for `torch.compile`: it puts stages in place of the operations that they cover, and compiles nothing."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import fx, nn

from maskconv.conv.capture import MARK
from maskconv.conv.functional import per_dimension
from maskconv.fusion import operations
from maskconv.fusion.operations import BatchNorm, Convolution, are_vectors, is_image, other_operand
from maskconv.fusion.stage import Stage, Store, convolve_masked
from maskconv.kernels import Geometry
from maskconv.kernels.geometry import is_channels_last
from maskconv.kernels.interface import Norm
from maskconv.utils.private import example_of, tree_leaves

_DTYPES = torch.float32, torch.bfloat16


def rewrite(captured: fx.GraphModule, model: nn.Module, store: Store) -> Callable[..., Any]:
    # A graph outlives its model in torch's caches, so it holds no layer.
    layers = {id(layer): weakref.proxy(layer) for layer in model.modules()}
    for module in captured.modules():  # a checkpointed part is a graph of its own
        if isinstance(module, fx.GraphModule):
            graph = module.graph
            for mark in graph.find_nodes(op="call_function", target=MARK):
                stock, mask, layer_id = mark.args
                stock.meta["masked"] = layers[layer_id], mask
                mark.replace_all_uses_with(stock)
                graph.erase_node(mark)
            for node in graph.nodes:
                if stage := _starts_a_stage(node, store):
                    _replace(node, stage)
                elif "masked" in node.meta:
                    _call_masked(node)
            _choose_layouts(graph)
            module.recompile()
    return captured.forward


def _call_masked(node: Any) -> None:
    (layer, mask), settings = node.meta["masked"], node.args[3:]
    if len(node.args) > len(Convolution._fields):  # transposed, in another order
        stride, padding, output_padding, groups, dilation = settings
        settings = stride, padding, dilation, groups, output_padding
    node.target, node.args = lambda *args: convolve_masked(layer, *args), (mask, *node.args[:3], *settings)


def _starts_a_stage(node: Any, store: Store) -> Stage | None:
    if not is_image(node, *_DTYPES):
        return None
    dtype = example_of(node).dtype
    if node.target is F.batch_norm:  # with known statistics, torch's own is as fast
        is_fusable = BatchNorm(*node.args, **node.kwargs).training and _norm_of(node, example_of(node).shape[1])
        return Stage(store, dtype) if is_fusable else None
    if node.target is not F.conv2d:
        return None
    input, weight, bias, *settings = Convolution(*node.args, **node.kwargs)
    varies = any(isinstance(each, fx.Node) for each in tree_leaves(settings))
    if varies or not (is_image(input, *_DTYPES) and is_image(weight, torch.float32)):
        return None
    filters, _, *kernel_size = example_of(weight).shape
    stride, padding, dilation, groups = settings
    stride, dilation = per_dimension(stride, 2, "stride"), per_dimension(dilation, 2, "dilation")
    reaches = [spacing * (size - 1) for spacing, size in zip(dilation, kernel_size, strict=True)]
    if not are_vectors([bias], (filters,)) or (padding == "same" and any(reach % 2 for reach in reaches)):
        return None
    padding = [int(reach) // 2 for reach in reaches] if padding == "same" else 0 if padding == "valid" else padding
    geometry = Geometry(stride, per_dimension(padding, 2, "padding"), dilation, False, (0, 0), groups)
    return Stage(store, dtype, geometry, node.meta.get("masked", [None])[0])


def _norm_of(node: Any, channels: int) -> Norm | None:
    given = BatchNorm(*node.args, **node.kwargs)
    norm = Norm(given.weight, given.bias, given.running_mean, given.running_var, given.eps, given.momentum)
    return norm if are_vectors([*norm.vectors], (channels,)) else None


class _Chain:
    """Nodes of which each is the only user of the one before it."""

    def __init__(self, first: fx.Node, dtype: torch.dtype) -> None:
        self.nodes: list[Any] = [first]
        self._dtype = dtype
        self.updates_statistics = False

    def following(self, last: Any = None) -> Any:
        """The node that could come next.

        The stage will run in its place, so nothing in between may write, or read statistics that it has yet to update.
        """
        last = last or self.nodes[-1]
        between = last.next
        while between not in last.users and not self.updates_statistics and operations.writes_no_floats(between):
            between = between.next
        return between if list(last.users) == [between] and is_image(between, self._dtype) else None

    def take_norm(self) -> tuple[Norm | None, bool]:
        """The norm, and whether it uses the batch's statistics."""
        last, node = self.nodes[-1], self.following()
        channels = example_of(last).shape[1]
        if node and node.target is F.batch_norm and (norm := _norm_of(node, channels)):
            self.nodes.append(node)
            return norm, BatchNorm(*node.args, **node.kwargs).training
        # A frozen norm arrives as `x * gain + offset`.
        if node and (gain := other_operand(node, operations.PRODUCTS, last)) and (then := self.following(node)):
            offset = other_operand(then, operations.SUMS, node)
            if offset and then.args[0] is node and are_vectors([gain, offset], (1, channels, 1, 1), (channels, 1, 1)):
                self.nodes += [node, then]
                return Norm(gain, offset), False
        return None, False

    def take_sum(self) -> Any:
        node = self.following()
        other = node and other_operand(node, operations.SUMS, self.nodes[-1])
        if not is_image(other, self._dtype):
            return None
        # A stage does not write to its residual, so nobody else may hold one that the sum would have changed.
        is_changed = node.target in operations.IN_PLACE_SUMS and node.args[0] is other
        if is_changed and not ("stage" in other.meta and len(other.users) == 1):
            return None
        self.nodes.append(node)
        return other


def _replace(first: Any, stage: Stage) -> None:
    """Put one node in place of `first` and of all that its stage can absorb."""
    chain, convolution = _Chain(first, stage.dtype), [None] * 3
    if stage.geometry is None:
        input = BatchNorm(*first.args, **first.kwargs).input
        norm, stage.uses_the_batch = _norm_of(first, example_of(first).shape[1]), True
    else:
        input, weight, bias, *_ = Convolution(*first.args, **first.kwargs)
        convolution = [weight, first.meta.get("masked", [None, None])[1], bias]
        norm, stage.uses_the_batch = chain.take_norm()
    chain.updates_statistics = stage.uses_the_batch
    residual = chain.take_sum()
    if (node := chain.following()) and (activation := operations.activation_of(node)):
        chain.nodes.append(node)
        precedes_sum = residual is None and (residual := chain.take_sum()) is not None
        stage.activation = activation._replace(precedes_sum=precedes_sum)

    last, graph = chain.nodes[-1], first.graph
    stage.description = _describe(stage, norm is not None, residual is not None, last)
    with graph.inserting_after(last):
        fused = graph.call_function(stage.run, (input, residual, *convolution, *(norm or ())))
    fused.meta.update(stage=stage, example_value=example_of(last))
    last.replace_all_uses_with(fused)
    for node in reversed(chain.nodes):
        graph.erase_node(node)


def _describe(stage: Stage, has_norm: bool, adds: bool, last: fx.Node) -> str:
    ending = ["sum"] * adds + ["activation"] * bool(stage.activation.kind)
    if parts := ["norm"] * has_norm + ending[:: -1 if stage.activation.precedes_sum else 1]:
        return " + ".join(parts)
    users: set[Any] = {
        "the caller" if user.op == "output" else getattr(user.target, "__name__", user.target) for user in last.users
    }
    return f"alone: its output goes to {' and '.join(sorted(users)) or 'nothing'}"


def _choose_layouts(graph: fx.Graph) -> None:
    """A stage's output keeps its channels last if the unfused model's has, or if nothing that it reaches could tell."""
    hidden: dict[fx.Node, bool] = {}
    for node in reversed(graph.nodes):
        hidden[node] = all(
            ("stage" in user.meta and node not in user.args[2:])
            or operations.ignores_layout(user)
            or (operations.passes_layout(user) and hidden[user])
            for user in node.users
        )
        if stage := node.meta.get("stage"):
            stock = example_of(node)
            stage.is_hidden = hidden[node]
            # Where a size is 1, only the strides tell how the next layer would go on.
            stage.stays_last = hidden[node] or bool(stock.stride(1) == 1 < stock.stride(3) and is_channels_last(stock))
            stage.feeds_a_convolution = [_is_convolved_by(node, user) for user in node.users] == [True]


def _is_convolved_by(node: fx.Node, user: fx.Node) -> bool:
    return "stage" in user.meta and user.meta["stage"].geometry is not None and node not in user.args[1:]
