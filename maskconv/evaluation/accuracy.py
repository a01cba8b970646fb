"""Top-1 and top-5 on labelled images."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from maskconv.data import Split
from maskconv.data.batches.feed import Job, Reader, default_workers, feed
from maskconv.data.dataset import Stream
from maskconv.data.decoding.images import square
from maskconv.data.sources.folders import fold
from maskconv.data.sources.table import whole_number
from maskconv.evaluation.classifier import Classifier
from maskconv.evaluation.images import LabelledImages, labelled_images
from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath


@dataclass(frozen=True)
class Accuracy:
    """`top1` and `top5` are in percent, and `loss` is the cross-entropy. `data` says which images were used."""

    top1: float
    top5: float
    loss: float
    images: int
    data: str
    generated_data: bool


def evaluate(
    classifier: Classifier,
    data: StrPath | None = None,
    *,
    root: StrPath | None = None,
    limit: int | None = None,
    batch_size: int = 64,
    run_code: bool = False,
) -> Accuracy:
    """On the run's own test set, or on `data`: a path of labelled images, or a name that `data.name` takes.

    `root` and `limit` replace the run's `data.root` and `data.test_limit`. Without `run_code`, a data set of the user's
    own is imported only if `data` names it.
    """
    images = labelled_images(classifier.run, data, root, limit, run_code)
    labels = _model_labels(images, classifier.run.classes).split(batch_size)
    top1 = top5 = 0
    loss = 0.0
    batches = zip(_squares(images.split, classifier, batch_size), labels, strict=True)
    for squares, truth in tqdm(batches, "Evaluating", len(labels), unit="batch", leave=False, disable=None):
        logits = classifier(squares)
        hits = logits.topk(min(5, logits.shape[1])).indices == truth[:, None]
        top1, top5 = top1 + int(hits[:, 0].sum()), top5 + int(hits.sum())
        loss += float(F.cross_entropy(logits, truth, reduction="sum"))
    count = len(images.split)
    return Accuracy(100 * top1 / count, 100 * top5 / count, loss / count, count, images.origin, images.generated)


def _model_labels(images: LabelledImages, classes: tuple[str, ...]) -> Tensor:
    """Classes are matched by name, since other data may order them otherwise or lack some."""
    labels = images.split.labels
    if images.classes == classes:  # where two may share a name, as in ImageNet
        return labels
    known: dict[str, list[int]] = {}
    for label, name in enumerate(classes):
        known.setdefault(_spelling(name), []).append(label)

    def matches(name: str) -> list[int]:
        alike = known.get(_spelling(name), [])
        return [label for label in alike if classes[label] == name] or alike

    for name in (images.classes[label] for label in labels.unique().tolist()):
        if len(found := matches(name)) != 1:
            raise UserError(
                f"The class {name!r} in {images.origin} matches {len(found) or 'none'} of the model's, which are "
                f"{', '.join(classes[:10])}{' and more' if len(classes) > 10 else ''}. Rename or remove it. "
                "If these images are a copy of the model's own data set, give them with --root."
            )
    return torch.tensor([(matches(name) or [-1])[0] for name in images.classes])[labels]


def _spelling(name: str) -> str:
    return whole_number(fold(name))


def _squares(split: Split, classifier: Classifier, batch_size: int) -> Iterator[Tensor]:
    side = classifier.run.preprocessing.decoded_size
    if not isinstance(split, Stream):
        return (torch.stack([square(image, side) for image in batch]) for batch in split.images.split(batch_size))
    jobs = [Job(numbers.tolist()) for numbers in torch.arange(len(split)).split(batch_size)]
    workers = min(default_workers(classifier.device), len(jobs) // 2)
    return (images.permute(0, 3, 1, 2) for images in feed(Reader(split), jobs, workers, torch.device("cpu")))
