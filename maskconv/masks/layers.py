"""Finding the layers of a model that take masks, and reading and writing their masks."""

from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from maskconv.conv import MaskedLayer, masked_layers
from maskconv.conv.mask import as_mask
from maskconv.utils.arguments import as_patterns, check_module
from maskconv.utils.private import _ConvNd

Masks = dict[str, Tensor]
Layers = dict[str, nn.Module]


def get_masks(model: nn.Module) -> Masks:
    """Copies of the masks of `model` by layer name. Layers without a mask are left out."""
    return {name: layer.mask.clone() for name, layer in masked_layers(model).items() if layer.mask is not None}


def set_masks(model: nn.Module, masks: Mapping[str, Tensor | None]) -> None:
    """Give the named layers of a converted model their masks, and zero the pruned weights and their gradients.

    None removes a layer's mask. Layers that are not named keep theirs. After an error the model is unchanged.
    """
    for layer, mask in _check_masks(model, masks).items():
        layer.set_mask(mask)
        if layer.mask is not None and layer.weight.is_leaf and layer.weight.grad is not None:
            layer.weight.grad.detach().masked_fill_(~layer.mask, 0)


def _check_masks(model: nn.Module, masks: Mapping[str, Tensor | None]) -> dict[MaskedLayer, Tensor | None]:
    if not isinstance(masks, Mapping):
        raise TypeError(f"Expected a mapping from layer names to masks, not {type(masks).__name__}.")
    modules = dict(model.named_modules(remove_duplicate=False))
    checked: dict[MaskedLayer, Tensor | None] = {}
    first_names: dict[MaskedLayer, str] = {}
    problems = []
    for name, mask in masks.items():
        layer = modules.get(name)
        if layer is None:
            problems.append(f"The model has no layer {name!r}. Its layers are named {listing(masked_layers(model))}.")
        elif not isinstance(layer, MaskedLayer):
            call = "convert(model, linear=True)" if isinstance(layer, nn.Linear) else "convert(model)"
            problems.append(f"{name!r} ({type(layer).__name__}) is not a masked layer. Call maskconv.{call} first.")
        else:
            try:
                if mask is not None:
                    mask = as_mask(mask, layer.weight.shape, f"layer {name!r}").expand(layer.weight.shape)
            except ValueError as error:
                problems.append(str(error))
                continue
            owner = layer._tied[0] if layer._tied else layer
            first, other = first_names.setdefault(owner, name), checked.setdefault(owner, mask)
            if other is not mask and (other is None or mask is None or not torch.equal(other.cpu(), mask.cpu())):
                problems.append(f"{first!r} and {name!r} share a weight but were given different masks. Give one.")
    if problems:
        more = [f"... and {len(problems) - 10} more."] if len(problems) > 10 else []
        raise ValueError("\n".join(problems[:10] + more))
    return checked


def target_layers(model: nn.Module, exclude: str | Iterable[str] = ()) -> Layers:
    """The masked layers of `model`, or its stock convolutions if it has none, one for each weight."""
    check_module(model)
    layers: Layers = dict(masked_layers(model))
    if not layers:
        by_weight: dict[int, tuple[str, nn.Module]] = {}
        for name, module in model.named_modules():
            if isinstance(module, _ConvNd):
                by_weight.setdefault(_weight_id(module), (name, module))
        layers = dict(by_weight.values())
    excluded = matching_layers(model, layers, exclude, "exclude=")
    layers = {name: layer for name, layer in layers.items() if name not in excluded and _has_weights(name, layer)}
    if not layers:
        raise ValueError(
            "There is no layer to mask: the model has no convolutions, or all are excluded. "
            "Linear layers are masked after convert(model, linear=True)."
        )
    return layers


def matching_modules(model: nn.Module, layers: Layers, patterns: str | Iterable[str], role: str) -> set[nn.Module]:
    """The modules that names or globs mean: by any of their names, or by a block's. An error lists `layers`."""
    modules = dict(model.named_modules(remove_duplicate=False))
    found: set[nn.Module] = set()
    for pattern in as_patterns(patterns):
        matches = [module for name, module in modules.items() if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"{role}{pattern!r} matches no module. The layers are named {listing(layers, form=str)}.")
        found.update(inner for module in matches for inner in module.modules())
    return found


def matching_layers(model: nn.Module, layers: Layers, patterns: str | Iterable[str], role: str) -> list[str]:
    """Those of `layers` that `patterns` mean, or that share their weight with a module that they mean."""
    weights = {_weight_id(module) for module in matching_modules(model, layers, patterns, role)}
    return [name for name, layer in layers.items() if _weight_id(layer) in weights]


def _weight_id(module: nn.Module) -> int:
    return id(module._parameters.get("weight", module))


def _has_weights(name: str, layer: nn.Module) -> bool:
    weight = weight_of(layer)
    if isinstance(weight, nn.UninitializedParameter):
        raise ValueError(f"Layer {name!r} is lazy and has not run yet. Pass one batch through the model first.")
    if weight.is_meta:
        raise ValueError(f"Layer {name!r} is on the meta device and has no values to rank. Load its weights first.")
    return weight.numel() > 0


def weight_of(layer: nn.Module) -> Tensor:
    weight = layer.weight
    assert isinstance(weight, Tensor)
    return weight


def mask_of(layer: nn.Module) -> Tensor | None:
    return layer.mask if isinstance(layer, MaskedLayer) else None


def listing(names: Iterable[str], limit: int = 6, form: Callable[[str], str] = repr) -> str:
    names = list(map(form, names))
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "") or "(none)"
