"""Building what one arm trains: its model, optimizer and mask schedule."""

import inspect
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import prune as torch_prune

import maskconv
from maskconv.config.names import check_call, is_own, reading_for, resolve_callable
from maskconv.config.reads import reads_aside
from maskconv.config.schema import OPTIONAL_KEYS, Config, MaskConfig
from maskconv.conv import masked_layers
from maskconv.data import Dataset
from maskconv.data.batches import Batch, Batches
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
_OWN_KEYS = ("score", "budget", "pattern", "schedule", "conv")


@dataclass(frozen=True)
class Session:
    """The runs of one command, and what they share."""

    runs: list[Run]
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
    classes, side = len(session.dataset.classes), session.batches.preprocessing.input_size[1]
    model = build_model(
        config.name,
        classes,
        config.stem,
        config.weights,
        config.arguments,
        run_code=True,
        side=side,
        transform_input=False,
    )
    scale_residual_branches(model, config)
    with reading_for(config.name):
        _check_fit(model, run.config, classes, side)
    return model.to(hardware.device, memory_format=hardware.memory_format)  # type: ignore[call-overload]


def build_learner(run: Run, session: Session) -> Learner:
    model = starting_model(run, session)
    if run.arm == "masked":
        with blame(run.config.mask):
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
    model: nn.Module,
    exclude: list[str],
    linear: bool,
    transform: str | None,
    quadratic: list[str],
    kernel: str,
    conv: Any = None,
) -> None:
    """Give `model` the layers of a masked arm, as yet without masks."""
    options = {"linear": linear, "kernel": kernel, "conv": conv, "weight_transform": _weight_transform(transform)}
    maskconv.convert(model, exclude, **options)
    if not masked_layers(model):
        raise ValueError("mask.exclude leaves no layer to mask. Exclude fewer, or use mask=stock.")
    convolutions = {name: module for name, module in model.named_modules() if isinstance(module, nn.Conv2d)}
    for name in quadratic:
        if name not in convolutions:
            raise ValueError(f"mask.quadratic names {name!r}, but the convolutions are {', '.join(convolutions)}.")
        model.set_submodule(name, maskconv.QuadraticConv2d.from_conv(convolutions[name]))


def convert_for(model: nn.Module, config: Config) -> None:
    mask = config.mask
    conv = None if mask.conv is None else resolve_callable("mask.conv", mask.conv)
    convert_layers(model, mask.exclude, mask.linear, mask.transform, mask.quadratic, config.kernel, conv)


def check_mask(config: MaskConfig) -> None:
    """Refuse unknown names and impossible combinations without building a model."""
    with blame(config):
        check_method(config.sparsity, **_method(config), schedule=_resolve(config, "schedule"))
    if config.conv is not None:
        resolve_callable("mask.conv", config.conv)


def check_logits(logits: Any, images: Tensor, classes: int, name: str) -> None:
    if not isinstance(logits, Tensor) or logits.shape != (len(images), classes) or not logits.is_floating_point():
        found = (
            f"{logits.dtype} of shape {tuple(logits.shape)}" if isinstance(logits, Tensor) else type(logits).__name__
        )
        raise UserError(
            f"model.name={name} must return floating-point logits of shape {(len(images), classes)} for {len(images)} "
            f"images in {classes} classes, not {found}. Its last layer needs num_classes outputs."
        )


@torch.no_grad()
def _check_fit(model: nn.Module, config: Config, classes: int, side: int) -> None:
    """Pass two images through `model`, in eval mode so that nothing changes and no random number is drawn."""
    key = "resize" if config.data.resize else "image_size"
    images, name = torch.zeros(2, 3, side, side), config.model.name
    check_call(f"The forward of model.name={name}", model.forward, "images")
    try:
        logits = model.eval()(images)
    except (RuntimeError, AssertionError) as error:  # vision transformers assert their size
        if _takes_grey(model, images):
            raise UserError(
                f"model.name={name} takes images of one channel, but a run gives three: a grey image becomes three "
                "equal ones. Begin its forward with `x = x[:, :1]`, or give its first layer three input channels."
            ) from error
        raise UserError(
            f"{name} cannot take images of data.{key}={side} pixels: {first_line(error)}\n"
            "Set data.resize to a size that suits it (224 for most ImageNet networks), or choose another model."
        ) from error
    check_logits(logits, images, classes, name)
    if not list(model.parameters()):
        raise UserError(f"model.name={name} has no parameters. Keep layers in nn.ModuleList, not in a plain list.")
    model.train()


def _takes_grey(model: nn.Module, images: Tensor) -> bool:
    try:
        model(images[:, :1].contiguous())
    except Exception:  # the error with three channels is the one to report
        return False
    return True


def _masked_learner(model: nn.Module, run: Run, session: Session) -> Learner:
    config, batches = run.config.mask, session.batches
    convert_for(model, run.config)
    if config.compress:
        model.load_state_dict(session.world.from_leader(lambda: _compressed_state(run, session)))
    optimizer = build_optimizer(model, run.config.optimizer)
    if config.transform in ("binary", "binary_scaled"):
        maskconv.clip_weights(model, optimizer)
    if config.path is not None:
        maskconv.set_masks(model, maskconv.load_masks(Path(config.path).expanduser(), model))
    if config.compress or config.path is not None or not config.removes_weights:
        return Learner(model, optimizer)
    with reading_for(config.score, config.budget, config.pattern, config.schedule):
        schedule = maskconv.make_schedule(
            _resolve(config, "schedule"),
            model,
            optimizer,
            sparsity=config.sparsity,
            steps=max(1, run.config.epochs * batches.per_epoch),  # with epochs=0, only its first masks are used
            batches=_FirstBatches(batches, run.seed, config.score_batches),
            generator=torch.Generator().manual_seed(run.seed),
            # Second-order weights start at zero, where any score would remove them all.
            exclude=[f"{name}.quadratic" for name in config.quadratic],
            **_method(config),
            **{key: value for key in OPTIONAL_KEYS if (value := getattr(config, key)) is not None},
        )
    return Learner(model, optimizer, schedule)


@dataclass(frozen=True)
class _FirstBatches:
    """Made when a score asks for them, so that they take no memory, and no time if none does."""

    batches: Batches
    seed: int
    count: int

    def __iter__(self) -> Iterator[Batch]:
        for step in range(self.count):
            with reads_aside():
                batch = self.batches.train(self.seed, step)
            yield batch


def _compressed_state(run: Run, session: Session) -> dict[str, Tensor]:
    """The weights and masks that a masked run starts from. They take minutes to find, so its folder keeps them."""
    config, path = run.config.mask, run.folder / COMPRESSED_FILE
    if not path.exists():
        count = min(_COMPRESSION_IMAGES, len(session.dataset.train))
        model = starting_model(run, session)
        options = {"pattern": _resolve(config, "pattern"), "exclude": config.exclude, "linear": config.linear}
        log.info("  Compressing on up to %d training images.", count)
        with blame(config):  # here, as the other processes are told only of a UserError
            maskconv.compress(model, session.batches.sample(run.seed, count), config.sparsity, **options)
        save_tensors(path, {"format_version": FORMAT_VERSION, "model": model.state_dict()})
    return read_checkpoint(path)["model"]


def _method(config: MaskConfig) -> dict[str, Any]:
    budget = config.layers or _resolve(config, "budget")
    return {"score": _resolve(config, "score"), "budget": budget, "pattern": _resolve(config, "pattern")}


def _resolve(config: MaskConfig, key: str) -> Any:
    """A registered name as it is, or the user's own object."""
    name = getattr(config, key)
    return resolve_callable(f"mask.{key}", name) if is_own(name) else name


def _weight_transform(name: str | None) -> maskconv.WeightTransform | None:
    if name is None:
        return None
    if name.startswith("binary"):
        return maskconv.BinaryConnect(scaled=name == "binary_scaled")
    return maskconv.Quantize(int(name.removeprefix("int")))


@contextmanager
def blame(config: MaskConfig) -> Iterator[None]:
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
        own = [f" mask.{key}={name}" for key in _OWN_KEYS if is_own(name := getattr(config, key))]
        raise UserError(f"mask={config.name}{''.join(own)}: {reason}") from error
