"""Running the subject on one case, and finding what it got wrong."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from maskconv.checks.auditing.cases import Case
from maskconv.checks.auditing.subjects import Instance, Subject, Tensors, set_up
from maskconv.checks.causes import explain, explain_exception
from maskconv.checks.measure import Mismatch, mismatch, plain, rms, tolerance_for
from maskconv.checks.problem import GRADIENTS, OUTPUT, WEIGHT_GRADIENT, Problem

EXCEPTION = "exception"
CHANGED_INPUT = "changed input"
_FLOAT64_TOLERANCE = 2e-5  # leaves room for a function that computes in float32 whatever it is given
_STEP = 0.25  # a convolution is linear in each argument, so a long step costs nothing and drowns rounding
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


@dataclass(frozen=True)
class Bench:
    subject: Subject
    device: torch.device
    seed: int


class Trial:
    """`faults` holds what is wrong, by quantity."""

    def __init__(self, bench: Bench, case: Case) -> None:
        self.bench, self.case = bench, case
        self.problem = case.draw(bench.seed)
        self.tolerance = max(_FLOAT64_TOLERANCE, tolerance_for(case.dtype, bench.device))
        self.observed: dict[str, Tensor | None] = {}
        self.faults: dict[str, Mismatch] = {}
        self.consistent: set[str] = set()  # gradients that fit the subject's own forward pass
        self.changed: list[str] = []
        self.is_detached = False
        self.error: Exception | None = None
        self.phase = "set-up"
        try:
            self._run()
        except Exception as error:
            self.error = error
            message = next(iter(str(error).splitlines()), "")
            self.faults[EXCEPTION] = Mismatch(f"the {self.phase} raises {type(error).__name__}: {message}")

    def causes(self, quantity: str) -> list[str]:
        if self.error is not None and quantity == EXCEPTION:
            return explain_exception(self.problem, self.error)
        if quantity == CHANGED_INPUT:
            return [f"{name} is modified in place" for name in self.changed]
        if self.is_detached and quantity != OUTPUT:
            return ["output is detached from the graph"]
        if self.faults[quantity] is _DISAGREES:
            return ["the result depends on earlier calls, or on whether gradients are on"]
        if quantity not in self.observed:
            return []
        return explain(self.problem, self.observed, quantity, self.tolerance)

    def _run(self) -> None:
        instance = self._prepare()
        self.phase = "forward pass"
        tensors = instance.tensors
        before = {name: plain(tensor).clone() for name, tensor in tensors.items() if tensor is not None}
        grad_output = self._place(self.problem.grad_output)
        expected = self.problem.solve()
        output = instance(tensors["input"])
        if not isinstance(output, Tensor):
            self.faults[OUTPUT] = Mismatch(f"is a {type(output).__name__}, not a tensor")
            return
        self._check(OUTPUT, output, expected)
        if self.case.dtype == torch.float32 and output.dtype != torch.float32:
            self.faults.setdefault(OUTPUT, Mismatch(f"is {output.dtype} for float32 arguments"))
        self._note_changes(tensors, before)
        if output.shape != grad_output.shape:
            return
        if self.case.other_call == "between":
            instance(-2 * tensors["input"].detach().flip(-1).requires_grad_())
        self.phase = "backward pass"
        before["grad_output"] = grad_output.clone()
        if output.requires_grad:
            output.backward(grad_output)
        self.is_detached = not output.requires_grad and len(self.case.needs) > 1
        self._note_changes(tensors | {"grad_output": grad_output}, before)
        names = [name for name in self.case.needs if getattr(self.problem, name) is not None]
        for name in names:
            self._check(GRADIENTS[name], tensors[name].grad, expected)
        self.phase = "forward pass"
        for name in names:
            self._check_by_differences(name, expected[GRADIENTS[name]])

    def _prepare(self) -> Instance:
        values = self._tensors(self.problem)
        if self.case.other_call != "before":
            return set_up(self.bench.subject, self.case, values)
        earlier = self.case.draw(self.bench.seed + 1)
        if getattr(self.bench.subject, "is_built_with_mask", False):
            earlier = replace(earlier, mask=self.problem.mask)
        instance = set_up(self.bench.subject, self.case, self._tensors(earlier))
        instance(instance.tensors["input"])
        instance.load(values)
        return instance

    def _tensors(self, problem: Problem) -> Tensors:
        tensors = {name: self._place(getattr(problem, name)) for name in (*GRADIENTS, "mask")}
        for name in self.case.needs:
            if tensors[name] is not None:
                tensors[name].requires_grad_()
        return tensors

    def _place(self, tensor: Tensor | None) -> Any:
        if tensor is None:
            return None
        layout = _FORMATS.get(tensor.dim()) if self.case.channels_last else None
        dtype = self.case.dtype if tensor.is_floating_point() else tensor.dtype
        return tensor.to(dtype).to(self.bench.device, copy=True, memory_format=layout or torch.contiguous_format)

    def _check(self, quantity: str, tensor: Tensor | None, expected: dict[str, Tensor]) -> None:
        actual = self.observed[quantity] = None if tensor is None else _read(tensor)
        found = mismatch(actual, expected[quantity], self.tolerance, floor=1)  # the data's own size
        mask = self.problem.mask
        if not found and quantity == WEIGHT_GRADIENT and mask is not None and actual is not None:
            found = Mismatch("is not zero at pruned positions") if actual[~mask].any() else None
        if found:
            self.faults[quantity] = found

    def _note_changes(self, tensors: Tensors, before: dict[str, Tensor]) -> None:
        self.changed = [name for name, value in before.items() if not torch.equal(plain(tensors[name]), value)]
        if self.changed:
            self.faults[CHANGED_INPUT] = Mismatch(f"the call writes to its {' and '.join(self.changed)}")

    def _check_by_differences(self, name: str, expected: Tensor) -> None:
        """Compare a gradient with the slope of the subject's own output, along the error if there is one."""
        quantity, grad_output = GRADIENTS[name], self.problem.grad_output
        assert grad_output is not None
        actual = self.observed[quantity]
        actual = torch.zeros_like(expected) if actual is None else actual
        if quantity in self.faults:
            direction = (actual - expected).nan_to_num(1, 1, 1)
        else:
            direction = getattr(self.case.draw(self.bench.seed + 1), name)
        direction = direction / max(rms(direction), 1e-30)
        outputs = []
        for step in (_STEP, -_STEP):
            moved = replace(self.problem, **{name: getattr(self.problem, name) + step * direction})
            instance = set_up(self.bench.subject, self.case, self._tensors(moved))
            with torch.no_grad():
                outputs.append(_read(instance(instance.tensors["input"])))
        slope = float(((outputs[0] - outputs[1]) * grad_output).sum()) / (2 * _STEP)
        scale = max(float(expected.norm()), float(outputs[0].norm()), 1.0)
        if abs(slope - float((actual * direction).sum())) <= 4 * self.tolerance * scale:
            self.consistent.add(quantity)
        elif OUTPUT not in self.faults:
            self.faults.setdefault(quantity, _DISAGREES)


_DISAGREES = Mismatch("equals stock PyTorch's, but not the finite differences of the function's own output")


def _read(tensor: Tensor) -> Tensor:
    # Moved first: a copy from MPS that also converts to float64 writes nothing.
    return plain(tensor).cpu().to(torch.float64, copy=True)
