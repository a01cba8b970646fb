"""Opening a run, a checkpoint or an exported file as a model that gives logits."""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.config.data import DataConfig, check_reading
from maskconv.config.names import is_own
from maskconv.data.dataset import Roster
from maskconv.data.decoding.images import Range
from maskconv.data.sources.cifar import CIFARS, IMAGE_SIZE
from maskconv.deploy import OnnxModel
from maskconv.export.trained import (
    PARTS,
    TrainedRun,
    data_of_run,
    find_checkpoint,
    fingerprint_of_run,
    load_checkpointed,
)
from maskconv.export.writing import FORMAT, FORMAT_VERSION, FORMATS, MANIFEST_FILE, ROSTER_FILE, checkpoint_hash
from maskconv.machine.hardware import choose_hardware
from maskconv.runs.checkpoints import CHECKPOINT_FILE
from maskconv.runs.identity import CONFIG_FILE
from maskconv.runs.results import RESULT_FILE
from maskconv.surgery import compact
from maskconv.training.rebuilding import import_own
from maskconv.utils.errors import UserError, first_line
from maskconv.utils.files import StrPath
from maskconv.utils.tensor_files import check_version, read_tensor_file

log = logging.getLogger(__name__)

_MODELS = f"Give a run's folder, its {CHECKPOINT_FILE}, or a file that `maskconv export` wrote."


@dataclass(frozen=True)
class Classifier:
    """The model of `run`, which is on `device`."""

    run: TrainedRun
    device: torch.device

    def __call__(self, squares: Tensor) -> Tensor:
        """The logits, on the CPU, for what `Preprocessing.finish` takes."""
        return self.logits(self.run.preprocessing.finish(squares))

    @torch.no_grad()
    def logits(self, inputs: Tensor) -> Tensor:
        logits = self.run.model(inputs.to(self.device)).float().cpu()
        if logits.shape != (len(inputs), len(self.run.classes)):
            raise UserError(
                f"The model gives logits of shape {tuple(logits.shape)} for {len(inputs)} images in "
                f"{len(self.run.classes)} classes. Keep an exported file beside its own {MANIFEST_FILE}."
            )
        if logits.isnan().any():
            raise UserError("The model gives NaN logits. Train it again with a lower optimizer.lr.")
        return logits


def open_classifier(
    path: StrPath,
    device: str = "auto",
    *,
    run_code: bool = False,
    pixel_range: Range = None,
    image_size: int | None = None,
) -> Classifier:
    """`path` is a run's folder, a checkpoint, an export's folder or a file in it. Only `run_code` imports anything.

    `pixel_range` replaces the run's `data.pixel_range`. `image_size` is the side at which the central square of a file
    is taken, for a model that does not know how a file becomes its input.
    """
    file = _model_file(Path(path).expanduser())
    if file.suffix.lower() == ".onnx":
        if device not in ("auto", "cpu"):
            raise UserError(f"ONNX files run on the CPU here. Leave out --device {device}, or give a .pt file.")
        place, run = torch.device("cpu"), _open_onnx(file, run_code)
    else:
        place, run = choose_hardware(device, "float32").device, _open_tensors(file, run_code)
    if image_size is not None:
        run = _at_size(run, image_size)
    if pixel_range is not None:
        run = run.with_steps(pixel_range=check_reading(None, pixel_range, None, None))
    run.model.to(place)
    return Classifier(run, place)


def _at_size(run: TrainedRun, side: int) -> TrainedRun:
    if run.steps is not None and run.preprocessing.from_files:
        raise UserError("This model knows how a file becomes its input. Leave out --image-size.")
    was_scaled = side != IMAGE_SIZE and any(run.classes == cifar.classes for cifar in CIFARS.values())
    return run.with_steps(
        image_size=side,
        resize=None if side == run.input_size[-1] else run.input_size[-1],
        stored_size=IMAGE_SIZE if was_scaled and run.steps is None else None,
        from_files=run.preprocessing.from_pixels,
    )


def _model_file(path: Path) -> Path:
    if not path.exists():
        raise UserError(f"{path} does not exist. {_MODELS}")
    if not path.is_dir():
        return path
    exported = [path / file for files in FORMATS.values() for file in files if (path / file).is_file()]
    return exported[0] if exported and not (path / CHECKPOINT_FILE).exists() else find_checkpoint(path)


def _open_onnx(path: Path, run_code: bool) -> TrainedRun:
    run = _described_beside(path, run_code)
    try:
        return replace(run, model=OnnxModel(path))
    except Exception as error:  # onnxruntime's errors have no common base.
        raise UserError(f"{path} is not a whole ONNX file ({first_line(error)}). Export it again.") from error


def _open_tensors(path: Path, run_code: bool) -> TrainedRun:
    """By its contents, as a file may have been renamed."""
    try:
        contents = read_tensor_file(path)
        is_compact = isinstance(contents, Mapping) and str(contents.get("format")) == compact.FORMAT
        contents = compact.load_compact(path) if is_compact else contents
    except ValueError as error:
        raise UserError(f"{error}\n{_MODELS}") from error
    if not isinstance(contents, Mapping):
        raise UserError(f"{path} holds no weights by name. {_MODELS}")
    if {"format_version", "network", "model"} <= contents.keys():
        if path.with_name(CONFIG_FILE).exists() and not path.with_name(RESULT_FILE).exists():
            log.warning("The run in %s is not finished. This is its last checkpoint.", path.parent)
        return load_checkpointed(path, run_code=run_code)
    run = _described_beside(path, run_code)
    import_own([run.model_name] if is_own(run.model_name) else [], run.sources, run_code)
    try:
        return replace(run, model=run.stock_with(contents))
    except (ValueError, RuntimeError) as error:
        raise UserError(
            f"{path} does not fit {run.model_name}, which the {MANIFEST_FILE} beside it names. Keep each export in a "
            f"folder of its own, and its network's code as it was.\n{str(error)[:500]}"
        ) from error


def _described_beside(path: Path, run_code: bool) -> TrainedRun:
    """What an export's manifest says, as yet with no model."""
    manifest = path.with_name(MANIFEST_FILE)
    if not manifest.is_file():
        raise UserError(
            f"{path} has no {MANIFEST_FILE} beside it, which gives the network, the classes and the preprocessing. "
            f"{_MODELS} For other weights, use `maskconv train model.weights=FILE mask=stock epochs=0`."
        )
    try:
        info = json.loads(manifest.read_bytes())
        if info["format"] != FORMAT:
            raise KeyError(FORMAT)
        check_version(info, FORMAT_VERSION, manifest)
        fields: dict[str, Any] = {key: tuple(info[key]) for key in ("input_size", "mean", "std", "classes")}
        fields |= {key: info[key] for key in PARTS if key in info}
        fields |= {"steps": info.get("preprocessing"), "run_code": run_code}
        fields |= _data_of_export(info, path.resolve().parent)
        run = TrainedRun(nn.Identity(), info["model"], info["stem"], **fields)
        _ = run.preprocessing  # so that a fault in its fields is met here
    except (LookupError, TypeError, ValueError) as error:
        raise UserError(f"{manifest} is not as `maskconv export` wrote it ({error}). Export the run again.") from error
    return run


def _data_of_export(info: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The run's own config has the path of the data too, if the export is still in that run's folder."""
    roster = Roster(**read_tensor_file(folder / ROSTER_FILE)) if (folder / ROSTER_FILE).is_file() else None
    above = folder.parent
    in_its_run = (above / CHECKPOINT_FILE).is_file() and checkpoint_hash(above) == info["checkpoint_sha256"]
    if in_its_run and (data := data_of_run(above)):
        return {"roster": roster, "data": data, "fingerprint": fingerprint_of_run(above)}
    return {"roster": roster, "data": DataConfig(**info["data"]) if info.get("data") else None}
