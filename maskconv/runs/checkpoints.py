"""A run's checkpoint. The one before it is kept until the run ends, in case the newest is damaged."""

import logging
import zipfile
from pathlib import Path
from typing import Any

from maskconv.data import Dataset
from maskconv.runs.identity import Run
from maskconv.utils.errors import UserError
from maskconv.utils.files import save_tensors
from maskconv.utils.tensor_files import read_own_file

FORMAT_VERSION = 1
CHECKPOINT_FILE = "checkpoint.pt"
_PREVIOUS_FILE = "checkpoint.previous.pt"

log = logging.getLogger(__name__)


class DamagedCheckpoint(UserError):
    """The file cannot be read as a checkpoint."""


def describe_network(run: Run, dataset: Dataset) -> dict[str, Any]:
    """What a checkpoint must hold, beside the weights, to be used without the data or the configuration."""
    config, mask = run.config, run.config.mask
    side = config.data.resize or dataset.train.images.shape[-1]
    layers = {"exclude": mask.exclude, "linear": mask.linear, "transform": mask.transform, "quadratic": mask.quadratic}
    return {
        "model_name": config.model.name,
        "stem": config.model.stem,
        "input_size": (3, side, side),
        "mean": tuple(dataset.mean),
        "std": tuple(dataset.std),
        "classes": tuple(dataset.classes),
        "layers": None if run.arm == "stock" else layers,
    }


def describe_parts(run: Run) -> dict[str, Any]:
    """What more it takes to build a network or a convolution of the user's own again."""
    model, conv = run.config.model, run.config.mask.conv if run.arm == "masked" else None
    hashes = {model.name: run.recipe.get("model.name_source"), conv: run.treatment.get("mask.conv_source")}
    sources = {name: digest for name, digest in hashes.items() if digest is not None}
    return {"arguments": model.arguments, "conv": conv, "sources": sources}


def save_checkpoint(folder: Path, contents: dict[str, Any]) -> None:
    incoming, newest = folder / ".checkpoint.partial-complete.pt", folder / CHECKPOINT_FILE
    save_tensors(incoming, {"format_version": FORMAT_VERSION, **contents})
    if newest.exists():
        newest.replace(folder / _PREVIOUS_FILE)
    incoming.replace(newest)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        contents = read_own_file(path)
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not check them
            if archive.testzip() is not None:
                raise zipfile.BadZipFile("A checksum is wrong.")
        version = contents["format_version"]
    except PermissionError:
        raise
    except Exception as error:  # A damaged file can fail anywhere in the reader.
        raise DamagedCheckpoint(
            f"{path} is damaged. Put back a copy of it, or delete the folder to train this run from the start."
        ) from error
    if version > FORMAT_VERSION:
        raise UserError(f"{path} has format version {version}. Upgrade maskconv to read it.")
    return contents


def has_checkpoint(folder: Path) -> bool:
    return (folder / CHECKPOINT_FILE).exists() or (folder / _PREVIOUS_FILE).exists()


def load_latest_checkpoint(folder: Path) -> dict[str, Any] | None:
    """The checkpoint to resume from, or None for a run that has saved none."""
    newest, previous = folder / CHECKPOINT_FILE, folder / _PREVIOUS_FILE
    if not newest.exists():
        return read_checkpoint(previous) if previous.exists() else None
    try:
        return read_checkpoint(newest)
    except DamagedCheckpoint:
        if not previous.exists():
            raise
    contents = read_checkpoint(previous)
    log.warning("%s is damaged, so the run resumes from the checkpoint before it.", newest)
    previous.replace(newest)
    return contents


def drop_previous_checkpoint(folder: Path) -> None:
    (folder / _PREVIOUS_FILE).unlink(missing_ok=True)
