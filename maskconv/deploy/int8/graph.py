"""An ONNX graph, its layers, and the tensors that must be int8 for a runtime to run those layers in int8."""

import tempfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir
import onnxruntime
import torch
from onnx import NodeProto, helper, numpy_helper
from onnx_ir.passes.common import RemoveUnusedNodesPass
from torch import Tensor

from maskconv.deploy.runtimes import session_options

# Behind these, rows are chosen by their values, so a float and an int8 tensor cannot be compared place by place.
_CHOOSING = {"ArgMax", "ArgMin", "Compress", "If", "Loop", "NonMaxSuppression", "NonZero", "Scan", "TopK", "Unique"}


@dataclass(frozen=True, eq=False)
class Layer:
    """A convolution or matrix product with constant weights.

    Attributes:
        weight: With the filters first, whichever way the node holds it.
        bias: None if the node cannot take one.
        output: The node's, or that of a ReLU or clip behind it, which runtimes merge into it.
    """

    node: NodeProto
    weight: Tensor
    bias: Tensor | None
    output: str

    @property
    def input(self) -> str:
        return self.node.input[0]

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1)

    @property
    def filter_axis(self) -> int:
        """Of the node's own weight."""
        return 0 if self.node.op_type == "Conv" or attribute(self.node, "transB", 0) else 1


class Graph:
    """A model, indexed.

    Attributes:
        nodes: Those that the layers depend on, and the layers' own, in order.
        ends: The outputs of the layers that no other layer depends on. Errors are measured there, before any decoding.
    """

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, graph = model, model.graph
        self.constants = {tensor.name: tensor for tensor in graph.initializer}
        self.inputs = [value.name for value in graph.input if value.name not in self.constants]
        self.outputs = {value.name for value in graph.output}
        self._readers: dict[str, list[NodeProto]] = defaultdict(list)
        self.layers: list[Layer] = []
        chosen: set[str] = set()
        for node in graph.node:
            for name in names_in(node) - set(node.output):
                self._readers[name].append(node)
        for node in graph.node:
            if node.op_type in _CHOOSING or chosen.intersection(node.input):
                chosen.update(filter(None, node.output))
            elif layer := self._as_layer(node):
                self.layers.append(layer)
        inner = self._needed_for(layer.input for layer in self.layers)
        self.ends = [layer.output for layer in self.layers if layer.node.output[0] not in inner]
        needed = self._needed_for(layer.output for layer in self.layers)
        self.nodes = [node for node in graph.node if needed.intersection(node.output)]

    def constant(self, name: str) -> Tensor:
        return torch.tensor(numpy_helper.to_array(self.constants[name]))

    def _as_layer(self, node: NodeProto) -> Layer | None:
        if node.op_type not in ("Conv", "Gemm", "MatMul") or node.input[0] in self.constants:
            return None
        stored = list(filter(None, node.input[1:]))
        usual = {"alpha": 1, "beta": 1, "transA": 0, "auto_pad": b"NOTSET"}
        if any(attribute(node, name, value) != value for name, value in usual.items()):
            return None
        if not self.constants.keys() >= set(stored):
            return None
        weight, *bias = map(self.constant, stored)
        if weight.dtype != torch.float32 or (node.op_type != "Conv" and weight.ndim != 2):
            return None
        if node.op_type != "Conv" and not attribute(node, "transB", 0):
            weight = weight.T
        if bias and bias[0].shape != weight.shape[:1]:
            return None
        output, readers = node.output[0], self._readers[node.output[0]]
        if [reader.op_type for reader in readers] in (["Relu"], ["Clip"]) and output not in self.outputs:
            output = readers[0].output[0]
        return Layer(node, weight, None if node.op_type == "MatMul" else [*bias, torch.zeros(len(weight))][0], output)

    def _needed_for(self, names: Iterable[str]) -> set[str]:
        needed = set(names)
        for node in reversed(self.model.graph.node):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
        return needed


def tensors_around(layers: Collection[Layer], symmetric: bool) -> set[str]:
    """ONNX Runtime's convolutions give int8 as well as take it. TensorRT wants only the inputs marked."""
    outputs = {layer.output for layer in layers if layer.node.op_type == "Conv" and not symmetric}
    return outputs | {layer.input for layer in layers}


def names_in(node: NodeProto) -> set[str]:
    """All that it reads and writes, in its branches and loops too."""
    inner = [names_in(each) for entry in node.attribute for each in entry.g.node]
    return {*node.input, *node.output}.union(*inner)


def attribute(node: NodeProto, name: str, default: Any) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def open_session(model: onnx.ModelProto, options: Any = None) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(
        model.SerializeToString(), options or session_options(), providers=["CPUExecutionProvider"]
    )


def optimised(model: onnx.ModelProto, level: str) -> onnx.ModelProto:
    """What ONNX Runtime makes of `model` at this level of optimisation."""
    with tempfile.TemporaryDirectory() as folder:
        options = session_options()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_ENABLE_{level}")
        options.optimized_model_filepath = str(Path(folder, "optimised.onnx"))
        open_session(model, options)
        return onnx.load(options.optimized_model_filepath)


def without_unused(model: onnx.ModelProto) -> onnx.ModelProto:
    return onnx_ir.to_proto(RemoveUnusedNodesPass()(onnx_ir.from_proto(model)).model)


def folded(path: Path) -> onnx.ModelProto:
    """The file, with its batch norms merged into their layers, and all that is constant computed."""
    model = onnx.load(path, format="protobuf")
    model.graph.CopyFrom(optimised(model, "BASIC").graph)  # that level keeps to the standard operations
    return model
