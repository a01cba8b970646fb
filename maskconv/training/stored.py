"""Stored runs decide what a command leaves open, so that it finds them: the precision, and how data is read."""

import itertools
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import yaml

from maskconv.config.data import READING_KEYS, DataConfig
from maskconv.config.names import is_own
from maskconv.config.presets import departures
from maskconv.config.schema import Config
from maskconv.data import Dataset, load_data
from maskconv.data.load import Statistics
from maskconv.machine.hardware import Hardware, choose_hardware
from maskconv.machine.world import World, local_rank
from maskconv.models.pretrained import own_statistics
from maskconv.runs.checkpoints import CHECKPOINT_FILE, has_checkpoint
from maskconv.runs.identity import CONFIG_FILE, Run, plan_runs
from maskconv.runs.results import RESULT_FILE
from maskconv.training.precision import open_precisions
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)


def plan_as_stored(config: Config, hardware: Hardware, world: World) -> tuple[list[Run], Dataset, Hardware]:
    """The runs of `config`, with the data and the hardware of the stored ones that they resume or are compared with."""
    if world.from_leader(lambda: _has_earlier_runs(config)):
        earlier = replace(config, data=replace(config.data, **{key: getattr(DataConfig, key) for key in READING_KEYS}))
        with suppress(UserError):
            datasets = {data.sampled_fingerprint or data.fingerprint: data for data in _readings(earlier, world)}
            runs, dataset, its_hardware = _plan(earlier, datasets, hardware, world)
            if world.from_leader(lambda: _go_on(runs, dataset)):
                log.info("Reading the data as the stored runs did. To start anew, choose another output.")
                return runs, dataset, its_hardware
    return _plan(config, {data.fingerprint: data for data in _readings(config, world)}, hardware, world)


def _has_earlier_runs(config: Config) -> bool:
    """Whether an earlier release may have read this data in its own way, and the command does not choose one."""
    name, keys = config.data.name, {f"data.{key}" for key in READING_KEYS}
    if (name != "folder" and not is_own(name)) or departures(config, keys):
        return False
    stored = (_stored_config(folder).get("data") for folder in Path(config.output).expanduser().glob("*/"))
    return any(isinstance(data, dict) and (data.get("name"), data.get("background")) == (name, None) for data in stored)


def _go_on(runs: list[Run], dataset: Dataset) -> bool:
    """Whether these very runs are stored. A finished baseline alone is no reason to read the images the earlier way."""
    begun = [run for run in runs if has_checkpoint(run.folder) or (run.folder / RESULT_FILE).exists()]
    if dataset.sampled_fingerprint and dataset.files:  # which does not notice every edit
        edited = max(Path(file).stat().st_mtime for file in dataset.files)
        if any((run.folder / CONFIG_FILE).stat().st_mtime < edited for run in begun):
            return False
    return any(run.arm != "stock" or run.config.mask.is_stock or not run.load_result() for run in begun)


def _plan(
    config: Config, datasets: dict[str, Dataset], hardware: Hardware, world: World
) -> tuple[list[Run], Dataset, Hardware]:
    planned = plan_runs(config, next(iter(datasets.values())), hardware, world.size)
    plans = {
        (data, precision): [
            replace(run, recipe=run.recipe | {"data.fingerprint": data, "precision": precision}) for run in planned
        ]
        for data, precision in itertools.product(datasets, open_precisions(config, hardware))
    }
    # Of equals, `max` takes the first, which is the one that needs no stored run.
    data, precision = world.from_leader(lambda: max(plans, key=lambda key: _begun(plans[key], hardware.precision)))
    if precision != hardware.precision:
        log.info("Using %s, as the stored runs do. To start anew, add precision=%s.", precision, hardware.precision)
        hardware = choose_hardware(config.device, precision, local_rank())
    return plans[data, precision], datasets[data], hardware


def _begun(runs: list[Run], usual_precision: str) -> tuple[int, int, bool]:
    # A low precision that the user once asked for may be slow here, so it is no reason to choose it again.
    is_quick = runs[0].recipe["precision"] in (usual_precision, "float32")

    def counts(folder: Path) -> bool:
        is_begun = has_checkpoint(folder) or (folder / RESULT_FILE).exists()
        return is_begun and (is_quick or _stored_config(folder).get("precision") == "auto")

    begun = [run for run in runs if counts(run.folder)]
    has_baseline = any(map(counts, replace(runs[0], arm="stock", treatment={}).folders_of_all_seeds()))
    # A baseline may be there for another mask's sake, so the masked runs decide first.
    return sum(run.arm != "stock" for run in begun), len(begun), has_baseline


def _readings(config: Config, world: World) -> Iterator[Dataset]:
    """The data as `model.weights` expect it, and then under each other normalisation that a stored run may have."""
    dataset, model = load_data(config), config.model
    expected = own_statistics(model.name, model.weights, model.arguments) if model.weights else None
    if expected and dataset.is_pixels and expected != (dataset.mean, dataset.std):
        yield replace(dataset.refined(repr(expected).encode()), mean=expected[0], std=expected[1])
    yield dataset
    if config.data.name == "folder":
        in_memory = replace(config, data=replace(config.data, stream=False))
        for statistics in world.from_leader(lambda: _stored_statistics(config, dataset)):
            with suppress(UserError):  # too many for this machine's memory
                yield load_data(in_memory, statistics)


def _stored_statistics(config: Config, dataset: Dataset) -> list[Statistics]:
    wanted = {key: getattr(config.data, key) for key in ("image_size", "train_limit", "test_limit")}
    found = set()
    for path in Path(config.output).expanduser().glob(f"folder-*/{CHECKPOINT_FILE}"):
        with suppress(Exception):  # another run's damage is not this one's concern
            data = _stored_config(path.parent)["data"]
            # They can differ for the same images if they cover more than the sample, or if only this command streams.
            could_differ = "stream" not in data if dataset.train.images.is_meta else data["train_limit"]
            if could_differ and wanted.items() <= data.items():
                network = torch.load(path, map_location="meta", weights_only=True, mmap=True)["network"]
                found.add((tuple(network["mean"]), tuple(network["std"])))
    return sorted(found - {(dataset.mean, dataset.std)})


def _stored_config(folder: Path) -> dict[str, Any]:
    with suppress(OSError, yaml.YAMLError, TypeError, ValueError):
        return dict(yaml.safe_load((folder / CONFIG_FILE).read_bytes()))
    return {}
