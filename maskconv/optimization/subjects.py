"""A trained model with its preprocessing: from a run, by a pretrained name, or from a network and its weights."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from maskconv.config.names import check_call, is_own, resolve_callable, source_hash, takes
from maskconv.data import Preprocessing
from maskconv.deploy import OnnxModel
from maskconv.evaluation import open_classifier
from maskconv.export.trained import TrainedRun
from maskconv.models import build_model
from maskconv.models.pretrained import load_pretrained
from maskconv.models.sources import read_weights
from maskconv.models.weights import load_weights
from maskconv.models.widths import fit_widths
from maskconv.utils.errors import UserError, first_line
from maskconv.utils.examples import outputs_on

log = logging.getLogger(__name__)

IMAGENET = Preprocessing(224, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def open_subject(name: str, weights: str | None, preprocessing: dict, run_code: bool) -> TrainedRun:
    """`preprocessing` has those of `image_size`, `mean` and `std` that the user gave. Unknown classes are numbers."""
    if weights is not None:
        steps = replace(IMAGENET, **preprocessing)
        if len(preprocessing) < 3:
            log.warning(
                "Images are fitted to %d pixels and normalised by mean %s and deviation %s. If the model was trained "
                "otherwise, give --image-size, --mean and --std.",
                *(steps.image_size, steps.mean, steps.std),
            )
        return _described(_with_weights(name, weights, steps.image_size), name, steps, None)
    if is_own(name) and not Path(name).exists():
        raise UserError(f"{name} builds a network without its training. Give the trained tensors with --weights FILE.")
    if preprocessing:
        raise UserError(f"{name} has its own preprocessing. --image-size, --mean and --std go with --weights.")
    if not Path(name).expanduser().exists():
        model, steps, classes = load_pretrained(name)
        return _described(model, name.partition(".")[0], steps, classes)
    try:
        run = open_classifier(name, "cpu", run_code=run_code).run
    except UserError as error:
        if Path(name).expanduser().is_dir():
            raise
        raise UserError(f"{error}\nTo optimise your own network, give FILE.py:NAME and --weights FILE.") from error
    if isinstance(run.model, OnnxModel):
        raise UserError(f"{name} is an ONNX model, and only torch's can lose channels. Give its run or a .pt file.")
    return run


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


def _described(model: nn.Module, name: str, steps: Preprocessing, classes: Sequence[str] | None) -> TrainedRun:
    try:
        outputs = outputs_on(model, [torch.zeros(2, *steps.input_size)])
    except (RuntimeError, AssertionError) as error:
        side = steps.input_size[-1]
        raise UserError(
            f"{name} fails on images of {side} pixels ({first_line(error)}). Check --image-size."
        ) from error
    if len(outputs) != 1 or outputs[0].ndim != 2:
        raise UserError(f"{name} is no classifier. For other tasks, call maskconv.optimize from Python with a metric.")
    sources = {name: digest} if is_own(name) and (digest := source_hash(name)) else {}
    classes = tuple(classes or numbered(outputs[0].shape[1]))
    shape = steps.input_size, steps.mean, steps.std
    return TrainedRun(model.eval(), name, "imagenet", *shape, classes, sources=sources, steps=asdict(steps))


def _with_weights(name: str, weights: str, side: int) -> nn.Module:
    stored = read_weights(name, weights)
    if is_own(name) and not takes(build := resolve_callable("MODEL", name), "num_classes"):
        check_call(name, build)
        if not isinstance(model := build(), nn.Module):
            raise UserError(f"{name} must return a torch.nn.Module, not {type(model).__name__}.")
    else:
        classes = _stored_classes(build_model(name, 2, "imagenet", run_code=True, side=side), stored, weights)
        model = build_model(name, classes, "imagenet", run_code=True, side=side)
    fit_widths(model, stored)
    load_weights(model, name, weights, exact=True)
    return model


def _stored_classes(model: nn.Module, stored: dict[str, Tensor], weights: str) -> int:
    """`model` was built for two classes, so its last matrix with two rows is the head."""
    heads = [key for key, tensor in model.named_parameters() if tensor.ndim > 1 and len(tensor) == 2]
    for key, tensor in stored.items():
        if heads and f".{key}".endswith(f".{heads[-1]}"):
            return len(tensor)
    raise UserError(f"{weights} lacks the network's head ({''.join(heads[-1:])}). Choose the model that it is from.")
