"""Naming the mistake that reproduces a convolution's wrong values."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from maskconv.checks.measure import mismatch, rms, widen
from maskconv.checks.problem import INPUT_GRADIENT, OUTPUT, WEIGHT_GRADIENT, Problem


@dataclass(frozen=True)
class Mistake:
    """`commit(problem)` gives the fields of the problem that code with this mistake really solves.

    `backward_only` words the cause for a gradient, when the output is right.
    """

    cause: str
    commit: Callable[[Any], dict[str, Any]]
    backward_only: Mapping[str, str] = field(default_factory=dict)


def _kernel(change: Callable[[Tensor], Tensor]) -> Callable[[Problem], dict[str, Any]]:
    """A rearrangement of the masked kernel. It must be its own inverse, to take the weight gradient back."""
    return lambda p: {"weight": change(p.weight), "mask": None if p.mask is None else change(p.mask), "undo": change}


def _only(tensor: Tensor, index: int) -> Tensor:
    kept = torch.zeros_like(tensor)
    kept[index] = tensor[index]
    return kept


STALE_MASK = "mask is stale or misapplied: another mask is in use than the one that was given"
OWN_MASK = "the layer masks its weight by itself, though it was given no mask"
_UNMASKED = {
    INPUT_GRADIENT: "input gradient uses the unmasked weight",
    WEIGHT_GRADIENT: "weight gradient is not masked",
}
_MISTAKES = (
    Mistake("mask is ignored", lambda p: {"mask": None}, _UNMASKED),
    Mistake("bias is ignored", lambda p: {"bias": 0 * p.bias}),
    Mistake("bias is added twice", lambda p: {"bias": 2 * p.bias}),
    Mistake("bias is subtracted", lambda p: {"bias": -p.bias}),
    Mistake("mask is inverted", lambda p: {"mask": ~p.mask}),
    Mistake("kernel is flipped", _kernel(lambda w: w.flip(tuple(range(2, w.dim()))))),
    Mistake("kernel's height and width are swapped", _kernel(lambda w: w.transpose(-1, -2))),
    Mistake("input and output channels are swapped", _kernel(lambda w: w.transpose(0, 1))),
    Mistake("dilation is ignored", lambda p: {"dilation": (1,) * len(p.dilation)}),
    Mistake("stride is ignored", lambda p: {"stride": (1,) * len(p.stride)}),
    Mistake("padding is ignored", lambda p: {"padding": (0,) * len(p.stride)}),
    Mistake("padding_mode is ignored", lambda p: {"padding_mode": "zeros"}),
    *(
        Mistake(f"padding is done in {mode!r} mode", lambda p, mode=mode: {"padding_mode": mode})  # type: ignore[misc]
        for mode in ("reflect", "replicate", "circular")
    ),
    *(
        Mistake(f"{name} {wording}", lambda p, name=name, pick=pick: {name: pick(getattr(p, name))})  # type: ignore[misc]
        for name in ("stride", "padding", "dilation")
        for wording, pick in (
            ("has height and width swapped", lambda sizes: sizes[::-1]),
            ("takes its first value for every dimension", lambda sizes: sizes[:1] * len(sizes)),
        )
    ),
    Mistake("stride and dilation are swapped", lambda p: {"stride": p.dilation, "dilation": p.stride}),
    Mistake("grad_output is taken to be all ones", lambda p: {"grad_output": torch.ones_like(p.grad_output)}),
    Mistake("gradient comes from the first sample only", lambda p: {"grad_output": _only(p.grad_output, 0)}),
    Mistake("gradient comes from the last sample only", lambda p: {"grad_output": _only(p.grad_output, -1)}),
)
# The mask and the bias are in nearly every call, so their mistakes often come on top of another.
_COMMON, _RARE = _MISTAKES[:2], _MISTAKES[1:]


def explain(problem: Problem, observed: Mapping[str, Tensor | None], quantity: str, tolerance: float) -> list[str]:
    """The causes that together turn the right `quantity` into the observed one. Empty if none is known to.

    A gradient that is wrong for the same reason as the output gets the same words, so that callers can merge them.
    """
    actual, expected = observed[quantity], problem.solve().get(quantity)
    if actual is None:
        return [explain_absence(quantity)]
    if expected is None or not actual.isfinite().all():
        return []
    if actual.shape == expected.shape and not actual.any():
        return [f"{quantity} is always zero"]
    for mistakes in _suspects(problem):
        results = _solve_with(problem, mistakes)
        if quantity in results and mismatch(actual, results[quantity], tolerance) is None:
            if actual.shape == expected.shape and mismatch(results[quantity], expected, tolerance) is None:
                continue  # it changes nothing here
            return [_wording(mistake, problem, observed, quantity, tolerance) for mistake in mistakes]
    if scaled := explain_scale(actual, expected, quantity, tolerance, _known_factors(problem)):
        return [scaled]
    if _uses_another_mask(problem, observed, quantity, tolerance):
        return [OWN_MASK if problem.mask is None else STALE_MASK]
    return []


def explain_absence(quantity: str) -> str:
    return f"{quantity} is not computed, or is returned in the wrong slot"


def explain_exception(problem: Problem, error: BaseException) -> list[str]:
    """The cause of an error whose words PyTorch chose."""
    message = str(error)
    if "gradient different than None at position" in message:
        return ["a gradient is returned in the wrong slot: backward must follow the order of forward's arguments"]
    if "incorrect number of gradients" in message:
        return ["backward does not return one value for each argument of forward"]
    if "returned an invalid gradient at index" in message:
        return ["a gradient has the wrong shape, or is returned in the wrong slot"]
    if "in-place operation" in message or "modified by an inplace operation" in message:
        return ["a tensor that autograd needs is modified in place"]
    ignores_groups = message.startswith("Given groups=1,") and problem.groups > 1
    return ["groups is ignored"] if ignores_groups else []


def explain_scale(
    actual: Tensor, expected: Tensor, quantity: str, tolerance: float, factors: Mapping[str, float]
) -> str | None:
    """The cause, if `actual` is a multiple of `expected`. `factors` names the multiples that mean something."""
    if actual.shape != expected.shape or actual.numel() < 2 or actual.is_complex() or not rms(expected):
        return None
    actual, expected = widen(actual), widen(expected)
    factor = float((actual * expected).sum() / expected.square().sum())
    if factor == 0 or mismatch(actual, factor * expected, tolerance) is not None:
        return None
    subject = "output" if quantity == OUTPUT else "gradient"
    if math.isclose(factor, -1, rel_tol=tolerance):
        return f"{subject} has the wrong sign"
    known = (name for name, value in factors.items() if math.isclose(factor, value, rel_tol=tolerance))
    return f"{subject} is scaled by {next(known, f'{factor:.4g}')}"


def _uses_another_mask(
    problem: Problem, observed: Mapping[str, Tensor | None], quantity: str, tolerance: float
) -> bool:
    """The weight gradient's zeros show which mask is really in use."""
    gradient = observed.get(WEIGHT_GRADIENT)
    if gradient is None or gradient.shape != problem.weight.shape:
        return False
    results = replace(problem, mask=gradient != 0).solve()
    witnesses = {quantity, OUTPUT} & observed.keys()
    return all(name in results and not mismatch(observed[name], results[name], tolerance) for name in witnesses)


def _suspects(problem: Problem) -> Iterator[tuple[Mistake, ...]]:
    yield from ((mistake,) for mistake in _MISTAKES)
    if problem.input.numel() * problem.weight.numel() < 1e8:  # pairs are too slow to try on a large layer
        yield from (pair for pair in itertools.product(_COMMON, _RARE) if pair[0] is not pair[1])


def _solve_with(problem: Problem, mistakes: tuple[Mistake, ...]) -> dict[str, Tensor]:
    """The results of code with these mistakes. Empty if they cannot be made on this problem."""
    undo = None
    try:
        for mistake in mistakes:
            changes = mistake.commit(problem)
            undo = changes.pop("undo", undo)
            if all(_is_same(value, getattr(problem, name)) for name, value in changes.items()):
                return {}
            problem = replace(problem, **changes)
        results = problem.solve()
    except (RuntimeError, TypeError, ValueError, IndexError):
        return {}
    if undo is not None and WEIGHT_GRADIENT in results:
        results[WEIGHT_GRADIENT] = undo(results[WEIGHT_GRADIENT])
    return results


def _is_same(first: Any, second: Any) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return torch.equal(first, second)
    return type(first) is type(second) and first == second


def _wording(
    mistake: Mistake, problem: Problem, observed: Mapping[str, Tensor | None], quantity: str, tolerance: float
) -> str:
    if quantity == OUTPUT or (mistaken := _solve_with(problem, (mistake,)).get(OUTPUT)) is None:
        return mistake.cause
    right = problem.solve()[OUTPUT]
    output_is_wrong = mismatch(observed.get(OUTPUT, right), right, tolerance) is not None
    if output_is_wrong and mistake.cause in explain(problem, observed, OUTPUT, tolerance):
        return mistake.cause
    if quantity in mistake.backward_only:
        return mistake.backward_only[quantity]
    shows_in_output = mismatch(mistaken, right, tolerance) is not None
    return f"{mistake.cause} in the backward pass" if shows_in_output else mistake.cause


def _known_factors(problem: Problem) -> dict[str, float]:
    batch = problem.input.shape[0]
    factors = {"1/batch": 1 / batch, "the batch size": float(batch)}
    if problem.grad_output is not None:
        positions = math.prod(problem.grad_output.shape[2:])
        factors |= {"1/positions (a mean, not a sum)": 1 / positions, "1/(batch * positions)": 1 / batch / positions}
    if problem.mask is not None and (density := float(problem.mask.float().mean())):
        factors |= {"the mask's density": density, "1/density": 1 / density}
    return factors
