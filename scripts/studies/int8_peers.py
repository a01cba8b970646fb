"""The int8 of ONNX Runtime and of NNCF, each at the best of its reasonable settings. NNCF needs `pip install nncf`.

A peer takes a float ONNX file, batches of images and the path to write, and returns that path. The setting whose
outputs are nearest to the float file's on the last images, which calibrate nothing, wins.
A JSON file beside the result lists each setting's error.
"""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from maskconv import OnnxModel
from maskconv.deploy.packages import require
from maskconv.deploy.saving import INPUT
from maskconv.utils.examples import outputs_on
from maskconv.utils.files import atomic_path, write_text

CALIBRATING, JUDGING, BATCH = 384, 256, 8  # images; NNCF's own default is 300

Feeds = list[dict[str, Any]]
Setting = Callable[[Path, Feeds, Path], None]


class _Reader:
    """ONNX Runtime's protocol. It keeps every activation of the range that it asks for."""

    def __init__(self, feeds: Feeds) -> None:
        self._feeds, self._left = feeds, iter(feeds)

    def __len__(self) -> int:
        return len(self._feeds)

    def set_range(self, start_index: int, end_index: int) -> None:
        self._left = iter(self._feeds[start_index:end_index])

    def get_next(self) -> dict[str, Any] | None:
        return next(self._left, None)


def _by_onnxruntime(source: Path, feeds: Feeds, path: Path, method: str, seven_bits: bool, **extras: Any) -> None:
    from onnxruntime import quantization

    quantization.quant_pre_process(source, path, skip_symbolic_shape=True)
    quantization.quantize_static(
        path,
        path,
        _Reader(feeds),
        per_channel=True,
        reduce_range=seven_bits,
        activation_type=quantization.QuantType.QUInt8,
        calibrate_method=quantization.CalibrationMethod[method],
        extra_options={"CalibStridedMinMax": 1, **extras},
    )


def _by_nncf(source: Path, feeds: Feeds, path: Path, overflow_fix: str, ranges: str | None = None) -> None:
    os.environ["NNCF_CI"] = "1"  # its switch for telemetry
    import nncf
    import onnx
    from nncf.quantization.range_estimator import RangeEstimatorParametersSet

    advanced = nncf.AdvancedQuantizationParameters(overflow_fix=nncf.OverflowFix[overflow_fix])
    if ranges:
        advanced.activations_range_estimator_params = getattr(RangeEstimatorParametersSet, ranges)
    file = onnx.load(source)
    attends = any(node.op_type in ("Softmax", "Attention") for node in file.graph.node)
    quantised = nncf.quantize(
        file,
        nncf.Dataset(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        subset_size=len(feeds),
        model_type=nncf.ModelType.TRANSFORMER if attends else None,
        advanced_parameters=advanced,
    )
    onnx.save(quantised, path)


def _best_of(settings: dict[str, Setting], runtime: str, source: Path, batches: Iterable[Tensor], path: Path) -> Path:
    require(runtime)
    images = torch.cat(list(batches))
    held = min(JUDGING, len(images) // 3)
    feeds = [{INPUT: part.contiguous().numpy()} for part in images[:-held][:CALIBRATING].split(BATCH)]

    def outputs(file: Path) -> Tensor:
        return torch.cat([each.flatten() for each in outputs_on(OnnxModel(file, runtime), images[-held:].split(64))])

    expected, errors = outputs(source), {}
    with tempfile.TemporaryDirectory() as folder, atomic_path(path) as best:
        for name, setting in settings.items():
            setting(source, feeds, file := Path(folder, "tried.onnx"))
            errors[name] = float((outputs(file) - expected).std() / expected.std())
            if errors[name] == min(errors.values()):
                shutil.copyfile(file, best)
    write_text(path.with_suffix(".json"), json.dumps(dict(sorted(errors.items(), key=lambda item: item[1])), indent=2))
    return path


# Weights of 8 bits saturate on a processor without VNNI, and win on one with it.
_ONNXRUNTIME: dict[str, Setting] = {
    "min-max, 8 bits": partial(_by_onnxruntime, method="MinMax", seven_bits=False),
    "min-max, 7 bits": partial(_by_onnxruntime, method="MinMax", seven_bits=True),
    "percentile 99.999, 8 bits": partial(_by_onnxruntime, method="Percentile", seven_bits=False),
    "percentile 99.999, 7 bits": partial(_by_onnxruntime, method="Percentile", seven_bits=True),
}
_NNCF: dict[str, Setting] = {
    "7 bits in the first layer": partial(_by_nncf, overflow_fix="FIRST_LAYER"),
    "7 bits": partial(_by_nncf, overflow_fix="ENABLE"),
    "7 bits, ranges by histogram": partial(_by_nncf, overflow_fix="ENABLE", ranges="HISTOGRAM"),
}

PEERS: dict[str, Callable[[Path, Iterable[Tensor], Path], Path]] = {
    "ONNX Runtime": partial(_best_of, _ONNXRUNTIME, "onnxruntime"),
    "NNCF": partial(_best_of, _NNCF, "openvino"),
}
