"""Writing a model as a float ONNX file."""

import ast
import json
import logging
import warnings
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.deploy.packages import require
from maskconv.utils.calling import arguments_for, call, copy_model, tensors_in
from maskconv.utils.examples import evaluating
from maskconv.utils.private import tree_map_only

INPUT, OUTPUT = "images", "logits"
LAYOUT_KEY = "maskconv.outputs"
"""In a file's metadata: the model's result as JSON, with an output's name in place of each tensor."""


def save_onnx(model: nn.Module, example: Any, path: Path) -> None:
    """One file that holds the weights and takes any batch size. `example` is a batch of at least two."""
    require()
    # In channels_last, a global pool is written as a gather, which OpenVINO computes wrongly behind int8 layers.
    model = copy_model(model).to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    example = tree_map_only(Tensor, lambda tensor: tensor.clone(memory_format=torch.contiguous_format), example)
    args, kwargs = arguments_for(model, example)
    shapes = torch.export.ShapesCollection()
    for tensor in tensors_in(example):
        shapes[tensor] = {0: "batch"} if tensor.ndim else {}
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    # The exporter warns of its own internals, and the result is checked by running it.
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(), evaluating(model):
            warnings.simplefilter("ignore")
            names: list[str] = []
            layout = _name_outputs(call(model, example), (), names)
            program = torch.onnx.export(
                model,
                args,
                kwargs=kwargs,
                input_names=[INPUT] if isinstance(example, Tensor) else None,
                output_names=names,
                dynamic_shapes=shapes.dynamic_shapes(model, args, kwargs),
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    _name_after_modules(program.model.graph)
    program.model.metadata_props[LAYOUT_KEY] = json.dumps(layout)
    program.save(path, external_data=False)


def _name_after_modules(graph: Any) -> None:
    """Call each node "layer1.0.conv1/Conv", and its outputs likewise, so that a runtime's profile can be read."""
    uses: Counter[str] = Counter()
    for node in graph.all_nodes():
        # The last scope is the operation itself. A node that the exporter has merged may have only its weight's name.
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))[:-1]
        weights = [value.name for value in node.inputs if value and value.name.endswith(".weight")]
        name = f"{weights[0].removesuffix('.weight') if weights else ''.join(scopes[-1:])}/{node.op_type}"
        node.name = f"{name}_{uses[name]}" if uses[name] else name
        uses[name] += 1
        for index, value in enumerate(node.outputs):
            if value.name and not value.is_graph_output():
                value.name = f"{node.name}:{index}"
        node.metadata_props.clear()  # stack traces, with the paths of this computer


def _name_outputs(result: Any, place: tuple[str, ...], names: list[str]) -> Any:
    """`result` with a name for each tensor, which is also added to `names`."""
    if isinstance(result, Tensor):
        names.append(".".join(("output", *place)) if place else OUTPUT)
        return names[-1]
    if isinstance(result, Mapping):
        return {key: _name_outputs(item, (*place, str(key)), names) for key, item in result.items()}
    if isinstance(result, list | tuple):
        return [_name_outputs(item, (*place, str(index)), names) for index, item in enumerate(result)]
    if result is not None:
        raise TypeError(f"An ONNX file returns tensors, in tuples, lists or dicts, and not a {type(result).__name__}.")
    return None
