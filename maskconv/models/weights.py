"""Fitting stored weights to a model whose head or stem may differ."""

import logging
import re

from torch import Tensor, nn

from maskconv.models.sources import read_weights
from maskconv.utils.errors import UserError
from maskconv.utils.stored_names import our_key, stored_names, without_prefixes, wrapper_prefixes

log = logging.getLogger(__name__)

# A layer's path, then the mask of torch.nn.utils.prune, of torch.ao.pruning or of maskconv.
_MASK_KEY = re.compile(r"(.*?\.)??(?:(\w+)_mask|parametrizations\.(\w+)\.\d+\.mask|mask)")
# torchvision's auxiliary heads, which we do not build, and the counter of an averaged model.
_NOT_THE_MODELS = re.compile(r"(aux1|aux2|AuxLogits)\..*|n_averaged")
_NEEDS = re.compile(r"(.*\.)?needs (conv|weight_transform)=.*")


def load_weights(model: nn.Module, name: str, weights: str, *, exact: bool = False) -> None:
    """Load every tensor. Unless `exact`, a head of another class count and a stem of another size stay as built."""
    own = model.state_dict()
    stored = _in_current_names(name, _out_of_wrapper(read_weights(name, weights), own, weights))
    stored = _with_masks_applied(stored, own, weights)
    stored = {key: value for key, value in stored.items() if key in own or not _NOT_THE_MODELS.fullmatch(key)}
    if exact and (need := next(filter(None, map(_NEEDS.fullmatch, stored)), None)):
        raise UserError(f"{weights} is of layers with their own {need[2]}, which {name} lacks. Give its run's folder.")
    # Training may start from any weights, and converts the model only afterwards.
    stored = {key: value for key, value in stored.items() if not _NEEDS.fullmatch(key)}

    layers = [key for key, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    # Apart from the kernel size of the stem and the class count of the head, the shapes must agree.
    ends = [("stem", layers[0], slice(0, 2)), ("head", layers[-1], slice(1, None))] if layers and not exact else []
    for role, layer, fixed in ends:
        if (key := f"{layer}.weight") not in own:
            continue
        built, found = own[key].shape, stored.get(key, own[key]).shape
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
        # A buffer may hold infinities by design, as an attention mask does.
        "not finite": [
            key
            for key, value in stored.items()
            if not value.isfinite().all() and not (key in own and value.equal(own[key]))
        ],
    }
    if any(problems.values()):
        details = "; ".join(f"{len(keys)} {kind} (first: {keys[0]})" for kind, keys in problems.items() if keys)
        raise UserError(f"The tensors in {weights} do not fit {name}: {details}. Choose the model that they are from.")
    model.load_state_dict(stored)


def _out_of_wrapper(stored: dict[str, Tensor], own: dict[str, Tensor], weights: str) -> dict[str, Tensor]:
    """Either side may sit in a wrapper. What else the file's wrapper holds, such as a loss's weights, is left."""
    names = set(map(our_key, stored))
    try:
        in_file = wrapper_prefixes(names, own, weights)
        in_model = [] if in_file else wrapper_prefixes(own, names, "The model")
    except ValueError as error:
        raise UserError(f"model.weights: {error}") from error
    if in_model:
        return {in_model[0] + key: value for key, value in stored.items()}
    if not in_file:
        return stored
    log.info("The model's tensors are those under %r in %s.", in_file[0], weights)
    return without_prefixes(stored, in_file)


def _in_current_names(name: str, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """torchvision's own files predate DenseNet's layer names."""
    if not name.startswith("densenet"):
        return stored
    return {re.sub(r"(denselayer\d+\.(?:norm|conv))\.([12])", r"\1\2", key): value for key, value in stored.items()}


def _with_masks_applied(stored: dict[str, Tensor], own: dict[str, Tensor], weights: str) -> dict[str, Tensor]:
    stored = dict(stored)
    for key in list(stored):
        if key in own or not (match := _MASK_KEY.fullmatch(key)):
            continue
        layer, name = match[1] or "", match[2] or match[3] or "weight"
        if not (place := next((layer + path for path in stored_names(name) if layer + path in stored), None)):
            continue
        mask, weight = stored.pop(key), stored.pop(place)
        try:
            stored[layer + name] = weight.masked_fill(mask.expand_as(weight) == 0, 0)
        except RuntimeError as error:
            raise UserError(
                f"In {weights}, {key} is {_size(mask.shape)} but its weight is {_size(weight.shape)}. Save it again."
            ) from error
    return stored


def _size(shape: tuple[int, ...]) -> str:
    return "×".join(map(str, shape))
