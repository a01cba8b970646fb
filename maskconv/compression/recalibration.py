"""Measuring batch-norm statistics again after the weights have changed."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from maskconv.compression.progress import counted
from maskconv.compression.samples import explaining_batches, for_model, joined, read_inputs
from maskconv.compression.study import studying
from maskconv.surgery.convert import Model
from maskconv.utils.arguments import check_module
from maskconv.utils.calling import call, copy_model, tensors_in, unwrap
from maskconv.utils.examples import outputs_on, relative_difference
from maskconv.utils.private import _BatchNorm

_LEAST_SAMPLES = 32  # in one pass, as the variance within a smaller one is too low


def recalibrate(model: Model, batches: Iterable[Any], *, samples: int = 2048, progress: bool = True) -> Model:
    """Renew the running statistics of each batch norm, in place, and return the model. A failure leaves it unchanged.

    Pruning shifts and shrinks each layer's output, which the old statistics no longer undo. Dropout stays off.

    Args:
        batches: Inputs or (input, target) pairs, in random order. Targets are not used.
        samples: How many inputs to take from `batches`.
    """
    if not _norms(model):
        raise ValueError("The model has no batch norm with running statistics. Use maskconv.compress to prune it.")
    seen: Counter[Any] = Counter()

    def weigh(norm: Any, args: Any, kwargs: Any) -> None:
        """Each norm keeps its own count, as a pass may call it several times or not at all."""
        seen[norm] += (count := len(tensors_in((args, kwargs))[0]))
        norm.momentum = count / max(seen[norm], 1)

    with studying(model):
        copy = copy_model(unwrap(model))
        copy.eval()
        inputs = read_inputs(batches, samples, copy)
        larger = list(joined(inputs, _LEAST_SAMPLES))
        if len(larger) < len(inputs) and _keeps_samples_apart(copy, inputs[0], larger[0]):
            inputs = larger
        for norm in _norms(copy):
            norm.training = True
            norm.register_forward_pre_hook(weigh, with_kwargs=True)
        for input in counted(inputs, "Recalibrating", progress):
            with explaining_batches():
                call(copy, for_model(input, copy))
    if not all(norm.running_var.isfinite().all() for norm in seen):
        raise ValueError("The new statistics are not finite. Check the batches and the weights.")
    with torch.inference_mode():  # which can also write buffers that were made in it
        for norm, measured in zip(_norms(model), _norms(copy), strict=True):
            norm.running_mean.copy_(measured.running_mean)
            norm.running_var.copy_(measured.running_var)
    return model


def _keeps_samples_apart(model: nn.Module, first: Any, with_others: Any) -> bool:
    """False for a model that takes a batch as one whole, such as a clip's frames."""
    try:
        alone, together = (outputs_on(model, [for_model(input, model)]) for input in (first, with_others))
        return relative_difference([b[: len(a)] for a, b in zip(alone, together, strict=True)], alone) < 1e-2
    except Exception:  # a model refuses another batch size in no particular way
        return False


def _norms(model: nn.Module) -> list[Any]:
    check_module(model)
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
