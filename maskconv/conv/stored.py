"""Where a layer of any make keeps its weight and bias: as its own, pruned, parametrized or in a wrapped layer."""

from torch import Tensor, nn

from maskconv.utils.stored_names import stored_names


def stored_tensor(layer: nn.Module, name: str) -> Tensor | None:
    """The layer's `weight` or `bias` before any mask."""
    return _own_tensor(weight_holder(layer), name)


def has_weight(layer: nn.Module) -> bool:
    return _own_tensor(layer, "weight") is not None


def weight_holder(layer: nn.Module) -> nn.Module:
    """The layer itself, or the one layer with a weight that it wraps."""
    return layer.get_submodule(path_to_weight(layer))


def path_to_weight(layer: nn.Module) -> str:
    if has_weight(layer):
        return ""
    paths = [path for path, module in layer.named_modules() if has_weight(module)]
    return paths[0] if len(paths) == 1 else ""


def tensor_at(module: nn.Module, path: str) -> Tensor | None:
    found: object = module
    for part in path.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, Tensor) else None


def _own_tensor(layer: nn.Module, name: str) -> Tensor | None:
    found = (tensor_at(layer, path) for path in reversed(stored_names(name)))
    return next((tensor for tensor in found if tensor is not None), None)
