"""One command: the checks that come first, then each arm of each seed."""

import bisect
import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from maskconv.config.names import is_own, resolve_callable
from maskconv.config.schema import Config
from maskconv.config.sources import forget_edited, own_traceback
from maskconv.data.batches import Batches
from maskconv.machine.hardware import Hardware
from maskconv.machine.world import World, join_world, local_rank
from maskconv.models import check_model, has_stems
from maskconv.runs.identity import Run
from maskconv.runs.results import RESULT_FILE, RunResult
from maskconv.training.arms import Session, check_mask
from maskconv.training.distillation import check_teachers, teacher_of
from maskconv.training.layout import with_working_layout
from maskconv.training.loop import Training
from maskconv.training.losses import build_loss
from maskconv.training.optimizers import learning_rates
from maskconv.training.precision import hardware_for
from maskconv.training.rehearsal import rehearse
from maskconv.training.reporting.console import show_log
from maskconv.training.reporting.monitor import Outlook
from maskconv.training.stored import plan_as_stored
from maskconv.utils.errors import UserError, first_line
from maskconv.utils.private import compiler_failure

log = logging.getLogger(__name__)

# Only CUDA's allocator has an exception of its own.
_OUT_OF_MEMORY = ("out of memory", "DefaultCPUAllocator")


def train_arms(config: Config) -> list[RunResult]:
    hardware = hardware_for(config, local_rank())
    world = join_world(hardware.device)
    with show_log(world.leads), _explain_machine_limits():
        session = open_session(config, hardware, world)
        with closing(session.batches):
            world.from_leader(lambda: check_teachers(session.runs, session))
            rehearse(session.runs, session)
            return _train_all(session.runs, session)


def check_names(config: Config) -> None:
    """Refuse what can be refused without the device, the data or a model."""
    check_model(config.model.name, config.model.stem, config.model.arguments)
    check_mask(config.mask)
    if is_own(config.optimizer.name):
        resolve_callable("optimizer.name", config.optimizer.name)
    learning_rates(config.optimizer, steps=1)
    build_loss(config, torch.device("cpu"))
    for key, name in (("data.name", config.data.name), ("augment.transform", config.augment.transform)):
        if name is not None and is_own(name):
            resolve_callable(key, name)


def open_session(config: Config, hardware: Hardware, world: World) -> Session:
    """Check the names in `config`, then plan its runs and load its data onto the device."""
    forget_edited()
    check_names(config)
    if not has_stems(config.model.name) and not is_own(config.model.name) and config.model.stem == "cifar":
        log.info("%s keeps timm's stem, which is made for large images: consider data.resize.", config.model.name)
    if config.cuda_graphs and hardware.device.type != "cuda":
        raise UserError(f"cuda_graphs=true needs a GPU, and the device is {hardware.device}. Use compile=true.")
    runs, dataset, hardware = plan_as_stored(config, hardware, world)
    held = "" if dataset.validation is None else f", {len(dataset.validation)} validation"
    log.info(
        "%s%s: %d training%s and %d test images in %d classes. Device: %s.",
        *(dataset.name, " (generated images)" if dataset.generated else ""),
        *(len(dataset.train), held, len(dataset.test), len(dataset.classes), hardware),
    )
    side = config.data.resize or dataset.train.images.shape[-1]
    hardware = with_working_layout(hardware, config, len(dataset.classes), side)
    batches = Batches(dataset, config, hardware, world)
    if (passes := config.optimizer.accumulate) > (most := batches.size // world.size // 2):
        raise UserError(f"optimizer.accumulate={passes} leaves a pass under two images. Here it can be up to {most}.")
    return Session(runs, dataset, batches, hardware, world)


@contextmanager
def _explain_machine_limits() -> Iterator[None]:
    try:
        yield
    except compiler_failure() as error:  # such as a missing C++ compiler or Triton
        reason = first_line(getattr(error, "inner_exception", error))
        raise UserError(f"torch.compile failed: {reason}\nRun without compile and cuda_graphs.") from error
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and not any(text in str(error) for text in _OUT_OF_MEMORY):
            raise
        raise UserError(
            "The device is out of memory. Stop other jobs on it, raise optimizer.accumulate, "
            "or lower batch_size, data.resize or data.train_limit."
        ) from error


def _train_all(runs: list[Run], session: Session) -> list[RunResult]:
    """Take the runs in order. One that another launch is training is left to it, and its result is used."""
    results: dict[int, RunResult] = {}
    baselines: dict[int, RunResult] = {}
    announced: set[int] = set()
    unfinished = [index for index, run in enumerate(runs) if not (run.folder / RESULT_FILE).exists()]
    while pending := [index for index in range(len(runs)) if index not in results]:
        for index in pending:
            run = runs[index]
            if (baseline := baselines.get(run.seed)) is None and run.config.baseline and teacher_of(run) == "baseline":
                continue  # another launch is still training the teacher
            if run.arm == "reference" and run.config.mask.compress and index - 1 not in results:
                continue  # another launch has the masked run, whose compressed weights this one starts from
            later = len(unfinished) - bisect.bisect(unfinished, index)
            if (result := _train_if_free(run, session, Outlook(baseline, later))) is not None:
                results[index] = result
                if run.arm == "stock":
                    baselines[run.seed] = result
            elif index not in announced:
                announced.add(index)
                log.info("%s: another launch is training it in %s. Its result will be used.", run.label, run.folder)
        if len(results) < len(runs):
            time.sleep(1)
    return [results[index] for index in range(len(runs))]


def _train_if_free(run: Run, session: Session, outlook: Outlook) -> RunResult | None:
    world = session.world
    try:
        with ExitStack() as stack:
            # A finished run is only read, so it needs no lock and may be read-only.
            if (finished := world.from_leader(run.load_result)) is None:
                if not world.from_leader(lambda: stack.enter_context(run.claim())):
                    return None
                finished = world.from_leader(run.load_result)  # another launch may have finished it just now
            if finished is not None:
                log.info("%s: reusing the finished run in %s", run.label, run.folder)
                return finished
            log.info("%s: %s in %s", run.label, "training" if run.config.epochs else "evaluating", run.folder)
            return Training(run, session, outlook).train()
    except OSError as error:
        if own_traceback(error) is not None:
            raise
        raise UserError(
            f"Cannot write to {run.folder}: {error.strerror or error}. Choose another output, or free some space "
            "or fix the permissions; the same command then resumes from the last checkpoint."
        ) from error
