"""Putting grids and rounded weights into a graph, as standard QuantizeLinear and DequantizeLinear nodes."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx
import torch
from onnx import NodeProto, TensorProto, helper, numpy_helper

from maskconv.deploy.int8.graph import Graph, Layer, without_unused
from maskconv.deploy.int8.grids import Grid
from maskconv.deploy.int8.rounding import Rounded


def with_int8(
    graph: Graph, grids: Mapping[str, Grid], layers: Mapping[Layer, Rounded], symmetric: bool
) -> onnx.ModelProto:
    """A copy of the graph's model. A tensor's name goes to its dequantised form, which all nodes then read."""
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    writer, by_output = _Writer(symmetric), {layer.node.output[0]: layer for layer in layers}
    # The file's inputs must keep their names.
    read_as = {name: f"{name}.dequantised" for name in graph.inputs if name in grids}
    for name, new in read_as.items():
        writer.activation(name, new, grids[name])
    for node in graph.model.graph.node:
        if layer := by_output.get(node.output[0]):
            node = rewired(node, [layer.input, *writer.weights(layer, layers[layer], grids[layer.input])])
        outputs = [f"{name}.float" if name in grids else name for name in node.output]
        writer.nodes.append(rewired(node, [read_as.get(name, name) for name in node.input], outputs))
        for name, new in zip(node.output, outputs, strict=True):
            if name in grids:
                writer.activation(new, name, grids[name])
    model.graph.ClearField("node")
    model.graph.node.extend(writer.nodes)
    model.graph.initializer.extend(writer.constants)
    return without_unused(model)


def in_float(layer: Layer, rounded: Rounded) -> tuple[NodeProto, list[TensorProto]]:
    """A float node that computes what the int8 layer will, and its constants."""
    values = {"weight": rounded.weight.movedim(0, layer.filter_axis), "bias": rounded.bias}
    constants = [
        numpy_helper.from_array(value.numpy(), f"{layer.output}.{role}")
        for role, value in values.items()
        if value is not None
    ]
    return rewired(layer.node, [layer.input, *(constant.name for constant in constants)]), constants


def rewired(node: NodeProto, inputs: Iterable[str], outputs: Iterable[str] | None = None) -> NodeProto:
    other = helper.make_node(node.op_type, list(inputs), list(outputs or node.output), node.name, domain=node.domain)
    other.attribute.extend(node.attribute)
    return other


class _Writer:
    def __init__(self, symmetric: bool) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._symmetric = symmetric

    def activation(self, source: str, result: str, grid: Grid) -> None:
        zero = np.int8(grid.zero - 128) if self._symmetric else np.uint8(grid.zero)
        settings = self._store(result, scale=np.float32(grid.scale), zero=zero)
        self._add("QuantizeLinear", [source, *settings], f"{result}.quantised")
        self._add("DequantizeLinear", [f"{result}.quantised", *settings], result)

    def weights(self, layer: Layer, rounded: Rounded, grid: Grid) -> list[str]:
        """The names under which the layer reads its weight and bias."""
        name, axis = layer.output, layer.filter_axis
        names = [self._integers(f"{name}.weight", rounded.levels.movedim(0, axis), rounded.scales, axis)]
        if rounded.bias is None:
            return names
        if self._symmetric:  # TensorRT takes a float bias
            return names + self._store(name, bias=rounded.bias)
        scales = rounded.scales * grid.scale
        levels = (rounded.bias.double() / scales).round().clamp(-(2**31), 2**31 - 1).int()
        return [*names, self._integers(f"{name}.bias", levels, scales, 0)]

    def _integers(self, name: str, levels: torch.Tensor, scales: torch.Tensor, axis: int) -> str:
        stored = self._store(name, levels=levels, scale=scales, zero=levels.new_zeros(len(scales)))
        self._add("DequantizeLinear", stored, name, axis=axis)
        return name

    def _store(self, name: str, **values: Any) -> list[str]:
        tensors = [numpy_helper.from_array(np.asarray(value), f"{name}.{role}") for role, value in values.items()]
        self.constants += tensors
        return [tensor.name for tensor in tensors]

    def _add(self, operation: str, inputs: list[str], output: str, **attributes: Any) -> None:
        self.nodes.append(helper.make_node(operation, inputs, [output], f"{output}/{operation}", **attributes))
