"""Writing a classifier as ONNX, and running the file in onnxruntime."""

import importlib.util
import logging
import os
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

INPUT, OUTPUT = "images", "logits"

# onnxruntime reports its use to its maker unless this is set before it loads, which the exporter may make it do.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


def missing_onnx_packages() -> str | None:
    """What to tell the user if the optional packages are not all there."""
    missing = [name for name in ("onnx", "onnxruntime", "onnxscript") if importlib.util.find_spec(name) is None]
    return f"ONNX needs {', '.join(missing)}: pip install 'maskconv[onnx]'." if missing else None


def save_onnx(model: nn.Module, example: Tensor, path: Path) -> None:
    """One file that holds the weights and takes any batch size."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    # The exporter warns of its own internals, and the result is checked by running it.
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            program = torch.onnx.export(
                model,
                (example,),
                input_names=[INPUT],
                output_names=[OUTPUT],
                dynamic_shapes=({0: "batch"},),
                dynamo=True,
                verbose=False,
            )
    finally:
        logger.setLevel(level)
    assert program is not None
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this computer
    program.save(path, external_data=False)


class OnnxModel(nn.Module):
    """An exported file, run by onnxruntime on the CPU."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        super().__init__()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        self._session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])

    def forward(self, images: Tensor) -> Tensor:
        return torch.from_numpy(self._session.run([OUTPUT], {INPUT: images.numpy()})[0])


def run_onnx(path: Path, images: Tensor) -> Tensor:
    return OnnxModel(path)(images)
