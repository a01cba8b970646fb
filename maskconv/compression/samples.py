"""Taking a model's inputs out of the user's batches. Each is copied, and stays whole: its rows may be one clip."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.utils.arguments import check_count
from maskconv.utils.calling import call, kept_random_state, tensors_in
from maskconv.utils.transfer import copy_like

# By default. Every input stays in memory, and a large one gives many patches.
_SAMPLES, _MOST_BYTES = 2048, 1.5e8


def read_inputs(batches: Iterable[Any], samples: int | None, model: nn.Module | None = None) -> list[Any]:
    """The inputs of the first batches, until they hold `samples`. Of an (input, target) pair, the target is dropped.

    A list or tuple may be several arguments or one list of images. `model` is run to tell which.
    """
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
        input = _with_tensors(input, lambda tensor: tensor.detach().clone())  # a loader may refill its buffers
        if model is not None and type(input) in (list, tuple):
            input = type(inputs[0])(input) if inputs else _as_model_takes(input, model)
        inputs.append(input)
        samples, room = samples - sample_count(input), room - sum(tensor.nbytes for tensor in tensors_in(input))
        if samples <= 0 or room <= 0:
            break
    if not inputs:
        raise ValueError("batches is empty. Give about 2,000 inputs like those that the model will meet.")
    return inputs


def _as_model_takes(input: list[Any] | tuple[Any, ...], model: nn.Module) -> Any:
    """A DataLoader collates arguments into a list, and a detector's `collate_fn` puts images into a tuple."""
    other = tuple(input) if isinstance(input, list) else list(input)
    for form in (input, other):
        with suppress(Exception):
            run(model, form)
            return form
    return input


def sample_count(input: Any) -> int:
    """Detectors take a list of images. All other inputs have the batch first."""
    return len(input) if isinstance(input, list) else next((len(x) for x in tensors_in(input) if x.ndim), 1)


def batches_for(inputs: list[Any], amount: float, size: Callable[[Any], float] = sample_count) -> int:
    """How many of the first `inputs` it takes to reach `amount`, by default of samples."""
    return min(len(inputs), 1 + sum(total < amount for total in itertools.accumulate(map(size, inputs))))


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


def joined(inputs: list[Any], least: int) -> Iterator[Any]:
    """Plain tensors of one shape are joined until they hold `least` samples."""
    for shape, group in itertools.groupby(inputs, lambda input: input.shape[1:] if isinstance(input, Tensor) else None):
        alike = list(group)
        if shape is None:
            yield from alike
            continue
        while alike:
            count = batches_for(alike, least)
            count = len(alike) if sum(map(len, alike[count:])) < least / 2 else count
            yield torch.cat(alike[:count])
            del alike[:count]


def for_model(input: Any, model: nn.Module) -> Any:
    """A copy, which the model may change in place, on its device and in its dtype."""
    like = next(model.parameters(), torch.empty(0))
    return _with_tensors(input, lambda tensor: copy_like(tensor, like))


def run(model: nn.Module, input: Any, context: AbstractContextManager[Any] | None = None) -> Any:
    """The model's output. Every run starts from the same random state, so that two can be compared."""
    input = for_model(input, model)
    with kept_random_state(*(tensor.device for tensor in tensors_in(input))), context or nullcontext():
        return call(model, input)


def _with_tensors(input: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return copy.deepcopy(input, {id(tensor): change(tensor) for tensor in tensors_in(input)})
