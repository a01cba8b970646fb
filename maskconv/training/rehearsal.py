"""Trying a command's parts before the baseline trains, so that a fault costs seconds and not hours."""

import io
import logging
import pickle
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

import maskconv
from maskconv.config.names import is_own, reading_for, resolve_callable
from maskconv.data.batches import Batch
from maskconv.runs.checkpoints import has_checkpoint
from maskconv.runs.identity import Run
from maskconv.training.arms import Session, blame, build_learner, check_logits, convert_for, starting_model
from maskconv.training.fusing import fused_if_masked
from maskconv.training.losses import build_loss
from maskconv.training.optimizers import build_optimizer, learning_rates
from maskconv.utils.errors import CheckFailed, UserError

log = logging.getLogger(__name__)

# A few images show a fault as well as many, and this many still take the fast kernels.
_IMAGES = 16
_RATES_TRIED = 1000


def rehearse(runs: list[Run], session: Session) -> None:
    """Each arm is tried once, unless its first run has already started."""
    first = [run for run in runs if run.seed == runs[0].seed]
    fresh = session.world.from_leader(
        lambda: {run.arm for run in first if not has_checkpoint(run.folder) and run.load_result() is None}
    )
    if fresh:
        _try_recipe(first[0], session)
    if "masked" in fresh:
        _try_mask(next(run for run in first if run.arm == "masked"), session)


def _try_recipe(run: Run, session: Session) -> None:
    """Take one step of the stock model with the user's own parts."""
    config = run.config
    steps = config.epochs * session.batches.per_epoch
    with reading_for(config.optimizer.schedule):
        rate = learning_rates(config.optimizer, steps)
        for step in (*range(0, steps, 1 + steps // _RATES_TRIED), *range(steps)[-1:]):
            rate(step)
    if not (any(map(is_own, (config.model.name, config.optimizer.name, config.loss))) or config.optimizer.arguments):
        return
    model, batch = starting_model(run, session), _batch(run, session, 0)
    with reading_for(config.model.name, config.optimizer.name, config.loss):
        _take_step(model, batch, run, session)


def _take_step(model: nn.Module, batch: Batch, run: Run, session: Session) -> None:
    config, hardware, (images, targets) = run.config, session.hardware, batch
    optimizer, measure = build_optimizer(model, config.optimizer), build_loss(config, hardware.device)
    with hardware.autocast():
        logits = model(images)
        check_logits(logits, images, len(session.dataset.classes), config.model.name)
        try:
            loss = measure(logits, targets)
        except (RuntimeError, ValueError, IndexError) as error:
            kind = "class shares, because of mixup or CutMix" if targets.dim() > 1 else "class numbers"
            raise UserError(
                f"loss={config.loss} fails on logits of shape {tuple(logits.shape)} and targets of shape "
                f"{tuple(targets.shape)} ({kind}): {error}"
            ) from error
    if not logits.requires_grad:
        raise UserError(f"No gradient reaches a parameter of {config.model.name}. Look for detach or frozen layers.")
    if not isinstance(loss, Tensor) or loss.dim() or not loss.requires_grad:
        found = type(loss).__name__
        if isinstance(loss, Tensor):
            found = f"shape {tuple(loss.shape)}" if loss.dim() else "one without a gradient"
        raise UserError(f"loss={config.loss} must return the batch's mean as a tensor without axes, not {found}.")
    loss.backward()
    optimizer.step()
    _check_storable(f"optimizer.name={config.optimizer.name}", optimizer.state_dict())
    _check_storable(f"model.name={config.model.name}", model.state_dict())


def _check_storable(setting: str, state: dict[str, Any]) -> None:
    file = io.BytesIO()
    try:
        torch.save(state, file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise UserError(
            f"The run could not be resumed, as the state_dict of {setting} does not load with weights_only=True. "
            "Keep only tensors, numbers, strings, lists and dicts in it."
        ) from error


def _try_mask(run: Run, session: Session) -> None:
    """Audit the user's convolution, make the masks and run the twin."""
    if run.config.mask.compress:
        session.batches.sample(run.seed, 1)  # refuses a Dataset whose augmentation cannot be taken off
    # Compressing takes minutes. Magnitude masks of the same pattern meet the same mistakes and the same kernels.
    run = replace(run, config=replace(run.config, mask=replace(run.config.mask, compress=False)))
    config, mask = run.config, run.config.mask
    if mask.conv is not None and config.audit:
        session.world.from_leader(lambda: _audit(run, session))
    learner = build_learner(run, session)
    if learner.schedule is not None and any(map(is_own, (mask.score, mask.budget, mask.pattern))):
        with blame(mask), reading_for(mask.score, mask.budget, mask.pattern):
            learner.schedule.method.masks()  # the schedule itself may first ask after hours

    def twin() -> None:
        batches = (_batch(run, session, step) for step in range(config.twin_steps))
        reference, autocast = starting_model(run, session), session.hardware.autocast_dtype
        candidate = fused_if_masked(learner.model, learner.model, config, session.hardware)
        report = maskconv.twin(reference, candidate, batches, autocast=autocast, steps=None)
        if not report.ok:
            raise CheckFailed(f"{report}\nNothing was trained. To train all the same, add twin_steps=0.")

    if mask.conv is not None:
        with blame(mask):
            _pass_through(learner.model, run, session)
    if mask.quadratic:
        log.info("No twin check: torch has no quadratic layer to compare with.")
    elif config.twin_steps:
        session.world.from_leader(twin)
        log.info("Twin check: the masked model follows the stock one for %d steps.", config.twin_steps)


def _audit(run: Run, session: Session) -> None:
    mask, model = run.config.mask, starting_model(run, session)
    assert mask.conv is not None
    with blame(mask):
        convert_for(model, run.config)
        layers = [layer for layer in maskconv.masked_layers(model).values() if layer.own_conv is not None]
        unused = _unused_arguments(layers) + ([] if mask.removes_weights else ["mask"])
        conv = resolve_callable("mask.conv", mask.conv)
        report = maskconv.audit(conv, unsupported=unused, device=session.hardware.device)
    if report.ok:
        log.info("%s", report)
        return
    failure = CheckFailed(f"{report}\nNothing was trained. To train all the same, add audit=false twin_steps=0.")
    try:
        _pass_through(model, run, session)
    except Exception as error:  # the report has only its message, and the user needs its traceback
        raise failure from error
    raise failure


def _unused_arguments(layers: Iterable[Any]) -> list[str]:
    """A fault that this network cannot meet is no reason to refuse it."""
    used = {"bias" for layer in layers if layer.bias is not None}
    used |= {"groups" for layer in layers if layer.groups > 1}
    used |= {name for layer in layers for name in ("stride", "dilation") if max(getattr(layer, name)) > 1}
    return [name for name in ("bias", "stride", "dilation", "groups", "padding_mode") if name not in used]


def _pass_through(model: nn.Module, run: Run, session: Session) -> None:
    """Forward and backward, in eval mode so that the model stays as it is."""
    images = _batch(run, session, 0)[0]
    with session.hardware.autocast(), reading_for(run.config.mask.conv):
        logits = model.eval()(images)
    logits.sum().backward()
    model.train().zero_grad()


def _batch(run: Run, session: Session, step: int) -> Batch:
    images, targets = session.batches.train(run.seed, step)
    return images[:_IMAGES], targets[:_IMAGES]
