"""One way to call a user's convolution: a function, an autograd Function or a layer class."""

import functools
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from inspect import Parameter
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.conv.stored import stored_tensor
from maskconv.utils.private import _ConvTransposeNd
from maskconv.utils.stored_names import PRUNE_MASK
from maskconv.utils.text import name_of

ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups", "mask")
SETTINGS = ("stride", "padding", "dilation", "groups", "padding_mode")
MASKS = ("mask", PRUNE_MASK)
_ALIASES = dict(zip("xwbspdgm", ARGUMENTS, strict=True)) | {"weights": "weight", PRUNE_MASK: "mask"}
_PLAIN_DEFAULTS = (None, 0, 1, Parameter.empty)
_ADAPTER = "Wrap it in a function of (input, weight, bias, stride, padding, dilation, groups, mask)."


def adapt(target: Any, dims: int, unsupported: Collection[str] = ()) -> "ConvFunction | ConvClass":
    """Raises TypeError if `target` cannot stand for a convolution. Arguments that are `unsupported` are not given."""
    name, cls = name_of(target), _class_of(target)
    if issubclass(cls, _ConvTransposeNd) or re.search(r"conv_transpose\dd$", name):
        raise TypeError(f"{name} is transposed, which audit and conv= do not take. Use maskconv.twin on a model.")
    if issubclass(cls, nn.Module):
        return ConvClass(target, dims, unsupported)
    if isinstance(target, nn.Module) and hasattr(target, "weight"):
        raise TypeError(f"Layers of many shapes have to be built, so give the class: audit({name}) or conv={name}.")
    if not callable(target):
        raise TypeError(f"Expected a function or a layer class as the convolution, not {type(target).__name__}.")
    return ConvFunction(target, dims, unsupported)


def dims_of(target: Any) -> int | None:
    """The number of spatial dimensions, if a stock base class or the end of the name tells it."""
    bases = {nn.Conv1d: 1, nn.Conv2d: 2, nn.Conv3d: 3}
    by_name = {"1d": 1, "2d": 2, "3d": 3}.get(name_of(target)[-2:].lower())
    return next((dims for base, dims in bases.items() if issubclass(_class_of(target), base)), by_name)


def as_written(value: Any) -> Any:
    """A size as users write it: one number if it is the same in every dimension."""
    return value[0] if isinstance(value, tuple) and len(set(value)) == 1 else value


class ConvFunction:
    """Arguments are matched by name, and failing that by position."""

    def __init__(self, function: Any, dims: int, unsupported: Collection[str]) -> None:
        owner = getattr(function, "__self__", function)
        self.function: Callable[..., Any] = function
        if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
            self.function = owner.apply
            takes_context = owner.setup_context is torch.autograd.Function.setup_context
            parameters = _parameters(owner.forward)[takes_context:]
        elif isinstance(function, nn.Module):
            parameters = _parameters(function.forward)
        else:
            parameters = _parameters(function) or _probe_parameters(function, dims)
        self.positional: dict[str, Any] = {}  # defaults, by our name where there is one
        self.keywords: dict[str, str] = {}  # ours to theirs
        self._match(parameters, unsupported)
        self.takes = {*self.positional, *self.keywords}
        if not {"input", "weight"} <= self.takes:
            raise TypeError(f"{name_of(function)} does not take an input and a weight. {_ADAPTER}")
        # A function that insists on a mask gets a full one in place of None.
        self.needs_mask = any(
            _ALIASES.get(parameter.name, parameter.name) == "mask" and parameter.default is Parameter.empty
            for parameter in parameters
        )

    def _match(self, parameters: list[Parameter], unsupported: Collection[str]) -> None:
        kinds = {parameter.kind for parameter in parameters}
        named = [p for p in parameters if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        claimed = {_ALIASES.get(parameter.name, parameter.name) for parameter in named}
        for index, parameter in enumerate(named):
            ours = _ALIASES.get(parameter.name, parameter.name)
            by_keyword = parameter.kind == Parameter.KEYWORD_ONLY
            could_be_ours = index < len(ARGUMENTS) and ARGUMENTS[index] not in claimed and not by_keyword
            if ours not in ARGUMENTS and could_be_ours and _is_plain(parameter.default):
                ours = ARGUMENTS[index]
                claimed.add(ours)
            if ours not in ARGUMENTS and parameter.default is Parameter.empty:
                raise TypeError(f"{name_of(self.function)} needs an argument {parameter.name!r}. {_ADAPTER}")
            if not by_keyword:
                self.positional[ours] = None if parameter.default is Parameter.empty else parameter.default
            elif ours in ARGUMENTS:
                self.keywords[ours] = parameter.name
        rest = [name for name in ARGUMENTS if name not in claimed and not (name == "mask" and name in unsupported)]
        for name in rest:
            if Parameter.VAR_KEYWORD in kinds and (name == "mask" or Parameter.VAR_POSITIONAL not in kinds):
                if name not in unsupported:
                    self.keywords[name] = name
            elif Parameter.VAR_POSITIONAL in kinds:
                self.positional[name] = None

    def __call__(self, values: Mapping[str, Any]) -> Any:
        """`values` has each of `ARGUMENTS`, and may have `padding_mode`."""
        positional = [values.get(name, default) for name, default in self.positional.items()]
        return self.function(*positional, **{theirs: values[ours] for ours, theirs in self.keywords.items()})


class ConvClass:
    """A class that is built like `nn.Conv2d`. It gets a mask as an argument, by `set_mask` or as an attribute."""

    def __init__(self, constructor: Callable[..., nn.Module], dims: int, unsupported: Collection[str]) -> None:
        self.constructor = constructor
        parameters = _parameters(constructor)
        names = {parameter.name for parameter in parameters}
        takes_any = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters)
        options = ("bias", *SETTINGS)
        self.options = [name for name in options if (name in names or takes_any) and name not in unsupported]
        self.is_built_with_mask = "mask" in names and not hasattr(constructor, "set_mask")
        self.takes = {"input", "weight", *self.options}
        plain = {"bias": False, "stride": 1, "padding": 0, "dilation": 1, "groups": 1, "padding_mode": "zeros"}
        try:
            layer = self.build(plain, torch.ones(2, 2, *[3] * dims, dtype=torch.bool))
        except TypeError as error:
            raise TypeError(f"{name_of(constructor)} is not built like nn.Conv{dims}d ({error}). {_ADAPTER}") from error
        except Exception:  # the first real layer will meet it again
            return
        if obstacle := _find_obstacle(layer):
            raise TypeError(f"{name_of(constructor)} {obstacle}. {_ADAPTER}")
        if self.is_built_with_mask or _has_mask_setter(layer) or _mask_attribute(layer, dims + 2):
            self.takes.add("mask")

    def build(self, settings: Mapping[str, Any], mask: Tensor) -> nn.Module:
        """A layer for a weight of `mask`'s shape. `settings` has `SETTINGS`, and whether there is a `bias`."""
        options = {name: settings[name] for name in self.options}
        if options.get("padding_mode") == "zeros":
            del options["padding_mode"]
        if self.is_built_with_mask:
            options["mask"] = mask.clone()
        filters, channels, *kernel_size = mask.shape
        return self.constructor(channels * settings["groups"], filters, as_written(tuple(kernel_size)), **options)

    def give_mask(self, layer: nn.Module, mask: Tensor, dtype: torch.dtype) -> None:
        """`dtype` is the weight's, for a layer that keeps its mask in floating point."""
        if self.is_built_with_mask:
            return
        name = _mask_attribute(layer, mask.dim()) or "mask"
        present = getattr(layer, name, None)
        kept = present.dtype if isinstance(present, Tensor) else torch.bool
        mask = mask.to(dtype if kept.is_floating_point else kept, copy=True)
        if _has_mask_setter(layer):
            layer.set_mask(mask)  # type: ignore[operator]
        else:
            setattr(layer, name, nn.Parameter(mask, False) if isinstance(present, nn.Parameter) else mask)


def _find_obstacle(layer: nn.Module) -> str | None:
    """Why the layer cannot be given a weight and called on an input."""
    weight = stored_tensor(layer, "weight")
    if weight is None:
        return "has no parameter named weight"
    if isinstance(weight, nn.UninitializedParameter):
        return "is lazy, and so has no weight to set"
    if not any(weight is tensor for tensor in (*layer.parameters(), *layer.buffers())):
        return "computes its weight from other parameters, so it cannot be given one"
    return None if _takes_one_argument(layer.forward) else "has a forward that needs more than an input"


def _has_mask_setter(layer: nn.Module) -> bool:
    """A `set_mask(sparsity)` or `set_mask()` is one by which the layer chooses its own mask."""
    setter = getattr(layer, "set_mask", None)
    if not callable(setter) or not _takes_one_argument(setter):
        return False
    return not any(re.search("spars|ratio|rate|amount|thresh", each.name) for each in _parameters(setter)[:1])


def _mask_attribute(layer: nn.Module, rank: int) -> str | None:
    """One that can be set to a mask of the weight's shape, unlike a flag, a method or a mask over channels."""
    for name in MASKS:
        present, member = getattr(layer, name, False), getattr(type(layer), name, None)
        fits = present is None or (isinstance(present, Tensor) and (present.dim() == rank or present.numel() <= 1))
        if fits and not (isinstance(member, property) and member.fset is None):
            return name
    return None


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # compiled code has no signature
        pass
    return True


def _class_of(target: Any) -> type:
    inner = target.func if isinstance(target, functools.partial) else target
    return inner if isinstance(inner, type) else object


def _is_plain(default: Any) -> bool:
    """Whether a parameter with this default could be one of ours under another name."""
    return not isinstance(default, (bool, Tensor)) and default in _PLAIN_DEFAULTS


def _parameters(function: Callable[..., Any]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []


def _probe_parameters(function: Callable[..., Any], dims: int) -> list[Parameter]:
    """Compiled functions have no signature, so one call has to tell whether there is a mask."""
    names: tuple[str, ...] = ARGUMENTS
    try:
        one = torch.ones((1,) * (dims + 2))
        function(one, one, None, 1, 0, 1, 1, one.bool())
    except TypeError:
        names = ARGUMENTS[:-1]
    except Exception:  # the first real call will meet it again
        pass
    return [Parameter(name, Parameter.POSITIONAL_ONLY, default=None) for name in names]
