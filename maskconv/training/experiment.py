"""One command: the checks that come first, then each arm of each seed."""

import logging
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch

import maskconv
from maskconv.config.schema import Config
from maskconv.data import load_dataset
from maskconv.data.batches import Batches
from maskconv.machine.hardware import Hardware, choose_hardware
from maskconv.machine.world import World, join_world, local_rank
from maskconv.models import check_model
from maskconv.runs.checkpoints import has_checkpoint
from maskconv.runs.identity import Run, plan_runs
from maskconv.runs.results import RunResult
from maskconv.training.arms import Session, build_learner, check_mask, starting_model
from maskconv.training.distillation import check_teachers, teacher_of
from maskconv.training.loop import Training
from maskconv.training.reporting.console import show_log
from maskconv.training.reporting.forecast import announce_cpu_time
from maskconv.training.reporting.monitor import Outlook
from maskconv.utils.errors import CheckFailed, UserError, first_line
from maskconv.utils.private import compiler_failure

log = logging.getLogger(__name__)

# A few images show a fault as well as many, and this many still take the fast kernels.
_TWIN_BATCH = 16
# Only CUDA's allocator has an exception of its own.
_OUT_OF_MEMORY = ("out of memory", "DefaultCPUAllocator")


def train_arms(config: Config) -> list[RunResult]:
    hardware = choose_hardware(config.device, config.precision, local_rank())
    world = join_world(hardware.device)
    with show_log(world.leads), _explain_machine_limits():
        session = open_session(config, hardware, world)
        runs = plan_runs(config, session.dataset, hardware, world.size)
        world.from_leader(lambda: check_teachers(runs, session))
        if masked := next((run for run in runs if run.arm == "masked"), None):
            _rehearse(masked, session)
        return _train_all(runs, session)


def open_session(config: Config, hardware: Hardware, world: World) -> Session:
    """Check the names in `config`, then load its data onto the device."""
    check_model(config.model.name, config.model.stem)
    check_mask(config.mask)
    if config.cuda_graphs and hardware.device.type != "cuda":
        raise UserError(f"cuda_graphs=true needs a GPU, and the device is {hardware.device}. Use compile=true.")
    announce_cpu_time(config, hardware, world.size)
    data = config.data
    limits = {"train_limit": data.train_limit, "test_limit": data.test_limit}
    dataset = load_dataset(data.name, data.root, image_size=data.image_size, **limits)
    log.info(
        "%s%s: %d training and %d test images in %d classes. Device: %s.",
        *(dataset.name, " (generated images)" if dataset.generated else ""),
        *(len(dataset.train.labels), len(dataset.test.labels), len(dataset.classes), hardware),
    )
    return Session(dataset, Batches(dataset, config, hardware, world), hardware, world)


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
            "The device is out of memory. Stop other jobs on it, or lower batch_size, data.resize or data.train_limit."
        ) from error


def _rehearse(run: Run, session: Session) -> None:
    """Make the masks and run the twin before the baseline trains, so that a fault costs seconds and not hours."""
    if session.world.from_leader(lambda: has_checkpoint(run.folder) or run.load_result() is not None):
        return
    # Compressing takes minutes. Magnitude masks of the same pattern meet the same mistakes and the same kernels.
    run = replace(run, config=replace(run.config, mask=replace(run.config.mask, compress=False)))
    candidate = build_learner(run, session).model
    if run.config.mask.quadratic:
        log.info("No twin check: torch has no quadratic layer to compare with.")
    elif run.config.twin_steps:
        batches = [session.batches.train(run.seed, step) for step in range(run.config.twin_steps)]
        batches = [(images[:_TWIN_BATCH], labels[:_TWIN_BATCH]) for images, labels in batches]

        def check() -> None:
            reference = starting_model(run, session)
            report = maskconv.twin(reference, candidate, batches, autocast=session.hardware.autocast_dtype)
            if not report.ok:
                raise CheckFailed(f"{report}\nNothing was trained. To train all the same, add twin_steps=0.")

        session.world.from_leader(check)
        log.info("Twin check: the masked model follows the stock one for %d steps.", len(batches))


def _train_all(runs: list[Run], session: Session) -> list[RunResult]:
    """Take the runs in order. One that another launch is training is left to it, and its result is used."""
    results: dict[int, RunResult] = {}
    announced: set[int] = set()
    while pending := [index for index in range(len(runs)) if index not in results]:
        for index in pending:
            run = runs[index]
            baselines = (result for result in results.values() if result.arm == "stock" and result.seed == run.seed)
            if (baseline := next(baselines, None)) is None and run.config.baseline and teacher_of(run) == "baseline":
                continue  # another launch is still training the teacher
            if run.arm == "reference" and run.config.mask.compress and index - 1 not in results:
                continue  # another launch has the masked run, whose compressed weights this one starts from
            later = sum(other.load_result() is None for other in runs[index + 1 :])
            if (result := _train_if_free(run, session, Outlook(baseline, later))) is not None:
                results[index] = result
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
        raise UserError(
            f"Cannot write to {run.folder}: {error.strerror or error}. Choose another output, or free some space "
            "or fix the permissions; the same command then resumes from the last checkpoint."
        ) from error
