"""Checking an int8 model as ONNX Runtime really runs it."""

import math
import warnings
from collections.abc import Collection

import onnx
import torch
from onnx import helper

from maskconv.deploy.int8.flow import Feed, Flow
from maskconv.deploy.int8.graph import Graph, Layer, open_session, optimised
from maskconv.deploy.int8.selection import noise

_IN_INTEGERS = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"}
_DOUBTFUL, _RUINED = 0.3, 0.7  # errors, as shares of the outputs' standard deviation


def check_outputs(model: onnx.ModelProto, graph: Graph, unseen: Feed) -> float:
    """How far the last layers' outputs are from `graph`'s, as a share of their standard deviation."""
    opened = onnx.ModelProto()
    opened.CopyFrom(model)
    opened.graph.output.extend(helper.make_empty_tensor_value_info(end) for end in set(graph.ends) - graph.outputs)
    found = [torch.from_numpy(array).flatten() for array in open_session(opened).run(graph.ends, unseen)]
    error = math.sqrt(noise(found, Flow(graph, [unseen]).finish()))
    finding = f"In int8, the outputs for unseen inputs are off by {error:.0%} of their standard deviation."
    if not error < _RUINED:
        raise ValueError(f"{finding} Give more batches, shuffled and like the real inputs, or export in float.")
    if error > _DOUBTFUL:
        warnings.warn(f"{finding} See what that costs with estimate_loss, or with your own metric.", stacklevel=4)
    return error


def check_integers(model: onnx.ModelProto, layers: Collection[Layer]) -> None:
    """A runtime that does not recognise a layer silently runs it in float."""
    merged = sum(node.op_type in _IN_INTEGERS for node in optimised(model, "EXTENDED").graph.node)
    if merged < len(layers):
        warnings.warn(f"ONNX Runtime runs only {merged} of the {len(layers)} int8 layers in integers.", stacklevel=4)
