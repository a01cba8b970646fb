"""How long a command will take on this CPU, said before any data is fetched."""

import logging
import time

import torch

from maskconv.config.schema import Config
from maskconv.data.cifar import CIFARS, SPLIT_SIZES
from maskconv.machine.hardware import Hardware
from maskconv.models import build_model
from maskconv.utils.text import duration

log = logging.getLogger(__name__)

# A whole batch of ResNet50 would itself take a minute on a small machine.
_SAMPLE = 16
_LONG_SECONDS = 3600


def announce_cpu_time(config: Config, hardware: Hardware, processes: int) -> None:
    """Only CIFAR's size is known before it is loaded. Other data gets its forecast after the first steps."""
    if hardware.device.type != "cpu" or config.data.name not in CIFARS or not config.epochs:
        return
    try:
        pace = processes * _images_per_second(config, hardware)
    except Exception:  # what is wrong with the model, or with the images for it, is explained when it is built
        return
    images = min(SPLIT_SIZES[0], config.data.train_limit or SPLIT_SIZES[0])
    runs = len(config.seeds) * (1 if config.mask.is_stock else 1 + config.baseline + config.reference)
    seconds = runs * config.epochs * images / pace
    log.info(
        "Training on the CPU will take roughly %s: %d × %d epochs of %d images, at the %.1f a second that the stock "
        "%s just reached here.",
        *(duration(seconds), runs, config.epochs, images, pace, config.model.name),
    )
    if seconds > _LONG_SECONDS:
        log.info(
            "For a result in minutes, press Ctrl-C and add experiment=small (ResNet20 on a sample), "
            "experiment=cpu (fine-tunes ResNet50) or experiment=demo (no download)."
        )


def _images_per_second(config: Config, hardware: Hardware) -> float:
    side, count = config.data.resize or config.data.image_size, min(_SAMPLE, config.batch_size)
    network, classes = config.model, CIFARS[config.data.name].classes
    model = build_model(network.name, classes, network.stem, arguments=network.arguments, run_code=True)
    model.to(memory_format=hardware.memory_format)  # type: ignore[call-overload]
    images = torch.randn(count, 3, side, side).contiguous(memory_format=hardware.memory_format)
    seconds = []
    for _ in range(2):  # the first pass also chooses kernels and allocates
        start = time.perf_counter()
        with hardware.autocast():
            loss = model(images).logsumexp(1).mean()
        loss.backward()
        seconds.append(time.perf_counter() - start)
    return count / min(seconds)
