"""The audit of one operation."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from maskconv.checks.auditing.cases import Case, mixed_cases, simpler_cases, single_cases, smaller_cases
from maskconv.checks.auditing.other_trials import DifferencesTrial, ReferenceFailure, ReferenceTrial
from maskconv.checks.auditing.trial import CHANGED_INPUT, EXCEPTION, Bench, Trial
from maskconv.checks.problem import OUTPUT
from maskconv.checks.report import Finding, Report, count
from maskconv.conv.adapter import adapt, dims_of
from maskconv.masks.probe import measuring
from maskconv.utils.text import name_of

_ARGUMENTS = ("bias", "stride", "padding", "dilation", "groups", "mask")
DECLARABLE = (*_ARGUMENTS, "padding_mode", "kernel_size", "float64", "float32")
"""What `unsupported` may name."""
DIFFERENCES = "differences"
_AGAINST = {Trial: "", DifferencesTrial: ", against finite differences", ReferenceTrial: ", against the reference"}
_NOT_PLAIN = (
    "If it is not meant to be a plain convolution, give a reference: your own, or "
    f'"{DIFFERENCES}" to check its gradients alone.'
)


def audit(
    function: Any,
    *,
    reference: Any = None,
    unsupported: str | Iterable[str] = (),
    dims: int | None = None,
    device: str | torch.device = "cpu",
    seed: int = 0,
) -> Report:
    """Compare a convolution's output and gradients with stock PyTorch and with finite differences.

    Args:
        function: A function or `autograd.Function` with the arguments of `masked_conv2d`, or some of them, or a
            layer class that is built like `nn.Conv2d`.
        reference: For one that is not meant to be a plain convolution: what it should equal, in the same forms, or
            "differences" to check only that its gradients fit its output. That is the default for a layer class
            that has further parameters and another output than the stock layer.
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
    if isinstance(reference, str) and reference != DIFFERENCES:
        raise ValueError(f'reference must be a function, a layer class or "{DIFFERENCES}", not {reference!r}.')
    dims = (dims_of(function) or 2) if dims is None else dims
    if dims not in (1, 2, 3):
        raise ValueError(f"dims must be 1, 2 or 3, not {dims}.")
    device = torch.empty(0, device=device).device
    with measuring(device), torch.autocast(device.type, enabled=False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using padding='same' with even kernel")
        own = None if reference is None or isinstance(reference, str) else adapt(reference, dims, declared)
        bench = Bench(adapt(function, dims, declared), device, seed, own)
        search = _Search(bench, declared, dims)
        if reference is not None or search.is_another_operation():
            search.kind = DifferencesTrial if own is None else ReferenceTrial
        for case in single_cases(dims):
            search.examine(case, is_mixed=False)
        for case in mixed_cases(dims, seed):
            search.examine(case, is_mixed=True)
        findings = tuple(search.describe(fault) for fault in search.faults)
    if search.kind is DifferencesTrial:
        search.not_checked[OUTPUT] = "the output's values (there is no reference)"
    coverage = count(len(search.tried), "configuration") + _AGAINST[search.kind]
    is_unlike = any(f.quantity == OUTPUT and f.cases == [search.plain] and not f.cause for f in search.faults)
    advice = _NOT_PLAIN if is_unlike and search.kind is Trial else None
    return Report(f"Audit of {name_of(function)}", coverage, findings, tuple(search.not_checked.values()), advice)


@dataclass
class _Fault:
    """`cases` are the simplest that show it, one for each way in which it comes about."""

    quantity: str
    cause: str | None
    cases: list[Case]
    also: list[str] = field(default_factory=list)

    def is_expected_in(self, case: Case) -> bool:
        return any(each.features <= case.features for each in self.cases)


class _Search:
    def __init__(self, bench: Bench, declared: list[str], dims: int) -> None:
        self.bench = bench
        self.kind = Trial
        self.faults: list[_Fault] = []
        self.tried: set[Case] = set()
        takes = bench.subject.takes
        if bench.reference is not None:
            takes = takes & {*bench.reference.takes, "mask"}
        self.not_checked = {name: name for name in declared}
        self.not_checked |= {name: name for name in _ARGUMENTS if name not in takes}
        self.fixed = [name for name in (*_ARGUMENTS, "padding_mode") if name in declared or name not in takes]
        if "kernel_size" in declared:
            self.fixed.append("kernel_size")
        self.plain = self._supported(Case.plain(dims))

    def trial(self, case: Case) -> Trial:
        return self.kind(self.bench, case)

    def is_another_operation(self) -> bool:
        """Whether parameters that the stock layer lacks can account for another output."""
        trial = self.trial(self.plain)
        return bool(trial.extras) and OUTPUT in trial.faults

    def examine(self, case: Case, *, is_mixed: bool) -> None:
        case = self._supported(case)
        if not case.is_valid or case in self.tried:
            return
        try:
            trial = self.trial(case)
        except ReferenceFailure:
            if not isinstance(case.padding, str):
                raise
            self.not_checked.setdefault("padding by name", "padding by name (the reference raises)")
            return
        if EXCEPTION in trial.faults and self._is_refusal(trial):
            return
        self.tried.add(case)
        for quantity in trial.faults:
            # In a mix of features, a fault that is known already would hide or imitate any other.
            known = next((fault for fault in self.faults if self._covers(fault, quantity, trial, is_mixed)), None)
            if known is not None and is_mixed:
                continue
            causes = [] if self._follows_from_output(quantity, trial) else trial.causes(quantity)
            if not causes and quantity.endswith("gradient"):
                # A wrong output or a changed input is reason enough for a wrong gradient.
                earlier = trial.faults.keys() & {OUTPUT, CHANGED_INPUT}
                origins = (f for f in self.faults if any(self._covers(f, name, trial, False) for name in earlier))
                known = next(origins, known)
            if not causes and known is not None:
                _add_quantity(known, quantity)
                continue
            for cause in causes or [None]:  # type: ignore[list-item]
                same = next((fault for fault in self.faults if cause and _kind(fault.cause) == _kind(cause)), None)
                if same is None:
                    self.faults.append(_Fault(quantity, cause, [self._shrink(quantity, cause, case, simpler_cases)]))
                    continue
                _add_quantity(same, quantity)
                if not same.is_expected_in(case):
                    same.cases.append(self._shrink(quantity, cause, case, simpler_cases))

    def describe(self, fault: _Fault) -> Finding:
        case = self._shrink(fault.quantity, fault.cause, fault.cases[0], smaller_cases)
        # A function with a memory need not fail twice in the same way.
        found = self.trial(case).faults.get(fault.quantity)
        detail, error = ("is wrong in some calls", None) if found is None else (found.detail, found.error)
        return Finding(fault.quantity, str(case), detail, error, fault.cause, tuple(fault.also), self._when(fault))

    def _when(self, fault: _Fault) -> str:
        ways = dict.fromkeys(" and ".join(case.conditions(beside=self.plain)) for case in fault.cases)
        return (
            "even in a plain call, with no mask and no bias" if "" in ways else f"only with {', or with '.join(ways)}"
        )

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
            if form is not None and EXCEPTION not in self.trial(case.without(name)).faults:
                self.not_checked.setdefault(form, f"{form} (raises {type(trial.error).__name__})")
                return True
        return False

    @staticmethod
    def _covers(fault: _Fault, quantity: str, trial: Trial, is_mixed: bool) -> bool:
        related = quantity in (fault.quantity, *fault.also) or (is_mixed and quantity == EXCEPTION)
        return related and fault.is_expected_in(trial.case)

    @staticmethod
    def _follows_from_output(quantity: str, trial: Trial) -> bool:
        """The true gradient of a wrong output is no fault of its own."""
        return quantity in trial.consistent and OUTPUT in trial.faults

    def _shrink(
        self, quantity: str, cause: str | None, case: Case, neighbours: Callable[[Case], Iterator[Case]]
    ) -> Case:
        def shows(case: Case) -> bool:
            if not case.is_valid or case != self._supported(case):
                return False
            try:
                trial = self.trial(case)
            except ReferenceFailure:
                return False
            if quantity not in trial.faults:
                return False
            if quantity == EXCEPTION and type(trial.error) is not type(original.error):
                return False
            return cause is None or _kind(cause) in map(_kind, trial.causes(quantity))

        original = self.trial(case)
        while (smaller := next(filter(shows, neighbours(case)), None)) is not None:
            case = smaller
        return case


def _add_quantity(fault: _Fault, quantity: str) -> None:
    if quantity not in (fault.quantity, *fault.also, CHANGED_INPUT):
        fault.also.append(quantity)


def _kind(cause: str | None) -> str | None:
    """A wrong scale is one fault, though its factor may change with the case."""
    return cause and cause.partition(" is scaled by ")[0]
