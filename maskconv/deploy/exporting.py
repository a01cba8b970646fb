"""One checked ONNX file, in float or int8."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from maskconv.compression.samples import read_inputs
from maskconv.deploy.saving import INPUT, save_onnx
from maskconv.utils.files import StrPath, atomic_path


def export_onnx(
    model: nn.Module,
    batches: Iterable[Any],
    path: StrPath,
    *,
    int8: bool = False,
    samples: int | None = None,
    progress: bool = True,
) -> Path:
    """Write `model` as an ONNX file for any batch size."""
    inputs = read_inputs(batches, samples or 256)
    with atomic_path(path) as partial:
        save_onnx(model, inputs[0], partial)
        if int8:
            from onnxruntime import quantization

            feeds = ({INPUT: input.numpy()} for input in inputs)
            reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
            unsigned = quantization.QuantType.QUInt8
            quantization.quantize_static(
                partial, partial, reader, per_channel=True, reduce_range=True, activation_type=unsigned
            )
    return Path(path)
