"""What identifies a run, and the folder that it owns."""

import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, is_dataclass, replace
from operator import attrgetter
from pathlib import Path
from typing import Any

import filelock
import yaml

from maskconv.config.schema import Config, config_fields, later_keys
from maskconv.data import Dataset
from maskconv.machine.hardware import Hardware
from maskconv.models import resolve_weights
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
    "twin_steps",
    "strict",
    "output",
    "data.root",
    "data.workers",
    "kernel",
}
_NOT_IN_TREATMENT = {"mask.name", "mask.tolerance", "mask.path"}


@dataclass(frozen=True)
class Run:
    """One arm with one seed."""

    config: Config
    arm: Arm
    seed: int
    recipe: dict[str, Any]
    treatment: dict[str, Any]

    @property
    def mask(self) -> str:
        return "stock" if self.arm == "stock" else self.config.mask.name

    @property
    def label(self) -> str:
        return f"{self.mask}{' (torch prune)' if self.arm == 'reference' else ''}, seed {self.seed}"

    @property
    def folder(self) -> Path:
        """Readable, and with a hash of all that affects the run, so that a changed config gets another folder."""
        identity = json.dumps([self.arm, settings_in(self.recipe), self.treatment], sort_keys=True)
        mask = self.mask + ("-reference" if self.arm == "reference" else "")
        name = re.sub(r"[^\w.-]+", "_", f"{self.config.data.name}-{self.config.model.name}-{mask}"[:120])
        digest = hashlib.sha256(identity.encode()).hexdigest()[:8]
        return Path(self.config.output).expanduser() / f"{name}-seed{self.seed}-{digest}"

    def load_result(self) -> RunResult | None:
        path = self.folder / RESULT_FILE
        if not path.exists():
            return None
        result = load_result(path)
        return replace(result, recipe=self.recipe | result.recipe)  # an older one does not describe its test set

    def save_config(self) -> None:
        """The resolved configuration, narrowed to this run."""
        values = asdict(self.config) | {"seeds": [self.seed]}
        if self.arm == "stock":
            values["mask"] = {"name": "stock"}
        write_text(self.folder / CONFIG_FILE, yaml.safe_dump(values, sort_keys=False))

    @contextmanager
    def claim(self) -> Iterator[bool]:
        """Whether this process now has the folder to itself. The system frees the lock if the process dies."""
        self.folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.folder / ".lock")
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            yield False
            return
        try:
            for leftover in self.folder.glob(".*.partial-*"):
                leftover.unlink()
            yield True
        finally:
            lock.release()


def plan_runs(config: Config, dataset: Dataset, hardware: Hardware, processes: int) -> list[Run]:
    """The runs that `config` asks for, each seed's baseline first."""
    values = _settings(config)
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
    if config.mask.path is not None:
        masking["mask.file_hash"] = _hash_mask_file(Path(config.mask.path).expanduser())

    treatments: dict[Arm, dict[str, Any]] = {}
    if config.baseline or config.mask.is_stock:
        treatments["stock"] = {}
    if not config.mask.is_stock:
        treatments["masked"] = masking | {"kernel": config.kernel}
    if config.reference:
        treatments["reference"] = masking
    return [Run(config, arm, seed, recipe, keys) for seed in config.seeds for arm, keys in treatments.items()]


def _settings(config: Config) -> dict[str, Any]:
    """The values by dotted key, without unset mask keys, and without later keys that leave the run as it was."""
    values = {key: attrgetter(key)(config) for key, item in config_fields() if not is_dataclass(item.type)}
    neutral = {key: None for key in values if key.startswith("mask.")} | later_keys()
    return {key: value for key, value in values.items() if key not in neutral or value != neutral[key]}


def _hash_mask_file(path: Path) -> str:
    if not path.is_file():
        raise UserError(f"mask.path={path} is not a file. Give a mask file or a pruned checkpoint.")
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
