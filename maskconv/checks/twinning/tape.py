"""Recording what flows through the reference's layers, and holding the candidate's to it.

Each layer of the candidate is compared with its counterpart, and then passes on the reference's values in place of
its own, in both directions. So rounding never adds up or flips a ReLU, and a difference shows only where it is made.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.checks.measure import Mismatch, mismatch, plain, rms, widen
from maskconv.checks.problem import INPUT_GRADIENT, OUTPUT
from maskconv.utils.private import _BatchNorm, write_count

INPUT = "input"
OUTPUT_GRADIENT = "output gradient"
_SAMPLE_SIZE = 4096


@dataclass
class Call:
    """One call of one layer."""

    layer: str
    module: nn.Module | None = None  # the reference's
    expected: dict[str, Tensor] = field(default_factory=dict)
    sizes: dict[str, float] = field(default_factory=dict)  # the root mean square of each expected quantity
    mismatches: dict[str, Mismatch] = field(default_factory=dict)
    # The wrong value and the right one, for the first call in which a quantity is wrong.
    wrong: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)
    seen: set[str] = field(default_factory=set)  # what the candidate has produced
    input: Tensor | None = None  # the candidate's, kept for layers with weights
    writes_input: bool = False


class _Substitute(torch.autograd.Function):
    """Returns another value, but passes the gradient on. The value is boxed, or it would come back as a view."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, box: list[Tensor]) -> Tensor:
        # A batch norm chooses its kernel by the convolution before it, and must choose as it does in training.
        ctx.settings = getattr(tensor.grad_fn, "settings", None)
        return box.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Tape:
    def __init__(self, tolerance: float) -> None:
        self.tolerance = tolerance
        self.calls: dict[tuple[str, int], Call] = {}
        self.counts = {False: Counter[str](), True: Counter[str]()}
        self.running: list[str] = []  # the layers that have started and not returned, for locating an exception
        self._open: list[tuple[Call | None, Tensor | None, int]] = []
        self._failed: set[str] = set()

    @contextmanager
    def watch(self, layers: dict[str, nn.Module], *, replay: bool) -> Iterator[None]:
        """Record the calls of `layers`, or with `replay` check them against the record."""
        with ExitStack() as hooks:
            for name, layer in layers.items():
                hooks.enter_context(layer.register_forward_pre_hook(partial(self._enter, name, replay), prepend=True))
                hooks.enter_context(layer.register_forward_hook(partial(self._leave, replay)))
            yield

    def _enter(self, name: str, replay: bool, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        key = name, self.counts[replay][name]
        self.counts[replay][name] += 1
        self.running.append(name)
        call = self.calls.get(key) if replay else self.calls.setdefault(key, Call(name, layer))
        input = args[0] if args and _is_watchable(args[0]) else None
        if call is not None and input is not None:
            # A sample is enough to tell whether a difference was made before this layer.
            values = plain(input)
            self._take(call, INPUT, replay, values.flatten()[:: values.numel() // _SAMPLE_SIZE | 1].clone())
            if replay and hasattr(layer, "weight"):
                call.input = values
            if input.requires_grad and torch.is_grad_enabled():
                # A tensor of its own sets this layer's share of the gradient apart from other consumers'.
                input = _Substitute.apply(input, [values]) if isinstance(layer, _BatchNorm) else input.view_as(input)
                input.register_hook(partial(self._take_gradient, call, INPUT_GRADIENT, replay))
                args = (input, *args[1:])
        self._open.append((call, input, 0 if input is None else write_count(input)))
        return args

    def _leave(self, replay: bool, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self.running.pop()
        call, input, version = self._open.pop()
        if call is None or not _is_watchable(output):
            return output
        call.writes_input |= input is not None and write_count(input) != version
        self._take(call, OUTPUT, replay, plain(output))
        if replay:
            value = call.expected.pop(OUTPUT, None)
            if value is None or value.shape != output.shape:
                return output
            value = value.to(output.dtype)
        else:
            value = plain(output).clone()  # the record must outlive an in-place activation
            if call.writes_input or any(_shares_memory(output, argument) for argument in args):
                call.expected[OUTPUT] = value.clone()
        output = _Substitute.apply(output, [value])
        if output.requires_grad:
            output.register_hook(partial(self._take_gradient, call, OUTPUT_GRADIENT, replay))
        return output

    def _take_gradient(self, call: Call, quantity: str, replay: bool, gradient: Tensor | None) -> Tensor | None:
        if gradient is None or (quantity == INPUT_GRADIENT and call.writes_input):
            return None
        self._take(call, quantity, replay, plain(gradient))
        # The output gradient stays on record, to explain a wrong weight gradient later.
        keep = not replay or (quantity == OUTPUT_GRADIENT and call.input is not None)
        value = call.expected.get(quantity) if keep else call.expected.pop(quantity, None)
        if not replay or value is None or value.shape != gradient.shape:
            return None
        return value.to(gradient.dtype, copy=True)

    def _take(self, call: Call, quantity: str, replay: bool, value: Tensor) -> None:
        if not replay:
            call.expected[quantity], call.sizes[quantity] = value, rms(value)
            return
        call.seen.add(quantity)
        expected = call.expected.get(quantity)
        if expected is None or (found := mismatch(value, expected, self.tolerance, _floor(call, quantity))) is None:
            return
        if (floor := _batch_norm_floor(call, quantity)) and not mismatch(value, expected, self.tolerance, floor):
            return
        call.mismatches[quantity] = found
        if quantity not in self._failed:
            self._failed.add(quantity)
            call.wrong[quantity] = value.clone(), expected.clone()


def _floor(call: Call, quantity: str) -> float:
    """A tenth of the size that the input gradient would have if none of its terms cancelled."""
    if quantity != INPUT_GRADIENT or not call.sizes.get(INPUT):
        return 0.0
    return 0.1 * call.sizes.get(OUTPUT_GRADIENT, 0.0) * call.sizes.get(OUTPUT, 0.0) / call.sizes[INPUT]


def _batch_norm_floor(call: Call, quantity: str) -> float:
    """A batch norm multiplies the rounding errors of a nearly constant channel by up to 1/sqrt(eps)."""
    norm, gradient = call.module, call.expected.get(OUTPUT_GRADIENT)
    if not isinstance(norm, _BatchNorm) or not norm.training or call.input is None:
        return 0.0
    others = [dim for dim in range(call.input.dim()) if dim != 1]
    variance, mean = torch.var_mean(widen(call.input), others, correction=0, keepdim=True)
    gain = (variance + norm.eps).rsqrt() * (plain(norm.weight).view_as(mean) if norm.affine else 1)
    if quantity == INPUT_GRADIENT and gradient is not None:
        return 0.05 * float((gradient * gain).abs().max())
    return 1e-3 * float((mean * gain).abs().max()) if quantity == OUTPUT else 0.0


def _is_watchable(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()) and not value.is_sparse


def _shares_memory(tensor: Tensor, other: Any) -> bool:
    return _is_watchable(other) and tensor.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
