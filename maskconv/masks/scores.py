"""Scores say how much each weight matters. The highest stay.

A score is a function from one layer's weight to a tensor of its shape. It gets more by naming further parameters:

- `gradient`: of the mean loss over the batches.
- `squared_gradient`: the mean over the batches of each one's squared gradient.
- `hessian_gradient`: the Hessian of the mean loss times its gradient.
- `flow`: the gradient of the summed output for an input of ones, with every parameter made positive.
- `noise_gradient`: of a random projection of the output, for noise as input, with batch norms in training mode.
- `generator`, `layer`, `name`: a CPU `torch.Generator`, the module and its name.
"""

import inspect
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

Score = Callable[..., Tensor]

FROM_DATA = ("gradient", "squared_gradient", "hessian_gradient")
_AVAILABLE = (*FROM_DATA, "flow", "noise_gradient", "generator", "layer", "name")


class Needs(NamedTuple):
    """How a score is to be used, beyond what its parameters ask for. It decorates the score."""

    iterations: int = 1  # unless the caller gives a number
    temperature: float = 1.0  # divides the logits in the default loss
    copy: bool = True  # of the weight, for a score that could work in place
    whole_units: bool = False  # is called on a pattern's units, instead of being averaged over each

    def __call__(self, score: Score) -> Score:
        score.needs = self  # type: ignore[attr-defined]
        return score


@Needs(copy=False)
def magnitude(weight: Tensor) -> Tensor:
    """Han et al. 2015."""
    return weight.abs()


# Means of many draws all lie near one half, so a global ranking would sort the layers by their units' size.
@Needs(whole_units=True)
def random(weight: Tensor, generator: torch.Generator) -> Tensor:
    """Drawn on the CPU, so that a seed gives the same mask on every device."""
    return torch.rand(weight.shape, generator=generator, dtype=torch.float32, device="cpu")


def lamp(weight: Tensor) -> Tensor:
    """Lee et al. 2021: a weight's square, as a share of the squares of all in its layer that are at least as large."""
    squares, order = weight.abs().flatten().square().sort(descending=True, stable=True)
    shares = (squares / squares.cumsum(0)).nan_to_num(0.0)
    return torch.empty_like(shares).scatter_(0, order, shares).view(weight.shape)


def snip(weight: Tensor, gradient: Tensor) -> Tensor:
    """Lee et al. 2019: the size of the loss's derivative with respect to a gate on the weight."""
    return (weight * gradient).abs()


@Needs(temperature=200.0)  # as in its authors' code
def grasp(weight: Tensor, hessian_gradient: Tensor) -> Tensor:
    """Wang et al. 2020, who remove the highest -w·Hg: the weights whose loss reduces the gradient's norm least."""
    return weight * hessian_gradient


@Needs(iterations=100)
def synflow(weight: Tensor, flow: Tensor) -> Tensor:
    """Tanaka et al. 2020: the summed strength of all paths through the weight."""
    return weight.abs() * flow.abs()


def taylor(weight: Tensor, squared_gradient: Tensor) -> Tensor:
    """Molchanov et al. 2019: the squared first-order change of the loss, averaged over the batches."""
    return weight.square() * squared_gradient


@Needs(copy=False)
def noise_taylor(weight: Tensor, noise_gradient: Tensor) -> Tensor:
    """Taylor's score without data. Unlike magnitude, it sees a batch norm's scale and shift.

    The second term is too small to count, except where the gradient is zero, as behind a zeroed norm.
    """
    return (weight * noise_gradient).square() + 2.0**-100 * weight.abs()


SCORES: dict[str, Score] = {
    "magnitude": magnitude,
    "random": random,
    "lamp": lamp,
    "snip": snip,
    "grasp": grasp,
    "synflow": synflow,
    "taylor": taylor,
    "noise_taylor": noise_taylor,
}


def requests_of(score: Score) -> tuple[str, ...]:
    """What `score` asks for after the weight."""
    try:
        parameters = list(inspect.signature(score).parameters.values())[1:]
    except ValueError:  # torch's own functions have no signature
        return ()
    for parameter in parameters:
        variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name not in _AVAILABLE and parameter.default is parameter.empty and not variadic:
            raise TypeError(
                f"The score asks for {parameter.name!r}. After the weight, it can ask for {', '.join(_AVAILABLE)}."
            )
    return tuple(parameter.name for parameter in parameters if parameter.name in _AVAILABLE)
