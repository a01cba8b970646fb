"""Telling the cost of a mask from a fault of the implementation, and both from a poor recipe."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass

from maskconv.checks import Verdict
from maskconv.checks.report import count
from maskconv.comparison.series import Series


@dataclass(frozen=True)
class Published:
    """Top-1 of a network that was trained from scratch, with a stem for small images."""

    top1: float
    source: str


# From the tables in the READMEs of these GitHub repositories.
PUBLISHED = {
    (model, dataset): Published(top1, source)
    for dataset, source, figures in (
        ("cifar100", "weiaicunzai/pytorch-cifar100", {"resnet18": 75.61, "resnet34": 76.76, "resnet50": 77.39}),
        ("cifar10", "kuangliu/pytorch-cifar", {"resnet18": 93.02, "resnet50": 93.62}),
        ("cifar10", "akamaster/pytorch_resnet_cifar10", {"resnet20": 91.73, "resnet32": 92.63, "resnet56": 93.39}),
    )
    for model, top1 in figures.items()
}
_FAR_UNDER = 5.0  # points
_WIDE_GAP = 25.0  # points of train over test top-1; sound CIFAR-100 runs end near 100 and 77
_FEW_EPOCHS = 100
_SMALL_IMAGES = 64
_CIFAR_TRAINING_IMAGES = 50_000


def diagnose_loss(
    masked: Series,
    baseline: Series | None,
    reference: Series | None,
    verdict: Verdict | None,
    implementation: Verdict | None,
) -> list[str]:
    """Why `masked` is behind, if it is. `verdict` is against the baseline, `implementation` against the third arm."""
    notes = []
    if implementation is not None and _is_behind(implementation):
        fault = "Fault" if implementation.outcome == "REGRESSION" else "Possibly a fault"
        notes.append(
            f"{fault} of the implementation: it is {-implementation.difference:.2f} points behind the same mask under "
            "torch.nn.utils.prune. Try kernel=dense, and run maskconv.twin on the model to find the layer."
        )
    if baseline is None or verdict is None or not _is_behind(verdict):
        return notes
    if reference is not None and implementation is not None:
        notes += _explain_by_third_arm(baseline, reference, implementation)
    elif masked.mean("sparsity") < 0.001 and not any(
        map(masked.first.treatment.get, ("mask.transform", "mask.quadratic", "mask.teacher"))
    ):
        notes.append("The mask removes nothing, so the loss is noise or a fault of the implementation.")
    elif masked.first.treatment.get("mask.schedule", "fixed") == "fixed" and not any(
        map(masked.first.treatment.get, ("mask.start", "mask.transform", "mask.quadratic"))
    ):  # torch.nn.utils.prune does no more
        notes.append("To tell the cost of the mask from a fault of the implementation, add reference=true.")
    if empty := [name for name, density in masked.densities().items() if density == 0]:
        notes.append(f"The mask empties {count(len(empty), 'layer')}, first {empty[0]}. Try mask.budget=erk.")
    if (epoch := _parting_epoch(masked, baseline, verdict.tolerance)) is not None:
        notes.append(f"It is further behind than the tolerance from epoch {epoch} on.")
    return notes


def _is_behind(verdict: Verdict) -> bool:
    return round(verdict.difference, 10) < -verdict.tolerance


def _explain_by_third_arm(baseline: Series, reference: Series, implementation: Verdict) -> list[str]:
    shared = reference.shared_with(baseline)
    if not shared.runs:
        return []
    cost = baseline.shared_with(shared).mean("top1") - shared.mean("top1")
    figures = f"the same mask under torch.nn.utils.prune loses {cost:.2f} points"
    if _is_behind(implementation):
        return [f"Cost of the mask, besides: {figures}."] if cost > implementation.tolerance else []
    figures += f", and maskconv differs from that by {implementation.difference:+.2f}"
    if cost > implementation.tolerance:
        return [f"Cost of the mask: {figures}. Lower the sparsity, or try another score or schedule."]
    return [f"The cause is unclear: {figures}. Add seeds."]


def _parting_epoch(masked: Series, baseline: Series, tolerance: float) -> int | None:
    ours, theirs = masked.curve("top1"), baseline.curve("top1")
    epochs = [epoch for epoch in ours if epoch in theirs]
    parting = None
    for epoch in reversed(epochs):
        if theirs[epoch] - ours[epoch] <= tolerance:
            break
        parting = epoch
    return parting if len(epochs) > 1 else None


def diagnose_recipe(baseline: Series) -> tuple[str | None, tuple[str, ...]]:
    """The problem, if the baseline is far under the published figure for its model and data, and its signs."""
    result, top1 = baseline.first, baseline.mean("top1")
    model = str(result.recipe.get("model.name"))
    published = PUBLISHED.get((model, result.dataset))
    if published is None or result.generated_data or top1 >= published.top1 - _FAR_UNDER:
        return None, ()
    problem = (
        f"Recipe problem: the baseline, which has no mask, reaches {top1:.2f}%, and {model} is published at "
        f"{published.top1:.2f}% on {result.dataset} ({published.source})."
    )
    return problem, tuple(_weak_points(baseline)) or ("The config shows no known cause. Check optimizer.lr.",)


def _weak_points(baseline: Series) -> Iterator[str]:
    """A key that the result lacks is no sign of anything."""
    result = baseline.first
    recipe = result.recipe

    def number(key: str) -> float | None:
        return value if isinstance(value := recipe.get(key), (int, float)) else None

    if result.epochs == 0:
        yield "Nothing was trained. Check that model.weights suits this data, model.stem and data.resize."
        return
    side = number("data.resize") or number("data.image_size") or 32
    if recipe.get("model.stem") == "imagenet" and side <= _SMALL_IMAGES:
        remedy = "Raise data.resize" if recipe.get("model.weights") else "Use model.stem=cifar"
        yield f"The ImageNet stem on {side}-pixel images, which shrinks them to {side // 4} at once. {remedy}."
    mixes = number("augment.mixup") or number("augment.cutmix")
    if [number(f"augment.{name}") for name in ("crop", "flip", "cutout")] == [0, 0, 0] and not mixes:
        yield "No augmentation. Use augment.crop=4 augment.flip=true."
    if recipe.get("optimizer.schedule") == "constant":
        yield "No learning-rate schedule. Use optimizer.schedule=cosine."
    if number("optimizer.weight_decay") == 0:
        yield "No weight decay. Set optimizer.weight_decay."
    if result.epochs < _FEW_EPOCHS:
        yield f"Only {count(result.epochs, 'epoch')}."
    if (limit := number("data.train_limit")) and limit < _CIFAR_TRAINING_IMAGES:
        yield f"Only {limit} of the {_CIFAR_TRAINING_IMAGES} training images."
    if ends := [run.history[-1] for run in baseline.runs.values() if run.history]:
        train, test = (statistics.fmean(getattr(end, name) for end in ends) for name in ("train_top1", "top1"))
        if train - test > _WIDE_GAP:
            yield f"A wide train/test gap ({train:.1f}% against {test:.1f}%): the network memorises its images."
