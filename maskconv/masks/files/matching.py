"""Matching the masks of a file to the layers of a model."""

import torch
from torch import Tensor, nn

from maskconv.conv import MaskedLayer, masked_layers
from maskconv.conv.mask import as_mask
from maskconv.masks.files.extraction import FoundMasks
from maskconv.utils.private import _ConvNd
from maskconv.utils.stored_names import unwrapped, without_prefixes, wrapper_prefixes


def match_masks(found: FoundMasks, model: nn.Module, source: str) -> dict[str, Tensor]:
    """One mask of the weight's shape for each masked layer of `model`, or one error that names every mismatch."""
    layers = masked_layers(model)
    if not layers:
        raise ValueError(f"The model has no masked layers for {source}. Call maskconv.convert(model) first.")
    first_names = {id(layer.weight): name for name, layer in layers.items()}
    modules = _modules_by_file_name(found, model, source)
    masks: dict[str, Tensor] = {}
    problems: list[str] = []
    covered = set()
    for name in found.weight_shapes | found.masks:
        module, mask = modules.get(name), found.masks.get(name)
        if not isinstance(module, MaskedLayer):
            if mask is not None and (module is None or not mask.all()):
                problems.append(f"{name!r} {_why_unmasked(module)}")
            continue
        first_name, shape = first_names[id(module.weight)], module.weight.shape
        covered.add(first_name)
        if mask is None:  # a checkpoint that holds this layer dense
            mask = torch.ones(shape, dtype=torch.bool)
        elif not _fits(mask, found.weight_shapes.get(name, shape), shape):
            problems.append(f"{name!r} {_why_unfit(mask.shape, shape)}")
            continue
        mask = mask.expand(shape).contiguous()
        if not torch.equal(masks.setdefault(first_name, mask), mask):
            problems.append(f"{name!r} shares its weight with {first_name!r}, but their masks differ.")
    # In a model that is partly masked already, the other layers are dense by choice.
    needed = [name for name, layer in layers.items() if layer.mask is not None] or list(layers)
    if missing := [name for name in needed if name not in covered]:
        problems.append(f"The file has no mask for {missing}. Add them, or exclude these layers.")
    if problems:
        raise ValueError(f"The masks in {source} do not fit the model:\n  " + "\n  ".join(problems))
    return {name: masks[name] for name in layers if name in masks}


def _modules_by_file_name(found: FoundMasks, model: nn.Module, source: str) -> dict[str, nn.Module]:
    """Either side may sit in a wrapper, such as a Lightning module, that puts one prefix before all its names."""
    exact = dict(model.named_modules(remove_duplicate=False))
    modules = {unwrapped(name): module for name, module in exact.items()} | exact
    names = {*found.masks, *found.weight_shapes}
    in_file = {name: modules.get(name, modules.get(unwrapped(name))) for name in names}
    if any(isinstance(module, MaskedLayer) for module in in_file.values()):
        return {name: module for name, module in in_file.items() if module is not None}
    masked = {name for name, module in modules.items() if isinstance(module, MaskedLayer)}
    if prefixes := wrapper_prefixes(found.masks, masked, source):
        return {prefix + name: module for prefix in prefixes for name, module in modules.items()}
    if prefixes := wrapper_prefixes({unwrapped(name) for name in masked}, names, "The model"):
        return without_prefixes(modules, prefixes)
    return modules


def _fits(mask: Tensor, shape_in_file: torch.Size, shape: torch.Size) -> bool:
    # The mask of a 1×1 convolution broadcasts to a 3×3 one, so the file's own weight has a say.
    try:
        as_mask(mask, shape, "")
    except ValueError:
        return False
    return shape_in_file == shape


def _why_unfit(found: torch.Size, wanted: torch.Size) -> str:
    hint = " Permute it to PyTorch's order, (out, in, *kernel)." if sorted(found) == sorted(wanted) else ""
    return f"has shape {tuple(found)} in the file, but {tuple(wanted)} in the model.{hint}"


def _why_unmasked(module: nn.Module | None) -> str:
    if module is None:
        return "is in the file, but the model has no such layer."
    if isinstance(module, nn.Linear):
        return "has a mask in the file, but is not masked in the model. Convert with linear=True."
    if isinstance(module, _ConvNd):
        return "has a mask in the file, but is not masked in the model. Do not exclude it."
    return f"has a mask in the file, but is a {type(module).__name__}, which takes none. Remove it from the file."
