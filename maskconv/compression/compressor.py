"""One measurement of a trained model, from which pruned and fitted copies are made for any number of goals."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.allocation import choose_sparsities, survey
from maskconv.compression.channels import choose_channels, reading_costs
from maskconv.compression.goals import Goal
from maskconv.compression.patches import as_matrix, from_matrix
from maskconv.compression.samples import for_model, sample_count
from maskconv.compression.solver import Problem
from maskconv.compression.study import Study, as_stock, studying
from maskconv.conv import masked_layers
from maskconv.masks.channels.attention import join_attention
from maskconv.masks.layers import Masks, listing, mask_of, set_masks
from maskconv.masks.make import MaskWarning, Method, PatternChoice
from maskconv.masks.patterns import CoupledChannels, NOfM, find_pattern
from maskconv.surgery.convert import Model, convert
from maskconv.surgery.shrink import shrink
from maskconv.utils.arguments import as_patterns
from maskconv.utils.calling import copy_model, unwrap


class Compressor:
    """It leaves `model` as it is. The other arguments are those of `compress`.

    Args:
        share: Of their weights, what the layers lose that cannot be fitted, or all layers under an N:M pattern.

    Attributes:
        measurement: What pruning costs in each layer, or None before the first goal. It can be saved and put back.
    """

    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Any],
        *,
        pattern: PatternChoice,
        share: float = 0,
        exclude: str | Iterable[str] = (),
        linear: bool = False,
        samples: int | None = None,
        progress: bool = True,
    ) -> None:
        self._model, self.linear = model, linear
        self.measurement: dict[str, Any] | None = None
        heads = isinstance(find_pattern(pattern), CoupledChannels)
        with studying(model):
            self.study = study = Study(model, batches, as_patterns(exclude), linear, samples, progress, heads)
            if sum(map(sample_count, study.inputs)) < 2:
                raise ValueError("One input is too few, as each fit is checked on another. Give some hundreds.")
            example = for_model(study.inputs[0], study.model)
            self.method = Method(
                study.masked, share, "magnitude", "uniform", pattern, study.exclude, None, None, example
            )

    def compressed(self, goal: Goal) -> nn.Module:
        """A converted copy of the model that meets `goal`, with fitted weights."""
        with studying(self._model):
            masked, masks, sparsities = self._plan(goal)
            fitted = as_stock(masked)
            # Each layer makes up for the error of those before it, so the ones that stay dense are fitted too.
            sums = self.method.channels is None
            for name, problem in self.study.problems(self.study.layers, "Fitting layers", fitted, sums):
                live = self._fit(fitted, name, problem, sparsities.get(name), masks.get(name))
                if name in sparsities or name in masks:
                    masks[name] = live
            set_masks(masked, masks)
            masked.load_state_dict(fitted.state_dict(), strict=False)
            return self._like_model(masked)

    def unfitted(self, goal: Goal) -> nn.Module:
        """A copy with as many weights or channels in each layer as `compressed` leaves, which is as fast."""
        with studying(self._model):
            masked, masks, sparsities = self._plan(goal)
            for name in sparsities.keys() & self.study.layers.keys():
                masks[name] = from_matrix(self._largest(name, sparsities[name]), self.study.layers[name])
            set_masks(masked, masks)
            return self._like_model(masked)

    def for_timing(self, goal: Goal) -> nn.Module:
        """`unfitted`, in the form in which it is meant to run."""
        model = self.unfitted(goal)
        model.eval()
        if self.method.channels is None:
            return model
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the user's own call of `shrink` will tell
            return shrink(model, self.method.example_input, exact=getattr(self.method.pattern, "exact", True))

    def converted(self, model: Model) -> Model:
        """Convert the model or a copy of it, in place, so that it takes the state of `compressed`."""
        return convert(model, self.study.exclude, linear=self.linear)

    def _like_model(self, masked: nn.Module) -> nn.Module:
        """The state of `masked`, with the user's own modes, kernels and gradient flags."""
        model = self.converted(copy_model(unwrap(self._model)))
        join_attention(masked)
        model.load_state_dict(masked.state_dict())
        return model

    def _plan(self, goal: Goal) -> tuple[nn.Module, Masks, dict[str, float]]:
        """A copy in which the layers that cannot be fitted are pruned, and the others' masks or else sparsities."""
        study, method, masked = self.study, self.method, copy_model(self.study.masked)
        if method.channels is not None:
            masks = choose_channels(study, method, method.channels, goal, self._measured)
            masks = {
                name: mask if (old := mask_of(method.layers[name])) is None else mask & old
                for name, mask in masks.items()
            }
            set_masks(masked, {name: masks.pop(name) for name in masks.keys() - study.layers.keys()})
            return masked, masks, {}
        if others := [name for name in method.layers if name not in study.layers]:
            set_masks(masked, {name: mask for name, mask in method.masks().items() if name in others})
            warnings.warn(
                f"{listing(others)} cannot be fitted, and lose their smallest weights instead. They are never called, "
                "or share or transform their weight. To keep them whole, exclude them.",
                MaskWarning,
                stacklevel=4,
            )
        present = {name: layer.sparsity for name, layer in masked_layers(masked).items() if name in method.layers}
        if isinstance(method.pattern, NOfM):
            return masked, {}, dict.fromkeys(present, method.sparsity)
        return masked, {}, choose_sparsities(present, study.layers, goal, self._measured)

    def _measured(self) -> dict[str, Any]:
        if self.measurement is None:
            study, method = self.study, self.method
            channels = method.channels
            self.measurement = (
                reading_costs(study, channels) if channels else survey(study, method.layers, method.pattern)
            )
        return self.measurement

    def _fit(
        self, model: nn.Module, name: str, problem: Problem, sparsity: float | None, mask: Tensor | None
    ) -> Tensor:
        """Write the fit into `model`, or the plain cut if that does better on unseen samples. Returns the mask."""
        study, layer = self.study, self.study.layers[name]
        if sparsity:
            weight, live = problem.prune(study.selector(name, self.method.pattern), sparsity)
            plain = self._largest(name, sparsity)
        else:
            plain = live = as_matrix(study.live(name) if mask is None else mask, layer)
            weight = problem.fit(live)
        # Nothing is lost behind the last layer, so there the least squares are best as they are.
        weight = weight if name == next(reversed(study.layers)) else problem.recalibrated(weight)
        offset = study.offset(name, problem, weight)
        choices = [(problem.weight * plain, torch.zeros_like(offset), plain), (weight, offset, live)]
        weight, offset, live = min(choices, key=lambda choice: problem.unseen_error(*choice[:2]))
        study.write(model, name, weight, offset)
        return from_matrix(live, layer)

    def _largest(self, name: str, sparsity: float) -> Tensor:
        layer = self.study.layers[name]
        return self.study.selector(name, self.method.pattern)(as_matrix(layer.weight, layer).float().abs(), sparsity)
