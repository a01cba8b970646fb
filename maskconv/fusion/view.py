"""A stand-in for a module, through which its own `forward` runs while others answer for its submodules."""

import dis
import functools
from collections.abc import Callable
from types import CodeType, MethodType
from typing import Any, Protocol
from weakref import WeakValueDictionary

from torch import nn

_LOADS_TYPE = "LOAD_GLOBAL", "type"
_views: "WeakValueDictionary[tuple[int, int], View]" = WeakValueDictionary()  # so that `is` works between them


class Host(Protocol):
    def call(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any: ...

    def read(self, module: nn.Module, name: str) -> Any: ...

    def write(self, module: nn.Module, name: str, value: Any) -> None: ...


@functools.lru_cache(maxsize=1024)
def compares_types(code: CodeType | None) -> bool:
    """Whether a line is like `type(x) is tuple`. Unlike `isinstance`, `type` sees through every stand-in."""
    if code is None:
        return False
    asks = False
    for instruction in dis.get_instructions(code):
        asks = (asks and not instruction.starts_line) or (instruction.opname, instruction.argval) == _LOADS_TYPE
        if asks and instruction.opname in ("IS_OP", "COMPARE_OP", "CONTAINS_OP"):
            return True
    return any(compares_types(each) for each in code.co_consts if isinstance(each, CodeType))


class View:
    """Unlike the patches with which `torch.fx` traces, this touches neither the model nor other threads."""

    __slots__ = ("__weakref__", "_host", "_viewed")

    def __new__(cls, module: nn.Module, host: Host) -> "View":
        view = object.__new__(cls)
        object.__setattr__(view, "_viewed", module._viewed if type(module) is View else module)
        object.__setattr__(view, "_host", host)
        return _views.setdefault((id(view._viewed), id(host)), view)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance` and `super`
        return type(self._viewed)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._host.call(self._viewed, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module, host = self._viewed, self._host
        if isinstance(found := getattr(type(module), name, None), property):
            return found.__get__(self)
        if name == "_modules":  # which containers iterate over
            return {key: each if each is None else View(each, host) for key, each in host.read(module, name).items()}
        value = host.read(module, name)
        if type(value) is MethodType and value.__self__ is module:
            return value if compares_types(getattr(value, "__code__", None)) else MethodType(value.__func__, self)
        return View(value, host) if isinstance(value, nn.Module) else value

    def __setattr__(self, name: str, value: Any) -> None:
        self._host.write(self._viewed, name, value._viewed if type(value) is View else value)

    def __bool__(self) -> bool:
        return bool(self._viewed)

    def __eq__(self, other: object) -> bool:
        return self._viewed == other

    def __hash__(self) -> int:
        return hash(self._viewed)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda view, *args: getattr(view._viewed.__class__, name)(view, *args)


for _name in ("__contains__", "__getitem__", "__iter__", "__len__"):
    setattr(View, _name, _forwarded(_name))
