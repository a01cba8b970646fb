"""Writing the result of a user's own training loop, for `maskconv compare`."""

import hashlib
import itertools
import json
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.runs.results import FORMAT_VERSION, RESULT_FILE, LayerRecord, WrongValue, as_result, settings_in
from maskconv.surgery import summary
from maskconv.utils.calling import tensors_in
from maskconv.utils.examples import Example
from maskconv.utils.files import StrPath, write_text

_ROUNDING = 0.5  # points, as top1 may be a whole number


def save_result(
    output: StrPath,
    model: nn.Module,
    example_input: Example,
    *,
    mask: str,
    seed: int,
    dataset: str,
    epochs: int,
    top1: float,
    correct: Tensor | Sequence[bool] | None = None,
    top5: float | None = None,
    validation_top1: float | None = None,
    history: Iterable[Mapping[str, float]] = (),
    recipe: Mapping[str, Any] | None = None,
    seconds: float = 0.0,
    tolerance: float = 1.0,
    generated_data: bool = False,
) -> Path:
    """Write one run's `result.json` into a folder of its own under `output`, and return that folder.

    Sparsity and live MACs are counted from `model`. Accuracies are in percent.

    Args:
        example_input: A batch of one image.
        mask: "stock" for the baseline. Names that differ only in a last number, as "mine_90" does, are one method.
        correct: For each test image, whether the model got it right. Every run must have them in the same order.
        history: For each epoch, any of top1, top5, validation_top1, train_top1, train_loss, test_loss and seconds.
        recipe: The settings that a run must share with its baseline, besides `dataset` and `epochs`.
        tolerance: Points of top-1 that this run may lose against its baseline.
    """
    if (inputs := tensors_in(example_input)) and inputs[0].shape[:1] != (1,):
        raise ValueError(f"example_input has shape {tuple(inputs[0].shape)}. Give a batch of one, as in images[:1].")
    recipe, answers = dict(recipe or {}), None
    if correct is not None:
        answers = _answers(correct, float(top1))
        recipe["data.test_images"] = len(answers)
    counts = summary(model, example_input)
    layers = [LayerRecord(one.name, one.weights, one.live_weights) for one in counts.layers.values() if one.shape[2:]]
    sparsity = (
        1 - sum(layer.live for layer in layers) / sum(layer.weights for layer in layers) if layers else counts.sparsity
    )
    contents = {
        "format_version": FORMAT_VERSION,
        "mask": mask,
        "seed": seed,
        "dataset": dataset,
        "generated_data": generated_data,
        "epochs": epochs,
        "top1": top1,
        "top5": top5,
        "validation_top1": validation_top1,
        "sparsity": sparsity,
        "macs": counts.live_macs,
        "seconds": seconds,
        "images_per_second": 0.0,
        "device": next(model.parameters()).device.type,
        "tolerance": tolerance,
        "recipe": recipe,
        "correct": answers,
        "history": [{"epoch": epoch, **record} for epoch, record in enumerate(history, 1)],
        "layers": list(map(asdict, layers)),
    }
    text = json.dumps(contents, indent=2, default=_plain) + "\n"
    try:
        result = as_result(json.loads(text))
    except WrongValue as error:
        raise ValueError(f"save_result was given {error}.") from None
    settings = settings_in(result.recipe)
    identity = json.dumps([dataset, mask, result.epochs, settings, round(sparsity, 2)], sort_keys=True)
    name = re.sub(r"[^\w-]+", "_", f"{dataset}-{mask}"[:60])
    stem = f"{name}-seed{result.seed}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    first = folder = Path(output).expanduser() / stem
    numbers = itertools.count(2)
    # To refuse would lose this result, and to overwrite would lose the other.
    while (path := folder / RESULT_FILE).exists() and path.read_text(encoding="utf-8", errors="replace") != text:
        folder = first.with_name(f"{stem}-{next(numbers)}")
    write_text(path, text)
    if folder != first:
        warnings.warn(
            f"{first} holds another result of this mask, seed and recipe, so this one is in {folder}. "
            "Delete one of them before you compare, or say in `recipe` how they differ.",
            stacklevel=2,
        )
    return folder


def _answers(correct: Tensor | Sequence[bool], top1: float) -> str:
    hits = torch.as_tensor(correct)
    if hits.dim() != 1 or not len(hits) or not ((hits == 0) | (hits == 1)).all():
        raise ValueError("correct must have one true or false for each test image, as `predictions == labels` does.")
    if abs((share := 100 * int(hits.count_nonzero()) / len(hits)) - top1) > _ROUNDING:
        raise ValueError(f"correct has {share:.2f}% right, but top1 is {top1:g}. Give both for the same test images.")
    return "".join(map(str, hits.int().tolist()))


def _plain(value: Any) -> Any:
    """For tensors, NumPy's numbers and paths. Other objects' text may hold an address, so no runs would pair."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    raise TypeError(
        f"A result holds numbers, text, lists and dicts, not a {type(value).__name__}. Give its name instead."
    )
