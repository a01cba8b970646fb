"""What `precision=auto` comes to for one command. All of its arms share the answer, or they could not be compared."""

import logging
from dataclasses import replace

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
    needs_float32 = config.kernel == "sparse" or config.mask.conv is not None
    if config.precision == "auto" and hardware.device.type == "cpu" and needs_float32:
        return replace(hardware, dtype=torch.float32)
    return hardware


def begun_precision(runs: list[Run]) -> str:
    """That in which `auto` began the most of `runs`, perhaps on another machine. With none begun, the planned one."""
    planned = runs[0].recipe["precision"]
    if runs[0].config.precision != "auto":
        return planned

    def begun(precision: str) -> tuple[int, int, bool]:
        twins = (replace(run, recipe=run.recipe | {"precision": precision}) for run in runs)
        found = [run for run in twins if _is_begun(run) and (precision == planned or _began_as_auto(run))]
        # A baseline may be there for another mask's sake, so the masked runs decide first.
        return sum(run.arm != "stock" for run in found), len(found), precision == planned

    precision = max(_CHOICES[runs[0].recipe["device"]], key=begun)
    if precision != planned:
        log.info("Using %s, in which the stored runs began. To start anew, add precision=%s.", precision, planned)
    return precision


def _is_begun(run: Run) -> bool:
    return has_checkpoint(run.folder) or (run.folder / RESULT_FILE).exists()


def _began_as_auto(run: Run) -> bool:
    """A precision that the user once asked for is no reason to choose it now."""
    path = run.folder / CONFIG_FILE
    return path.exists() and "precision: auto" in path.read_text(encoding="utf-8").splitlines()
