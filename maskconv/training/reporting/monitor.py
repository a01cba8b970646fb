"""Reporting on a run while it trains: the console, TensorBoard, and early warnings."""

import logging
import math
from dataclasses import dataclass

from torch import nn

from maskconv.data.sources.cifar import CIFARS
from maskconv.runs.identity import Run
from maskconv.runs.results import EpochRecord, RunResult
from maskconv.training.reporting.board import Board
from maskconv.training.reporting.console import ProgressBar
from maskconv.training.reporting.layers import count_weights, gradient_norms, live_weights, total_sparsity
from maskconv.utils.text import duration

log = logging.getLogger(__name__)

# Points by which two healthy runs' accuracies can differ in mid-training.
_CURVE_NOISE = 2.0
_LONG_SECONDS = 6 * 3600


@dataclass(frozen=True)
class Outlook:
    """The rest of the command, as one run sees it."""

    baseline: RunResult | None = None
    later_runs: int = 0


class Monitor:
    """Reports nothing: the monitor of every process but the leader."""

    def step_done(self) -> None: ...
    def steps_read(self, step: int, values: dict[str, float]) -> None: ...
    def pace_known(self, step: int, seconds_per_step: float) -> None: ...
    def epoch_done(self, step: int, record: EpochRecord) -> None: ...
    def evaluated(self, test: dict[str, float], validation: float | None) -> None: ...
    def run_done(self, step: int, result: RunResult) -> None: ...
    def close(self) -> None: ...


class LeaderMonitor(Monitor):
    def __init__(
        self,
        run: Run,
        trained: nn.Module,
        evaluated: nn.Module,
        outlook: Outlook,
        step: int,
        steps: int,
        per_epoch: int,
    ) -> None:
        self._run, self._trained, self._model, self._outlook = run, trained, evaluated, outlook
        self._steps, self._epochs = steps, math.ceil(steps / per_epoch)
        self._board = Board(run.folder, step)
        self._bar = ProgressBar(run.label, step, steps)
        self._starved: set[str] = set()
        self._behind = False
        self._pictured = False

    def step_done(self) -> None:
        self._bar.advance()

    def steps_read(self, step: int, values: dict[str, float]) -> None:
        self._bar.show(step, values["loss"])
        self._board.scalars("train", values, step)
        norms = gradient_norms(self._trained)
        # A gradient scaler overflows now and then by design.
        self._board.scalars("gradient_norm", {name: norm for name, norm in norms.items() if math.isfinite(norm)}, step)
        if starved := [name for name, norm in norms.items() if norm == 0 and name not in self._starved]:
            self._starved.update(starved)
            self._warn(f"no gradient reaches {', '.join(starved)}. Look for an empty mask or a frozen layer.", step)

    def pace_known(self, step: int, seconds_per_step: float) -> None:
        remaining = (self._steps - step) * seconds_per_step
        later = self._outlook.later_runs
        total = remaining + later * self._steps * seconds_per_step
        others = f", {duration(total)} in total with the {later} after it" if later else " in total"
        log.info("  Expected training time: %s for this run%s.", duration(remaining), others)
        if total > _LONG_SECONDS and self._run.recipe["device"] == "cpu" and self._run.config.data.name in CIFARS:
            log.info(
                "  For a result in minutes, press Ctrl-C and use experiment=small (ResNet20 on a sample) or "
                "experiment=cpu (fine-tunes ResNet50)."
            )

    def epoch_done(self, step: int, record: EpochRecord) -> None:
        sparsity = self._show_model(step, {"loss": record.test_loss, "top1": record.top1, "top5": record.top5})
        log.info(
            "  epoch %d/%d: loss %.3f, train top-1 %.2f, %stest top-1 %.2f, top-5 %.2f, sparsity %.1f%%, %s",
            *(record.epoch, self._epochs, record.train_loss, record.train_top1),
            *(self._show_validation(step, record.validation_top1), record.top1, record.top5),
            *(100 * sparsity, duration(record.seconds)),
        )
        self._compare_with_baseline(step, record)

    def evaluated(self, test: dict[str, float], validation: float | None) -> None:
        figures = self._show_validation(0, validation), test["top1"], test["top5"], 100 * self._show_model(0, test)
        log.info("  without training: %stest top-1 %.2f, top-5 %.2f, sparsity %.1f%%", *figures)

    def run_done(self, step: int, result: RunResult) -> None:
        settings = {"mask": result.mask, "arm": result.arm, "seed": result.seed, **result.recipe, **result.treatment}
        names = "top1", "top5", "validation_top1", "sparsity", "macs", "images_per_second"
        final = {name: value for name in names if (value := getattr(result, name)) is not None}
        self._board.hyperparameters(settings, final, step)

    def close(self) -> None:
        self._bar.close()
        self._board.close()

    def _show_validation(self, step: int, top1: float | None) -> str:
        """Write it, and return its part of the console's line."""
        if top1 is None:
            return ""
        self._board.scalars("validation", {"top1": top1}, step)
        return f"validation top-1 {top1:.2f}, "

    def _show_model(self, step: int, test: dict[str, float]) -> float:
        """Write the test figures, the sparsities and, the first and last time, the masks. Returns the sparsity."""
        layers = count_weights(self._model)
        sparsity = total_sparsity(layers)
        self._board.scalars("test", test, step)
        by_layer = {layer.name: total_sparsity([layer]) for layer in layers}
        self._board.scalars("sparsity", {"total": sparsity, **by_layer}, step)
        if self._run.arm != "stock" and (step == self._steps or not self._pictured):
            self._pictured = True
            self._board.masks(live_weights(self._model), step)
        return sparsity

    def _compare_with_baseline(self, step: int, record: EpochRecord) -> None:
        baseline = self._outlook.baseline
        if baseline is None or len(baseline.history) != self._epochs:  # rewinding runs have no epochs to match
            return
        expected = baseline.history[record.epoch - 1]
        # Test accuracy swings at a high learning rate, so the smoother training accuracy must lag too.
        lag = expected.top1 - record.top1
        behind = lag > self._run.config.mask.tolerance + _CURVE_NOISE and expected.train_top1 > record.train_top1
        if behind and not self._behind:
            self._warn(f"test top-1 is {lag:.1f} points under the baseline's curve at epoch {record.epoch}.", step)
        self._behind = behind

    def _warn(self, text: str, step: int) -> None:
        log.warning("%s: %s", self._run.label, text)
        self._board.warning(text, step)
