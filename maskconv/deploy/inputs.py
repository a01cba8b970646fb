"""Dealing the user's inputs into those that fit a candidate, those that choose one, and those that confirm it."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.compression.samples import read_inputs, sample_count
from maskconv.deploy.exporting import as_one
from maskconv.utils.calling import tensors_in
from maskconv.utils.private import tree_map_only
from maskconv.utils.transfer import copy_like

_SAMPLES, _MOST_BYTES, _FEWEST = 6144, 1e9, 48
_LARGEST_BATCH, _BATCH_BYTES = 64, 1e7  # 16 images of 224 pixels


@dataclass(frozen=True)
class Part:
    batches: list[Any]
    labels: Tensor | None = None

    @property
    def count(self) -> int:
        return sum(map(sample_count, self.batches))


@dataclass(frozen=True)
class Inputs:
    """`timed` is one batch of the size that counts. Under a metric, all inputs fit, and none choose or confirm."""

    fitting: Part
    choosing: Part
    confirming: Part
    timed: Any

    @property
    def example(self) -> Any:
        return _take(self.timed, torch.tensor([0, -1]))

    def digest(self) -> str:
        parts = self.fitting, self.choosing, self.confirming
        return digest_of([*tensors_in([(part.batches, part.labels) for part in parts]), *tensors_in(self.timed)])


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(f"{tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def samples_needed(max_loss: float) -> int:
    """Two thirds of the inputs judge. If none of n answers changes, up to 3 in n may still do so, at 95% confidence."""
    return max(math.ceil(1.5 * 300 / max_loss), _FEWEST)


def samples_wanted(max_loss: float, bytes_each: float) -> int:
    return max(min(_SAMPLES, int(_MOST_BYTES / bytes_each)), samples_needed(max_loss))


def deal(
    model: nn.Module, batches: Iterable[Any], max_loss: float, batch_size: int | None, samples: int | None, judged: bool
) -> Inputs:
    """Shuffle the first inputs of `batches` into thirds. Unless they are to be `judged`, targets are not read."""
    if isinstance(batches, Tensor) or not isinstance(batches, Iterable):
        read_inputs(batches, None)  # says what is wrong with it
    rest, targets = iter(batches), []
    seen = list(itertools.islice(rest, 1))
    (first,) = read_inputs(seen, None, model)
    if isinstance(first, list):
        raise ValueError("The model takes a list of images. For ONNX, wrap it in a module that takes one batch tensor.")
    bytes_each = sum(tensor.nbytes for tensor in tensors_in(first)) / sample_count(first)
    samples = samples or (samples_wanted(max_loss, bytes_each) if judged else None)

    def noting_targets() -> Iterator[Any]:
        for batch in itertools.chain(seen, rest):
            if judged and isinstance(batch, tuple | list) and len(batch) > 1:
                targets.append(_as_labels(batch[1]))
            yield batch

    joined = as_one(read_inputs(noting_targets(), samples, model))
    count = sample_count(joined)
    if judged and count < samples_needed(max_loss):
        raise ValueError(
            f"A loss of {max_loss:g} points cannot be told from chance on {count} inputs. It takes at least "
            f"{samples_needed(max_loss)}. Give more inputs, or allow a larger loss."
        )
    labels = torch.cat(targets) if targets else None
    if labels is not None and len(labels) != count:
        raise ValueError(f"{count} inputs have {len(labels)} labels. Give one for each input, or none at all.")
    order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
    size = max(2, min(_LARGEST_BATCH, int(_BATCH_BYTES / bytes_each)))

    def part(rows: Tensor) -> Part:
        return Part([_take(joined, each) for each in rows.split(size)], None if labels is None else labels[rows])

    fitting, choosing, confirming = map(part, order.tensor_split(3)) if judged else (part(order), Part([]), Part([]))
    return Inputs(fitting, choosing, confirming, _take(joined, torch.arange(batch_size or sample_count(first)) % count))


def _as_labels(target: Any) -> Tensor:
    if not isinstance(target, Tensor) or target.is_floating_point() or target.ndim != 1:
        raise ValueError(
            "A target must be a tensor with one class number for each input. For other targets, give a metric, or "
            "pass the inputs alone."
        )
    return target.to("cpu", torch.int64, copy=True)


def _take(joined: Any, rows: Tensor) -> Any:
    """In float32 on the CPU, as a file takes them."""
    return tree_map_only(Tensor, lambda tensor: copy_like(tensor[rows], torch.empty(0)).contiguous(), joined)
