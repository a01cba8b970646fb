"""Calling and copying a user's model, for scoring, surgery and the checks alike."""

import copy
import functools
import inspect
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from maskconv.utils.private import tree_leaves

Model = TypeVar("Model", bound=nn.Module)
P = ParamSpec("P")
R = TypeVar("R")


def call(model: nn.Module, input: Any) -> Any:
    """Run `model` on `input`."""
    args, kwargs = arguments_for(model, input)
    return model(*args, **kwargs)


def arguments_for(model: nn.Module, input: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A tuple or a dict is spread over the model's arguments, unless it takes only the whole."""
    if isinstance(input, Mapping | tuple):
        args, kwargs = (input, {}) if isinstance(input, tuple) else ((), input)
        if _takes(model, args, kwargs) or not _takes(model, (input,), {}):
            return args, dict(kwargs)
    return (input,), {}


def _takes(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(unwrap(model).forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of a model's input or output, however they are nested in containers, dataclasses or other objects."""
    return _tensors_in(value, set())


def _tensors_in(value: Any, seen: set[int]) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, Mapping):
        items: Iterable[Any] = value.values()
    elif isinstance(value, list | tuple):
        items = value
    elif callable(value) or inspect.ismodule(value) or id(value) in seen:
        return []
    else:
        seen.add(id(value))
        slots = [getattr(value, name, None) for name in getattr(value, "__slots__", ())]
        items = [*getattr(value, "__dict__", {}).values(), *slots]
    return [tensor for item in items for tensor in _tensors_in(item, seen)]


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside `DataParallel`, `DistributedDataParallel`, `torch.compile` and `fuse`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    model = vars(model).get("unfused", model)
    return unwrap(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def copy_model(model: Model, memo: dict[int, Any] | None = None) -> Model:
    """`copy.deepcopy`, which by itself refuses a model that has kept an activation or a computed weight."""
    memo = {} if memo is None else memo
    for value in tree_leaves([vars(module) for module in model.modules()]):
        if isinstance(value, Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, without the seconds that it takes to import the compiler where none is running."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return wrapper


@contextmanager
def kept_random_state(*devices: torch.device) -> Iterator[None]:
    """Restore the generators of torch (on the CPU and on `devices`), Python and NumPy."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        if (numpy := sys.modules.get("numpy")) is not None:
            restore.callback(numpy.random.set_state, numpy.random.get_state())
        for device in set(devices):
            if device.type not in ("cpu", "meta"):
                backend = torch.get_device_module(device)
                restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield
