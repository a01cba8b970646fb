"""Pruning a trained model from a few batches, without labels or training."""

import math
import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from maskconv.compression.allocation import choose_sparsities
from maskconv.compression.channels import choose_channels
from maskconv.compression.goals import Goal, fewer_macs, fewer_weights, less_time
from maskconv.compression.patches import as_matrix, from_matrix
from maskconv.compression.samples import read_inputs
from maskconv.compression.study import Study, studying
from maskconv.conv import masked_layers
from maskconv.masks.layers import Masks, get_masks, listing, mask_of, set_masks
from maskconv.masks.make import MaskWarning, Method, PatternChoice, list_reasons
from maskconv.masks.patterns import NOfM, Pattern, find_pattern
from maskconv.surgery.convert import Model, convert
from maskconv.utils.arguments import as_patterns, check_share
from maskconv.utils.calling import copy_model, unwrap


def compress(
    model: Model,
    batches: Iterable[Any],
    sparsity: float | None = None,
    *,
    macs: float | None = None,
    speedup: float | None = None,
    pattern: PatternChoice = "unstructured",
    exclude: str | Iterable[str] = (),
    linear: bool = False,
    samples: int | None = None,
    progress: bool = True,
) -> Model:
    """Convert and prune a trained model so that its outputs change as little as they can. In place; returns the model.

    It measures what pruning costs in each layer and shares the goal out. Then it takes the layers in order, and fits
    the weights that stay to the dense layer's output. A failure or an interruption leaves the model unchanged.

    Args:
        batches: Inputs or (input, target) pairs, like those that the model will meet. Targets are not used.
        sparsity: The share of the weights to remove, under any pattern. Give this, `macs` or `speedup`.
        macs: The share of the model's multiply-accumulates to remove.
        speedup: How many times as fast the model should run the first batch here, by its layers' measured times.
        pattern: As in `make_masks`. "N:M" needs no goal.
        exclude: Names or glob patterns of layers, or of the blocks that hold them, whose weights must not change.
        linear: Prune `nn.Linear` layers too. They are fitted in either case.
        samples: How many inputs to take from `batches`. By default 2,048, or as many batches as reach 150 MB.
    """
    found = find_pattern(pattern)
    share = _check_goal(sparsity, macs, speedup, found)
    exclude = as_patterns(exclude)
    with studying(model):
        inputs = read_inputs(batches, samples)
        study, first = Study(model, inputs, exclude, linear, progress), inputs[0]
        del inputs  # the study has its own copy
        method = Method(study.model, share, "magnitude", "uniform", pattern, exclude=exclude, example_input=study.probe)
        pruned, masks, sparsities = copy_model(study.model), {}, {}
        if speedup is not None:
            goal: Goal = less_time(method, speedup, first)
        else:
            goal = fewer_weights(method, share) if macs is None else fewer_macs(method, macs, study.probe)
        if method.channels is not None:
            masks = choose_channels(study, method, method.channels, goal)
            set_masks(pruned, {name: mask for name, mask in masks.items() if name not in study.sites})  # training heads
        else:
            _prune_by_magnitude(pruned, study, method)
            present = {name: layer.sparsity for name, layer in masked_layers(pruned).items() if name in method.layers}
            fixed = isinstance(found, NOfM)
            sparsities = dict.fromkeys(present, share) if fixed else choose_sparsities(study, present, found, goal)
        _fit_in_order(pruned, study, found, sparsities, masks)
        if method.misfits:
            share = method.true_sparsity(get_masks(pruned))
            message = f"The pattern does not fit {listing(method.misfits)}. The true sparsity is {share:.2%}."
            warnings.warn(f"{message} Left whole:{list_reasons(method.misfits)}", MaskWarning, stacklevel=2)
        # Weights that were made in inference mode can be written only there.
        with torch.inference_mode(any(map(Tensor.is_inference, model.parameters()))):
            convert(unwrap(model), exclude, linear=linear).load_state_dict(pruned.state_dict())
    return model


def _check_goal(sparsity: float | None, macs: float | None, speedup: float | None, pattern: Pattern) -> float:
    """The share to remove."""
    given = [value for value in (sparsity, macs, speedup) if value is not None]
    if isinstance(pattern, NOfM):
        if macs is not None or speedup is not None:
            raise ValueError("An N:M pattern fixes the sparsity of every layer. Leave macs and speedup out.")
        return pattern.sparsity if sparsity is None else sparsity
    if len(given) != 1:
        raise TypeError("compress needs exactly one goal, such as sparsity=0.8, macs=0.5 or speedup=2.")
    if speedup is None:
        return check_share("sparsity" if macs is None else "macs", given[0])
    if not (isinstance(speedup, Real) and 1 < speedup < math.inf):
        raise ValueError(f"speedup={speedup!r} must be a number above 1. For twice as fast, write 2.")
    return 1 - 1 / speedup


def _prune_by_magnitude(pruned: Any, study: Study, method: Method) -> None:
    """The layers that cannot be fitted lose the goal's share of their smallest weights."""
    if others := [name for name in method.layers if name not in study.layers]:
        masks = method.masks()
        set_masks(pruned, {name: masks[name] for name in others})
        warnings.warn(
            f"{listing(others)} cannot be fitted, and lose their smallest weights instead. They are never called, "
            "share or transform their weight, or have their own forward. To keep them whole, exclude them.",
            MaskWarning,
            stacklevel=3,
        )


def _fit_in_order(pruned: Any, study: Study, pattern: Pattern, sparsities: dict[str, float], masks: Masks) -> None:
    """Each layer makes up for the error of those before it, so the ones that stay dense are fitted too."""
    for name, problem in study.problems(study.layers, "Fitting layers", pruned):
        layer = pruned.get_submodule(name)
        if sparsities.get(name):
            weight, live = problem.prune(study.selector(name, pattern), sparsities[name])
        else:
            mask: Tensor = masks.get(name, torch.ones_like(layer.weight, dtype=torch.bool))
            live = as_matrix(mask if (old := mask_of(layer)) is None else mask & old, layer)
            weight = problem.fit(live)
        # Nothing is lost behind the last layer, so there the least squares are best as they are.
        last = name == next(reversed(study.layers))
        study.write(pruned, name, problem, weight if last else problem.recalibrated(weight))
        if name in sparsities or name in masks:
            layer.set_mask(from_matrix(live, layer))
