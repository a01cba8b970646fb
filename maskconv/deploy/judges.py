"""What a file loses against the dense float file: in top-1, or in the user's metric."""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from maskconv.deploy.inputs import Inputs, Part
from maskconv.deploy.loss import beats_chance, loss_from_logits
from maskconv.deploy.outcome import Measure
from maskconv.deploy.runtimes import OnnxModel
from maskconv.utils.examples import outputs_on

Metric = Callable[[nn.Module], Any]


class Judge(Protocol):
    basis: str
    confirms: bool
    repeats: bool  # whether the same inputs give the same figures, so that these can be stored

    def measure(self, path: Path, confirming: bool) -> Measure: ...


class TopOne:
    confirms = repeats = True

    def __init__(self, dense: Path, runtime: str, inputs: Inputs) -> None:
        self._runtime, self._parts = runtime, (inputs.choosing, inputs.confirming)
        self._dense = functools.cache(lambda confirming: self._logits(dense, self._parts[confirming]))
        labels = inputs.choosing.labels
        self._labelled = labels is not None and beats_chance(self._dense(False), labels)
        choosing, confirming = (part.count for part in self._parts)
        self.basis = (
            f"Losses are points of top-1, {'by the labels' if self._labelled else 'estimated without labels'}, with "
            f"95% intervals. The table's are from {choosing:,} inputs, the chosen file's from {confirming:,} others."
        )
        if labels is not None and not self._labelled:
            self.basis += " The labels were left out, as the dense model does no better on them than chance."

    def measure(self, path: Path, confirming: bool) -> Measure:
        part = self._parts[confirming]
        if not (logits := self._logits(path, part)).isfinite().all():
            return Measure(math.inf)
        found = loss_from_logits(self._dense(confirming), logits, part.labels if self._labelled else None)
        return Measure(found.loss, found.interval)

    def _logits(self, path: Path, part: Part) -> Tensor:
        model = OnnxModel(path, self._runtime)
        return torch.cat([outputs_on(model, [batch])[0] for batch in part.batches])


class ByMetric:
    repeats = False

    def __init__(self, dense: Path, runtime: str, metric: Metric, confirm: Metric | None) -> None:
        self._runtime, self._metrics = runtime, [each for each in (metric, confirm) if each is not None]
        self._dense = [float(each(OnnxModel(dense, runtime))) for each in self._metrics]
        if not all(map(math.isfinite, self._dense)):
            raise ValueError(f"The metric gives {self._dense} for the dense model. It must give a finite number.")
        self.confirms = confirm is not None
        self.basis = f"Losses are points of your metric, of which the dense file has {self._dense[0]:.4g}. " + (
            "The chosen file's is by `confirm`."
            if self.confirms
            else "That metric also chose the file, which flatters it; `confirm` takes a second one, on other data."
        )

    def measure(self, path: Path, confirming: bool) -> Measure:
        points = float(self._metrics[confirming](OnnxModel(path, self._runtime)))
        return Measure(self._dense[confirming] - points if math.isfinite(points) else math.inf)
