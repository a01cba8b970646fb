"""Pruning a trained model from a few batches, without labels or training."""

import math
import sys
import warnings
from collections.abc import Iterable
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.compressor import Compressor
from maskconv.compression.goals import fewer_macs, fewer_weights
from maskconv.compression.speedup import less_time
from maskconv.compression.study import studying
from maskconv.masks.layers import listing
from maskconv.masks.make import MaskWarning, PatternChoice, list_reasons
from maskconv.masks.patterns import NOfM, Pattern, find_pattern
from maskconv.surgery.convert import Model
from maskconv.utils.arguments import check_share
from maskconv.utils.calling import unwrap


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
        speedup: How many times as fast the model should run the first batch here. Channels count as shrunk.
        pattern: As in `make_masks`. "N:M" needs no goal.
        exclude: Names or glob patterns of layers, or of the blocks that hold them, whose weights must not change.
            Frozen layers among trainable ones stay as they are too.
        linear: Prune `nn.Linear` layers too. They are fitted in either case.
        samples: Take batches until they hold so many inputs. By default 2,048, or until they reach 150 MB.
    """
    share = _check_goal(sparsity, macs, speedup, find_pattern(pattern))
    options: dict[str, Any] = {"exclude": exclude, "linear": linear, "samples": samples, "progress": progress}
    compressor = Compressor(model, batches, pattern=pattern, share=share, **options)
    study, method = compressor.study, compressor.method
    with studying(model):
        if speedup is not None:
            goal = less_time(study, method, speedup, compressor.for_timing)
        else:
            goal = fewer_weights(method, share) if macs is None else fewer_macs(study, macs)
    pruned = compressor.compressed(goal)
    _report(pruned, compressor, None if macs or speedup else share)
    # Weights that were made in inference mode can be written only there.
    with torch.inference_mode(any(map(Tensor.is_inference, model.parameters()))):
        compressor.converted(unwrap(model)).load_state_dict(pruned.state_dict())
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


def _report(pruned: nn.Module, compressor: Compressor, sparsity: float | None) -> None:
    """Say what went of the whole model, and warn where that is not what the user may think."""
    study, misfits, total = compressor.study, compressor.method.misfits, sum(map(Tensor.numel, pruned.parameters()))
    gone = sum(int((weight == 0).sum()) for weight in pruned.parameters() if weight.dim() > 1) / total
    said = f"{gone:.1%} of the model's parameters are pruned."
    if study.progress:
        print(said + f" Frozen, and left as they are: {listing(study.frozen)}." * bool(study.frozen), file=sys.stderr)
    if misfits:
        message = f"The pattern does not fit {listing(misfits)}. {said} Left whole:{list_reasons(misfits)}"
        warnings.warn(message, MaskWarning, stacklevel=3)
    in_frozen = sum(weight.numel() for name in study.frozen for weight in pruned.get_submodule(name).parameters())
    if sparsity and gone < sparsity / 2 and in_frozen > total / 2:
        message = f"{said} Most are in frozen layers, which stay as they are. Call model.requires_grad_() first."
        warnings.warn(message, MaskWarning, stacklevel=3)
    in_linear = sum(layer.weight.numel() for layer in pruned.modules() if isinstance(layer, nn.Linear)) / total
    if sparsity and gone < sparsity / 2 and in_linear > 0.5 and not compressor.linear:
        hint = f"Linear layers hold {in_linear:.0%}, and linear=True prunes those too."
        warnings.warn(f"Only {said} {hint}", MaskWarning, stacklevel=3)
