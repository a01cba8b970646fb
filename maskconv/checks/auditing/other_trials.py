"""Trials of a subject that is not meant to be a plain convolution."""

from dataclasses import replace

import torch
from torch import Tensor

from maskconv.checks.auditing.reference import ReferenceProblem
from maskconv.checks.auditing.subjects import Tensors
from maskconv.checks.auditing.trial import SubjectError, Trial, read
from maskconv.checks.causes import explain_absence
from maskconv.checks.measure import Mismatch
from maskconv.checks.problem import BIAS_GRADIENT, GRADIENTS, OUTPUT, WEIGHT_GRADIENT

# A short step rarely crosses a kink, and the long ones serve a subject that computes in float32. One has to agree.
_STEPS = ((torch.float64, 1e-6), (None, 1e-3), (None, 1e-2))
_SLOPE_TOLERANCE = 2e-3


class ReferenceFailure(ValueError):
    """The reference cannot compute a case, which is no fault of the subject's."""


class DifferencesTrial(Trial):
    """Each gradient against finite differences of the subject's own output."""

    def _expected(self, output: Tensor, tensors: Tensors) -> dict[str, Tensor]:
        self._fit_grad_output(output.shape)
        return {OUTPUT: read(output).nan_to_num(0, 0, 0)}

    def _check_gradients(self, names: list[str], tensors: Tensors, expected: dict[str, Tensor]) -> None:
        for name in (*names, *self.extras):
            self._check_slope(name, tensors[name])
        if "weight" in names:
            self._check_pruned_positions()
        if "bias" in names and not self.faults and not _has_values(self.observed[BIAS_GRADIENT]):
            self.faults[OUTPUT] = Mismatch("does not depend on the bias")

    def _explain(self, quantity: str) -> list[str]:
        detail = self.faults[quantity].detail
        if quantity == OUTPUT:
            return ["bias is ignored"] if "bias" in detail else []
        if quantity == WEIGHT_GRADIENT and "pruned" in detail:
            return ["mask is ignored" if quantity in self.consistent else "weight gradient is not masked"]
        return [explain_absence(quantity)] if self.observed[quantity] is None else []

    def _fit_grad_output(self, shape: torch.Size) -> None:
        if shape != self.problem.grad_output.shape:  # type: ignore[union-attr]
            self.problem = replace(self.problem, grad_output=self._normal(shape))

    def _normal(self, shape: torch.Size) -> Tensor:
        generator = torch.Generator().manual_seed(self.bench.seed + 2)
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").double()

    def _check_slope(self, name: str, tensor: Tensor) -> None:
        if (error := self._slope_error(name, tensor)) is not None:
            detail = f"differs from the finite differences of the output by a relative error of {error:.3g}"
            self.faults[_gradient_of(name)] = Mismatch(detail, error)

    def _slope_error(self, name: str, tensor: Tensor) -> float | None:
        """None if the gradient of `tensor` fits the subject's output, which is then noted in `consistent`."""
        quantity, direction = _gradient_of(name), self._normal(tensor.shape)
        gradient = self.observed[quantity] = None if tensor.grad is None else read(tensor.grad)
        claimed, size = (
            (0.0, 0.0) if gradient is None else (float((gradient * direction).sum()), float(gradient.norm()))
        )
        errors = []
        for dtype, step in _STEPS:
            try:
                slope, _ = self._slope(replace(self.case, dtype=dtype or self.case.dtype), name, direction, step)
            except SubjectError:
                if dtype is None:
                    raise
                continue
            errors.append(abs(slope - claimed) / max(size, abs(slope), 1))
            if errors[-1] <= max(_SLOPE_TOLERANCE, 4 * self.tolerance):
                self.consistent.add(quantity)
                return None
        return min(errors)


class ReferenceTrial(DifferencesTrial):
    """The subject against the user's reference. A parameter that the reference lacks is left to finite differences."""

    def _expected(self, output: Tensor, tensors: Tensors) -> dict[str, Tensor]:
        assert self.bench.reference is not None
        extras = {name: read(tensors[name]).requires_grad_() for name in self.extras}
        self.problem = problem = ReferenceProblem(**vars(self.problem), reference=self.bench.reference, extras=extras)
        try:
            self._fit_grad_output(problem.forward(problem.input, problem.weight, problem.bias).shape)
            further = self.problem.extra_gradients()
            return self.problem.solve() | {_gradient_of(name): gradient for name, gradient in further.items()}
        except Exception as error:
            raise ReferenceFailure(
                f"The reference raises {type(error).__name__} for {self.case}: {error}\nIt must compute in float64 on "
                "a CPU, under plain autograd. Declare as unsupported what it does not take."
            ) from error

    def _check_gradients(self, names: list[str], tensors: Tensors, expected: dict[str, Tensor]) -> None:
        for name in (*names, *self.extras):
            if _gradient_of(name) in expected:
                self._check(_gradient_of(name), tensors[name].grad, expected)
                if OUTPUT in self.faults:  # the true gradient of a wrong output is no fault of its own
                    self._slope_error(name, tensors[name])
            elif OUTPUT not in self.faults:
                self._check_slope(name, tensors[name])

    def _explain(self, quantity: str) -> list[str]:
        return Trial._explain(self, quantity)


def _gradient_of(name: str) -> str:
    return GRADIENTS.get(name, f"{name} gradient")


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and bool(tensor.any())
