"""How many points of top-1 a smaller classifier loses, with labels or without."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.samples import for_model, read_inputs
from maskconv.deploy.runtimes import OnnxModel
from maskconv.utils.examples import outputs_on
from maskconv.utils.files import StrPath

# How far the second logit of a calibrated classifier lies above the third, on average: usually, and in extreme cases.
_USUAL_GAP, _POSSIBLE_GAP = (1.0, 1.5), (0.65, 2.5)


@dataclass(frozen=True)
class Loss:
    """Points of top-1 lost, with an interval of at least 95%. Unless it is `labelled`, it is an estimate."""

    loss: float
    interval: tuple[float, float]
    samples: int
    labelled: bool

    def __str__(self) -> str:
        basis = "by the labels of" if self.labelled else "estimated without labels from"
        low, high = self.interval
        return f"{self.loss:.2f} points of top-1 lost ({low:.2f} to {high:.2f}), {basis} {self.samples:,} inputs"


def estimate_loss(dense: nn.Module | StrPath, smaller: nn.Module | StrPath, batches: Iterable[Any]) -> Loss:
    """The points of top-1 that the classifier `smaller` loses against `dense`. Either may be a module or an ONNX file.

    With (input, label) pairs, it is the true difference. With inputs alone it is an estimate: where the answers differ,
    the dense model's probabilities say how much less likely the new one is to be right.
    """
    if isinstance(batches, Tensor):
        raise TypeError("batches must yield inputs or (input, label) pairs. Write [images] for a single batch.")
    models = [model if isinstance(model, nn.Module) else OnnxModel(model) for model in (dense, smaller)]
    scores: list[list[Tensor]] = []
    targets: list[Tensor] = []
    for batch in batches:
        (input,) = read_inputs([batch], None, models[0])
        scores.append([_scores_of(model, input) for model in models])
        if isinstance(batch, tuple | list) and len(batch) > 1 and batch[1] is not None:
            targets.append(_as_labels(batch[1], scores[-1][0]))
    if not scores:
        raise ValueError("batches is empty. Give a few thousand inputs like those that the model will meet.")
    if 0 < len(targets) < len(scores):
        raise ValueError("Only some of the batches have labels. Give them for all, or for none.")
    first, second = map(torch.cat, zip(*scores, strict=True))
    labels = torch.cat(targets) if targets else None
    if labels is not None and not beats_chance(first, labels):
        warnings.warn(
            "The dense model does no better on these labels than chance, so even a ruined model would lose nothing. "
            "Check the order of the classes, or leave the labels out.",
            stacklevel=2,
        )
    return loss_from_logits(first, second, labels)


def loss_from_logits(dense: Tensor, smaller: Tensor, labels: Tensor | None = None) -> Loss:
    """As `estimate_loss`, from both models' logits or probabilities, as (sample, class)."""
    if dense.shape != smaller.shape:
        raise ValueError(f"The models give {dense.shape[1]} and {smaller.shape[1]} classes. Compare like with like.")
    before, after = dense.argmax(1, keepdim=True), smaller.argmax(1, keepdim=True)
    if labels is not None:
        low, loss, high = _mean_and_bounds((before[:, 0] == labels).double() - (after[:, 0] == labels).double())
    elif not 0 < (gap := _gap(logits := _as_logits(dense))) < math.inf:  # at worst, every changed answer was right
        low, (_, loss, high) = 0.0, _mean_and_bounds((before != after).double())
    else:
        gaps = _POSSIBLE_GAP[0], min(max(gap, _USUAL_GAP[0]), _USUAL_GAP[1]), _POSSIBLE_GAP[1]
        beliefs = ((logits * (wanted / gap)).softmax(1) for wanted in gaps)
        (low, _, _), (_, loss, _), (_, _, high) = (
            _mean_and_bounds(belief.gather(1, before) - belief.gather(1, after)) for belief in beliefs
        )
    return Loss(loss, (low, high), len(dense), labels is not None)


def beats_chance(logits: Tensor, labels: Tensor) -> bool:
    """Whether there are clearly more right answers than shuffled labels would give."""
    answers, classes = logits.argmax(1), logits.shape[1]
    pairs = float(answers.bincount(minlength=classes).double() @ labels.bincount(minlength=classes).double())
    chance = pairs / len(labels)
    return int((answers == labels).sum()) > chance + 3 * math.sqrt(chance * (1 - chance / len(labels)))


def _as_logits(scores: Tensor) -> Tensor:
    are_probabilities = scores.min() >= 0 and (scores.sum(1) - 1).abs().max() < 0.01
    return scores.double().log() if are_probabilities else scores.double()


def _gap(logits: Tensor) -> float:
    """It shows whether the model is too sure or too unsure, and hardly depends on how often it is right."""
    return -float(logits.topk(3).values[:, 1:].diff().mean()) if logits.shape[1] > 2 else math.nan


def _mean_and_bounds(losses: Tensor) -> tuple[float, float, float]:
    """In points, as (low, mean, high). Two more changed answers are assumed, so that seeing none proves little."""
    mean = float(losses.mean())
    margin = 1.96 * math.sqrt(float((losses - mean).square().sum()) + 2) / len(losses)
    return 100 * max(mean - margin, -1), 100 * mean, 100 * min(mean + margin, 1)


def _scores_of(model: nn.Module, input: Any) -> Tensor:
    outputs = outputs_on(model, [for_model(input, model)])
    if len(outputs) != 1 or outputs[0].ndim != 2 or outputs[0].shape[1] < 2:
        shapes = ", ".join(str(tuple(output.shape)) for output in outputs)
        raise ValueError(
            f"A classifier gives one tensor of (sample, class), and this model gives {shapes}. "
            "For another task, compute your own metric; maskconv.OnnxModel runs a file."
        )
    if outputs[0].isnan().any():
        raise ValueError("A model gives NaN for these inputs. Check its weights and the inputs' scale.")
    return outputs[0].cpu().float()


def _as_labels(target: Any, scores: Tensor) -> Tensor:
    """From class numbers, or from a row of probabilities for each sample."""
    advice = f"Give each input's class as a number from 0 to {scores.shape[1] - 1}, or leave the labels out."
    try:
        labels = torch.as_tensor(target).cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"The labels are {target!r:.60}. {advice}") from error
    labels = labels.float().argmax(1) if labels.shape == scores.shape else labels.flatten()
    if len(labels) != len(scores) or not torch.isin(labels.double(), torch.arange(scores.shape[1]).double()).all():
        raise ValueError(f"The labels for {len(scores)} inputs are {labels.tolist()!r:.60}. {advice}")
    return labels.long()
