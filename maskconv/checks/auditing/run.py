"""The audit of one operation."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from maskconv.checks.auditing.cases import Case, mixed_cases, simpler_cases, single_cases, smaller_cases
from maskconv.checks.auditing.trial import CHANGED_INPUT, EXCEPTION, Bench, Trial
from maskconv.checks.problem import GRADIENTS, OUTPUT
from maskconv.checks.report import Finding, Report, count
from maskconv.conv.adapter import adapt, dims_of, name_of
from maskconv.masks.probe import measuring

_ARGUMENTS = ("bias", "stride", "padding", "dilation", "groups", "mask")
DECLARABLE = (*_ARGUMENTS, "padding_mode", "kernel_size", "float64", "float32")
"""What `unsupported` may name."""


def audit(
    function: Any,
    *,
    unsupported: str | Iterable[str] = (),
    dims: int | None = None,
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Report:
    """Compare a convolution's output and gradients with stock PyTorch and with finite differences.

    Args:
        function: A function or `autograd.Function` with the arguments of `masked_conv2d`, or some of them, or a
            layer class that is built like `nn.Conv2d`.
        unsupported: Arguments to leave at their defaults, or dtypes to leave out, such as `["groups", "float64"]`.
        dims: The number of spatial dimensions. By default that of the stock class that a layer derives from, or
            of a name that ends in 1d or 3d, or else 2.
        seed: Chooses the values and the random configurations. The global random state is left as it is.
    """
    declared = [unsupported] if isinstance(unsupported, str) else list(unsupported)
    if unknown := [name for name in declared if name not in DECLARABLE]:
        raise ValueError(f"Cannot declare {unknown[0]!r} unsupported. Choose from {', '.join(DECLARABLE)}.")
    if {"float32", "float64"} <= set(declared):
        raise ValueError("With float32 and float64 both unsupported there is nothing to check. Leave one of them in.")
    dims = (dims_of(function) or 2) if dims is None else dims
    if dims not in (1, 2, 3):
        raise ValueError(f"dims must be 1, 2 or 3, not {dims}.")
    device = torch.empty(0, device=device).device
    with measuring(device), torch.autocast(device.type, enabled=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same' with even kernel")
        search = _Search(Bench(adapt(function, dims, declared), device, seed), declared)
        for case in single_cases(dims):
            search.examine(case, is_mixed=False)
        for case in mixed_cases(dims, seed):
            search.examine(case, is_mixed=True)
        findings = tuple(search.describe(fault) for fault in search.faults)
    coverage = count(len(search.tried), "configuration")
    return Report(f"Audit of {name_of(function)}", coverage, findings, tuple(search.not_checked.values()))


@dataclass
class _Fault:
    """`case` is the simplest that shows it."""

    quantity: str
    cause: str | None
    case: Case
    also: list[str] = field(default_factory=list)


class _Search:
    def __init__(self, bench: Bench, declared: list[str]) -> None:
        self.bench = bench
        self.faults: list[_Fault] = []
        self.tried: set[Case] = set()
        self.not_checked = {name: name for name in declared}
        self.not_checked |= {name: name for name in _ARGUMENTS if name not in bench.subject.takes}
        self.fixed = [
            name for name in (*_ARGUMENTS, "padding_mode") if name in declared or name not in bench.subject.takes
        ]
        if "kernel_size" in declared:
            self.fixed.append("kernel_size")

    def examine(self, case: Case, *, is_mixed: bool) -> None:
        case = self._supported(case)
        if not case.is_valid or case in self.tried:
            return
        trial = Trial(self.bench, case)
        if EXCEPTION in trial.faults and self._is_refusal(trial):
            return
        self.tried.add(case)
        for quantity in trial.faults:
            # In a mix of features, a fault that is known already would hide or imitate any other.
            known = next((fault for fault in self.faults if self._covers(fault, quantity, trial, is_mixed)), None)
            if known is not None and is_mixed:
                continue
            causes = [] if self._follows_from_output(quantity, trial) else trial.causes(quantity)
            if not causes and quantity in GRADIENTS.values():
                # A wrong output or a changed input is reason enough for a wrong gradient.
                earlier = trial.faults.keys() & {OUTPUT, CHANGED_INPUT}
                origins = (f for f in self.faults if any(self._covers(f, name, trial, False) for name in earlier))
                known = next(origins, known)
            if not causes and known is not None:
                _add_quantity(known, quantity)
                continue
            for cause in causes or [None]:  # type: ignore[list-item]
                if cause and (same := next((f for f in self.faults if _kind(f.cause) == _kind(cause)), None)):
                    _add_quantity(same, quantity)
                else:
                    fault = _Fault(quantity, cause, case)
                    fault.case = self._shrink(fault, simpler_cases)
                    self.faults.append(fault)

    def describe(self, fault: _Fault) -> Finding:
        case = self._shrink(fault, smaller_cases)
        # A function with a memory need not fail twice in the same way.
        found = Trial(self.bench, case).faults.get(fault.quantity)
        detail, error = ("is wrong in some calls", None) if found is None else (found.detail, found.error)
        return Finding(fault.quantity, str(case), detail, error, fault.cause, tuple(fault.also))

    def _supported(self, case: Case) -> Case:
        case = case.without(*self.fixed)
        if "float64" in self.not_checked:
            return case.without("dtype")
        return replace(case, dtype=torch.float64) if "float32" in self.not_checked else case

    def _is_refusal(self, trial: Trial) -> bool:
        """Whether the subject only turns down a form of argument that many sound convolutions do not take."""
        case = trial.case
        forms = {
            "dtype": "float64" if case.dtype == torch.float64 and "float32" not in self.not_checked else None,
            "padding": "padding by name" if isinstance(case.padding, str) else None,
            "channels_last": "channels_last" if case.channels_last else None,
            "padding_mode": "padding_mode" if case.padding_mode != "zeros" else None,
        }
        for name, form in forms.items():
            if form is not None and EXCEPTION not in Trial(self.bench, case.without(name)).faults:
                self.not_checked.setdefault(form, f"{form} (raises {type(trial.error).__name__})")
                return True
        return False

    @staticmethod
    def _covers(fault: _Fault, quantity: str, trial: Trial, is_mixed: bool) -> bool:
        related = quantity in (fault.quantity, *fault.also) or (is_mixed and quantity == EXCEPTION)
        return related and fault.case.features <= trial.case.features

    @staticmethod
    def _follows_from_output(quantity: str, trial: Trial) -> bool:
        """The true gradient of a wrong output is no fault of its own."""
        return quantity in trial.consistent and OUTPUT in trial.faults

    def _shrink(self, fault: _Fault, neighbours: Callable[[Case], Iterator[Case]]) -> Case:
        def shows(case: Case) -> bool:
            if not case.is_valid or case != self._supported(case):
                return False
            trial = Trial(self.bench, case)
            if fault.quantity not in trial.faults:
                return False
            if fault.quantity == EXCEPTION and type(trial.error) is not type(original.error):
                return False
            return fault.cause is None or _kind(fault.cause) in map(_kind, trial.causes(fault.quantity))

        case, original = fault.case, Trial(self.bench, fault.case)
        while (smaller := next(filter(shows, neighbours(case)), None)) is not None:
            case = smaller
        return case


def _add_quantity(fault: _Fault, quantity: str) -> None:
    if quantity not in (fault.quantity, *fault.also, CHANGED_INPUT):
        fault.also.append(quantity)


def _kind(cause: str | None) -> str | None:
    """A wrong scale is one fault, though its factor may change with the case."""
    return cause and cause.partition(" is scaled by ")[0]
