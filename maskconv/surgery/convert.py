"""Turning a model's stock layers into masked ones, and back.

A layer is never rebuilt: its class is changed in place, so its parameters, hooks, attributes and every
reference to it survive.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from maskconv.conv import GradientRule, MaskedLayer, WeightTransform
from maskconv.conv.adapter import ConvClass, ConvFunction, adapt, as_written, dims_of
from maskconv.conv.batch_norm import FastBatchNorm2d
from maskconv.conv.function import effective_weight
from maskconv.conv.guard import release
from maskconv.conv.own import OWN_ATTRIBUTES, is_plain_convolution, own_attributes
from maskconv.conv.quadratic import PairConvolution, QuadraticConv2d
from maskconv.conv.readers import is_customised, stop_watching, watch_parents
from maskconv.kernels import check_kernel
from maskconv.masks.layers import listing, matching_modules
from maskconv.surgery.classes import MASKED_CLASSES, can_bypass, masked_class, own_conv_class, stock_class
from maskconv.utils.arguments import as_patterns, check_module
from maskconv.utils.calling import Model, kept_random_state
from maskconv.utils.private import _ConvNd
from maskconv.utils.text import name_of

_LAYER_ATTRIBUTES = ("gradient_rule", "weight_transform", "kernel", "_tied", *OWN_ATTRIBUTES)


def convert(
    model: Model,
    exclude: str | Iterable[str] = (),
    *,
    linear: bool = False,
    conv: Any = None,
    gradient_rule: GradientRule | None = None,
    weight_transform: WeightTransform | None = None,
    kernel: str | None = None,
) -> Model:
    """Make every convolution of `model` a masked one, in place, and return the model.

    Args:
        exclude: Names or glob patterns of layers, or of the blocks that hold them, to leave as they are.
        linear: Convert `nn.Linear` layers too.
        conv: Your own function, `autograd.Function` or layer class, in any form that `audit` takes. Every convolution
            then runs through it, with the layer's own weight, bias and mask.
        gradient_rule: `rule(gradient, weight)`, which rewrites each layer's weight gradient.
        weight_transform: `transform(weight)`, which gives each layer's weight in the forward pass.
        kernel: "auto", or one of "dense", "compact" and "sparse" to force it wherever it applies. By default new
            layers get "auto" and masked ones keep theirs. Unless all are "dense", each `nn.BatchNorm2d` that is not
            excluded becomes a `FastBatchNorm2d`.

    Raises:
        ValueError: A layer cannot be masked or a pattern matches nothing. The model is then unchanged.
    """
    exclude = as_patterns(exclude)
    layers = select_layers(model, exclude, linear=linear)
    if kernel is not None:
        check_kernel(kernel)
    customised = gradient_rule is not None or weight_transform is not None
    adapters = {} if conv is None else _adapters(conv, layers)
    _refuse_obstacles(model, layers, customised, conv, adapters)
    own = {layer: own_attributes(layer, conv, adapter) for layer, adapter in adapters.items()}
    by_weight: dict[int, list[MaskedLayer]] = defaultdict(list)
    for module in layers.values():
        layer = _make_masked(module)
        if layer in own:
            _give_own_conv(layer, own[layer])
        if gradient_rule is not None:
            layer.gradient_rule = gradient_rule
        if weight_transform is not None:
            layer.weight_transform = weight_transform
        if kernel is not None:
            layer.kernel = kernel
        by_weight[id(layer.weight)].append(layer)
    for tied in by_weight.values():
        if len(tied) > 1:
            for layer in tied:
                layer._tied = tuple(tied)
            tied[0].set_mask(next((layer.mask for layer in tied if layer.mask is not None), None))
    if customised:
        watch_parents(model, {module for module in model.modules() if is_customised(module)})
    if any(layer.kernel != "dense" for layer in layers.values()):
        excluded = matching_modules(model, layers, exclude, "exclude=")
        _speed_up_norms(module for module in model.modules() if module not in excluded)
    return model


def restore(model: Model) -> Model:
    """Make the masked layers of `model` stock layers with the same outputs, in place, and return the model.

    Pruned weights become zero, and a weight transform is written into the weights. A `conv` of your own is dropped if
    it gives the stock convolution's outputs, and refused if not.
    """
    layers = {name: module for name, module in model.named_modules() if isinstance(module, MaskedLayer)}
    stock = {name: cls for name, layer in layers.items() if (cls := stock_class(type(layer))) is not None}
    if unknown := [f"{name!r} ({type(layer).__name__})" for name, layer in layers.items() if name not in stock]:
        raise ValueError(
            f"Cannot restore {', '.join(unknown)}: torch has no such layer. "
            "Call restore on the other parts of the model, or remove the layer's parametrization first."
        )
    states = {name: layer._modules.get("own_state") for name, layer in layers.items()}
    if trained := [name for name, state in states.items() if state is not None and list(state.parameters())]:
        raise ValueError(
            f"Cannot restore {listing(trained)}: {name_of(layers[trained[0]].own_conv)} has parameters that a stock "
            "layer has no place for. Keep the model converted, and save its state_dict."
        )
    if other := [name for name, layer in layers.items() if not is_plain_convolution(layer)]:
        raise ValueError(
            f"Cannot restore {listing(other)}: {name_of(layers[other[0]].own_conv)} gives other outputs than a stock "
            "convolution. Keep the model converted, and save its state_dict. To drop it all the same, set each "
            "layer's own_conv to None first."
        )
    with torch.no_grad():
        for layer in {id(layer.weight): layer for layer in layers.values()}.values():
            layer.weight.copy_(effective_weight(layer.weight, layer.mask, layer.weight_transform))
    for name, layer in layers.items():
        release(layer.weight)
        for attribute in ("mask", *_LAYER_ATTRIBUTES):
            for store in (layer.__dict__, layer._buffers, layer._modules):
                store.pop(attribute, None)
        layer.__class__ = stock[name]  # type: ignore[assignment]
    for module in model.modules():
        stop_watching(module)
        if type(module) is FastBatchNorm2d:
            module.__class__ = nn.BatchNorm2d  # type: ignore[assignment]
            vars(module).pop("_after", None)
    return model


def _speed_up_norms(modules: Iterable[nn.Module]) -> None:
    last: tuple[MaskedLayer, ...] = ()
    for module in modules:
        if isinstance(module, MaskedLayer):
            last = (module,)
        elif type(module) in (nn.BatchNorm2d, FastBatchNorm2d):
            module.__class__ = FastBatchNorm2d
            vars(module)["_after"] = last


def select_layers(model: nn.Module, exclude: str | Iterable[str] = (), *, linear: bool = False) -> dict[str, nn.Module]:
    """The layers that `convert` takes with these arguments, by first name. Those already masked are among them."""
    check_module(model)
    kinds = tuple(cls for cls in MASKED_CLASSES if linear or cls is not nn.Linear)
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, (*kinds, MaskedLayer)) or _is_scripted_convolution(module)
    }
    excluded = matching_modules(model, layers, exclude, "exclude=")
    return {name: layer for name, layer in layers.items() if layer not in excluded}


def _is_scripted_convolution(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule) and hasattr(module, "weight") and "Conv" in module.original_name


def _make_masked(module: nn.Module) -> MaskedLayer:
    if not isinstance(module, MaskedLayer):
        module.__class__ = masked_class(type(module))  # type: ignore[arg-type]
        module.register_buffer("mask", None)
    assert isinstance(module, MaskedLayer)
    return module


def _adapters(conv: Any, layers: dict[str, nn.Module]) -> dict[nn.Module, ConvFunction | ConvClass]:
    """The way to call `conv` for each convolution among `layers`."""
    dims = {layer: dims_of(conv) or len(layer.kernel_size) for layer in layers.values() if isinstance(layer, _ConvNd)}
    if not dims:
        raise ValueError(f"No layer would run {name_of(conv)}: the model has no convolutions, or all are excluded.")
    with kept_random_state():
        by_dims = {number: adapt(conv, number) for number in set(dims.values())}
    return {layer: by_dims[number] for layer, number in dims.items()}


def _give_own_conv(layer: MaskedLayer, attributes: dict[str, Any]) -> None:
    layer.__class__ = own_conv_class(type(layer))  # type: ignore[arg-type]
    layer._modules.pop("own_state", None)
    if (state := attributes.pop("own_state")) is not None:
        layer.add_module("own_state", state.train(layer.training))
    vars(layer).update(attributes)


def _refuse_obstacles(
    model: nn.Module,
    layers: dict[str, nn.Module],
    customised: bool,
    conv: Any,
    adapters: dict[nn.Module, ConvFunction | ConvClass],
) -> None:
    outside = {
        id(parameter): name
        for name, module in model.named_modules()
        if name not in layers
        for parameter in module.parameters(recurse=False)
    }
    # Torch's attention reads its layers' weights, in evaluation also those of the block around it.
    attention = (
        each for each in model.modules() if isinstance(each, nn.MultiheadAttention | nn.TransformerEncoderLayer)
    )
    only_read = {child for each in attention for child in each.children() if isinstance(child, nn.Linear)}
    problems = {
        name: problem
        for name, layer in layers.items()
        if (problem := _find_obstacle(layer, outside, customised, layer in only_read))
        or (layer in adapters and (problem := _find_misfit(layer, conv, adapters[layer].takes)))
    }
    if problems:
        lines = [f"  {name!r} ({type(layers[name]).__name__}) {problem}" for name, problem in problems.items()]
        lines.append(f"Or leave them unmasked with exclude={list(problems)}. The model has not been changed.")
        raise ValueError("Some layers cannot be masked:\n" + "\n".join(lines))


def _find_misfit(layer: Any, conv: Any, takes: set[str]) -> str | None:
    """Why the convolution `layer` cannot run through `conv`."""
    name, dims = name_of(conv), len(layer.kernel_size)
    later = "convert it in a second call, without conv."
    if can_bypass(type(layer)):
        return f"has its own forward, which could bypass {name}: {later}"
    if layer.transposed:
        return f"is transposed, which {name} cannot be told: {later}"
    if dims_of(conv) not in (None, dims):
        return f"is {dims}d, but {name} is {dims_of(conv)}d: {later}"
    for setting in ("stride", "dilation", "groups"):
        if setting not in takes and (value := as_written(getattr(layer, setting))) != 1:
            return f"has {setting}={value}, which {name} does not take: add that argument."
    return None


def _find_obstacle(layer: nn.Module, outside: dict[int, str], customised: bool, is_only_read: bool) -> str | None:
    """Why `layer` cannot be masked, and the way out. `outside` names the owners of unconverted parameters."""
    if customised and can_bypass(type(layer)) and type(layer) not in (QuadraticConv2d, PairConvolution):
        return "has its own forward, which could bypass a gradient rule or weight transform: convert without them."
    if customised and is_only_read:
        return "is read by its parent, past any gradient rule or weight transform: convert it without them."
    if isinstance(layer, MaskedLayer):
        return None
    if isinstance(layer, torch.jit.ScriptModule):
        return "is TorchScript: convert the model before scripting or tracing it."
    if parametrize.is_parametrized(layer):
        return "is parametrized: call torch.nn.utils.parametrize.remove_parametrizations on it first."
    weight = layer._parameters.get("weight")
    if weight is None:
        return "gets its weight from a hook: call prune.remove, remove_weight_norm or remove_spectral_norm first."
    if isinstance(weight, nn.UninitializedParameter) or hasattr(layer, "_initialize_hook"):
        return "is lazy and has not run yet: pass one batch through the model first."
    if "forward" in layer.__dict__:
        return "has a forward patched onto the instance: convert before patching."
    ours = ("mask", "set_mask", "sparsity", "kernel_name", *_LAYER_ATTRIBUTES)
    if taken := [name for name in ours if hasattr(layer, name)]:
        return f"already has an attribute {taken[0]!r}: rename it."
    if id(weight) in outside:
        return f"shares its weight with {outside[id(weight)]!r}, which would stay unmasked: convert both or neither."
    return None
