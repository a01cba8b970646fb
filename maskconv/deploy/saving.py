"""Writing a model as a float ONNX file."""

import json
import logging
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.deploy.packages import TO_EXPORT, require
from maskconv.utils.calling import arguments_for, call
from maskconv.utils.examples import evaluating
from maskconv.utils.private import tree_map_only

INPUT, OUTPUT = "images", "logits"
LAYOUT_KEY = "maskconv.outputs"
"""In a file's metadata: the model's result as JSON, with an output's name in place of each tensor."""


def save_onnx(model: nn.Module, example: Any, path: Path) -> None:
    """One file that holds the weights and takes any batch size. `example` is a batch of at least two."""
    require(*TO_EXPORT)
    args, kwargs = arguments_for(model, example)
    batch, shapes = torch.export.Dim.AUTO, torch.export.ShapesCollection()
    tree_map_only(Tensor, lambda tensor: shapes.__setitem__(tensor, {0: batch} if tensor.ndim else {}), (args, kwargs))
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
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the paths of this computer
    program.model.metadata_props[LAYOUT_KEY] = json.dumps(layout)
    program.save(path, external_data=False)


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
