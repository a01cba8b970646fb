"""Running the subject on one case, and finding what it got wrong."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from maskconv.checks.auditing.cases import Case
from maskconv.checks.auditing.subjects import Instance, Misbuilt, Subject, Tensors, set_up
from maskconv.checks.causes import explain, explain_exception
from maskconv.checks.measure import Mismatch, mismatch, plain, rms, tolerance_for
from maskconv.checks.problem import GRADIENTS, OUTPUT, WEIGHT_GRADIENT, Problem

EXCEPTION = "exception"
CHANGED_INPUT = "changed input"
_FLOAT64_TOLERANCE = 2e-5  # leaves room for a function that computes in float32 whatever it is given
_STEP = 0.25  # a convolution is linear in each argument, so a long step costs nothing and drowns rounding
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_DISAGREES = Mismatch("equals stock PyTorch's, but not the finite differences of the function's own output")


@dataclass(frozen=True)
class Bench:
    subject: Subject
    device: torch.device
    seed: int
    reference: Subject | None = None


class SubjectError(Exception):
    """The subject has raised `__cause__`. Any other error is the audit's own, and never a finding."""


class Trial:
    """The subject against stock PyTorch. `faults` holds what is wrong, by quantity."""

    def __init__(self, bench: Bench, case: Case) -> None:
        self.bench, self.case = bench, case
        self.problem = case.draw(bench.seed)
        self.tolerance = max(_FLOAT64_TOLERANCE, tolerance_for(case.dtype, bench.device))
        self.observed: dict[str, Tensor | None] = {}
        self.faults: dict[str, Mismatch] = {}
        self.consistent: set[str] = set()  # gradients that fit the subject's own forward pass
        self.changed: list[str] = []
        self.extras: list[str] = []  # a layer's trainable parameters other than its weight and bias
        self.is_detached = False
        self.error: BaseException | None = None
        try:
            self._run()
        except SubjectError as failure:
            self.error = failure.__cause__
            self.faults[EXCEPTION] = Mismatch(str(failure))

    def causes(self, quantity: str) -> list[str]:
        if self.error is not None and quantity == EXCEPTION:
            return explain_exception(self.problem, self.error)
        if quantity == CHANGED_INPUT:
            return [f"{name} is modified in place" for name in self.changed]
        if self.is_detached and quantity != OUTPUT:
            return ["output is detached from the graph"]
        if self.faults[quantity] is _DISAGREES:
            return ["the result depends on earlier calls, or on whether gradients are on"]
        return self._explain(quantity) if quantity in self.observed else []

    def _explain(self, quantity: str) -> list[str]:
        return explain(self.problem, self.observed, quantity, self.tolerance)

    def _run(self) -> None:
        instance = self._prepare()
        tensors, self.extras = instance.tensors, instance.extras
        before = {name: plain(tensor).clone() for name, tensor in tensors.items() if tensor is not None}
        output = self._forward(instance)
        if not isinstance(output, Tensor):
            self.faults[OUTPUT] = Mismatch(f"is a {type(output).__name__}, not a tensor")
            return
        expected = self._expected(output, before)
        grad_output = self._place(self.problem.grad_output)
        self._check(OUTPUT, output, expected)
        if self.case.dtype == torch.float32 and output.dtype != torch.float32:
            self.faults.setdefault(OUTPUT, Mismatch(f"is {output.dtype} for float32 arguments"))
        self._note_changes(tensors, before)
        if output.shape != grad_output.shape:
            return
        if self.case.other_call == "between":
            self._forward(instance, -2 * tensors["input"].detach().flip(-1).requires_grad_())
        before["grad_output"] = grad_output.clone()
        if output.requires_grad:
            with _blaming("backward pass"):
                output.backward(grad_output)
        self.is_detached = not output.requires_grad and len(self.case.needs) > 1
        self._note_changes(tensors | {"grad_output": grad_output}, before)
        names = [name for name in self.case.needs if getattr(self.problem, name) is not None]
        self._check_gradients(names, tensors, expected)

    def _expected(self, output: Tensor, tensors: Tensors) -> dict[str, Tensor]:
        return self.problem.solve()

    def _check_gradients(self, names: list[str], tensors: Tensors, expected: dict[str, Tensor]) -> None:
        for name in names:
            self._check(GRADIENTS[name], tensors[name].grad, expected)
        for name in names:
            self._check_by_differences(name, expected[GRADIENTS[name]])

    def _prepare(self) -> Instance:
        if self.case.other_call != "before":
            return self._set_up(self.case, self.problem)
        earlier = self.case.draw(self.bench.seed + 1)
        if getattr(self.bench.subject, "is_built_with_mask", False):
            earlier = replace(earlier, mask=self.problem.mask)
        instance = self._set_up(self.case, earlier)
        self._forward(instance)
        with _blaming("set-up"):
            instance.load(self._tensors(self.case, self.problem))
        return instance

    def _set_up(self, case: Case, problem: Problem) -> Instance:
        tensors = self._tensors(case, problem)
        torch.default_generator.manual_seed(self.bench.seed)  # so that each build has the same further parameters
        with _blaming("set-up"):
            return set_up(self.bench.subject, case, tensors)

    def _forward(self, instance: Instance, input: Tensor | None = None) -> Any:
        with _blaming("forward pass"):
            return instance(instance.tensors["input"] if input is None else input)

    def _tensors(self, case: Case, problem: Problem) -> Tensors:
        tensors = {name: self._place(getattr(problem, name), case.dtype) for name in (*GRADIENTS, "mask")}
        for name in case.needs:
            if tensors[name] is not None:
                tensors[name].requires_grad_()
        return tensors

    def _place(self, tensor: Tensor | None, dtype: torch.dtype | None = None) -> Any:
        if tensor is None:
            return None
        layout = _FORMATS.get(tensor.dim()) if self.case.channels_last else None
        dtype = (dtype or self.case.dtype) if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype).to(self.bench.device, copy=True, memory_format=layout or torch.contiguous_format)

    def _check(self, quantity: str, tensor: Tensor | None, expected: dict[str, Tensor]) -> None:
        actual = self.observed[quantity] = None if tensor is None else read(tensor)
        if found := mismatch(actual, expected[quantity], self.tolerance, floor=1):  # the data's own size
            self.faults[quantity] = found
        elif quantity == WEIGHT_GRADIENT:
            self._check_pruned_positions()

    def _check_pruned_positions(self) -> None:
        mask, gradient = self.problem.mask, self.observed[WEIGHT_GRADIENT]
        if mask is not None and gradient is not None and gradient[~mask].any():
            self.faults[WEIGHT_GRADIENT] = Mismatch("is not zero at pruned positions")

    def _note_changes(self, tensors: Tensors, before: dict[str, Tensor]) -> None:
        self.changed = [name for name, value in before.items() if not torch.equal(plain(tensors[name]), value)]
        if self.changed:
            self.faults[CHANGED_INPUT] = Mismatch(f"the call writes to its {' and '.join(self.changed)}")

    def _check_by_differences(self, name: str, expected: Tensor) -> None:
        """Compare a gradient with the slope of the subject's own output, along the error if there is one."""
        quantity = GRADIENTS[name]
        actual = self.observed[quantity]
        actual = torch.zeros_like(expected) if actual is None else actual
        if quantity in self.faults:
            direction = (actual - expected).nan_to_num(1, 1, 1)
        else:
            direction = getattr(self.case.draw(self.bench.seed + 1), name)
        direction = direction / max(rms(direction), 1e-30)
        slope, size = self._slope(self.case, name, direction, _STEP)
        if abs(slope - float((actual * direction).sum())) <= 4 * self.tolerance * max(float(expected.norm()), size, 1):
            self.consistent.add(quantity)
        elif OUTPUT not in self.faults:
            self.faults.setdefault(quantity, _DISAGREES)

    def _slope(self, case: Case, name: str, direction: Tensor, step: float) -> tuple[float, float]:
        """How the loss changes as the tensor `name` moves along `direction`, and the norm of the output."""
        outputs = []
        for signed in (step, -step):
            instance = self._set_up(case, self.problem)
            with torch.no_grad():
                instance.tensors[name].add_((signed * direction).to(case.dtype).to(self.bench.device))
                output = self._forward(instance)
            if not isinstance(output, Tensor) or output.shape != self.observed[OUTPUT].shape:  # type: ignore[union-attr]
                return torch.nan, 0.0
            outputs.append(read(output))
        change = (outputs[0] - outputs[1]) * self.problem.grad_output  # type: ignore[operator]
        return float(change.sum()) / (2 * step), float(outputs[0].norm())


@contextmanager
def _blaming(phase: str) -> Iterator[None]:
    """In the set-up, the audit also does things to a layer, and an error in those is not the layer's."""
    try:
        yield
    except Exception as error:
        cause = error.__cause__ or error if isinstance(error, Misbuilt) else error
        message = f"{type(cause).__name__}: {next(iter(str(cause).splitlines()), '')}"
        if phase == "set-up" and not isinstance(error, Misbuilt):
            raise TypeError(
                f"The audit could not set this layer up ({message}), which says nothing about the layer. "
                "Wrap it in a function of (input, weight, bias, stride, padding, dilation, groups, mask)."
            ) from error
        raise SubjectError(f"the {phase} raises {message}") from error


def read(tensor: Tensor) -> Tensor:
    # Moved first: a copy from MPS that also converts to float64 writes nothing.
    return plain(tensor).cpu().to(torch.float64, copy=True)
