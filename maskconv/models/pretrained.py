"""The inputs that trained weights expect."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import models

from maskconv.data import Preprocessing
from maskconv.data.decoding.steps import describe
from maskconv.data.load import Statistics
from maskconv.models.build import TRANSFORM_THEIR_INPUT, build_model
from maskconv.models.sources import locate, torchvision_weights
from maskconv.utils.errors import UserError, first_line

log = logging.getLogger(__name__)

_HALVES = (0.5, 0.5, 0.5)


def load_pretrained(name: str) -> tuple[nn.Module, Preprocessing, Sequence[str] | None]:
    """A published classifier in eval mode, its preprocessing, and its classes if they are known.

    `name` is timm's, as `timm/resnet50.a1_in1k`, or torchvision's, as `resnet50` or `resnet50.IMAGENET1K_V1`.
    """
    network, _, tag = name.partition(".")
    if network not in models.list_models(models):
        return _from_timm(name)
    weights = torchvision_weights(network, tag or "DEFAULT")
    preset, classes = weights.transforms(), weights.meta["categories"]
    steps = [
        {"name": "Resize", "size": preset.resize_size, "interpolation": preset.interpolation.value},
        {"name": "CenterCrop", "size": preset.crop_size},
    ]
    side = preset.crop_size[0]
    sized = {"image_size": side} if network.startswith("vit_") else {}
    model = build_model(network, len(classes), "imagenet", weights.name, sized, transform_input=False)
    return model.eval(), Preprocessing(side, *_of_torchvision(network, weights, {}), steps=steps), classes


def own_statistics(name: str, weights: str, arguments: Mapping[str, Any]) -> Statistics | None:
    """The mean and standard deviation that `weights` were trained with, or None if nothing records them.

    They are for the network as it is built with `arguments` and `transform_input=False`.
    """
    file = locate(name, weights)
    if Path(weights).expanduser().exists():
        return _recorded_with(file)
    if "/" not in weights:
        return _of_torchvision(name, torchvision_weights(name, weights), arguments)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return _in_timm_config(Path(hf_hub_download(weights, "config.json")))
    except Exception as error:  # The client's errors have no common base.
        if isinstance(error, LocalEntryNotFoundError) or not isinstance(error, EntryNotFoundError):
            log.warning("The config.json of %s cannot be fetched, so the images' own statistics are used.", weights)
        return None


def _of_torchvision(name: str, weights: Any, arguments: Mapping[str, Any]) -> Statistics:
    if name in TRANSFORM_THEIR_INPUT and not arguments.get("transform_input"):
        return _HALVES, _HALVES  # what that transform makes of ImageNet's
    preset = weights.transforms()
    return tuple(preset.mean), tuple(preset.std)


def _recorded_with(file: Path) -> Statistics | None:
    """In a run's checkpoint, in the model.json of `file`'s export or release, or in a copy of timm's repository."""
    with suppress(Exception):  # it is some other kind of file, which `read_weights` judges
        return _statistics_in(torch.load(file, map_location="meta", weights_only=True, mmap=True)["network"])
    with suppress(OSError, AttributeError, LookupError, TypeError, ValueError):
        manifest = json.loads(file.with_name("model.json").read_bytes())
        if file.name in manifest.get("files", ["shrunk.pt"]):  # a release lists none
            return _statistics_in(manifest)
    return _in_timm_config(file.with_name("config.json"))


def _in_timm_config(path: Path) -> Statistics | None:
    with suppress(OSError, LookupError, TypeError, ValueError):
        return _statistics_in(json.loads(path.read_bytes())["pretrained_cfg"])
    return None


def _statistics_in(record: Mapping[str, Any]) -> Statistics:
    (a, b, c), (d, e, f) = (map(float, record[key]) for key in ("mean", "std"))
    return (a, b, c), (d, e, f)


def _from_timm(name: str) -> tuple[nn.Module, Preprocessing, Sequence[str] | None]:
    import timm

    try:
        model = timm.create_model(name.removeprefix("timm/"), pretrained=True)
    except Exception as error:  # The hub's errors have no common base.
        raise UserError(f"timm cannot load {name} ({first_line(error)}). Check the name and the network.") from error
    config = timm.data.resolve_model_data_config(model)
    channels, height, width = config["input_size"]
    if channels != 3 or height != width:
        raise UserError(f"{name} takes inputs of {channels}×{height}×{width}. Only square RGB images are read here.")
    classes = vars(model)["pretrained_cfg"].get("label_names")
    if not classes and (subset := timm.data.infer_imagenet_subset(model)):
        classes = [text.partition(",")[0] for text in timm.data.ImageNetInfo(subset).label_descriptions()]
    steps = describe(timm.data.create_transform(**config))
    return model.eval(), Preprocessing(height, *_statistics_in(config), steps=steps), classes
