"""Building a classifier by name."""

import difflib

from torch import nn
from torchvision import models

from maskconv.models.cifar_resnet import BLOCKS_PER_STAGE, CifarResNet
from maskconv.models.weights import load_weights
from maskconv.utils.errors import UserError

STEMS = ("cifar", "imagenet")

# For each family with a CIFAR stem: the pooling layer that goes, if it has one there.
_STEM_POOLS = {
    "resnet": "maxpool",
    "resnext": "maxpool",
    "wide_resnet": "maxpool",
    "shufflenet": "maxpool",
    "densenet": "features.pool0",
    "efficientnet": None,
    "mnasnet": None,
    "mobilenet": None,
    "regnet": None,
    "vgg": None,
}
# These would otherwise return auxiliary outputs in training.
_OPTIONS = {name: {"aux_logits": False, "init_weights": True} for name in ("googlenet", "inception_v3")}


def check_model(name: str, stem: str) -> None:
    """Raise a `UserError` unless `build_model` knows this pair. Builds nothing."""
    names = [*BLOCKS_PER_STAGE, *models.list_models(models)]
    if name not in names:
        close = difflib.get_close_matches(name.lower(), names)
        raise UserError(
            f"There is no model {name!r}. Choose a torchvision classifier or one of {', '.join(BLOCKS_PER_STAGE)}."
            + (f" Did you mean {' or '.join(close)}?" if close else "")
        )
    if stem not in STEMS:
        raise UserError(f"model.stem must be {' or '.join(STEMS)}, not {stem!r}.")
    if stem == "cifar" and not name.startswith(tuple(_STEM_POOLS)):
        raise UserError(f"{name} has no CIFAR stem. Use model.stem=imagenet, with a data.image_size that suits it.")


def build_model(name: str, classes: int, stem: str = "cifar", weights: str | None = None) -> nn.Module:
    """A stock classifier on the CPU, initialised from torch's global generator and then from `weights`."""
    check_model(name, stem)
    model: nn.Module
    if name in BLOCKS_PER_STAGE:
        model = CifarResNet(BLOCKS_PER_STAGE[name], classes, imagenet_stem=stem == "imagenet")
    else:
        model = models.get_model(name, num_classes=classes, **_OPTIONS.get(name, {}))
        if stem == "cifar":
            _keep_resolution(model, next(pool for family, pool in _STEM_POOLS.items() if name.startswith(family)))
    if weights is not None:
        load_weights(model, name, weights)
    return model


def _keep_resolution(model: nn.Module, pool: str | None) -> None:
    """Give `model` a 3×3 stem of stride 1, without pooling."""
    name, first = next((name, layer) for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d))
    if first.kernel_size == (3, 3):
        first.stride = (1, 1)
    else:
        stem = nn.Conv2d(first.in_channels, first.out_channels, 3, padding=1, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.set_submodule(name, stem)
    if pool:
        model.set_submodule(pool, nn.Identity())
