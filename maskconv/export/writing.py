"""Writing a finished run's model in forms that others can load. Each is read back and checked before it is kept."""

import hashlib
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import maskconv
from maskconv.deploy import OnnxModel, export_onnx
from maskconv.deploy.saving import save_onnx
from maskconv.export.readme import usage_files
from maskconv.export.trained import TrainedRun, load_trained
from maskconv.runs.checkpoints import CHECKPOINT_FILE
from maskconv.utils.calling import copy_model
from maskconv.utils.errors import UserError, first_line
from maskconv.utils.examples import outputs_on, relative_difference
from maskconv.utils.files import atomic_path, save_tensors, write_text

FORMAT = "maskconv-export"
FORMAT_VERSION = 1
MANIFEST_FILE = "model.json"
ROSTER_FILE = "image_hashes.pt"
FORMATS = {
    "state_dict": ("state_dict.pt",),
    "compact": ("compact.pt",),
    "onnx": ("model.onnx",),
    "shrunk": ("shrunk.pt", "shrunk.onnx"),
    "int8": ("int8.onnx",),
}
_EXACT_FORMATS = [name for name in FORMATS if name != "int8"]
CHECK_INPUTS = 4
TOLERANCE = 1e-4  # of the largest logit
# An unstructured mask kills a few channels by chance, which is not worth two more files unless they are asked for.
_LEAST_SHRINKAGE = 0.05


@dataclass(frozen=True)
class Written:
    """`difference` is the largest from the run's logits, as a share of the largest logit."""

    path: Path
    difference: float


@dataclass(frozen=True)
class NotWritten:
    """`failed` is false where a file that was not asked for by name does not apply to this run."""

    path: Path
    reason: str
    failed: bool


class _DoesNotApply(Exception):
    pass


class _Failed(Exception):
    pass


def export_run(
    folder: Path,
    output: Path,
    formats: Sequence[str] | None = None,
    *,
    run_code: bool = False,
    sample: Callable[[TrainedRun], Tensor] | None = None,
) -> Iterator[Written | NotWritten]:
    """Write `formats`, or all exact ones that apply, into `output`, with a README and `model.json`.

    Yields each file's outcome. int8 is made from the real inputs that `sample` gives.
    """
    run = load_trained(folder, run_code=run_code)
    exporter = _Exporter(run, least_shrinkage=0.0 if formats else _LEAST_SHRINKAGE)
    manifest = _open_manifest(output, run, checkpoint_hash(folder), formats or _EXACT_FORMATS)
    images = sample(run) if sample and "int8" in (formats or ()) else torch.empty(0)
    for name in dict.fromkeys(formats or _EXACT_FORMATS):
        for file in FORMATS[name]:
            outcome: Written | NotWritten
            try:
                path = output / file
                outcome = Written(path, exporter.write_int8(path, images) if name == "int8" else exporter.write(path))
                manifest["files"][file] = {"bytes": outcome.path.stat().st_size, "difference": outcome.difference}
            except _DoesNotApply as reason:
                outcome = NotWritten(output / file, str(reason), failed=bool(formats) and file == FORMATS[name][0])
            except _Failed as reason:
                outcome = NotWritten(output / file, str(reason), failed=True)
            if isinstance(outcome, Written):
                _describe(output, run, manifest)
            yield outcome


def checkpoint_hash(folder: Path) -> str:
    return hashlib.sha256((folder / CHECKPOINT_FILE).read_bytes()).hexdigest()


def _open_manifest(output: Path, run: TrainedRun, digest: str, formats: Sequence[str]) -> dict[str, Any]:
    """What `model.json` is to hold. An earlier export of the same run is added to; other files are never replaced."""
    if output.exists() and not output.is_dir():
        raise UserError(f"{output} is a file. Give --output a folder.")
    try:
        earlier = json.loads((output / MANIFEST_FILE).read_bytes())
        if earlier["format"] == FORMAT and earlier["format_version"] > FORMAT_VERSION:
            raise UserError(f"{output} was written by a newer maskconv. Upgrade it, or choose another --output.")
        same_run = earlier["checkpoint_sha256"] == digest
        files = {file: entry for file, entry in earlier["files"].items() if (output / file).exists()}
    except (FileNotFoundError, AttributeError, LookupError, TypeError, ValueError):
        same_run, files = False, {}
    names = [MANIFEST_FILE, ROSTER_FILE, *usage_files(run, []), *(file for files in FORMATS.values() for file in files)]
    if same_run:
        names = [file for name in formats for file in FORMATS[name] if file not in files]
    if taken := [name for name in names if (output / name).exists()]:
        raise UserError(
            f"{output} already holds {', '.join(taken)}, and not from an export of this run. Move them, or choose "
            "another --output."
        )
    return manifest_of(run, digest) | {"files": files}


def manifest_of(run: TrainedRun, digest: str | None) -> dict[str, Any]:
    """What it takes to use the run's files. `digest` is the hash of its checkpoint, if it has one."""
    return {
        "format": FORMAT,
        "format_version": FORMAT_VERSION,
        "checkpoint_sha256": digest,
        "model": run.model_name,
        "stem": run.stem,
        "input_size": run.input_size,
        "mean": run.mean,
        "std": run.std,
        "classes": run.classes,
        "arguments": run.arguments,
        "conv": run.conv,
        "sources": run.sources,
        "preprocessing": asdict(run.preprocessing),
        "data": run.data and asdict(run.data) | {"root": None},  # an export is for others, and the path is private
    }


def _describe(output: Path, run: TrainedRun, manifest: dict[str, Any]) -> None:
    write_text(output / MANIFEST_FILE, json.dumps(manifest, indent=2) + "\n")
    if run.roster is not None:
        save_tensors(output / ROSTER_FILE, run.roster._asdict())
    for name, text in usage_files(run, manifest["files"], output).items():
        write_text(output / name, text)


class _Exporter:
    def __init__(self, run: TrainedRun, least_shrinkage: float) -> None:
        self._run = run
        self._least_shrinkage = least_shrinkage
        self._images = torch.randn(CHECK_INPUTS, *run.input_size, generator=torch.Generator().manual_seed(0))
        # Fewer images than the check has, so that the check also shows a file to take any batch size.
        self._example = self._images[:2]
        self._logits = outputs_on(run.model, [self._images])
        if not self._logits[0].isfinite().all():
            raise UserError("The run's model gives NaN or infinite logits. Train it again with a lower optimizer.lr.")

    def write(self, path: Path) -> float:
        """Write the file of this name, and return how far its logits are from the run's."""
        writers: dict[str, Callable[[Path], Tensor]] = {
            "state_dict.pt": self._write_state_dict,
            "compact.pt": self._write_compact,
            "model.onnx": lambda path: self._write_onnx(
                self._run.model if self._restored is None else self._restored, path
            ),
            "shrunk.pt": self._write_shrunk,
            "shrunk.onnx": lambda path: self._write_onnx(self._need_shrunk(), path),
        }
        with atomic_path(path) as partial:
            difference = relative_difference([writers[path.name](partial)], self._logits)
            if difference > TOLERANCE:
                raise _Failed(
                    f"Its logits differ from the run's by {difference:.1e} of the largest, and {TOLERANCE:.0e} is "
                    "allowed. Use another format."
                )
        return difference

    def write_int8(self, path: Path, images: Tensor) -> float:
        """As `write`, on a few of these inputs that the file was not made from."""
        unseen, seen = images[:CHECK_INPUTS], images[CHECK_INPUTS:]
        model = self._run.model if self._restored is None or self._shrunk is None else self._shrunk
        try:
            export_onnx(model, [seen], path, int8=True)
        except ValueError as error:
            raise _Failed(str(error)) from error
        return relative_difference([OnnxModel(path)(unseen)], outputs_on(self._run.model, [unseen]))

    # Each writer returns the logits of what it reads back from the file.

    def _write_state_dict(self, path: Path) -> Tensor:
        save_tensors(path, self._need_stock().state_dict())
        return self._logits_of(self._run.stock_with(torch.load(path, weights_only=True)))

    def _write_compact(self, path: Path) -> Tensor:
        self._need_stock()
        maskconv.save_compact(self._run.model, path)
        return self._logits_of(self._run.stock_with(maskconv.load_compact(path)))

    def _write_shrunk(self, path: Path) -> Tensor:
        save_tensors(path, self._need_shrunk().state_dict())
        return self._logits_of(maskconv.load_shrunk(self._run.build(), torch.load(path, weights_only=True)))

    def _write_onnx(self, model: nn.Module, path: Path) -> Tensor:
        try:
            save_onnx(model, self._example, path)
        except torch.onnx.OnnxExporterError as error:
            cause = first_line(error.__cause__ or error)
            raise _Failed(f"torch.onnx cannot export this model ({cause}). Use another format.") from error
        return OnnxModel(path)(self._images)

    def _logits_of(self, model: nn.Module) -> Tensor:
        return outputs_on(model, [self._images])[0]

    @cached_property
    def _restored(self) -> nn.Module | None:
        try:
            stock = self._run.stock_with(maskconv.restore(copy_model(self._run.model)).state_dict())
        except (ValueError, RuntimeError):  # it has layers of another kind, such as quadratic ones
            return None
        # A convolution of the user's own need not compute what the stock one does.
        if self._run.conv and relative_difference([self._logits_of(stock)], self._logits) > TOLERANCE:
            return None
        return stock

    @cached_property
    def _shrunk(self) -> nn.Module | None:
        with warnings.catch_warnings():
            warnings.simplefilter("error", maskconv.NothingToShrink)
            try:
                return maskconv.shrink(self._need_stock(), self._example)
            except maskconv.NothingToShrink:
                return None

    def _need_stock(self) -> nn.Module:
        if self._restored is None:
            raise _DoesNotApply(f"The run has layers that a stock {self._run.model_name} lacks. Use model.onnx.")
        return self._restored

    def _need_shrunk(self) -> nn.Module:
        if self._shrunk is None:
            raise _DoesNotApply("No whole channel can be removed. Train with mask=channel_50 for a model that shrinks.")
        small, full = (sum(map(torch.numel, model.parameters())) for model in (self._shrunk, self._need_stock()))
        if (shrinkage := 1 - small / full) < self._least_shrinkage:
            raise _DoesNotApply(f"It would be only {shrinkage:.1%} smaller. Ask for it with --format shrunk.")
        return self._shrunk
