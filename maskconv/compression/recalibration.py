"""Measuring batch-norm statistics again after the weights have changed."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from maskconv.compression.progress import counted
from maskconv.compression.samples import for_model, in_pieces, read_inputs, sample_count
from maskconv.surgery.convert import Model
from maskconv.utils.arguments import check_module
from maskconv.utils.calling import call, copy_model, unwrap
from maskconv.utils.examples import evaluating
from maskconv.utils.private import _BatchNorm


def recalibrate(model: Model, batches: Iterable[Any], *, samples: int = 2048, progress: bool = True) -> Model:
    """Renew the running statistics of each batch norm, in place, and return the model. A failure leaves it unchanged.

    Pruning shifts and shrinks each layer's output, which the old statistics no longer undo. Dropout stays off.

    Args:
        batches: Inputs or (input, target) pairs, in random order. Targets are not used.
        samples: How many inputs to take from `batches`.
    """
    if not _norms(model):
        raise ValueError("The model has no batch norm with running statistics. Use maskconv.compress to prune it.")
    inputs, copy, seen = list(in_pieces(read_inputs(batches, samples))), copy_model(unwrap(model)), 0
    norms = _norms(copy)
    with evaluating(copy):
        for input in counted(inputs, "Recalibrating", progress):
            seen += sample_count(input)
            for norm in norms:
                norm.training, norm.momentum = True, sample_count(input) / seen
            call(copy, for_model(input, copy))
        for norm, measured in zip(_norms(model), norms, strict=True):
            norm.running_mean.copy_(measured.running_mean)
            norm.running_var.copy_(measured.running_var)
    return model


def _norms(model: nn.Module) -> list[Any]:
    check_module(model)
    return [m for m in model.modules() if isinstance(m, _BatchNorm) and m.track_running_stats]
