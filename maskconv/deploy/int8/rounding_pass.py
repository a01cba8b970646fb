"""The pass that chooses every grid and rounds every layer, each on what the int8 layers before it deliver."""

from collections.abc import Collection, Sequence

import onnx

from maskconv.compression.progress import counted
from maskconv.deploy.int8.flow import Feed, Flow
from maskconv.deploy.int8.graph import Graph, Layer, tensors_around
from maskconv.deploy.int8.grids import Grid, choose_grid
from maskconv.deploy.int8.rounding import Rounded, round_layer
from maskconv.deploy.int8.writing import in_float, with_int8

# These only move or pick values, which a runtime does in int8 if the grid stays the same.
_MOVING = {"Flatten", "MaxPool", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def round_in_order(
    graph: Graph, layers: Collection[Layer], feeds: Sequence[Feed], symmetric: bool, progress: bool
) -> onnx.ModelProto:
    """The graph's model, with `layers` in int8."""
    exact, flow = Flow(graph, feeds), Flow(graph, feeds)
    tensors, by_output = tensors_around(layers, symmetric), {layer.node.output[0]: layer for layer in layers}
    grids: dict[str, Grid] = {}
    rounded: dict[Layer, Rounded] = {}

    def snap(names: Sequence[str], inherited: Grid | None = None) -> None:
        for name in tensors.intersection(names):
            grids[name] = inherited or choose_grid(flow[name], symmetric)
            flow.change(name, grids[name].snap)

    snap(graph.inputs)
    for node in counted(graph.nodes, "Rounding layers", progress):
        if layer := by_output.get(node.output[0]):
            rounded[layer] = round_layer(layer, flow[layer.input], exact[layer.input], grids[layer.input].scale)
            flow.step(*in_float(layer, rounded[layer]))
        else:
            flow.step()
        exact.step()
        snap(node.output, grids.get(node.input[0]) if node.op_type in _MOVING else None)
    return with_int8(graph, grids, rounded, symmetric)
