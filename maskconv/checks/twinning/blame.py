"""Why one layer of the candidate gave wrong values."""

from dataclasses import dataclass, replace

from torch import Tensor, nn

from maskconv.checks.causes import explain, explain_absence, explain_scale
from maskconv.checks.measure import plain, widen
from maskconv.checks.problem import GRADIENTS, OUTPUT, WEIGHT_GRADIENT, Problem
from maskconv.checks.twinning.tape import OUTPUT_GRADIENT, Call
from maskconv.conv.stored import stored_tensor
from maskconv.surgery.classes import has_own_forward
from maskconv.utils.private import _ConvNd

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


@dataclass(frozen=True)
class Evidence:
    reference: nn.Module
    candidate: nn.Module
    mask: Tensor | None
    call: Call
    tolerance: float


def blame(evidence: Evidence, quantity: str, actual: Tensor | None, expected: Tensor | None) -> str | None:
    """The cause of a wrong `quantity`, if one can be found."""
    reference, candidate = evidence.reference, evidence.candidate
    if actual is None:
        return explain_absence(quantity)
    if any(len(getattr(reference, hooks)) > len(getattr(candidate, hooks)) for hooks in _HOOKS):
        return "a hook of the reference's layer was lost"
    if (problem := _as_problem(evidence)) is not None and quantity in (OUTPUT, *GRADIENTS.values()):
        observed = {name: widen(values[0]) for name, values in evidence.call.wrong.items()}
        if (weight := stored_tensor(candidate, "weight")) is not None and weight.grad is not None:
            observed[WEIGHT_GRADIENT] = widen(plain(weight.grad))
        observed[quantity] = widen(actual)
        if causes := explain(problem, observed, quantity, evidence.tolerance):
            return " and ".join(causes)
    if expected is not None and (scaled := explain_scale(actual, expected, quantity, evidence.tolerance, {})):
        return scaled
    if quantity == WEIGHT_GRADIENT and evidence.mask is not None and actual.masked_fill(evidence.mask, 0).any():
        return "weight gradient is not masked"
    if not isinstance(candidate, type(reference)):
        return f"{type(candidate).__name__} does not do what the reference's {type(reference).__name__} does"
    return None


def _as_problem(evidence: Evidence) -> Problem | None:
    """The call as a plain convolution or linear layer, if that is what it was."""
    layer, call = evidence.reference, evidence.call
    weight, bias = (stored_tensor(evidence.candidate, name) for name in ("weight", "bias"))
    if call.input is None or weight is None or not isinstance(layer, (_ConvNd, nn.Linear)):
        return None
    if has_own_forward(type(layer)) or getattr(evidence.candidate, "weight_transform", None) is not None:
        return None
    gradient = call.expected.get(OUTPUT_GRADIENT)
    bias, gradient = (None if tensor is None else widen(plain(tensor)) for tensor in (bias, gradient))
    problem = Problem(widen(call.input), widen(plain(weight)), bias, evidence.mask, gradient)
    if isinstance(layer, nn.Linear):
        return problem
    settings = {name: getattr(layer, name) for name in ("stride", "padding", "dilation", "groups", "padding_mode")}
    return replace(problem, **settings, output_padding=layer.output_padding if layer.transposed else None)
