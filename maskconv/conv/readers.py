"""Refusing a model that computes with a weight past its layer's transform or gradient rule.

Both act in the layer's call, so a parent that reads `layer.weight` would miss them in silence. Only running the parent
shows whether it does, so each parent is watched during its first call.
"""

import functools
import threading
from collections.abc import Callable, Collection
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from maskconv.utils.calling import copy_model, kept_random_state
from maskconv.utils.private import (
    called_while_compiling,
    hooks_of,
    is_eager,
    tree_flatten,
    tree_leaves,
    tree_map_only,
    tree_unflatten,
)

# These take no values from the weight, or are the way to constrain it by hand.
_HARMLESS = ("data", "grad", "__deepcopy__", "__set__", "__setitem__")
_TAKE_ONLY_THE_TYPE = ("to", "type_as")
_thread = threading.local()
_lock = threading.Lock()
_watches: set["_Watch"] = set()  # under way, in any thread
_tried: "WeakSet[nn.Module]" = WeakSet()  # under the compiler, which would trace anew if the hooks went


def is_customised(layer: Any) -> bool:
    return any(getattr(layer, name, None) is not None for name in ("gradient_rule", "weight_transform"))


def own_use(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Mark `function` as a layer's own use of its weight."""

    @functools.wraps(function)
    def wrapper(*args: Any) -> Tensor:
        if torch.compiler.is_dynamo_compiling() or (watch := getattr(_thread, "watch", None)) is None:
            return function(*args)
        followed, watch.followed = watch.followed, {}
        try:
            return function(*args)
        finally:
            watch.followed = followed

    return wrapper


def watch_parents(model: nn.Module, layers: Collection[nn.Module]) -> None:
    for module in model.modules():
        stop_watching(module)
        is_parent = any(child in layers for child in module.modules() if child is not module)
        if is_parent and type(module) not in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
            module.register_forward_pre_hook(_begin, with_kwargs=True)
            module.register_forward_hook(_end, always_call=True)


def stop_watching(module: nn.Module) -> None:
    for hooks in hooks_of(module):
        for key in [key for key, hook in list(hooks.items()) if hook is _begin or hook is _end]:
            hooks.pop(key, None)
            module._forward_hooks_always_called.pop(key, None)
            module._forward_pre_hooks_with_kwargs.pop(key, None)


class _Watch(TorchFunctionMode):
    """Follows the weights, and what is made from them alone, until one meets another tensor."""

    def __init__(self, parent: nn.Module) -> None:
        super().__init__()
        self.parent = parent
        layers = {name: layer for name, layer in parent.named_modules() if name and is_customised(layer)}
        weights = {name: layer._parameters.get("weight") for name, layer in layers.items()}
        # The tensors are kept, so that no other gets their id.
        self.followed = {id(weight): (name, weight) for name, weight in weights.items() if weight is not None}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = function(*args, **(kwargs or {}))
        except KeyboardInterrupt:  # after which torch runs no hook to end the watch
            self.followed.clear()
            raise
        tensors = _arrays((args, kwargs))
        names = [self.followed[id(each)][0] for each in tensors if id(each) in self.followed]
        if not names:
            return result
        called = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        is_about_weight = id(tensors[0]) in self.followed
        if called in _HARMLESS or called.startswith("new_") or called.endswith("_like"):
            return result
        if len(names) == len(tensors) or (is_about_weight and called in _TAKE_ONLY_THE_TYPE):
            self.followed |= {id(each): (names[0], each) for each in _arrays(result)}
        elif called not in _TAKE_ONLY_THE_TYPE and any(id(each) not in self.followed for each in _arrays(result)):
            raise ValueError(
                f"{type(self.parent).__name__} hands the weight of {names[0]!r} to {called} without calling the layer, "
                "so its weight transform or gradient rule would not act there. Exclude the layer from that convert "
                "call, and convert it in a second one without them."
            )
        return result

    def start(self) -> None:
        _thread.watch = self.__enter__()
        _watches.add(self)

    def stop(self) -> None:
        self.__exit__(None, None, None)
        _thread.watch = None
        _watches.discard(self)


def _arrays(value: Any) -> list[Tensor]:
    return [each for each in tree_leaves(value) if isinstance(each, Tensor) and each.dim()]


def _begin(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if torch.compiler.is_dynamo_compiling():
        if not _was_tried(module):
            leaves, structure = tree_flatten((args, kwargs))
            _try_on_a_copy(module, tree_unflatten(list(range(len(leaves))), structure), *leaves)
        return
    if not is_eager():
        return
    with _lock:
        if (watch := getattr(_thread, "watch", None)) is not None:
            if module is not watch.parent and module in watch.parent.modules():
                return  # the outermost parent's serves those inside it
            if watch.followed and module is not watch.parent:
                return  # another model is calling this one, whose turn comes later
            watch.stop()  # its call was interrupted
        if _end in module._forward_hooks.values():  # unless another thread has just seen it through
            _Watch(module).start()


def _end(module: nn.Module, _: Any, output: Any) -> None:
    if not is_eager() or (watch := getattr(_thread, "watch", None)) is None or watch.parent is not module:
        return
    with _lock:
        watch.stop()
        # The output is None after an exception. Another thread's watch needs the hooks to end.
        if output is not None and not any(other.parent is module for other in _watches):
            for each in module.modules():
                stop_watching(each)


@called_while_compiling
def _was_tried(module: nn.Module) -> bool:
    return module in _tried


@called_while_compiling
def _try_on_a_copy(module: nn.Module, places: Any, *leaves: Any) -> None:
    """The compiler's tensors have no values to watch, so a copy runs once while it traces."""
    copies = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), leaves)
    args, kwargs = tree_map_only(int, copies.__getitem__, places)
    watch = _Watch(copy_model(module))
    watch.start()
    try:
        with kept_random_state(*(each.device for each in module.parameters())):
            watch.parent.forward(*args, **kwargs)
    finally:
        watch.stop()
    _tried.update(module.modules())
