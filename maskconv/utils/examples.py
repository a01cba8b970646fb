"""Running a model on an example without leaving a trace, and comparing outputs."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.utils.arguments import check_module
from maskconv.utils.calling import call, kept_random_state, tensors_in

Example = Tensor | Sequence[Any] | Mapping[str, Any]
"""A model's input, a tuple of its positional arguments, or a dict of its keyword arguments."""


def map_floats(function: Callable[[Tensor], Tensor], example: Any) -> Any:
    """`example` with `function` applied to each of its floating-point tensors."""
    if isinstance(example, Tensor):
        return function(example) if example.is_floating_point() else example
    if isinstance(example, Mapping):
        return {key: map_floats(function, value) for key, value in example.items()}
    if type(example) in (list, tuple):
        return type(example)(map_floats(function, item) for item in example)
    return example


def outputs_on(model: nn.Module, examples: Iterable[Example]) -> list[Tensor]:
    """All output tensors of `model` in evaluation mode. It gets copies, since it may change its input in place."""
    with evaluating(model):
        return tensors_in([call(model, map_floats(torch.clone, example)) for example in examples])


def relative_difference(found: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """The largest error as a share of its tensor's largest value. It is infinite for other shapes or a new NaN."""
    if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
        return math.inf
    worst = 0.0
    for ours, theirs in zip(found, expected, strict=True):
        ours, theirs = (tensor.cpu().to(torch.promote_types(tensor.dtype, torch.float64)) for tensor in (ours, theirs))
        differs = (ours != theirs) & ~(ours.isnan() & theirs.isnan())
        if differs.any():
            error = (ours - theirs)[differs].abs().max() / theirs.abs().nan_to_num(0, 0).max()
            worst = max(worst, float(error.nan_to_num(math.inf, math.inf)))
    return worst


def check_arguments(model: nn.Module, example: Example) -> None:
    check_module(model)
    if not tensors_in(example):
        raise TypeError(
            f"The example input must hold a tensor, such as torch.randn(1, 3, 32, 32), not only {example!r:.60}."
        )


def check_other_inputs(examples: Sequence[Example]) -> None:
    if not isinstance(examples, list | tuple) or not all(map(tensors_in, examples)):
        raise TypeError(f"other_inputs must be a list of example inputs, not {examples!r:.60}.")


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients. Each module's mode and the random state are as before afterwards."""
    modes = {module: module.training for module in model.modules()}
    try:
        for module in modes:
            module.training = False
        with kept_random_state(*(parameter.device for parameter in model.parameters())), torch.no_grad():
            yield
    finally:
        for module, mode in modes.items():
            module.training = mode
