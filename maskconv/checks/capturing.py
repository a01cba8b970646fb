"""Recording what goes into and comes out of each convolution, to compare by hand."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.conv import MaskedLayer
from maskconv.utils.arguments import check_module
from maskconv.utils.private import _ConvNd, may_be_view
from maskconv.utils.stored_names import stored_names


@dataclass
class CapturedCall:
    """One call of one layer. A gradient is that call's own share, and None if autograd did not compute it."""

    input: Tensor
    output: Tensor | None = None
    grad_output: Tensor | None = None
    grad_input: Tensor | None = None
    grad_weight: Tensor | None = None
    grad_bias: Tensor | None = None


@contextmanager
def capture(model: nn.Module) -> Iterator[dict[str, list[CapturedCall]]]:
    """Record each call of the stock and masked convolutions of `model`, by layer name.

    Run the backward pass inside the block too. The results of the model do not change.

    ```
    with capture(model) as calls:
        model(images).sum().backward()
    calls["conv1"][0].grad_weight
    ```
    """
    check_module(model)
    layers = {name: layer for name, layer in model.named_modules() if _is_convolution(layer)}
    if not layers:
        raise ValueError(f"This {type(model).__name__} has no convolution or masked layer to capture.")
    calls: dict[str, list[CapturedCall]] = {}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            recorder = _Recorder(name, calls, hooks)
            hooks.enter_context(layer.register_forward_pre_hook(recorder.enter, prepend=True, with_kwargs=True))
            hooks.enter_context(layer.register_forward_hook(recorder.leave, always_call=True))
            hooks.callback(recorder.put_back)  # forward hooks do not run after Ctrl-C
        yield calls


class _Recorder:
    """Hands the layer a fresh view of each argument, whose gradient is then this call's alone."""

    def __init__(self, name: str, calls: dict[str, list[CapturedCall]], hooks: ExitStack) -> None:
        self.name, self.calls, self.hooks = name, calls, hooks
        self.borrowed: list[tuple[dict[str, Any], str, Tensor]] = []

    def enter(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        key = None if args else next(iter(kwargs))
        input = args[0] if key is None else kwargs[key]
        call = CapturedCall(input.detach().clone())
        self.calls.setdefault(self.name, []).append(call)
        for name in ("weight", "bias"):
            if (place := _find_parameter(layer, name)) is not None:
                store, entry = place
                self.borrowed.append((store, entry, store[entry]))
                store[entry] = self._tapped_view(store[entry], call, f"grad_{name}")
        input = self._tapped_view(input, call, "grad_input")
        return ((input, *args[1:]), kwargs) if key is None else (args, {**kwargs, key: input})

    def leave(self, layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        self.put_back()
        if not isinstance(output, Tensor):
            return output
        call = self.calls[self.name][-1]
        call.output = output.detach().clone()
        if output.requires_grad:
            if may_be_view(output):
                output = output.clone()  # an in-place ReLU would drop a view's hook
            self.hooks.enter_context(output.register_hook(partial(_record, call, "grad_output")))
        return output

    def put_back(self) -> None:
        while self.borrowed:
            store, entry, parameter = self.borrowed.pop()
            store[entry] = parameter

    def _tapped_view(self, tensor: Tensor, call: CapturedCall, field: str) -> Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()) or nn.parameter.is_lazy(tensor):
            return tensor
        view = tensor.view_as(tensor)
        self.hooks.enter_context(view.register_hook(partial(_record, call, field)))
        return view


def _record(call: CapturedCall, field: str, gradient: Tensor | None) -> None:
    """Like `.grad`, the record adds up over backward passes."""
    if gradient is not None:
        before = getattr(call, field)
        setattr(call, field, gradient.detach().clone() if before is None else before + gradient.detach())


def _find_parameter(layer: nn.Module, name: str) -> tuple[dict[str, Any], str] | None:
    """The dictionary and key of the trained tensor, which pruning and parametrizing move."""
    for path in dict(layer.named_parameters(remove_duplicate=False)):
        if path in stored_names(name):
            owner, _, key = path.rpartition(".")
            return layer.get_submodule(owner)._parameters, key
    return None


def _is_convolution(layer: nn.Module) -> bool:
    """A user's own convolution is known by the shape of its weight."""
    if isinstance(layer, (_ConvNd, MaskedLayer)):
        return True
    weight = layer._parameters.get("weight")
    if weight is None or nn.parameter.is_lazy(weight) or isinstance(layer, (nn.LayerNorm, nn.RMSNorm)):
        return False
    return weight.dim() >= 3
