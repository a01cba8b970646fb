"""What can be compared without running the models: settings, parameters and buffers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.checks.measure import mismatch, plain, rms, tolerance_for
from maskconv.checks.report import Finding
from maskconv.checks.twinning.pair import Pair, Twins, mask_of
from maskconv.conv.mask import apply_mask
from maskconv.conv.stored import has_weight, weight_holder
from maskconv.utils.private import _ConvNd


def compare_structure(pair: Pair) -> Iterator[Finding]:
    for name, (reference, candidate) in pair.modules.items():
        yield from _compare_settings(name, reference, candidate)
    theirs = dict(pair.candidate.named_modules(remove_duplicate=False))
    if lost := [twins.layer for twins in pair.parameters() if twins.candidate is None and twins.layer not in theirs]:
        cause = "layer is missing or renamed: the twin pairs layers by name"
        yield from (Finding("layer", name, "is not in the candidate", cause=cause) for name in lost)
        return
    masks = pair.masks()
    partners: dict[int, int] = {}
    for twins in pair.parameters():
        mask = masks.get(twins.layer) if twins.name == "weight" else None
        if finding := _compare_tensors(twins, "parameter", mask) or _compare_roles(twins, partners):
            yield finding
    for layer, name in pair.added_parameters():
        yield Finding("parameter", layer, f"{name} exists only in the candidate", cause=f"{name} was added")
    for twins in pair.buffers():
        if finding := _compare_tensors(twins, "buffer", None):
            yield finding


def _compare_settings(name: str, reference: nn.Module, candidate: nn.Module) -> Iterator[Finding]:
    holder = weight_holder(candidate) if has_weight(reference) else candidate
    for setting in getattr(reference, "__constants__", ()):
        ours, theirs = getattr(reference, setting, None), getattr(holder, setting, ...)
        if setting != "inplace" and _differ(ours, theirs):
            detail = f"{setting} is {theirs!r}, but {ours!r} in the reference"
            yield Finding("setting", name, detail, cause=f"{setting} was not carried over")
    if reference.training != candidate.training and not isinstance(reference, (_ConvNd, nn.Linear)):
        ours, theirs = ("train" if module.training else "eval" for module in (reference, candidate))
        detail = f"training is {candidate.training}, but {reference.training} in the reference"
        yield Finding("setting", name, detail, cause=f"the candidate is in {theirs} mode, the reference in {ours} mode")
    if has_weight(reference) and (own := mask_of(reference)) is not None:
        other = mask_of(candidate)
        if other is None and not own.all():
            yield Finding("setting", name, "only the reference has a mask", cause="mask was lost")
        elif other is not None and own.shape == other.shape and (changed := int((own != other.to(own.device)).sum())):
            detail = f"mask differs from the reference's in {changed} of {own.numel()} positions"
            yield Finding("setting", name, detail, cause="the two models have different masks")


def _differ(ours: Any, theirs: Any) -> bool:
    """Whether two settings surely differ. 1 is (1, 1); "same" may be (1, 1), which only running can tell."""
    comparable = (bool, int, float, str, tuple, list, type(None))
    if not (isinstance(ours, comparable) and isinstance(theirs, comparable)):
        return False
    if isinstance(ours, str) != isinstance(theirs, str):
        return False
    first, second = (list(value) if isinstance(value, (tuple, list)) else [value] for value in (ours, theirs))
    return first * len(second) != second * len(first)


def _compare_tensors(twins: Twins, kind: str, mask: Tensor | None) -> Finding | None:
    name, ours, theirs = twins.name, twins.reference, twins.candidate
    if theirs is None:
        return Finding(kind, twins.layer, f"{name} is missing from the candidate", cause=f"{name} was dropped")
    for attribute in ("shape", "dtype", "device"):
        if getattr(ours, attribute) != getattr(theirs, attribute):
            values = [getattr(tensor, attribute) for tensor in (theirs, ours)]
            found, wanted = map(tuple, values) if attribute == "shape" else values
            detail = f"{name} has {attribute} {found}, but {wanted} in the reference"
            return Finding(kind, twins.layer, detail, cause=f"{attribute} was not carried over")
    ours, theirs = apply_mask(plain(ours), mask), apply_mask(plain(theirs), mask)
    # A copy is exact. The allowance is for values that were computed, such as those of a trained pair.
    found = mismatch(theirs, ours, tolerance_for(ours.dtype, torch.device("cpu")) / 100)
    if found is None:
        return None
    return Finding(kind, twins.layer, f"{name} {found.detail}", found.error, _explain_values(theirs, ours, kind))


def _explain_values(theirs: Tensor, ours: Tensor, kind: str) -> str | None:
    if not ours.is_floating_point() or kind == "buffer":
        return "buffers were reset or not copied"
    if theirs.any() and torch.equal(theirs, ours * (theirs != 0)):
        return "weights are zero where no mask says so: the mask was lost or replaced after pruning"
    sizes = rms(theirs) * rms(ours)
    if not sizes or abs(float((theirs.float() * ours.float()).mean())) / sizes < max(0.2, 2 / ours.numel() ** 0.5):
        return "weights were re-initialised, not copied"
    return None


def _compare_roles(twins: Twins, partners: dict[int, int]) -> Finding | None:
    """`partners` remembers, in both directions, which tensor stood for which."""
    ours, theirs = twins.reference, twins.candidate
    assert theirs is not None
    if ours.requires_grad != theirs.requires_grad:
        detail = f"{twins.name} has requires_grad={theirs.requires_grad}, unlike the reference"
        cause = "layer is frozen" if ours.requires_grad else "a frozen layer was made trainable"
        return Finding("parameter", twins.layer, detail, cause=cause)
    if partners.setdefault(id(ours), id(theirs)) != id(theirs):
        detail = f"{twins.name} is shared with another layer only in the reference"
        return Finding("parameter", twins.layer, detail, cause="tied weights were untied")
    if partners.setdefault(id(theirs), id(ours)) != id(ours):
        detail = f"{twins.name} is shared with another layer only in the candidate"
        return Finding("parameter", twins.layer, detail, cause="separate weights were tied")
    return None
