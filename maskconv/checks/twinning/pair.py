"""Which layers, parameters and masks of two models stand for each other."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from maskconv.conv import MaskedLayer
from maskconv.conv.mask import as_mask
from maskconv.conv.stored import has_weight, path_to_weight, stored_tensor, tensor_at, weight_holder
from maskconv.utils.calling import unwrap
from maskconv.utils.stored_names import PRUNE_MASK, PRUNE_SUFFIX, PRUNE_WEIGHT

_MASK_NAMES = ("mask", PRUNE_MASK, "parametrizations.weight.0.mask")
_HELPERS = ("parametrizations", "gradient_rule", "weight_transform")


@dataclass(frozen=True)
class Twins:
    """A parameter or buffer of the reference, and the candidate's counterpart if it has one."""

    layer: str
    name: str
    reference: Tensor
    candidate: Tensor | None


class Pair:
    def __init__(self, reference: nn.Module, candidate: nn.Module) -> None:
        self.reference, self.candidate = _checked(reference, "reference"), _checked(candidate, "candidate")
        own = {id(parameter) for parameter in self.reference.parameters()}
        if self.reference is self.candidate or any(id(parameter) in own for parameter in self.candidate.parameters()):
            raise ValueError(
                "The reference and the candidate share their parameters. convert and prune work in place, "
                "so give them a copy: candidate = maskconv.convert(copy.deepcopy(reference))."
            )
        self.device = next((tensor.device for tensor in self.reference.parameters()), torch.device("cpu"))
        if self.device.type == "meta":
            raise ValueError("The reference is on the meta device and has no values. Move it to a real one.")
        theirs = dict(self.candidate.named_modules(remove_duplicate=False))
        self.modules = {
            name: (module, theirs[name])
            for name, module in self.reference.named_modules()
            if name in theirs and not _is_helper(name)
        }
        first_names = {module: name for name, module in self.reference.named_modules()}
        aliases = self.reference.named_modules(remove_duplicate=False)
        self._first_names = {alias: first_names[module] for alias, module in aliases}
        # Where the candidate keeps the weights of a layer that it has wrapped in a module of its own.
        self._wrapped = {
            f"{name}.{path}".strip("."): name
            for name, (ours, wrapper) in self.modules.items()
            if has_weight(ours) and (path := path_to_weight(wrapper))
        }
        # The modules that do the computing, as opposed to those that only call others.
        self.layers = {
            name: modules
            for name, modules in self.modules.items()
            if all(_is_helper(child) for child, _ in modules[0].named_children()) and not _is_opaque(*modules)
        }

    def parameters(self) -> list[Twins]:
        """Tied parameters are listed under each of their names."""
        return self._match(_named_parameters(self.reference), _named_parameters(self.candidate))

    def added_parameters(self) -> list[tuple[str, str]]:
        """The layer and name of each trainable parameter that only the candidate has."""
        known = {id(twins.candidate) for twins in self.parameters()}
        theirs = _named_parameters(self.candidate).items()
        return [_split(name) for name, tensor in theirs if id(tensor) not in known and tensor.requires_grad]

    def buffers(self) -> list[Twins]:
        ours, theirs = (
            {name: buffer for name, buffer in model.named_buffers() if not _is_mask(name) and not _is_helper(name)}
            for model in (self.reference, self.candidate)
        )
        return self._match(ours, theirs)

    def masks(self) -> dict[str, Tensor]:
        """The candidate's masks as they are now, under every name of each layer."""
        masks = {name: mask_of(theirs) for name, (ours, theirs) in self.modules.items() if has_weight(ours)}
        return {alias: mask for alias, name in self._first_names.items() if (mask := masks.get(name)) is not None}

    @contextmanager
    def masked_reference(self, masks: dict[str, Tensor]) -> Iterator[None]:
        """Give the reference the candidate's masks and weight transforms, by plain autograd."""
        originals = []
        try:
            for name, (layer, theirs) in self.modules.items():
                transform = theirs.weight_transform if isinstance(theirs, MaskedLayer) else None
                if getattr(layer, "weight_transform", None) is not None:
                    transform = None
                key = next((key for key in ("weight", PRUNE_WEIGHT) if layer._parameters.get(key) is not None), None)
                if key is None or (name not in masks and transform is None):
                    continue
                weight = layer._parameters[key]
                originals.append((layer, key, weight))
                assert weight is not None
                mask = masks.get(name, torch.ones((), dtype=torch.bool, device=weight.device))
                used = torch.where(mask, weight, 0)
                if transform is not None:
                    used = torch.where(mask, transform(used.detach()).detach(), 0) + (used - used.detach())
                layer._parameters[key] = used  # type: ignore[assignment]
            yield
        finally:
            for layer, key, weight in originals:
                layer._parameters[key] = weight

    def _match(self, ours: dict[str, Tensor], theirs: dict[str, Tensor]) -> list[Twins]:
        places = ((*_split(name), tensor) for name, tensor in theirs.items())
        by_place = {(self._wrapped.get(layer, layer), own): tensor for layer, own, tensor in places}
        return [Twins(*_split(name), tensor, by_place.get(_split(name))) for name, tensor in ours.items()]


def _named_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Parameters under the names that they have in a stock model."""
    named: dict[str, Tensor] = {}
    for prefix, module in model.named_modules(remove_duplicate=False):
        if _is_helper(prefix):
            continue
        own = [name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False) if not _is_mask(name)]
        stored = {name.removesuffix(PRUNE_SUFFIX): module._parameters[name] for name in own}
        if parametrize.is_parametrized(module):
            for name, parameter in module.get_submodule("parametrizations").named_parameters():
                if not _is_mask(name):
                    stored[name.removesuffix(".original").replace(".", "_")] = parameter
        named.update({f"{prefix}.{name}".lstrip("."): value for name, value in stored.items() if value is not None})
    return named


def _split(name: str) -> tuple[str, str]:
    layer, _, own = name.rpartition(".")
    return layer, own


def mask_of(layer: nn.Module) -> Tensor | None:
    """The mask of one of our layers, of a pruned stock layer or of a user's own, in the weight's shape."""
    weight = stored_tensor(layer, "weight")
    for owner, name in itertools.product((layer, weight_holder(layer)), _MASK_NAMES):
        if weight is not None and (mask := tensor_at(owner, name)) is not None:
            try:
                return as_mask(mask.detach(), weight.shape, name).to(weight.device).expand_as(weight)
            except ValueError:
                continue  # something else of that name, such as an attention mask
    return None


def _is_mask(name: str) -> bool:
    return _split(name)[1] in _MASK_NAMES


def _is_helper(name: str) -> bool:
    return any(part in _HELPERS for part in name.split("."))


def _is_opaque(reference: nn.Module, candidate: nn.Module) -> bool:
    """TorchScript takes no hooks. Stock in-place activations are left out to save a third of the memory."""
    if isinstance(reference, torch.jit.ScriptModule) or isinstance(candidate, torch.jit.ScriptModule):
        return True
    is_stock = type(reference) is type(candidate) and type(reference).__module__ == "torch.nn.modules.activation"
    return is_stock and all(getattr(layer, "inplace", False) for layer in (reference, candidate))


def _checked(model: nn.Module, role: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"The {role} must be a torch.nn.Module, not {type(model).__name__}.")
    if any(isinstance(parameter, nn.UninitializedParameter) for parameter in model.parameters()):
        raise ValueError(f"The {role} has lazy layers that have not run yet. Pass one batch through it first.")
    return unwrap(model)
