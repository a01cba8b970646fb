"""The training loop of one run."""

import importlib.metadata
import logging
import math
import platform
import threading
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

import maskconv
from maskconv.data.seeds import derive_seed
from maskconv.machine.interrupts import deferred_interrupts
from maskconv.runs.checkpoints import (
    describe_network,
    describe_parts,
    drop_previous_checkpoint,
    load_latest_checkpoint,
    save_checkpoint,
)
from maskconv.runs.identity import Run
from maskconv.runs.results import EpochRecord, RunResult
from maskconv.training.arms import Session, build_learner
from maskconv.training.distillation import load_teacher
from maskconv.training.engine import Engine
from maskconv.training.reporting.layers import count_macs, count_weights, total_sparsity
from maskconv.training.reporting.monitor import LeaderMonitor, Monitor, Outlook
from maskconv.utils.errors import UserError

log = logging.getLogger(__name__)

# The first steps compile and tune kernels, so the pace is taken between these two.
_PACE_STEPS = (2, 5)


@dataclass
class Progress:
    """Where a run stands. `losses`, `accuracies` and `seconds` cover the steps of the epoch in progress."""

    step: int = 0
    losses: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)


class Training:
    """One run, from its checkpoint if it has one. The caller holds the lock on its folder."""

    def __init__(self, run: Run, session: Session, outlook: Outlook) -> None:
        self._run, self._session, self._outlook = run, session, outlook
        self._batches, self._world = session.batches, session.world
        steps = run.config.epochs * self._batches.per_epoch
        teacher = load_teacher(run, session)
        self._engine = Engine(build_learner(run, session), run.config, steps, session.hardware, self._world, teacher)
        self._progress = Progress()
        self._unread: list[Tensor] = []
        self._correct: str | None = None
        self._read_at = self._seconds_per_step = math.nan
        self._monitor = Monitor()
        if (checkpoint := self._world.from_leader(lambda: load_latest_checkpoint(run.folder))) is not None:
            self._engine.load_state_dict(checkpoint)
            self._progress = Progress(**checkpoint["progress"])
            log.info("  Resuming at step %d of %d.", self._progress.step, self._engine.total_steps)

    def train(self) -> RunResult:
        """Take the steps that are left, and write the result."""
        run, engine, progress, per_epoch = self._run, self._engine, self._progress, self._batches.per_epoch
        self._world.from_leader(run.save_config)
        if self._world.leads:
            lengths = progress.step, engine.total_steps, per_epoch
            self._monitor = LeaderMonitor(run, engine.model, engine.final_model, self._outlook, *lengths)
        # Reading from the device waits for it, so that happens only every few steps.
        read_every = min(50, math.ceil(per_epoch / 4))
        resumed_at = progress.step
        self._read_at = time.perf_counter()

        with closing(self._monitor), deferred_interrupts() as interrupt:
            while progress.step < engine.total_steps:
                self._take_step()
                if progress.step - resumed_at in _PACE_STEPS:
                    self._read_steps()
                if progress.step - resumed_at == _PACE_STEPS[-1]:
                    self._forecast()
                epoch_ends = progress.step % per_epoch == 0 or progress.step == engine.total_steps
                reads = epoch_ends or progress.step % per_epoch % read_every == 0
                if reads:
                    self._read_steps()
                    self._report_steps(read_every)
                if epoch_ends:
                    self._finish_epoch(interrupt)
                if (reads or self._world.size == 1) and self._anyone(interrupt.is_set()):
                    self._stop()
            final = self._evaluate_untrained() if not progress.history else progress.history[-1]
            if self._correct is None:  # the last epoch ended in an earlier launch
                self._test()
            result = self._world.from_leader(lambda: self._write_result(final))
        if self._anyone(interrupt.is_set()):
            raise KeyboardInterrupt(f"Interrupted after {run.label}. The same command resumes.")
        return result

    def _take_step(self) -> None:
        seed, step = self._run.seed, self._progress.step
        self._session.hardware.seed(derive_seed(seed, step, self._world.rank))
        try:
            self._unread.append(self._engine.train_step(self._batches.train(seed, step), step))
        except ValueError as error:
            if self._engine.weights_are_finite():
                raise
            # Losses are read late, so a schedule that ranks the weights can be the first to notice.
            raise self._diverged(f"the weights became non-finite by step {step + 1}") from error
        self._progress.step += 1
        self._monitor.step_done()

    def _read_steps(self) -> None:
        """Fetch the figures of the steps since the last reading."""
        progress = self._progress
        if not self._unread:
            return
        losses, accuracies = (self._world.sum(torch.stack(self._unread)) / self._world.size).T.tolist()
        self._unread.clear()
        now = time.perf_counter()
        progress.seconds += now - self._read_at
        self._seconds_per_step, self._read_at = (now - self._read_at) / len(losses), now
        for step, loss in enumerate(losses, start=progress.step - len(losses) + 1):
            if not math.isfinite(loss):
                raise self._diverged(f"the loss became {loss} at step {step}")
        progress.losses += losses
        progress.accuracies += accuracies

    def _forecast(self) -> None:
        batches, dataset = self._batches, self._session.dataset
        evaluated = len(dataset.test) + (0 if dataset.validation is None else len(dataset.validation))
        # The steps that an epoch's evaluation is worth: a forward pass is about a third of a step.
        extra = evaluated / batches.size / 3
        self._monitor.pace_known(self._progress.step, self._seconds_per_step * (1 + extra / batches.per_epoch))

    def _report_steps(self, count: int) -> None:
        progress = self._progress
        values = {
            "loss": fmean(progress.losses[-count:]),
            "top1": fmean(progress.accuracies[-count:]),
            "learning_rate": self._engine.rate,
            "images_per_second": self._batches.size / self._seconds_per_step,
        }
        self._engine.show_gradients()
        self._monitor.steps_read(progress.step, values)

    def _finish_epoch(self, interrupt: threading.Event) -> None:
        progress = self._progress
        self._settle()
        try:
            test, validation = self._test(), self._validate()
        except RuntimeError:
            if not interrupt.is_set() or self._world.size > 1:  # the other processes would not repeat it
                raise
            # On Windows, Ctrl-C also ends a data worker that is still starting. That must not cost the epoch.
            test, validation = self._test(), self._validate()
        training = fmean(progress.losses), fmean(progress.accuracies)
        figures = *training, test["loss"], test["top1"], test["top5"], progress.seconds
        record = EpochRecord(len(progress.history) + 1, *figures, validation_top1=validation)
        progress.history.append(asdict(record))
        progress.losses, progress.accuracies, progress.seconds = [], [], 0.0
        # Logged before it is saved: a repeated epoch replaces its points, but a skipped one would have none.
        self._monitor.epoch_done(progress.step, record)
        self._world.from_leader(self._save)
        self._read_at = time.perf_counter()

    def _test(self) -> dict[str, float]:
        loss, top1, top5, self._correct = self._engine.evaluate(self._batches.test())
        return {"loss": loss, "top1": top1, "top5": top5}

    def _validate(self) -> float | None:
        if self._session.dataset.validation is None:
            return None
        return self._engine.evaluate(self._batches.validation()).top1

    def _evaluate_untrained(self) -> dict[str, Any]:
        """All that a run of no epochs does."""
        test = self._test()
        self._monitor.evaluated(test, validation := self._validate())
        self._world.from_leader(self._save)
        return test | {"validation_top1": validation}

    def _stop(self) -> None:
        self._read_steps()
        if self._progress.losses:  # otherwise the epoch's own checkpoint is up to date
            self._settle()
            self._world.from_leader(self._save)
        raise KeyboardInterrupt(f"Interrupted and saved at step {self._progress.step}. The same command resumes.")

    def _settle(self) -> None:
        """Bring the full model into a state that is worth reporting and saving, or stop."""
        self._engine.average_statistics()
        if not self._engine.weights_are_finite():
            raise self._diverged(f"the weights became non-finite by step {self._progress.step}")

    def _anyone(self, flag: bool) -> bool:
        if self._world.size == 1:
            return flag
        return bool(self._world.sum(torch.tensor(int(flag), device=self._session.hardware.device)))

    def _diverged(self, event: str) -> UserError:
        finished = len(self._progress.history)
        kept = f" The last good checkpoint (epoch {finished}) is kept in {self._run.folder}." if finished else ""
        return UserError(f"{self._run.label}: {event}. Try a lower optimizer.lr or a longer optimizer.warmup.{kept}")

    def _save(self) -> None:
        network = describe_network(self._run, self._session.dataset)
        contents = {**self._engine.state_dict(), "progress": asdict(self._progress), "network": network}
        contents |= {"parts": describe_parts(self._run), "preprocessing": asdict(self._batches.preprocessing)}
        if roster := self._session.dataset.roster:
            contents["roster"] = roster._asdict()
        self._run.save_inputs()
        save_checkpoint(self._run.folder, contents)

    def _write_result(self, final: dict[str, Any]) -> RunResult:
        run, dataset = self._run, self._session.dataset
        history = [EpochRecord(**record) for record in self._progress.history]
        layers = count_weights(self._engine.final_model)
        seconds = sum(record.seconds for record in history)
        packages = {name: importlib.metadata.version(name) for name in ("torch", "torchvision")}
        result = RunResult(
            mask=run.mask,
            seed=run.seed,
            dataset=dataset.name,
            top1=final["top1"],
            top5=final["top5"],
            sparsity=total_sparsity(layers),
            epochs=len(history),
            images_per_second=self._progress.step * self._batches.size / seconds if history else 0.0,
            device=str(self._session.hardware.device),
            versions={"maskconv": maskconv.__version__, "python": platform.python_version(), **packages},
            arm=run.arm,
            generated_data=dataset.generated,
            seconds=seconds,
            tolerance=0.0 if run.arm == "stock" else run.config.mask.tolerance,
            recipe=run.recipe,
            treatment=run.treatment,
            history=history,
            layers=layers,
            validation_top1=final.get("validation_top1"),
            macs=count_macs(self._engine.final_model, self._batches.preprocessing.input_size),
            correct=self._correct,
        )
        self._monitor.run_done(self._progress.step, result)
        result.save(run.folder)
        drop_previous_checkpoint(run.folder)
        return result
