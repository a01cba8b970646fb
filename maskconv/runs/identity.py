"""What identifies a run, and the folder that it owns."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import filelock
import yaml

from maskconv.config.data import READING_KEYS
from maskconv.config.names import is_own, last_edit, source_hash
from maskconv.config.presets import departures, settings_of
from maskconv.config.schema import Config, later_keys
from maskconv.data import Dataset
from maskconv.machine.hardware import Hardware
from maskconv.models import resolve_weights
from maskconv.runs.folders import find_folder, short_name
from maskconv.runs.inputs import Part, find_part, save_inputs
from maskconv.runs.results import RESULT_FILE, Arm, RunResult, load_result, settings_in
from maskconv.utils.errors import UserError
from maskconv.utils.files import write_text

CONFIG_FILE = "config.yaml"

# Keys that say where things are, which arms to train or how to judge them. Any other key is part of a run's
# identity, so a new key that is forgotten here costs a baseline's reuse and never gives a wrong one.
_NOT_IN_RECIPE = {
    "seeds",
    "baseline",
    "reference",
    "audit",
    "twin_steps",
    "strict",
    "output",
    "data.root",
    "data.workers",
    *(f"data.{key}" for key in READING_KEYS),
    "kernel",
}
_NOT_IN_TREATMENT = {"mask.name", "mask.tolerance", "mask.path"}
# Keys that may name the user's code.
_METHOD = ("mask.score", "mask.budget", "mask.pattern", "mask.schedule")
_CODE = (
    *_METHOD,
    *("mask.conv", "model.name", "data.name", "augment.transform", "optimizer.name", "optimizer.schedule", "loss"),
)


@dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    config: Config
    arm: Arm
    seed: int
    recipe: dict[str, Any]
    treatment: dict[str, Any]
    parts: dict[str, Part] = field(default_factory=dict)  # the user's, by key

    @property
    def mask(self) -> str:
        return "stock" if self.arm == "stock" else self.config.mask.name

    @property
    def label(self) -> str:
        return f"{self.mask}{' (torch prune)' if self.arm == 'reference' else ''}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        """Readable, and with a hash of all that affects the run, so that a changed config gets another folder."""
        return find_folder(self._output, self._stem, self._overrides, self._digest)

    def folders_of_all_seeds(self) -> Iterator[Path]:
        """Those that exist. The seed is in a folder's name, and not in its hash."""
        return self._output.glob(f"*-{self._digest}")

    @property
    def _output(self) -> Path:
        return Path(self.config.output).expanduser()

    @cached_property  # so that an edit during the training does not move the run
    def _digest(self) -> str:
        """A folder that records no source of the user's method is this run's if it began after that was last edited."""
        if own := {f"{key}_source": self.treatment[key] for key in _METHOD if f"{key}_source" in self.treatment}:
            digest = self._hash({key: value for key, value in self.treatment.items() if key not in own})
            begun = self._output / f"{self._stem}-{digest}" / CONFIG_FILE
            if begun.exists() and begun.stat().st_mtime >= max(map(last_edit, own.values())):
                return digest
        return self._hash(self.treatment)

    def _hash(self, treatment: dict[str, Any]) -> str:
        identity = json.dumps([self.arm, settings_in(self.recipe), treatment], sort_keys=True)
        return hashlib.sha256(identity.encode()).hexdigest()[:8]

    @property
    def _stem(self) -> str:
        mask = self.mask + ("-reference" if self.arm == "reference" else "")
        name = f"{short_name(self.config.data.name)}-{short_name(self.config.model.name)}-{mask}"
        return re.sub(r"[^\w.-]+", "_", name[:120]) + f"-seed{self.seed}"

    @cached_property
    def _overrides(self) -> dict[str, Any]:
        keys = {key for key in settings_of(self.config) if key not in _NOT_IN_RECIPE and not key.startswith("mask.")}
        if self.arm != "stock":
            keys |= {key for key in settings_of(self.config) if key.startswith("mask.")} | {*self.treatment}
        return departures(self.config, keys - {"mask.name", "mask.tolerance", "model.name", "data.name"})

    def load_result(self) -> RunResult | None:
        path = self.folder / RESULT_FILE
        if not path.exists():
            return None
        result = load_result(path)
        # An older one describes neither its test set nor its sources.
        return replace(result, recipe=self.recipe | result.recipe, treatment=self.treatment | result.treatment)

    def save_config(self) -> None:
        """The resolved configuration that began this run, narrowed to it."""
        if (self.folder / CONFIG_FILE).exists():
            return
        values = asdict(self.config) | {"seeds": [self.seed]}
        if self.arm == "stock":
            values["mask"] = {"name": "stock"}
        write_text(self.folder / CONFIG_FILE, yaml.safe_dump(values, sort_keys=False))

    def save_inputs(self) -> None:
        parts = [part for key, part in self.parts.items() if self.arm != "stock" or not key.startswith("mask.")]
        save_inputs(self.folder, parts)

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Whether this process now has the folder to itself. The system frees the lock if the process dies."""
        folder = self.folder
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            yield False
            return
        try:
            for leftover in folder.glob(".*.partial-*"):
                leftover.unlink()
            yield True
        finally:
            lock.release()


def plan_runs(config: Config, dataset: Dataset, hardware: Hardware, processes: int) -> list[Run]:
    """The runs that `config` asks for, each seed's baseline first."""
    values = _settings(config)
    arguments, output = [config.model.arguments, config.augment.arguments], Path(config.output).expanduser()
    parts = {key: find_part(values[key], arguments, output) for key in _CODE if is_own(values.get(key))}
    values |= {f"{key}_inputs": part.revision for key, part in parts.items() if part.revision}
    recipe = {key: value for key, value in values.items() if not key.startswith("mask.") and key not in _NOT_IN_RECIPE}
    recipe |= {"data.fingerprint": dataset.fingerprint, "world_size": processes}
    recipe |= {"device": hardware.device.type, "precision": hardware.precision}
    labels = dataset.test.labels
    recipe |= {"data.test_images": len(labels), "data.chance": 100 * int(labels.bincount().max()) / len(labels)}
    if config.model.weights is not None:
        recipe["model.weights_hash"] = resolve_weights(config.model.name, config.model.weights)
    masking = {key: value for key, value in values.items() if key.startswith("mask.") and key not in _NOT_IN_TREATMENT}
    if config.mask.layers:
        masking["mask.layers"] = [list(entry) for entry in config.mask.layers.items()]  # their order matters
    if config.mask.teacher_file is not None:
        masking["mask.teacher_hash"] = _hash_teacher(config.model.name, config.mask.teacher_file)
    if config.mask.path is not None:
        masking["mask.file_hash"] = _hash_mask_file(Path(config.mask.path).expanduser())

    treatments: dict[Arm, dict[str, Any]] = {}
    if config.baseline or config.mask.is_stock:
        treatments["stock"] = {}
    if not config.mask.is_stock:
        treatments["masked"] = masking | {"kernel": config.kernel}
    if config.reference:
        treatments["reference"] = masking
    return [Run(config, arm, seed, recipe, keys, parts) for seed in config.seeds for arm, keys in treatments.items()]


def _settings(config: Config) -> dict[str, Any]:
    """The values by dotted key, without unset mask keys, and without later keys that leave the run as it was."""
    values = settings_of(config)
    sources = {f"{key}_source": source_hash(values[key]) for key in _CODE if is_own(values[key])}
    values |= {key: digest for key, digest in sources.items() if digest is not None}
    neutral = {key: None for key in values if key.startswith("mask.")} | later_keys()
    return {key: value for key, value in values.items() if key not in neutral or value != neutral[key]}


def _hash_teacher(model: str, file: str) -> str:
    if not Path(file).expanduser().is_file():
        raise UserError(f"mask.teacher={file} must be one of baseline, start, or a file of weights that exists.")
    try:
        return resolve_weights(model, file)
    except UserError as error:
        raise UserError(f"mask.teacher={file} is read as model.weights is, which fails. {error}") from error


def _hash_mask_file(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"mask.path={path} is not a file. Give a mask file or a pruned checkpoint.")
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
