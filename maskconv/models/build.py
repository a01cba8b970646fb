"""Building a classifier by name."""

import difflib
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torchvision import models

from maskconv.config.names import check_call, is_own, reading_for, resolve_callable
from maskconv.models.cifar_resnet import BLOCKS_PER_STAGE, CifarResNet
from maskconv.models.sources import read_weights
from maskconv.models.weights import load_weights
from maskconv.models.widths import fit_widths
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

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
TRANSFORM_THEIR_INPUT = ("googlenet", "inception_v3")
# These would otherwise return auxiliary outputs in training.
_OPTIONS = {name: {"aux_logits": False, "init_weights": True} for name in TRANSFORM_THEIR_INPUT}


def check_model(name: str, stem: str, arguments: Mapping[str, Any] | None = None) -> None:
    """Raise a `UserError` unless `build_model` takes these. Builds nothing, but imports a network of the user's own."""
    if stem not in STEMS:
        raise UserError(f"model.stem must be {' or '.join(STEMS)}, not {stem!r}.")
    if is_own(name):
        build = resolve_callable("model.name", name)
        if isinstance(build, nn.Module):
            raise UserError(f"model.name={name} is already built. Name its class, or a function of num_classes.")
        check_call(f"model.name={name}", build, num_classes=..., **(arguments or {}))
    elif not has_stems(name):
        _check_timm(name)
    elif stem == "cifar" and not name.startswith(tuple(_STEM_POOLS)):
        raise UserError(f"{name} has no CIFAR stem. Use model.stem=imagenet, with a data.image_size that suits it.")


def has_stems(name: str) -> bool:
    """Whether `model.stem` applies. timm's networks and the user's own are built as they are."""
    return name in BLOCKS_PER_STAGE or name in models.list_models(models)


def build_model(
    name: str,
    classes: int,
    stem: str = "cifar",
    weights: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    *,
    run_code: bool = False,
    side: int | None = None,
    transform_input: bool = True,
) -> nn.Module:
    """A stock classifier on the CPU, initialised from torch's global generator and then from `weights`.

    A name such as `mynet:MyNet` needs `run_code`, so that one from a stored file runs nothing by itself. Lazy layers
    get their shapes from images of `side` pixels. With published weights, GoogLeNet and Inception rescale their input
    as in torchvision; `transform_input=False` leaves that to the normalisation of `own_statistics`.
    """
    if is_own(name) and not run_code:
        raise UserError(f"This model is built by running {name}, which is not done unasked.")
    check_model(name, stem, arguments)
    if transform_input and name in TRANSFORM_THEIR_INPUT and weights and not Path(weights).expanduser().exists():
        arguments = {"transform_input": True, **(arguments or {})}
    try:
        model = _construct(name, classes, stem, arguments or {})
    except (TypeError, ValueError) as error:
        if not arguments:
            raise
        raise UserError(f"model.name={name} cannot be built with model.arguments={arguments}: {error}") from error
    if not isinstance(model, nn.Module):
        raise UserError(f"model.name={name} must return a torch.nn.Module, not {type(model).__name__}.")
    if side is not None and any(map(nn.parameter.is_lazy, model.parameters())):
        model.eval()(torch.zeros(2, 3, side, side))
        model.train()
    if weights is not None:
        if fit_widths(model, read_weights(name, weights)):
            log.info("%s holds a shrunk %s, so the model gets its widths.", weights, name)
        load_weights(model, name, weights)
    return model


def _construct(name: str, classes: int, stem: str, arguments: Mapping[str, Any]) -> Any:
    if is_own(name):
        build = resolve_callable("model.name", name)
        with reading_for(name):
            return build(num_classes=classes, **arguments)
    if name in BLOCKS_PER_STAGE:
        return CifarResNet(BLOCKS_PER_STAGE[name], classes, imagenet_stem=stem == "imagenet", **arguments)
    if not has_stems(name):
        import timm

        return timm.create_model(name.removeprefix("timm/"), num_classes=classes, **arguments)
    model = models.get_model(name, num_classes=classes, **{**_OPTIONS.get(name, {}), **arguments})
    if stem == "cifar":
        _keep_resolution(model, next(pool for family, pool in _STEM_POOLS.items() if name.startswith(family)))
    return model


def _check_timm(name: str) -> None:
    import timm

    plain, _, tag = name.removeprefix("timm/").partition(".")
    if timm.is_model(plain) and tag:
        raise UserError(f"{name} names weights. Write model.name=timm/{plain} model.weights=timm/{plain}.{tag}.")
    if timm.is_model(plain):
        return
    names = dict.fromkeys([*BLOCKS_PER_STAGE, *models.list_models(models), *timm.list_models()])
    close = difflib.get_close_matches(name.lower(), names)
    raise UserError(
        f"There is no model {name!r}. Choose a classifier of torchvision or timm, one of "
        f"{', '.join(BLOCKS_PER_STAGE)}, or your own as my_file.py:MyNet."
        + (f" Did you mean {' or '.join(close)}?" if close else "")
    )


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
