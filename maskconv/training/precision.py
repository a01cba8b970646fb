"""What `precision=auto` comes to for one command. All of its arms share the answer, or they could not be compared."""

from dataclasses import replace

import torch

from maskconv.config.schema import Config
from maskconv.machine.hardware import Hardware, choose_hardware

_CHOICES = {"cpu": ("float32", "bfloat16"), "cuda": ("bfloat16", "float16"), "mps": ("float32",)}


def hardware_for(config: Config, local_rank: int | None = None) -> Hardware:
    """As `choose_hardware`, unless the command names a convolution that may compute in float32 alone."""
    hardware = choose_hardware(config.device, config.precision, local_rank)
    if config.precision == "auto" and _needs_float32(config, hardware.device.type):
        return replace(hardware, dtype=torch.float32)
    return hardware


def open_precisions(config: Config, hardware: Hardware) -> list[str]:
    """That of `hardware`, then those that the same command may have taken on another machine."""
    is_open = config.precision == "auto" and not _needs_float32(config, hardware.device.type)
    return list(dict.fromkeys([hardware.precision, *(_CHOICES[hardware.device.type] if is_open else ())]))


def _needs_float32(config: Config, device: str) -> bool:
    return device == "cpu" and (config.kernel == "sparse" or config.mask.conv is not None)
