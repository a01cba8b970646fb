"""Following a module's `forward` symbolically, into a `torch.fx` graph.

A graph replays tensor operations and nothing else. So a `forward` that does more, or that decides by a tensor, is not
followed: it stays one node, and its own Python runs in every call.
"""

import enum
import operator
import random
import sys
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor, fx, nn

from maskconv.fusion.layers import holds_convolutions
from maskconv.fusion.view import View, compares_types
from maskconv.fusion.watch import Attributes
from maskconv.utils.calling import kept_random_state
from maskconv.utils.errors import first_line
from maskconv.utils.private import has_hooks, tree_flatten, tree_leaves

_CONSTANT = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
_CODE = (FunctionType, BuiltinFunctionType, MethodType, partial, type)
_STATELESS = ("torch.nn.", "maskconv.")  # whose modules leave no results in their attributes
_KNOW_SYMBOLS = ("torch.fx.", "torch.overrides", "torch.nn.functional", "maskconv.fusion.")


class CannotFollow(Exception):
    pass


def _decide(*_: object) -> NoReturn:
    raise CannotFollow("it decides by a tensor or its size")


class _Method(partial[Any]):
    """A tensor's method, unless the value is no tensor and this is an attribute, as in `x.device.type == "cpu"`."""

    __eq__ = __hash__ = __bool__ = _decide


class Symbol(fx.Proxy):
    """A value in a `forward` that is being followed. Where a plain proxy would answer wrongly, it gives up."""

    tracer: "Capture"
    __hash__ = _decide  # a set or a dict would not find it

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        asker = sys._getframe(1)
        is_asked = not {"isinstance", "_abc_instancecheck"}.isdisjoint(asker.f_code.co_names)
        if is_asked and not asker.f_globals.get("__name__", "").startswith(_KNOW_SYMBOLS):
            raise CannotFollow("it asks for the type of a value")
        return Symbol

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if not hasattr(Tensor, name):
            raise CannotFollow(f"it reads .{name}, which a tensor lacks")
        if callable(getattr(Tensor, name)):
            return _Method(lambda *args, **kwargs: self.tracer.create_proxy("call_method", name, args, kwargs), self)
        return self.tracer.apply(getattr, self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer"):
            raise CannotFollow(f"it sets .{name} of a tensor")
        super().__setattr__(name, value)


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda symbol, *others: symbol.tracer.apply(function, symbol, *others)


# A plain proxy turns `x += y` into `x = x + y`, which other holders of x would not see.
for _name in ["iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor", "setitem"]:
    setattr(Symbol, f"__{_name}__", _in_place(getattr(operator, _name)))


class Capture(fx.proxy.GraphAppendingTracer):
    """A module that is not followed becomes a node whose target is that module."""

    def __init__(self) -> None:
        super().__init__(fx.Graph())
        self.attributes = Attributes()
        self.reasons: dict[nn.Module, str] = {}  # for the modules with convolutions inside that were not followed
        self._modes = _modes()
        self._unseen: set[nn.Module] = set()  # those whose own code has run by this point of the graph
        self._lent: dict[int, tuple[Any, Any]] = {}  # copies of lists and dicts, each beside what it first held

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Fill the graph, whose output is the leaves of `module`'s. Returns how they are nested."""
        inputs = [
            value if is_switch(value) else self.create_proxy("placeholder", f"input_{index}", (), {})
            for index, value in enumerate((*args, *kwargs.values()))
        ]
        named = dict(zip(kwargs, inputs[len(args) :], strict=True))
        leaves, nesting = tree_flatten(self.call(module, *inputs[: len(args)], **named))
        self.graph.output(self.create_arg(tuple(leaves)))
        return nesting

    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self.attributes.watch_hooks(module)
        if holds_convolutions(module) or type(module) is nn.Identity:
            known, forget = len(self.graph.nodes), self.attributes.mark()
            lent = self._lent.copy()
            try:
                return self._follow(module, args, kwargs)
            except Exception as error:  # if it is a real one, it comes again when the module runs
                self.reasons[module] = first_line(error).rstrip(".")
                for node in reversed(list(self.graph.nodes)[known:]):
                    self.graph.erase_node(node)
                forget()
                self._lent = lent
        if any(isinstance(value, list | dict) for value in (*args, *kwargs.values())):
            raise CannotFollow("it hands a list or a dict to a module that could change it")
        for each in module.modules():
            self.attributes.watch_hooks(each)
            if not type(each).__module__.startswith(_STATELESS):
                self._unseen.add(each)
        return self.apply(module, *args, **kwargs)

    def _follow(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if has_hooks(module) or type(module).__call__ is not nn.Module.__call__:
            raise CannotFollow("it has hooks")
        with kept_random_state():
            before = _random_state()
            output = View(module, self).forward(*args, **kwargs)
            if _random_state() != before:
                raise CannotFollow("it draws random numbers")
        if any(copy != original for copy, original in self._lent.values()):
            raise CannotFollow("it changes a list or a dict of its own")
        if not all(type(leaf) is Symbol or isinstance(leaf, _CONSTANT) for leaf in tree_flatten(output)[0]):
            raise CannotFollow("it returns an object that cannot be built again")
        return output

    def read(self, module: nn.Module, name: str) -> Any:
        self.attributes.watch(module)
        value = getattr(module, name)
        if isinstance(value, Tensor):
            return self.apply(partial(getattr, module, name))
        if name == "_modules" or isinstance(value, nn.Module):
            return value
        if compares_types(getattr(value, "__code__", None)):
            raise CannotFollow("it compares types")
        is_data = not (callable(value) or isinstance(value, bool | str))
        if is_data and (module in self._unseen or any(map(has_hooks, module.modules()))):
            raise CannotFollow(f"it reads {name}, which a hook or a submodule could set")
        return self._lend(value)

    def _lend(self, value: Any) -> Any:
        """An attribute as the `forward` may have it. Nothing that it does to that reaches the model."""
        if isinstance(value, Tensor):
            return self.apply(partial(lambda tensor: tensor, value))
        if isinstance(value, nn.Module):
            return View(value, self)
        if type(value) in (tuple, torch.Size):
            return type(value)(map(self._lend, value))
        if isinstance(value, list | dict) and id(value) not in self._lent:
            if not value or any(isinstance(leaf, Tensor) for leaf in tree_leaves(value)):
                raise CannotFollow("it has a list or a dict that others could fill with results")
            self.attributes.watch_container(value)
            copy: Any = value.copy()
            for key in range(len(value)) if isinstance(value, list) else value:
                copy[key] = self._lend(value[key])
            self._lent[id(value)] = copy, copy.copy()
        if id(value) in self._lent:
            return self._lent[id(value)][0]
        if isinstance(value, _CONSTANT + _CODE):
            return value
        raise CannotFollow(f"it uses a {type(value).__name__}, which could change unnoticed")

    def write(self, module: nn.Module, name: str, value: Any) -> None:
        raise CannotFollow(f"it sets the attribute {name}")

    def apply(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return self.create_proxy("call_function", function, args, kwargs, name="node")

    def proxy(self, node: fx.Node) -> Symbol:
        if _modes() != self._modes:  # as in the forward pass of an autograd Function, whose backward would be lost
            raise CannotFollow("it switches gradients or autocast, or has an autograd Function")
        return Symbol(node, self)

    def create_arg(self, value: Any) -> Any:
        if type(value) is not Symbol and isinstance(value, Tensor):
            raise CannotFollow("it makes a tensor of its own")
        return super().create_arg(value)

    def to_bool(self, value: fx.Proxy) -> bool:
        _decide()


def is_switch(argument: Any) -> bool:
    """Whether an argument is built into the graph, so that `forward` may decide by it."""
    return argument is None or type(argument) in (bool, str)


def _modes() -> tuple[bool, ...]:
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")


def _random_state() -> object:
    import numpy as np

    _, words, *position = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), bytes(words), position  # type: ignore[arg-type]
