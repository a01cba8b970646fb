"""Fitting stored weights to a model whose head or stem may differ."""

import logging
import re

from torch import Tensor, nn

from maskconv.models.sources import read_weights
from maskconv.utils.errors import UserError
from maskconv.utils.stored_names import our_key

log = logging.getLogger(__name__)


def load_weights(model: nn.Module, name: str, weights: str) -> None:
    """Load every tensor. Only a head of another class count and a stem of another size stay as they were built."""
    own = model.state_dict()
    stored = _with_masks_applied(_in_current_names(name, read_weights(name, weights)), weights)

    layers = [key for key, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    stem, head = layers[0], layers[-1]
    # Apart from the kernel size of the stem and the class count of the head, the shapes must agree.
    for role, layer, fixed in (("stem", stem, slice(0, 2)), ("head", head, slice(1, None))):
        built, found = own[f"{layer}.weight"].shape, stored.get(f"{layer}.weight", own[f"{layer}.weight"]).shape
        if found != built and found[fixed] == built[fixed]:
            log.info(
                "The %s (%s) starts afresh: it is %s, and %s in %s.", role, layer, _size(built), _size(found), weights
            )
            stored |= {key: own[key] for key in (f"{layer}.weight", f"{layer}.bias") if key in own}
    # Checkpoints from before batch norm counted its batches lack the counter.
    stored = {key: value for key, value in own.items() if key.endswith(".num_batches_tracked")} | stored

    problems = {
        "missing": [key for key in own if key not in stored],
        "unexpected": [key for key in stored if key not in own],
        "of another shape": [
            f"{key} is {_size(value.shape)}, not {_size(own[key].shape)}"
            for key, value in stored.items()
            if key in own and value.shape != own[key].shape
        ],
        "not finite": [key for key, value in stored.items() if not value.isfinite().all()],
    }
    if any(problems.values()):
        details = "; ".join(f"{len(keys)} {kind} (first: {keys[0]})" for kind, keys in problems.items() if keys)
        raise UserError(f"The tensors in {weights} do not fit {name}: {details}. Choose the model that they are from.")
    model.load_state_dict(stored)


def _in_current_names(name: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """torchvision's own files predate DenseNet's layer names, and hold auxiliary heads that we do not build."""
    stored = {our_key(key): value for key, value in stored.items()}
    if name.startswith("densenet"):
        return {re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", key): value for key, value in stored.items()}
    return {key: value for key, value in stored.items() if not key.startswith(("aux1.", "aux2.", "AuxLogits."))}


def _with_masks_applied(stored: dict[str, Tensor], weights: str) -> dict[str, Tensor]:
    stored = dict(stored)
    for key in [key for key in stored if key.endswith(".mask") and key.removesuffix("mask") + "weight" in stored]:
        mask, weight_key = stored.pop(key), key.removesuffix("mask") + "weight"
        weight = stored[weight_key]
        try:
            stored[weight_key] = weight.masked_fill(mask.expand_as(weight) == 0, 0)
        except RuntimeError as error:
            raise UserError(
                f"In {weights}, {key} is {_size(mask.shape)} but its weight is {_size(weight.shape)}. Save it again."
            ) from error
    return stored


def _size(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
