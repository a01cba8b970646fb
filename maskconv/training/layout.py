"""Runs use channels_last, which is faster, unless the user's code cannot take it, as `x.view(len(x), -1)` cannot."""

import logging

import torch

from maskconv.config.names import is_own
from maskconv.config.schema import Config
from maskconv.machine.hardware import Hardware
from maskconv.models import build_model
from maskconv.training.arms import convert_for

log = logging.getLogger(__name__)


class _Contiguous(Hardware):
    @property
    def memory_format(self) -> torch.memory_format:
        return torch.contiguous_format


def with_working_layout(hardware: Hardware, config: Config, classes: int, side: int) -> Hardware:
    if not is_own(config.model.name) and config.mask.conv is None:
        return hardware
    plain = _Contiguous(hardware.device, hardware.dtype)
    if _works(hardware, config, classes, side) or not _works(plain, config, classes, side):
        return hardware
    log.info("Your code fails on channels_last tensors, so all arms use contiguous ones. Try reshape in place of view.")
    return plain


def _works(hardware: Hardware, config: Config, classes: int, side: int) -> bool:
    network = config.model
    place = {"device": hardware.device, "memory_format": hardware.memory_format}
    try:
        model = build_model(network.name, classes, network.stem, arguments=network.arguments, run_code=True, side=side)
        images = torch.zeros(2, 3, side, side)
        if config.mask.conv is not None:
            convert_for(model, config)
        model.to(**place)(images.to(**place)).sum().backward()  # type: ignore[call-overload]
    except Exception:  # any other fault is explained when the run's own model is built
        return False
    return True
