"""The lock-step twin."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from maskconv.checks.measure import tolerance_for
from maskconv.checks.report import Finding, Report, count
from maskconv.checks.state import kept_model, kept_optimizer
from maskconv.checks.twinning.fused import compare_fused
from maskconv.checks.twinning.pair import Pair
from maskconv.checks.twinning.step import Step
from maskconv.checks.twinning.structure import compare_structure
from maskconv.checks.twinning.update import align, descend, update
from maskconv.conv import masked_layers
from maskconv.conv.guard import guard, release
from maskconv.fusion import Fused
from maskconv.masks.probe import Loss, measuring, split_batch
from maskconv.utils.calling import call, tensors_in
from maskconv.utils.private import tree_map_only


def twin(
    reference: nn.Module,
    candidate: nn.Module,
    batches: Iterable[Any],
    loss: Loss | None = None,
    *,
    autocast: torch.dtype | None = None,
    steps: int | None = 10,
    optimizers: tuple[Optimizer, Optimizer] | None = None,
    tolerance: float | None = None,
) -> Report:
    """Train two models on the same batches from the same state, and name the first place where they part.

    The reference runs under the candidate's masks and weight transforms, by plain autograd. Both models, the
    optimizers and the random state are left as they were found. A step needs several times the memory of a
    training step, and a few samples show a fault as well as many. A candidate from `fuse` is also compared with its
    own layers.

    Args:
        batches: `(input, target)` pairs. They are moved to the models' device. An input may be a tuple of
            arguments or a dict of keywords.
        loss: `loss(output, target)`. By default cross-entropy, or the mean squared error for float targets.
        autocast: The dtype to run the forward pass in, such as `torch.bfloat16`.
        steps: The most batches to take, or None for all.
        optimizers: The reference's and the candidate's, to compare their updates too.
        tolerance: The relative error allowed in one layer. By default it follows the precision.
    """
    if steps is not None and steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}.")
    pair = Pair(reference, candidate)
    device = pair.device
    if autocast is None and torch.is_autocast_enabled(device.type):
        autocast = torch.get_autocast_dtype(device.type)
    if tolerance is None:
        dtypes = {parameter.dtype for parameter in pair.reference.parameters()} | {autocast or torch.float64}
        tolerance = max(tolerance_for(dtype, device) for dtype in dtypes)
    with ExitStack() as stack:
        stack.enter_context(measuring(device))
        stack.enter_context(torch.autocast(device.type, enabled=False))
        for model in (pair.reference, pair.candidate):
            stack.enter_context(kept_model(model))
        for layer in masked_layers(pair.candidate).values():
            if layer.own_conv is not None:  # its gradient is on trial, and the guard would mend it
                release(layer.weight)
                stack.callback(guard, layer)
        for optimizer in optimizers or ():
            stack.enter_context(kept_optimizer(optimizer))
        if findings := list(compare_structure(pair)):
            return Report("Twin", "before the first step", _merge(findings))
        for number, (input, target) in enumerate(_pairs(batches, steps), 1):
            align(pair)
            run = partial(_run, input, target, loss or default_loss, device, autocast)
            findings = list(compare_fused(candidate, run, tolerance)) if isinstance(candidate, Fused) else []
            findings = Step(pair, run, tolerance).run() or findings
            if not findings:
                findings = list(update(pair, *optimizers) if optimizers else descend(pair))
            if findings:
                return Report("Twin", f"at step {number}", _merge(findings))
            pair.reference.zero_grad()
            pair.candidate.zero_grad()
    return Report("Twin", f"{count(len(pair.layers), 'layer')} agree over {count(number, 'step')}")


def default_loss(output: Any, target: Any) -> Tensor:
    """Summed over the heads, for a model that has several."""
    losses = []
    for head in tensors_in(output):
        if not isinstance(target, Tensor):
            break
        if target.is_floating_point() and target.shape == head.shape:
            losses.append(F.mse_loss(head.to(target.dtype), target))
        elif not target.is_floating_point() and head.dim() > 1 and target.shape == head.shape[:1] + head.shape[2:]:
            losses.append(F.cross_entropy(head, target.long()))
    if not losses:
        shapes = tree_map_only(Tensor, lambda tensor: tuple(tensor.shape), (output, target))
        raise ValueError(f"No standard loss fits an output of {shapes[0]} and a target of {shapes[1]}. Pass loss=.")
    return sum(losses[1:], losses[0])


def _pairs(batches: Iterable[Any], steps: int | None) -> Iterator[tuple[Any, Any]]:
    batch = None
    for batch in itertools.islice(batches, steps):
        yield split_batch(batch)
    if batch is None:
        raise ValueError("batches is empty, so nothing could be compared. Give at least one (input, target) pair.")


def _run(
    input: Any, target: Any, loss: Loss, device: torch.device, autocast: torch.dtype | None, model: nn.Module
) -> Tensor:
    # Copies, because a model may write to its input.
    input, target = tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), (input, target))
    if isinstance(input, Tensor) and input.is_floating_point():
        input = input.requires_grad_().clone()  # so that the first layer's input gradient is checked too
    with torch.autocast(device.type, autocast, enabled=autocast is not None, cache_enabled=False):
        value = loss(call(model, input), target)
    if not isinstance(value, Tensor) or value.numel() != 1:
        raise TypeError("loss(output, target) must return a tensor with one element. Take its mean.")
    return value


def _merge(findings: list[Finding]) -> tuple[Finding, ...]:
    """One finding for each cause, at the first layer that shows it. The same quantity without a cause joins it."""
    merged: list[Finding] = []
    for finding in findings:
        for index, first in enumerate(merged):
            if first.cause == finding.cause if finding.cause else first.quantity == finding.quantity:
                if finding.where not in (first.where, *first.also):
                    merged[index] = replace(first, also=(*first.also, finding.where))
                break
        else:
            merged.append(finding)
    return tuple(merged)
