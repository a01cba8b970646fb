"""Moving both models on to the next step."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.optim import Optimizer

from maskconv.checks.measure import mismatch, plain, rms, tolerance_for
from maskconv.checks.report import Finding
from maskconv.checks.twinning.pair import Pair, Twins
from maskconv.conv.mask import apply_mask

_STEP_LENGTH = 0.05


@torch.no_grad()
def align(pair: Pair) -> None:
    """Copy the candidate's state to the reference. The candidate, which is under test, is never written to."""
    for twins in (*pair.parameters(), *pair.buffers()):
        if twins.candidate is not None and not torch.equal(twins.reference, twins.candidate):
            twins.reference.copy_(twins.candidate)


@torch.no_grad()
def descend(pair: Pair) -> Iterator[Finding]:
    """Take one short step of gradient descent, which cannot diverge, after checking that nothing else took one."""
    masks = pair.masks()
    for twins in pair.parameters():
        ours, theirs = _live_values(twins, masks)
        if found := mismatch(theirs, ours, tolerance_for(ours.dtype, ours.device) / 100):
            cause = "the forward or backward pass writes to the parameter"
            yield Finding("update", twins.layer, f"{twins.name} {found.detail}", found.error, cause)
    gradients = {
        parameter: plain(parameter.grad) for parameter in pair.candidate.parameters() if parameter.grad is not None
    }
    norm = torch.nn.utils.get_total_norm(list(gradients.values()))
    if norm.isfinite():
        rate = _STEP_LENGTH / max(float(norm), 1)
        for parameter, gradient in gradients.items():
            parameter.sub_(gradient, alpha=rate)


@torch.no_grad()
def update(pair: Pair, ours: Optimizer, theirs: Optimizer) -> Iterator[Finding]:
    """Step both optimizers on the candidate's gradients: Adam would make much of a difference in rounding."""
    masks = pair.masks()
    parameters = list({id(twins.reference): twins for twins in pair.parameters()}.values())
    before = [_live_values(twins, masks)[0].clone() for twins in parameters]
    for twins in parameters:
        if twins.candidate is not None and twins.candidate.grad is not None and twins.reference.grad is not None:
            twins.reference.grad.copy_(twins.candidate.grad)
    ours.step()
    theirs.step()
    known = {id(parameter) for group in theirs.param_groups for parameter in group["params"]}
    for twins, start in zip(parameters, before, strict=True):
        expected, actual = (values - start for values in _live_values(twins, masks))
        tolerance = tolerance_for(start.dtype, start.device)
        # An update is no more exact than the parameter that it is added to.
        if found := mismatch(actual, expected, tolerance, rms(start) * torch.finfo(start.dtype).eps / tolerance):
            cause = "the optimizers differ in their settings or state"
            if id(twins.candidate) not in known:
                cause = "the optimizer does not hold this parameter: it was built before the layer was replaced"
            yield Finding("update", twins.layer, f"{twins.name} {found.detail}", found.error, cause)


def _live_values(twins: Twins, masks: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    assert twins.candidate is not None
    mask = masks.get(twins.layer) if twins.name == "weight" else None
    return apply_mask(plain(twins.reference), mask), apply_mask(plain(twins.candidate), mask)
