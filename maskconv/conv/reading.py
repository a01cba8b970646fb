"""What code gets that reads a masked layer's `weight` in place of calling the layer.

An optimizer or an initialiser needs the Parameter, whereas a model's own code needs the weight under its mask. Both
write `layer.weight`, so only the call stack tells them apart. The ordinary layer's own forward pass never comes here.
"""

import enum
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, ParamSpec, TypeVar
from weakref import ref

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from maskconv.conv.mask import apply_mask
from maskconv.utils.calling import tensors_in
from maskconv.utils.private import constant_when_compiled, tree_leaves, tree_map_only, write_count

P = ParamSpec("P")
R = TypeVar("R")
# Beside the in-place operations, these concern the Parameter and not the values in use.
_ON_THE_PARAMETER = ("grad", "register_hook", "register_post_accumulate_grad_hook")
_WRITES = ("__set__", "__setitem__")
_VIEWS = (
    *("data", "detach", "__getitem__", "select", "narrow", "diagonal", "view", "view_as", "reshape", "flatten"),
    *("squeeze", "unsqueeze", "T", "t", "transpose", "permute"),
)
_guards = WeakTensorKeyDictionary()


class Reader(enum.Enum):
    FORWARD = enum.auto()  # a module's `forward`, or whatever it calls
    METHOD = enum.auto()  # another method of a module that was given a tensor, such as `decode(code)`
    OTHER = enum.auto()  # a training loop, a hook, a constructor
    LIBRARY = enum.auto()  # torch or maskconv, managing parameters
    FOLDING = enum.auto()  # `fuse_conv_bn_eval` and its kin, on the copy that they have made


def reader_at(first: FrameType) -> Reader:
    """Who is reading, if `first` is the frame that reads."""
    frame: FrameType | None = first
    found = Reader.OTHER
    while frame is not None:
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if code.co_name.lstrip("_").startswith("forward") and _is_of_a_module(frame):
            return Reader.FORWARD
        if frame is first and module.partition(".")[0] in ("torch", "maskconv"):
            return Reader.FOLDING if module == "torch.nn.utils.fusion" else Reader.LIBRARY
        if module == "torch.utils.checkpoint":  # the backward pass runs a part of `forward` again
            return Reader.FORWARD
        if module == nn.Module.__module__:  # it has called a hook, or the function given to `apply`
            break
        if code.co_varnames[:1] == ("self",) and not code.co_name.startswith("__") and _is_of_a_module(frame):
            found = Reader.METHOD if tensors_in(_arguments(frame)) else found
        frame = frame.f_back
    return found


def _arguments(frame: FrameType) -> list[Any]:
    return list(map(frame.f_locals.get, frame.f_code.co_varnames[: frame.f_code.co_argcount]))


def _is_of_a_module(frame: FrameType) -> bool:
    return isinstance(next(iter(_arguments(frame)), None), nn.Module)


def uncompiled(function: Callable[P, R]) -> Callable[P, R]:
    """For code that manages parameters. The compiler shows no call stack, so under it every reader is a `forward`."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        # `disable` imports the compiler, which takes seconds.
        return (torch.compiler.disable(function) if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return wrapper


class WeightInUse(Tensor):
    """Computes as `used`. Writes go to `stored`, so that a `forward` can still constrain its weights in place.

    Both are the same view of the layer's weight, of which `whole` has all values in use. The compiler traces this code.
    """

    layer: Any
    whole: Tensor
    used: Tensor
    stored: Tensor
    is_data: bool

    @staticmethod
    def of(layer: nn.Module, whole: Tensor, used: Tensor, stored: Tensor, is_data: bool = False) -> Tensor:
        # Compiled, `weight[i] = x` goes past `__torch_function__` to the tensor underneath.
        is_for_writing = is_data or (layer.training and not torch.is_grad_enabled())
        underneath = stored if torch.compiler.is_dynamo_compiling() and is_for_writing else used
        weight = underneath.view_as(used).as_subclass(WeightInUse)
        weight.layer, weight.whole, weight.used, weight.stored, weight.is_data = layer, whole, used, stored, is_data
        return weight

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, _name_of(function)
        first = args[0] if args else kwargs.get("tensor")  # `nn.init` passes it by keyword
        if name == "data" and isinstance(first, WeightInUse) and first.layer.weight_transform is not None:
            return first.stored.data  # or `weight.data = weight.data.clamp(-1, 1)` would store the transformed values
        writes = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        targets = tree_leaves(first if writes or name in _ON_THE_PARAMETER else kwargs.get("out"))
        if function is torch.autograd.grad or function is torch.autograd.backward or _called_by_an_optimizer():
            targets = tree_leaves((args, kwargs))
        elif writes and isinstance(first, WeightInUse):  # `weight[0] *= 2` ends by assigning the weight to itself
            targets += [each for each in args[1:] if isinstance(each, WeightInUse) and each.layer is first.layer]

        def plain(each: Any) -> Any:
            return each.stored if any(each is target for target in targets) else each.used

        args, kwargs = tree_map_only(cls, plain, (args, kwargs))
        result: Any = _assign(function, *args) if name == "__set__" else function(*args, **kwargs)
        if name in _VIEWS and isinstance(first, WeightInUse):
            stored = function(first.stored, *args[1:], **kwargs)
            return cls.of(first.layer, first.whole, result, stored, first.is_data or name == "data")
        for target in targets if writes or "out" in kwargs else ():
            if isinstance(target, WeightInUse):
                with torch.no_grad():
                    target.whole.data.copy_(target.layer._weight_in_use(target.layer._stored_weight()))
                if result is target.stored:  # as in `weight.mul_(2).add_(1)`
                    result = target
        return result

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.used.detach().clone()


@constant_when_compiled
def _name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


@uncompiled
def _assign(setter: Callable[[Tensor, Any], None], tensor: Tensor, value: Any) -> None:
    setter(tensor, value)


def _called_by_an_optimizer() -> bool:
    """One that a `forward` has built holds a `WeightInUse`."""
    if torch.compiler.is_dynamo_compiling():
        return False
    return str(sys._getframe(2).f_globals.get("__name__")).startswith("torch.optim.")


def without_proxy(weight: Tensor) -> Tensor:
    """The fast kernels take only ordinary tensors."""
    return weight.used if isinstance(weight, WeightInUse) else weight


class _GradientGuard:
    """Masks a Parameter's gradient, whatever it was used in. It leaves once the Parameter has been updated unread."""

    __torch_unserializable__ = True

    def __init__(self, layer: nn.Module, weight: Tensor) -> None:
        self.layer, self.weight, self.writes = ref(layer), ref(weight), write_count(weight)
        self.handle = weight.register_hook(self)

    def __call__(self, gradient: Tensor | None) -> Tensor | None:
        layer, weight = self.layer(), self.weight()
        if weight is not None and write_count(weight) != self.writes:
            _guards.pop(weight, None)
            self.handle.remove()
        return gradient if layer is None or gradient is None else apply_mask(gradient, layer._buffers.get("mask"))


def guard_gradient(layer: nn.Module, weight: Tensor) -> None:
    """Keep the gradient of `weight` zero where `layer` is pruned, for a reader who may compute with it."""
    if (guard := _guards.get(weight)) is not None:
        guard.layer, guard.writes = ref(layer), write_count(weight)
    elif torch.is_grad_enabled() and weight.requires_grad and not weight.is_inference():
        _guards[weight] = _GradientGuard(layer, weight)
