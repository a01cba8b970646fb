"""What `precision=auto` comes to for one command. All of its arms share the answer, or they could not be compared."""

import logging
from dataclasses import replace
from pathlib import Path

import torch

from maskconv.config.schema import Config
from maskconv.machine.hardware import Hardware, choose_hardware
from maskconv.runs.checkpoints import has_checkpoint
from maskconv.runs.identity import CONFIG_FILE, Run
from maskconv.runs.results import RESULT_FILE

log = logging.getLogger(__name__)

_CHOICES = {"cpu": ("float32", "bfloat16"), "cuda": ("bfloat16", "float16"), "mps": ("float32",)}


def hardware_for(config: Config, local_rank: int | None = None) -> Hardware:
    """As `choose_hardware`, unless the command names a convolution that may compute in float32 alone."""
    hardware = choose_hardware(config.device, config.precision, local_rank)
    if config.precision == "auto" and _needs_float32(config, hardware.device.type):
        return replace(hardware, dtype=torch.float32)
    return hardware


def begun_precision(runs: list[Run]) -> str:
    """That of the stored runs that `runs` resume or will be compared with. Without any, the planned one."""
    config, planned, device = runs[0].config, runs[0].recipe["precision"], runs[0].recipe["device"]
    if config.precision != "auto" or _needs_float32(config, device):
        return planned

    def evidence(precision: str) -> tuple[int, int, bool, bool]:
        def counts(folder: Path) -> bool:
            is_begun = has_checkpoint(folder) or (folder / RESULT_FILE).exists()
            # A low precision that the user once asked for may be slow here, so it is no reason to choose it again.
            return is_begun and (precision in (planned, "float32") or _began_as_auto(folder))

        twins = [replace(run, recipe=run.recipe | {"precision": precision}) for run in runs]
        begun = [run for run in twins if counts(run.folder)]
        has_baseline = any(map(counts, replace(twins[0], arm="stock", treatment={}).folders_of_all_seeds()))
        # A baseline may be there for another mask's sake, so the masked runs decide first.
        return sum(run.arm != "stock" for run in begun), len(begun), has_baseline, precision == planned

    precision = max(_CHOICES[device], key=evidence)
    if precision != planned:
        log.info("Using %s instead, as the stored runs do. To start anew, add precision=%s.", precision, planned)
    return precision


def _needs_float32(config: Config, device: str) -> bool:
    return device == "cpu" and (config.kernel == "sparse" or config.mask.conv is not None)


def _began_as_auto(folder: Path) -> bool:
    path = folder / CONFIG_FILE
    return path.exists() and "precision: auto" in path.read_text(encoding="utf-8", errors="replace").splitlines()
