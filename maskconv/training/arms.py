"""Building what one arm trains: its model, optimizer and mask schedule."""

import inspect
import logging
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune as torch_prune

import maskconv
from maskconv.config.schema import OPTIONAL_KEYS, Config, MaskConfig
from maskconv.conv import masked_layers
from maskconv.data import Dataset, Split
from maskconv.data.batches import Batches
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World
from maskconv.masks import check_method
from maskconv.masks.schedules import SCHEDULES
from maskconv.models import build_model
from maskconv.models.residual import scale_residual_branches
from maskconv.runs.checkpoints import FORMAT_VERSION, read_checkpoint
from maskconv.runs.identity import Run
from maskconv.training.optimizers import build_optimizer
from maskconv.utils.errors import UserError, first_line
from maskconv.utils.files import save_tensors

log = logging.getLogger(__name__)

COMPRESSED_FILE = "compressed.pt"
_COMPRESSION_IMAGES = 2048


@dataclass(frozen=True)
class Session:
    """What all runs of one command share."""

    dataset: Dataset
    batches: Batches
    hardware: Hardware
    world: World


@dataclass(frozen=True)
class Learner:
    model: nn.Module
    optimizer: torch.optim.Optimizer
    schedule: maskconv.Schedule | None = None


def starting_model(run: Run, session: Session) -> nn.Module:
    """The stock model that every arm of this seed starts from."""
    torch.manual_seed(run.seed)
    config, hardware = run.config.model, session.hardware
    model = build_model(config.name, len(session.dataset.classes), config.stem, config.weights)
    scale_residual_branches(model, config)
    _check_fit(model, run.config)
    return model.to(hardware.device, memory_format=hardware.memory_format)  # type: ignore[call-overload]


def build_learner(run: Run, session: Session) -> Learner:
    model = starting_model(run, session)
    if run.arm == "masked":
        with _blame(run.config.mask):
            return _masked_learner(model, run, session)
    if run.arm == "reference":
        treatment = run.treatment | {"kernel": run.config.kernel}
        masked = build_learner(replace(run, arm="masked", treatment=treatment), session).model
        if run.config.mask.compress:
            model.load_state_dict(masked.state_dict(), strict=False)  # the refitted weights, without the masks
        for name, mask in maskconv.get_masks(masked).items():
            torch_prune.custom_from_mask(model.get_submodule(name), "weight", mask)
    return Learner(model, build_optimizer(model, run.config.optimizer))


def convert_layers(
    model: nn.Module, exclude: list[str], linear: bool, transform: str | None, quadratic: list[str], kernel: str
) -> None:
    """Give `model` the layers of a masked arm, as yet without masks."""
    maskconv.convert(model, exclude, linear=linear, kernel=kernel, weight_transform=_weight_transform(transform))
    if not masked_layers(model):
        raise ValueError("mask.exclude leaves no layer to mask. Exclude fewer, or use mask=stock.")
    convolutions = {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    for name in quadratic:
        if name not in convolutions:
            raise ValueError(f"mask.quadratic names {name!r}, but the convolutions are {', '.join(convolutions)}.")
        model.set_submodule(name, maskconv.QuadraticConv2d.from_conv(convolutions[name]))


def check_mask(config: MaskConfig) -> None:
    """Refuse unknown names and impossible combinations without building a model."""
    with _blame(config):
        check_method(config.sparsity, **_method(config), schedule=_resolve(config.schedule))


@torch.no_grad()
def _check_fit(model: nn.Module, config: Config) -> None:
    """Pass one image through `model`, in eval mode so that nothing changes and no random number is drawn."""
    key, side = ("resize", config.data.resize) if config.data.resize else ("image_size", config.data.image_size)
    try:
        model.eval()(torch.zeros(1, 3, side, side))
    except (RuntimeError, AssertionError) as error:  # vision transformers assert their size
        raise UserError(
            f"{config.model.name} cannot take images of data.{key}={side} pixels: {first_line(error)}\n"
            "Set data.resize to a size that suits it (224 for most ImageNet networks), or choose another model."
        ) from error
    model.train()


def _masked_learner(model: nn.Module, run: Run, session: Session) -> Learner:
    config, batches = run.config.mask, session.batches
    convert_layers(model, config.exclude, config.linear, config.transform, config.quadratic, run.config.kernel)
    optimizer = build_optimizer(model, run.config.optimizer)
    if config.transform in ("binary", "binary_scaled"):
        maskconv.clip_weights(model, optimizer)
    if config.path is not None:
        maskconv.set_masks(model, maskconv.load_masks(Path(config.path).expanduser(), model))
    if config.compress:
        model.load_state_dict(session.world.from_leader(lambda: _compressed_state(run, session)))
    if config.compress or config.path is not None or not config.removes_weights:
        return Learner(model, optimizer)
    schedule = maskconv.make_schedule(
        _resolve(config.schedule),
        model,
        optimizer,
        sparsity=config.sparsity,
        steps=max(1, run.config.epochs * batches.per_epoch),  # with epochs=0, only its first masks are used
        batches=[batches.train(run.seed, step) for step in range(config.score_batches)],
        generator=torch.Generator().manual_seed(run.seed),
        # Second-order weights start at zero, where any score would remove them all.
        exclude=[f"{name}.quadratic" for name in config.quadratic],
        **_method(config),
        **{key: value for key in OPTIONAL_KEYS if (value := getattr(config, key)) is not None},
    )
    return Learner(model, optimizer, schedule)


def _compressed_state(run: Run, session: Session) -> dict[str, Tensor]:
    """The weights and masks that a masked run starts from. They take minutes to find, so its folder keeps them."""
    config, path, train = run.config.mask, run.folder / COMPRESSED_FILE, session.dataset.train
    if not path.exists():
        chosen = torch.randperm(len(train), generator=torch.Generator().manual_seed(run.seed))[:_COMPRESSION_IMAGES]
        sample = Split(train.images[chosen], train.labels[chosen])
        # Served as a test set, the sample is not augmented, and not shared out among the processes.
        batches = Batches(replace(session.dataset, train=sample, test=sample), run.config, session.hardware, World())
        model = starting_model(run, session)
        options = {"pattern": _resolve(config.pattern), "exclude": config.exclude, "linear": config.linear}
        log.info("  Compressing on up to %d training images.", len(sample))
        with _blame(config):  # here, as the other processes are told only of a UserError
            maskconv.compress(model, batches.test(), config.sparsity, **options)
        save_tensors(path, {"format_version": FORMAT_VERSION, "model": model.state_dict()})
    return read_checkpoint(path)["model"]


def _method(config: MaskConfig) -> dict[str, Any]:
    budget = config.layers or _resolve(config.budget)
    return {"score": _resolve(config.score), "budget": budget, "pattern": _resolve(config.pattern)}


def _resolve(name: str) -> Any:
    """A registered name as it is, or the object that `package.module:name` names. `2:4` is a registered name."""
    if ":" not in name or name[0].isdigit():
        return name
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import {name!r}: {error}. Write package.module:name, on PYTHONPATH.") from error


def _weight_transform(name: str | None) -> maskconv.WeightTransform | None:
    if name is None:
        return None
    if name.startswith("binary"):
        return maskconv.BinaryConnect(scaled=name == "binary_scaled")
    return maskconv.Quantize(int(name.removeprefix("int")))


@contextmanager
def _blame(config: MaskConfig) -> Iterator[None]:
    """Show the library's refusal of a mask as the configuration error that it is here."""
    try:
        yield
    except (ValueError, TypeError) as error:
        reason = str(error)
        if isinstance(error, TypeError) and config.schedule in SCHEDULES:
            takers = SCHEDULES[config.schedule], maskconv.make_masks
            known = {name for taker in takers for name in inspect.signature(taker).parameters}
            if stray := [key for key in OPTIONAL_KEYS if key not in known and getattr(config, key) is not None]:
                reason = f"the {config.schedule} schedule takes no mask.{stray[0]}. Unset it, or change mask.schedule."
        raise UserError(f"mask={config.name}: {reason}") from error
