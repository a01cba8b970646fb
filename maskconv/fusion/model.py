"""`fuse`, and the module that it returns."""

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import nn

from maskconv.conv.capture import thread
from maskconv.conv.readers import is_customised
from maskconv.fusion.graph import rewrite
from maskconv.fusion.stage import Store
from maskconv.utils.calling import copy_model, tensors_in, unwrap
from maskconv.utils.examples import Example, check_arguments, outputs_on
from maskconv.utils.private import _ConvNd, captured_call, has_tangents, is_eager


class _Graphs:
    """One model's. torch captures them as they are needed, and checks in each call that they still hold."""

    def __init__(self, model: nn.Module, is_frozen: bool) -> None:
        self.model, self.store = weakref.ref(model), Store(is_frozen)

    @cached_property
    def call(self) -> Callable[..., Any]:
        model: Any = self.model
        store = self.store
        return captured_call(lambda graph, _: rewrite(graph, model(), store))


_graphs: "weakref.WeakKeyDictionary[nn.Module, _Graphs]" = weakref.WeakKeyDictionary()


class Fused(nn.Module):
    """Computes what `unfused` does, and shares its submodules, Parameters, `state_dict`, mode and attributes."""

    unfused: nn.Module
    _graphs: _Graphs

    def __init__(self, model: nn.Module, _is_frozen: bool = False) -> None:
        graphs = _Graphs(model, True) if _is_frozen else _graphs.setdefault(model, _Graphs(model, False))
        own = vars(nn.Module()) | {"unfused": model, "_graphs": graphs}
        for name in ("training", "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
            del own[name]  # and so the model's is found
        vars(self).update({name: vars(model)[name] if "state_dict" in name else each for name, each in own.items()})

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.unfused(*args, **kwargs)
        tensors = tensors_in((args, kwargs))
        if not (is_eager(*tensors) and all(each.is_cpu for each in tensors)) or has_tangents():
            return self.unfused(*args, **kwargs)
        was_fusing, thread.is_fusing = thread.is_fusing, True
        try:
            return self._graphs.call(self.unfused, args, kwargs)
        finally:
            thread.is_fusing = was_fusing

    def explain(self, example_input: Example) -> dict[nn.Module, tuple[str | None, str]]:
        """For `summary`: each layer's kernel in inference, and what it is fused with or why it is not."""
        notes = self._graphs.store.notes = {}
        try:
            outputs_on(self, [example_input])
        finally:
            self._graphs.store.notes = None
        layers = (each for each in self.modules() if isinstance(each, _ConvNd | nn.Linear))
        return {
            layer: notes.get(id(layer._parameters.get("weight"))) or (None, f"no: it {_obstacle(layer)}")
            for layer in layers
        }

    def train(self, mode: bool = True) -> "Fused":
        self.unfused.train(mode and not self._graphs.store.is_frozen)
        return self

    def apply(self, fn: Callable[[nn.Module], None]) -> "Fused":
        self.unfused.apply(fn)
        return self

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        return self.unfused.named_modules(*args, **kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.unfused.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._graphs.store.packed.clear()
        self.unfused._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> "Fused":
        self._graphs.store.packed.clear()
        self.unfused._apply(*args, **kwargs)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(vars(self)["unfused"], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self) or hasattr(Fused, name):
            vars(self)[name] = value
        else:
            setattr(self.unfused, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return Fused, (self.unfused, self._graphs.store.is_frozen)


def _obstacle(layer: Any) -> str:
    """For a layer that was in no stage."""
    weight = layer._parameters.get("weight")
    obstacles = {
        "is not a Conv2d": not isinstance(layer, nn.Conv2d),
        "runs your own convolution": getattr(layer, "own_conv", None) is not None,
        "computes its weight in each call": weight is None,
        "is not in float32 on a CPU": weight is not None and not (weight.is_cpu and weight.dtype == torch.float32),
        "pads unevenly": getattr(layer, "padding", 0) == "same" and any(size % 2 == 0 for size in layer.kernel_size),
    }
    otherwise = "did not run on its own weight and a batch, in code that torch.compile captures"
    return next((reason for reason, holds in obstacles.items() if holds), otherwise)


def fuse(model: nn.Module, example_input: Example, *, frozen: bool = False) -> Fused:
    """A module that computes what `model` does, on inputs of any size, and is faster on a CPU.

    It shares the Parameters of `model`, and follows every later change. With `frozen`, it is a copy for inference
    that stays in evaluation mode, and saves the time of looking for changes in its weights.

    In evaluation mode it is captured now, on `example_input`, and otherwise in its first call.
    """
    check_arguments(model, example_input)
    model = model.unfused if isinstance(model, Fused) else model
    if unwrap(model) is not model:
        raise TypeError(f"Cannot fuse a {type(model).__name__}. Fuse the model inside it, and wrap the result.")
    if any(map(is_customised, model.modules())):  # only a plain call shows whether a parent bypasses such a layer
        outputs_on(model, [example_input])
    with torch.inference_mode(False):  # or the copy could not load a checkpoint later
        fast = Fused(copy_model(model).eval().requires_grad_(False), True) if frozen else Fused(model)
    if not fast.training:
        outputs_on(fast, [example_input])
    return fast
