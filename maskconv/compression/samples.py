"""Taking a model's inputs out of the user's batches."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.utils.arguments import check_count
from maskconv.utils.calling import tensors_in
from maskconv.utils.transfer import copy_like

# Input elements in one piece: 14 images of 224 pixels, whose backward pass through ResNet50 takes about 1 GB.
_PIECE = 2**21
# By default. Every input stays in memory several times over, and a large one gives many patches.
_SAMPLES, _MOST_BYTES = 2048, 1.5e8


def read_inputs(batches: Iterable[Any], samples: int | None) -> list[Any]:
    """The inputs of the first batches, until they hold `samples`. Of an (input, target) pair, the target is dropped."""
    samples, room = (_SAMPLES, _MOST_BYTES) if samples is None else (check_count("samples", samples), math.inf)
    if isinstance(batches, Tensor) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must yield inputs or (input, target) pairs, and is a {type(batches).__name__}. "
            "Pass a DataLoader, or write [images] for a single batch."
        )
    inputs: list[Any] = []
    for batch in batches:
        input = batch[0] if isinstance(batch, tuple | list) and batch else batch
        if not tensors_in(input):
            raise TypeError(f"A batch must hold a tensor, not only {input!r:.60}.")
        if not sample_count(input):
            continue
        if not all(tensor.isfinite().all() for tensor in tensors_in(input)):
            raise ValueError(f"Batch {len(inputs)} holds NaN or infinite values. Leave it out.")
        inputs.append(input[:samples] if isinstance(input, Tensor) else input)
        samples, room = samples - sample_count(input), room - sum(tensor.nbytes for tensor in tensors_in(input))
        if samples <= 0 or room <= 0:
            break
    if not inputs:
        raise ValueError("batches is empty. Give about 2,000 inputs like those that the model will meet.")
    return inputs


def sample_count(input: Any) -> int:
    """Detectors take a list of images. All other inputs have the batch first."""
    return len(input) if isinstance(input, list) else next((len(x) for x in tensors_in(input) if x.ndim), 1)


@contextmanager
def explaining_batches() -> Iterator[None]:
    """Around a run of the model. If that fails, the usual cause is a batch that was meant to be read another way."""
    try:
        yield
    except Exception as error:
        raise ValueError(
            f"The model fails on these batches ({type(error).__name__}: {error}). Each must be a whole batch: "
            "the model's input alone, or a tuple or list that starts with it. Write (images,) for a list of images."
        ) from error


def in_pieces(inputs: list[Any]) -> Iterator[Any]:
    """Plain tensors are joined and split to one size, so that time and memory do not depend on the loader's."""
    for shape, alike in itertools.groupby(inputs, lambda input: input.shape[1:] if isinstance(input, Tensor) else None):
        if shape is None:
            yield from alike
        else:
            joined = torch.cat(list(alike))
            yield from joined.tensor_split(max(1, min(math.ceil(joined.numel() / _PIECE), len(joined) // 2)))


def for_model(input: Any, model: nn.Module) -> Any:
    """A copy, which the model may change in place, on its device and in its dtype."""
    return copy_like(input, next(model.parameters(), torch.empty(0)))
