"""Making the candidates' files, each only once."""

import functools
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from maskconv.compression.compressor import Compressor
from maskconv.compression.goals import Goal, Left
from maskconv.compression.samples import for_model
from maskconv.deploy.exporting import TOLERANCE, export_onnx
from maskconv.deploy.inputs import Inputs
from maskconv.deploy.prices import Price, layer_prices
from maskconv.deploy.release import CANDIDATES, Release
from maskconv.deploy.runtimes import OnnxModel
from maskconv.masks import MaskWarning
from maskconv.surgery import NothingToShrink, shrink
from maskconv.utils.examples import outputs_on, relative_difference
from maskconv.utils.files import save_tensors

_COSTS = f"{CANDIDATES}/cut-costs.pt"  # the error that losing each channel causes


class Recipe(NamedTuple):
    cut: int
    int8: bool

    @property
    def file(self) -> str:
        return f"{CANDIDATES}/cut-{self.cut:02}-{'int8' if self.int8 else 'float'}.onnx"

    @property
    def weights(self) -> str:
        return f"{CANDIDATES}/cut-{self.cut:02}.pt"


DENSE, DENSE_INT8 = Recipe(0, False), Recipe(0, True)


class Workshop:
    def __init__(
        self, model: nn.Module, inputs: Inputs, release: Release, runtime: str, exclude: list[str], progress: bool
    ) -> None:
        self._model, self._inputs, self._release = model, inputs, release
        self._runtime, self._exclude, self._progress = runtime, exclude, progress
        self._prices: dict[Recipe, dict[str, Price]] = {}
        if DENSE in self.finished() and not self._is_this_model(self.path(DENSE)):  # the same weights in other code
            release.restart()

    def path(self, recipe: Recipe) -> Path:
        return self._release.path / recipe.file

    def finished(self) -> list[Recipe]:
        found = (re.search(r"(\d+)-(int8|float)\.onnx", name) for name in self._release.candidates())
        return sorted(Recipe(int(match[1]), match[2] == "int8") for match in found if match)

    def make(self, recipe: Recipe, priced_by: Recipe) -> None:
        """Channels cost what they do in the file `priced_by`. An int8 file is made from the float one of its cut."""
        if self.path(recipe).exists():
            return
        source: nn.Module | Path = self._model
        if recipe.int8:
            source = self.path(recipe._replace(int8=False))
        elif recipe.cut:
            source = self._narrow(recipe.cut, priced_by)
            with self._release.writing(recipe.weights) as partial:
                save_tensors(partial, {key: value.cpu() for key, value in source.state_dict().items()})
        with self._release.writing(recipe.file) as partial:
            export_onnx(source, self._batches, partial, int8=recipe.int8, progress=self._progress)

    @property
    def _batches(self) -> list[tuple]:
        return [(batch,) for batch in self._inputs.fitting.batches]

    @functools.cached_property
    def _compressor(self) -> Compressor:
        compressor = Compressor(
            self._model, self._batches, pattern="channel", exclude=self._exclude, linear=True, progress=self._progress
        )
        if (stored := self._release.path / _COSTS).exists():
            compressor.measurement = torch.load(stored, weights_only=True)
        return compressor

    def _narrow(self, cut: int, priced_by: Recipe) -> nn.Module:
        with warnings.catch_warnings():
            # Layers that stay whole only make a file slower than planned, and every file is timed.
            warnings.simplefilter("ignore", MaskWarning)
            warnings.simplefilter("ignore", NothingToShrink)
            fitted = self._compressor.compressed(self._goal(cut, priced_by))
            if not (self._release.path / _COSTS).exists():
                with self._release.writing(_COSTS) as partial:
                    save_tensors(partial, self._compressor.measurement)
            return shrink(fitted, for_model(self._inputs.example, self._model))

    def _goal(self, cut: int, priced_by: Recipe) -> Goal:
        if priced_by not in self._prices:
            layers = self._compressor.study.sites
            self._prices[priced_by] = layer_prices(self.path(priced_by), self._runtime, self._inputs.timed, layers)
        prices = self._prices[priced_by]
        total = sum(price.of(Left()) for price in prices.values())
        return Goal(f"A cut of {cut}%", cut / 100, total, lambda name, left: prices[name].of(left))

    def _is_this_model(self, path: Path) -> bool:
        example = self._inputs.example
        expected = outputs_on(self._model, [for_model(example, self._model)])
        return relative_difference(outputs_on(OnnxModel(path, self._runtime), [example]), expected) <= TOLERANCE
