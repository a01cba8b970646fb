"""Rescaling channels so that they share a tensor's one grid well. The graph computes what it did.

Where a channel is made by layers or layer norms and read only by layers, its makers can divide it by a factor, and its
readers multiply by it (Nagel et al. 2019, "Data-Free Quantization"; Xiao et al. 2023, "SmoothQuant").
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import onnx
import torch
from onnx import NodeProto, numpy_helper
from torch import Tensor

from maskconv.deploy.int8.flow import Feed, Flow
from maskconv.deploy.int8.graph import Graph, Layer, attribute, names_in, tensors_around, without_unused

_POOLS = {"AveragePool", "GlobalAveragePool", "MaxPool"}
_STRENGTH = 0.6  # 1 would even out the activations, and 0 the weights that read them
_FLOOR = 1 / 64  # of the widest channel; one that was nearly silent on the samples may not be so later


def balanced(graph: Graph, feeds: Sequence[Feed]) -> Graph:
    streams = _streams(graph, Flow(graph, feeds[:1]).shapes())
    stored = tensors_around(graph.layers, symmetric=False)
    extents = _extents(graph, feeds, {name: axis for tensors, axis in streams for name in tensors & stored})
    factors: dict[str, Tensor] = {}
    for tensors, _ in streams:
        if readers := [layer for layer in graph.layers if layer.input in tensors]:
            values = _relative([extents[name] for name in tensors & stored])
            weights = _relative([_columns(layer).norm(dim=(1, 3)).flatten() for layer in readers])
            factors |= dict.fromkeys(tensors, values**_STRENGTH / weights ** (1 - _STRENGTH))
    return Graph(_rescaled(graph, factors))


def _streams(graph: Graph, shapes: Mapping[str, torch.Size]) -> list[tuple[set[str], int]]:
    """The sets of tensors whose channels can be rescaled, each set as one, with the axis of those channels."""
    layers = {layer.node.output[0] for layer in graph.layers}
    joined: dict[str, set[str]] = {}
    axes: dict[str, set[int | None]] = defaultdict(set)  # None stands for a use that a factor would change
    for name in (*graph.inputs, *graph.constants, *graph.outputs):
        axes[name].add(None)
    for node in graph.model.graph.node:
        kind, passed, axis = node.op_type, [], None
        ends = [node.input[0], node.output[0]] if node.input else []
        before, after = (shapes.get(name) for name in ends or ("", ""))
        if node.output[0] in layers:
            axis = 1 if kind == "Conv" else -1
        elif _is_plain_layer_norm(node, graph):
            axes[ends[0]].add(None)
            axis = -1
        elif before and after:
            if kind in ("Relu", "LeakyRelu") or (kind == "Add" and shapes.get(node.input[1]) == before):
                passed = [*node.input, *node.output]
            elif kind in _POOLS or (kind == "Reshape" and before[-1] == after[-1]):
                passed, axis = ends, 1 if kind in _POOLS else -1
        if axis is not None or not passed:
            for name in names_in(node) if axis is None else ends:
                axes[name].add(axis)
        together = set(passed).union(*(joined.get(name, ()) for name in passed))
        joined |= dict.fromkeys(together, together)
    streams = {frozenset(joined.get(name, {name})) for name in shapes}
    found = [(set(tensors), set().union(*(axes[name] for name in tensors))) for tensors in streams]
    return [(tensors, axis) for tensors, each in found for axis in (1, -1) if each == {axis}]


def _is_plain_layer_norm(node: NodeProto, graph: Graph) -> bool:
    has_weights = all(name in graph.constants for name in node.input[1:])
    return node.op_type == "LayerNormalization" and attribute(node, "axis", -1) == -1 and has_weights


def _extents(graph: Graph, feeds: Sequence[Feed], axes: Mapping[str, int]) -> dict[str, Tensor]:
    """The largest magnitude in each channel."""
    extents: dict[str, Tensor] = {}
    flow = Flow(graph, feeds)
    for name in flow.tensors():
        if name in axes:
            by_channel = (batch.abs().movedim(axes[name], 0).flatten(1).amax(1) for batch in flow[name])
            extents[name] = torch.stack(list(by_channel)).amax(0)
    return extents


def _relative(sizes: list[Tensor]) -> Tensor:
    return torch.stack([each / each.max().clamp(min=1e-30) for each in sizes]).amax(0).clamp(min=_FLOOR)


def _columns(layer: Layer) -> Tensor:
    """The weight as (group, filter, channel, tap)."""
    return layer.weight.reshape(layer.groups, len(layer.weight) // layer.groups, layer.weight.shape[1], -1)


def _rescaled(graph: Graph, factors: Mapping[str, Tensor]) -> onnx.ModelProto:
    """A copy of the model in which each of these tensors is divided by its factors."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    layers = {layer.node.output[0]: layer for layer in graph.layers}
    for node in model.graph.node:
        made = factors.get(node.output[0], torch.ones(1))
        if layer := layers.get(node.output[0]):
            columns = _columns(layer)
            if layer.input in factors:
                columns = columns * factors[layer.input].view(layer.groups, 1, -1, 1)
            weight = (columns.flatten(0, 1) / made.view(-1, 1, 1)).view(layer.weight.shape)
            values = [weight.movedim(0, layer.filter_axis), *([] if layer.bias is None else [layer.bias / made])]
        elif node.op_type == "LayerNormalization" and node.output[0] in factors:
            values = [graph.constant(name) / made for name in node.input[1:]]
        else:
            continue
        node.input[1:] = [f"{node.output[0]}.balanced_{index}" for index in range(len(values))]
        model.graph.initializer.extend(map(numpy_helper.from_array, map(Tensor.numpy, values), node.input[1:]))
    return without_unused(model)
