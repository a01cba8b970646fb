"""Writing the result of a user's own training loop, for `maskconv compare`."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.runs.results import FORMAT_VERSION, RESULT_FILE, LayerRecord, WrongValue, as_result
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
    text = json.dumps(contents, indent=2, default=_plain)
    try:
        result = as_result(json.loads(text))
    except WrongValue as error:
        raise ValueError(f"save_result was given {error}.") from None
    # With the sparsity in it, a second sparsity under the same name does not overwrite the first.
    identity = json.dumps([dataset, mask, result.epochs, result.recipe, round(sparsity, 2)], sort_keys=True)
    name = re.sub(r"[^\w-]+", "_", f"{dataset}-{mask}"[:60])
    folder = Path(output).expanduser() / f"{name}-seed{result.seed}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}"
    write_text(folder / RESULT_FILE, text + "\n")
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
