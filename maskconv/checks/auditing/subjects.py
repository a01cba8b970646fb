"""One way to call whatever the user hands to the audit: a function, an autograd Function or a layer class."""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from inspect import Parameter
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from maskconv.checks.auditing.cases import Case
from maskconv.checks.twinning.pair import stored_tensor
from maskconv.utils.private import _ConvTransposeNd
from maskconv.utils.stored_names import PRUNE_MASK

ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups", "mask")
_SETTINGS = ("stride", "padding", "dilation", "groups")
_ALIASES = dict(zip("xwbspdgm", ARGUMENTS, strict=True)) | {"weights": "weight", PRUNE_MASK: "mask"}
_MASKS = ("mask", PRUNE_MASK)
_PLAIN_DEFAULTS = (None, 0, 1, Parameter.empty)
_ADAPTER = "Wrap it: audit(lambda input, weight, bias, stride, padding, dilation, groups, mask: ...)."

Tensors = dict[str, Any]
"""`input`, `weight`, `bias` and `mask`. The last two may be None."""


class Instance(Protocol):
    """The subject, set up for one case. It computes from `tensors`, which the audit reads and differentiates."""

    tensors: Tensors

    def load(self, values: Tensors) -> None: ...
    def __call__(self, input: Tensor) -> Any: ...


class Subject(Protocol):
    takes: set[str]
    is_built_with_mask: bool  # and so cannot be given another

    def build(self, case: Case, tensors: Tensors) -> Instance: ...


def as_subject(target: Any, unsupported: Collection[str], dims: int) -> Subject:
    inner = target.func if isinstance(target, functools.partial) else target
    cls = inner if isinstance(inner, type) else object
    if issubclass(cls, _ConvTransposeNd) or re.search(r"conv_transpose\dd$", name_of(target)):
        raise TypeError(f"The audit cannot check {name_of(target)}, which is transposed. Use maskconv.twin on a model.")
    if issubclass(cls, nn.Module):
        return _LayerClass(target, unsupported, dims)
    if isinstance(target, nn.Module) and hasattr(target, "weight"):
        raise TypeError(f"The audit builds layers of many shapes. Give it the class: audit({type(target).__name__}).")
    if not callable(target):
        raise TypeError(f"Expected a function or a layer class to audit, not {type(target).__name__}.")
    return _Function(target, unsupported, dims)


def name_of(target: Any) -> str:
    if isinstance(target, functools.partial):
        return name_of(target.func)
    owner = getattr(target, "__self__", None)
    return getattr(owner if isinstance(owner, type) else target, "__name__", type(target).__name__)


class _Function:
    """Arguments are matched by name, and failing that by position."""

    is_built_with_mask = False

    def __init__(self, function: Any, unsupported: Collection[str], dims: int) -> None:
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
        self.positional: list[Parameter] = []  # named as ours where they stand for ours
        self.keywords: dict[str, str] = {}  # ours to theirs
        self._match(parameters, unsupported)
        self.takes = {parameter.name for parameter in self.positional} | set(self.keywords)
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
                self.positional.append(parameter.replace(name=ours))
            elif ours in ARGUMENTS:
                self.keywords[ours] = parameter.name
        rest = [name for name in ARGUMENTS if name not in claimed and not (name == "mask" and name in unsupported)]
        for name in rest:
            if Parameter.VAR_KEYWORD in kinds and (name == "mask" or Parameter.VAR_POSITIONAL not in kinds):
                if name not in unsupported:
                    self.keywords[name] = name
            elif Parameter.VAR_POSITIONAL in kinds:
                self.positional.append(Parameter(name, Parameter.POSITIONAL_ONLY))

    def build(self, case: Case, tensors: Tensors) -> Instance:
        if tensors["mask"] is None and self.needs_mask:
            tensors = tensors | {"mask": torch.ones_like(tensors["weight"], dtype=torch.bool)}
        return _Call(self, case, tensors)


class _Call:
    def __init__(self, subject: _Function, case: Case, tensors: Tensors) -> None:
        self.subject, self.tensors = subject, tensors
        self.settings = {name: case.argument(name) for name in _SETTINGS}
        if case.padding_mode != "zeros":  # only a function with this parameter meets such a case
            self.settings["padding_mode"] = case.padding_mode

    def load(self, values: Tensors) -> None:
        _copy_into(self.tensors, values)

    def __call__(self, input: Tensor) -> Any:
        values = self.settings | self.tensors | {"input": input}
        positional = (values.get(parameter.name, parameter.default) for parameter in self.subject.positional)
        keywords = {theirs: values[ours] for ours, theirs in self.subject.keywords.items()}
        return self.subject.function(*positional, **keywords)


class _LayerClass:
    def __init__(self, constructor: Callable[..., nn.Module], unsupported: Collection[str], dims: int) -> None:
        self.constructor = constructor
        parameters = _parameters(constructor)
        names = {parameter.name for parameter in parameters}
        takes_any = any(parameter.kind == Parameter.VAR_KEYWORD for parameter in parameters)
        options = ("bias", *_SETTINGS, "padding_mode")
        self.options = [name for name in options if (name in names or takes_any) and name not in unsupported]
        self.is_built_with_mask = "mask" in names and not hasattr(constructor, "set_mask")
        self.takes = {"input", "weight", *self.options}
        case = Case.plain(dims)
        try:
            layer = self._construct(case, torch.ones(case.shapes[1], dtype=torch.bool))
        except TypeError as error:
            raise TypeError(f"{name_of(constructor)} is not built like nn.Conv{dims}d ({error}). {_ADAPTER}") from error
        except Exception:  # the audit will meet it again, and report it
            return
        if stored_tensor(layer, "weight") is None:
            raise TypeError(f"{name_of(constructor)} has no parameter named weight. {_ADAPTER}")
        if self.is_built_with_mask or any(hasattr(layer, name) for name in ("set_mask", *_MASKS)):
            self.takes.add("mask")

    def _construct(self, case: Case, mask: Tensor) -> nn.Module:
        (_, in_channels, *_), (out_channels, *_) = case.shapes
        options = {name: case.argument(name) for name in self.options}
        if options.get("padding_mode") == "zeros":
            del options["padding_mode"]
        if self.is_built_with_mask:
            options["mask"] = mask
        return self.constructor(in_channels, out_channels, case.argument("kernel_size"), **options)

    def build(self, case: Case, tensors: Tensors) -> Instance:
        weight, mask = tensors["weight"], tensors["mask"]
        full = torch.ones_like(weight, dtype=torch.bool)
        layer = self._construct(case, full if mask is None else mask.clone()).to(weight.device, weight.dtype)
        own = {name: stored_tensor(layer, name) for name in ("weight", "bias")}
        if (bias := own["bias"]) is not None and tensors["bias"] is None:  # a layer that always has one
            bias.detach().zero_()
            own["bias"] = None
        for name, parameter in own.items():
            if tensors[name] is not None:
                if parameter is None or parameter.shape != tensors[name].shape:
                    found = "missing" if parameter is None else f"of shape {tuple(parameter.shape)}"
                    raise ValueError(f"the layer's {name} is {found}, but should be {tuple(tensors[name].shape)}")
                parameter.requires_grad_(tensors[name].requires_grad and parameter.requires_grad)
        instance = _Layer(layer, tensors | own, self.is_built_with_mask)
        instance.load(tensors)
        if mask is None and "mask" in self.takes and any(getattr(layer, name, None) is not None for name in _MASKS):
            instance.give_mask(full)
        return instance


class _Layer:
    def __init__(self, layer: nn.Module, tensors: Tensors, is_built_with_mask: bool) -> None:
        self.layer, self.tensors, self.is_built_with_mask = layer, tensors, is_built_with_mask

    def load(self, values: Tensors) -> None:
        # The mask goes first, because a layer may zero its pruned weights when it gets one.
        if values["mask"] is not None:
            self.give_mask(values["mask"])
        _copy_into(self.tensors, values)

    def give_mask(self, mask: Tensor) -> None:
        if self.is_built_with_mask:
            return
        name = next((name for name in _MASKS if hasattr(self.layer, name)), "mask")
        present = getattr(self.layer, name, None)
        mask = mask.to(present.dtype if isinstance(present, Tensor) else torch.bool, copy=True)
        if callable(setter := getattr(self.layer, "set_mask", None)):
            setter(mask)
        else:
            setattr(self.layer, name, nn.Parameter(mask, False) if isinstance(present, nn.Parameter) else mask)

    def __call__(self, input: Tensor) -> Any:
        return self.layer(input)


@torch.no_grad()
def _copy_into(tensors: Tensors, values: Tensors) -> None:
    for name, value in values.items():
        if value is not None and tensors[name] is not value:
            tensors[name].copy_(value)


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
    except Exception:  # the audit will meet it again, and report it
        pass
    return [Parameter(name, Parameter.POSITIONAL_ONLY, default=None) for name in names]
