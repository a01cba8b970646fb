"""Top-1 and top-5 on labelled images."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from maskconv.data.batches.feed import Job, Reader, feed
from maskconv.data.dataset import Stream
from maskconv.data.decoding.images import square
from maskconv.data.sources.folders import fold
from maskconv.data.sources.table import whole_number
from maskconv.evaluation.classifier import Classifier
from maskconv.evaluation.images import LabelledImages, labelled_images
from maskconv.export.trained import TrainedRun
from maskconv.machine.workers import default_workers
from maskconv.utils.errors import UserError
from maskconv.utils.files import StrPath

log = logging.getLogger(__name__)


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
    top1 = top5 = 0
    loss = 0.0
    batches, total = (
        input_batches(classifier.run, images, batch_size, classifier.device),
        -(-len(images.split) // batch_size),
    )
    for inputs, truth in tqdm(batches, "Evaluating", total, unit="batch", leave=False, disable=None):
        logits = classifier.logits(inputs)
        hits = logits.topk(min(5, logits.shape[1])).indices == truth[:, None]
        top1, top5 = top1 + int(hits[:, 0].sum()), top5 + int(hits.sum())
        loss += float(F.cross_entropy(logits, truth, reduction="sum"))
    count = len(images.split)
    return Accuracy(100 * top1 / count, 100 * top5 / count, loss / count, count, images.origin, images.generated)


def input_batches(
    run: TrainedRun, images: LabelledImages, batch_size: int, device: torch.device | None = None
) -> Iterator[tuple[Tensor, Tensor]]:
    """The model's inputs and its numbers for their classes, on the CPU. `device` is where the model will run."""
    split, cpu = images.split, torch.device("cpu")
    labels = model_labels(images, run.classes, exact=bool(run.data and run.data.spelling == "keep"))
    if isinstance(split, Stream):
        jobs = [Job(numbers.tolist()) for numbers in torch.arange(len(split)).split(batch_size)]
        workers = min(default_workers(device or cpu), len(jobs) // 2)
        squares = (pixels.permute(0, 3, 1, 2) for pixels in feed(Reader(split), jobs, workers, cpu))
    else:
        side = run.preprocessing.decoded_size
        squares = (torch.stack([square(image, side) for image in batch]) for batch in split.images.split(batch_size))
    return zip(map(run.preprocessing.finish, squares), labels.split(batch_size), strict=True)


def model_labels(images: LabelledImages, classes: tuple[str, ...], exact: bool = False) -> Tensor:
    """Classes are matched by name, since other data may order them otherwise or lack some.

    Unless `exact`, a name may differ in letter case, as long as that does not merge two classes of `images`.
    """
    labels = images.split.labels
    if images.classes == classes:  # where two may share a name, as in ImageNet
        return labels
    known: dict[str, list[int]] = {}
    for label, name in enumerate(classes):
        known.setdefault(_spelling(name), []).append(label)

    def matches(name: str) -> list[int]:
        alike = known.get(_spelling(name), [])
        same = [label for label in alike if not exact or whole_number(classes[label]) == whole_number(name)]
        return [label for label in same if classes[label] == name] or same

    taken: dict[int, str] = {}
    for name in (images.classes[label] for label in labels.unique().tolist()):
        if len(found := matches(name)) != 1:
            raise UserError(
                f"The class {name!r} in {images.origin} matches {len(found) or 'none'} of the model's, which are "
                f"{', '.join(classes[:10])}{' and more' if len(classes) > 10 else ''}. Rename or remove it. "
                "If these images are a copy of the model's own data set, give them with --root."
            )
        if whole_number(other := taken.setdefault(found[0], name)) != whole_number(name):
            raise UserError(
                f"{images.origin} has both {other!a} and {name!a}, which differ only in letter case or Unicode form, "
                f"and the model has the one class {classes[found[0]]!a}. Spell them alike, or remove one."
            )
        if whole_number(name) != whole_number(classes[found[0]]):
            log.warning("Taking %r for the model's class %r.", name, classes[found[0]])
    return torch.tensor([(matches(name) or [-1])[0] for name in images.classes])[labels]


def _spelling(name: str) -> str:
    return whole_number(fold(name))
