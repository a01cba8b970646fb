"""One forward and backward pass of both models, and where they parted in it."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.checks.measure import Mismatch, mismatch, plain
from maskconv.checks.problem import INPUT_GRADIENT, OUTPUT
from maskconv.checks.report import Finding, count
from maskconv.checks.twinning.blame import Evidence, blame
from maskconv.checks.twinning.pair import Pair, Twins
from maskconv.checks.twinning.tape import INPUT, OUTPUT_GRADIENT, Call, Tape
from maskconv.conv import GradientRule, MaskedLayer
from maskconv.conv.mask import apply_mask
from maskconv.utils.calling import kept_random_state


class Step:
    """`loss(model)` runs a model on this step's batch. `tolerance` is for one layer."""

    def __init__(self, pair: Pair, loss: Callable[[nn.Module], Tensor], tolerance: float) -> None:
        self.pair, self.loss, self.tolerance = pair, loss, tolerance
        self.masks = pair.masks()
        self.tape = Tape(tolerance)
        # For weights with a gradient rule, by id: the sums of what went into the rule and of what came out.
        self.ruled: dict[int, tuple[Tensor, Tensor]] = {}
        self.calls: dict[str, list[Call]] = {}
        self.blamed: set[str] = set()

    def run(self) -> list[Finding]:
        """Leave the gradients in both models, and return what differed, in the order in which it happened."""
        with kept_random_state(self.pair.device), self.pair.masked_reference(self.masks):
            expected = self._pass(replay=False)
        for call in self.tape.calls.values():
            self.calls.setdefault(call.layer, []).append(call)
        if not expected.isfinite():
            bad = (call.layer for call in self.tape.calls.values() if not math.isfinite(call.sizes.get(OUTPUT, 0)))
            cause = "the reference itself fails on this batch: look at the data, the weights and the precision"
            return [Finding("loss", next(bad, ""), f"is {float(expected)} in the reference", cause=cause)]
        try:
            actual = self._pass(replay=True)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            earlier = [finding for finding in self._forward() if finding.quantity != "calls"]
            return earlier or [Finding("exception", self._failing_layer(), f"{type(error).__name__}: {error}")]
        findings = list(self._forward())
        if not findings and (found := mismatch(actual, expected, self.tolerance)):
            findings.append(Finding("loss", "", found.detail, found.error, "the code after the last layer differs"))
        # Gradients mean nothing once the two graphs have different shapes.
        if any(finding.error is None for finding in findings):
            return findings[:1]
        return [*findings, *self._backward(), *self._buffers()]

    def _pass(self, *, replay: bool) -> Tensor:
        model = self.pair.candidate if replay else self.pair.reference
        with self._watched_rules(model):
            with self.tape.watch({name: both[replay] for name, both in self.pair.layers.items()}, replay=replay):
                loss = self.loss(model)
            if loss.requires_grad:
                loss.backward()
            elif not replay:
                raise ValueError("The reference's loss has no gradient. Unfreeze the model, or do not detach the loss.")
        return plain(loss)

    @contextmanager
    def _watched_rules(self, model: nn.Module) -> Iterator[None]:
        """A rule may be random, stateful or discontinuous, so it is watched rather than repeated."""
        rules = {
            layer: rule
            for layer in model.modules()
            if isinstance(layer, MaskedLayer) and (rule := layer.gradient_rule) is not None
        }

        def watched(key: int, rule: GradientRule, gradient: Tensor, weight: Tensor) -> Tensor:
            given = gradient.clone()
            returned = rule(gradient, weight) if model is self.pair.candidate else gradient
            before = self.ruled.get(key, (0, 0))
            self.ruled[key] = before[0] + given, before[1] + returned
            return returned

        # The instance's dictionary is looked at before `_modules`, where a rule that is a module lives.
        originals: dict[MaskedLayer, Any] = {layer: vars(layer).get("gradient_rule") for layer in rules}
        for layer, rule in rules.items():
            vars(layer)["gradient_rule"] = partial(watched, id(layer.weight), copy.deepcopy(rule))
        try:
            yield
        finally:
            for layer, original in originals.items():
                vars(layer)["gradient_rule"] = original
                if original is None:
                    del vars(layer)["gradient_rule"]

    def _failing_layer(self) -> str:
        unfinished = (
            call.layer
            for call in self.tape.calls.values()
            if OUTPUT_GRADIENT in call.seen and INPUT_GRADIENT not in call.seen and not call.writes_input
        )
        return self.tape.running[-1] if self.tape.running else next(unfinished, "")

    def _forward(self) -> Iterator[Finding]:
        ours, theirs = self.tape.counts[False], self.tape.counts[True]
        for name in {**ours, **theirs}:
            if ours[name] != theirs[name]:
                detail = f"the layer is called {count(theirs[name], 'time')}, but {ours[name]} in the reference"
                yield Finding("calls", name, detail, cause=None if theirs[name] else "layer is skipped")
        previous = "the model's input"
        for call in self.tape.calls.values():
            if found := call.mismatches.get(INPUT):
                cause = f"the code between {previous} and this layer differs"
                yield Finding(INPUT, call.layer, found.detail, found.error, cause)
            elif found := call.mismatches.get(OUTPUT):
                yield self._finding(call, OUTPUT, found)
            previous = repr(call.layer)

    def _backward(self) -> Iterator[Finding]:
        pending: dict[str, list[Twins]] = {}
        for twins in {id(twins.reference): twins for twins in reversed(self.pair.parameters())}.values():
            pending.setdefault(twins.layer, []).append(twins)
        following = "the loss"
        for call in reversed(self.tape.calls.values()):
            missing = {name for name in call.expected.keys() - call.seen if call.sizes.get(name)}
            if OUTPUT_GRADIENT in missing:
                cause = f"the graph is cut in this layer or between it and {following}, as by detach or no_grad"
                yield Finding(OUTPUT_GRADIENT, call.layer, "is missing", cause=cause)
                return
            if found := call.mismatches.get(OUTPUT_GRADIENT):
                cause = f"the backward pass between this layer and {following} differs"
                yield Finding(OUTPUT_GRADIENT, call.layer, found.detail, found.error, cause)
            if INPUT_GRADIENT in missing and not call.writes_input:
                yield Finding(INPUT_GRADIENT, call.layer, "is missing", cause="input gradient is not computed")
                return
            if found := call.mismatches.get(INPUT_GRADIENT):
                yield self._finding(call, INPUT_GRADIENT, found)
            if call is self.calls[call.layer][0]:
                yield from self._parameter_gradients(pending.pop(call.layer, []))
            following = repr(call.layer)
        for rest in pending.values():
            yield from self._parameter_gradients(rest)

    def _parameter_gradients(self, parameters: list[Twins]) -> Iterator[Finding]:
        for twins in parameters:
            assert twins.candidate is not None
            quantity, calls = f"{twins.name} gradient", self.calls.get(twins.layer, [])
            mask = self.masks.get(twins.layer) if twins.name == "weight" else None
            actual, expected = (None if p.grad is None else plain(p.grad) for p in (twins.candidate, twins.reference))
            floor = sum(_gradient_floor(call, twins.reference) for call in calls)
            if id(twins.candidate) in self.ruled:
                given, returned = (apply_mask(total, mask) for total in self.ruled[id(twins.candidate)])
                if mismatch(given, expected, self.tolerance, floor):
                    actual = given
                else:
                    expected = returned.nan_to_num(0, 0, 0)  # whatever a rule does, it must stay finite
            found = mismatch(actual, expected, self.tolerance, floor)
            if found is None and mask is not None and actual is not None and actual.masked_fill(mask, 0).any():
                found = Mismatch("is not zero at pruned positions")
            if found is not None:
                call = calls[0] if len(calls) == 1 else Call(twins.layer)
                yield self._finding(call, quantity, found, (actual, expected))

    def _buffers(self) -> Iterator[Finding]:
        for twins in self.pair.buffers():
            # A running mean can be zero but for rounding, so it is measured against what was averaged.
            floor = max((0.01 * call.sizes.get(INPUT, 0.0) for call in self.calls.get(twins.layer, [])), default=0.0)
            actual = None if twins.candidate is None else plain(twins.candidate)
            tolerance = self.tolerance if twins.reference.is_floating_point() else 0
            if found := mismatch(actual, plain(twins.reference), tolerance, floor):
                yield Finding("buffer", twins.layer, f"{twins.name} {found.detail} after the forward pass", found.error)

    def _finding(
        self, call: Call, quantity: str, found: Mismatch, values: tuple[Tensor | None, Tensor | None] | None = None
    ) -> Finding:
        cause = None
        values = values or call.wrong.get(quantity)
        # Trying hypotheses is dear, so only the first layer with each wrong quantity gets it.
        if values is not None and call.layer in self.pair.modules and quantity not in self.blamed:
            self.blamed.add(quantity)
            evidence = Evidence(*self.pair.modules[call.layer], self.masks.get(call.layer), call, self.tolerance)
            cause = blame(evidence, quantity, *values)
        return Finding(quantity, call.layer, found.detail, found.error, cause)


def _gradient_floor(call: Call, parameter: Tensor) -> float:
    """A tenth of the size that a parameter's gradient would have if none of its terms cancelled."""
    gradient = call.expected.get(OUTPUT_GRADIENT)
    if gradient is None or parameter.dim() == 0:
        return 0.0
    terms = gradient.numel() / max(parameter.shape[0], 1)
    factor = call.sizes.get(INPUT, 0.0) if parameter.dim() > 1 else 1.0
    return 0.1 * call.sizes[OUTPUT_GRADIENT] * factor * math.sqrt(terms)
