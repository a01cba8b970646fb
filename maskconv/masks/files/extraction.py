"""Finding the masks in what other tools save: tables of masks, masked checkpoints and pruned weights."""

import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from maskconv.conv.mask import as_mask
from maskconv.utils.stored_names import PRUNE_MASK, stored_names, unwrapped
from maskconv.utils.tensor_files import PassedOver, holds_objects

# Where checkpoints keep their model, in order of preference.
MODEL_KEYS = ("state_dict", "model", "model_state_dict", "net", "model_state", "network")
_MASK_KEY = re.compile(rf"(?:(.*?)\.)??(?:{PRUNE_MASK}|weight\.mask|parametrizations\.weight\.\d+\.mask|mask)")
_WEIGHT_KEY = re.compile(rf"(?:(.*?)\.)??(?:{'|'.join(map(re.escape, stored_names('weight')))})")
# Dense weights hold a few zeros by chance, but far fewer than this share.
_LEAST_PRUNED_SHARE = 0.01
_LEAST_PRUNED_SHARE_IN_FLOAT16 = 0.05


@dataclass(frozen=True)
class FoundMasks:
    """Both by layer name. `weight_shapes` has each layer whose weight the file holds, masked or not."""

    masks: dict[str, Tensor]
    weight_shapes: dict[str, torch.Size] = field(default_factory=dict)


def innermost(contents: Any, keys: Collection[str], source: str) -> Any:
    """What a checkpoint nests under the first of `keys` that holds tensors, or else the checkpoint itself.

    It is refused if a model, a weight or a mask there is a Python object, which was passed over in reading.
    """
    entries = contents if isinstance(contents, Mapping) else {"model": contents}
    for inner in map(entries.get, keys):
        if isinstance(inner, Mapping) and any(flatten(inner)):
            return innermost(inner, keys, source)
    has_layers = any(tensor.dim() > 1 for _, tensor in flatten(entries))
    for key, value in entries.items():
        if isinstance(value, PassedOver) and (
            not has_layers or key in keys or _MASK_KEY.fullmatch(str(key)) or _WEIGHT_KEY.fullmatch(str(key))
        ):
            raise ValueError(f"{source} {holds_objects(type(value).__name__)}")
    return contents


def find_masks(contents: Any, source: str) -> FoundMasks:
    """The masks in the contents of a file. Errors name `source`."""
    tensors = _named_tensors(contents, source)
    weights = {name: tensor for name, tensor in _by_layer(tensors, _WEIGHT_KEY).items() if tensor.dim() > 1}
    stated = _by_layer(tensors, _MASK_KEY)
    if all(_is_binary(weight) for weight in weights.values()) and not (stated.keys() & weights.keys()):
        return FoundMasks(as_masks(_table_of_masks(tensors, source), source))

    # Without a weight beside it, `mask` is another kind of buffer, such as attention's.
    masks = as_masks({name: mask for name, mask in stated.items() if name in weights}, source)
    _warn_of_ignored([key for key, mask in tensors.items() if key.endswith("bias_mask") and not mask.all()], source)
    others = {name: weight for name, weight in weights.items() if name not in masks}
    pruned = {name for name, weight in others.items() if _looks_pruned(weight)}
    if pruned and _may_have_underflowed(others.values()):
        if not masks:
            raise ValueError(
                f"{source} seems to hold dense weights: they are float16, and their few zeros may be underflow. "
                "If pruning left them, save the weights as float32."
            )
        pruned = set()
    if not masks and not pruned:
        raise ValueError(
            f"{source} holds dense weights: it has no masks, and no layer has the zeros that pruning leaves. "
            "To prune these weights, load them into the model and make a mask from them."
        )
    if not masks:
        # A global ranking may take only a few weights from a convolution.
        pruned |= {name for name, weight in others.items() if weight.dim() > 2 and not weight.all()}
    masks |= {name: weight != 0 for name, weight in others.items() if name in pruned}
    return FoundMasks(masks, {name: weight.shape for name, weight in weights.items()})


def as_masks(tensors: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """`tensors` as bool. One error names all that hold other values than 0 and 1."""
    masks, problems = {}, []
    for name, tensor in tensors.items():
        try:
            masks[name] = as_mask(tensor, getattr(tensor, "shape", ()), repr(name))
        except ValueError as error:
            problems.append(f"\n  {error}")
    if problems:
        raise ValueError(f"Not everything in {source} is a mask:{''.join(problems)}")
    return masks


def _named_tensors(contents: Any, source: str) -> dict[str, Tensor]:
    contents = innermost(contents, ("masks", "mask", "mask_dict", *MODEL_KEYS), source)
    if not isinstance(contents, Mapping):
        raise ValueError(
            f"{source} holds a {type(contents).__name__}, which does not say what layer a mask belongs to. "
            "Save a dict of layer names to masks."
        )
    tensors: dict[str, Tensor] = {}
    for key, tensor in flatten(contents):
        _add_once(tensors, unwrapped(key), tensor, key, source)
    return tensors


def _add_once(table: dict[str, Tensor], name: str, tensor: Tensor, key: str, source: str) -> None:
    if name in table and not torch.equal(table[name], tensor):
        raise ValueError(f"{source} holds two different tensors for {name!r}. Remove one, such as {key!r}.")
    table[name] = tensor


def flatten(contents: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors and NumPy arrays of nested dicts, as plain tensors under dotted names."""
    for key, value in contents.items():
        if not isinstance(key, str):  # as in an optimizer's state
            continue
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        elif isinstance(value, Tensor):
            yield prefix + key, value.dequantize() if value.is_quantized else value.detach().to_dense()
        elif hasattr(type(value), "__array_interface__") and value.dtype.kind in "biuf" and value.ndim:
            yield prefix + key, torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))


def _by_layer(tensors: Mapping[str, Tensor], pattern: re.Pattern[str]) -> dict[str, Tensor]:
    return {match[1] or "": tensor for key, tensor in tensors.items() if (match := pattern.fullmatch(key))}


def _table_of_masks(tensors: Mapping[str, Tensor], source: str) -> dict[str, Tensor]:
    """A file without weights, whose keys are layer names with or without a suffix."""
    table: dict[str, Tensor] = {}
    ignored = []
    for key, tensor in tensors.items():
        if tensor.dim() < 2:
            if tensor.dim() == 1 and _is_binary(tensor) and not tensor.all():
                ignored.append(key)
            continue
        match = _MASK_KEY.fullmatch(key) or _WEIGHT_KEY.fullmatch(key)
        _add_once(table, (match[1] or "") if match else key, tensor, key, source)
    if not table:
        raise ValueError(f"{source} holds no masks or weights. Save a dict of layer names to masks, or a state_dict.")
    _warn_of_ignored(ignored, source)
    return table


def _warn_of_ignored(keys: list[str], source: str) -> None:
    if keys:
        warnings.warn(
            f"Ignored {', '.join(keys)} in {source}: only the weights of convolutions and linear layers take a mask.",
            stacklevel=2,
        )


def _is_binary(tensor: Tensor) -> bool:
    return tensor.dtype == torch.bool or bool(((tensor == 0) | (tensor == 1)).all())


def _zeros(weight: Tensor) -> int:
    return weight.numel() - int(weight.count_nonzero())


def _looks_pruned(weight: Tensor) -> bool:
    """Whether `weight` has more zeros than chance leaves, but fewer than a zero initialisation."""
    return _LEAST_PRUNED_SHARE * weight.numel() <= _zeros(weight) < weight.numel()


def _may_have_underflowed(weights: Collection[Tensor]) -> bool:
    """In float16, channels that weight decay has killed are zero: 43% of one layer of a dense ResNet50."""
    halves = [weight for weight in weights if weight.dtype == torch.float16]
    return sum(map(_zeros, halves)) < _LEAST_PRUNED_SHARE_IN_FLOAT16 * sum(weight.numel() for weight in halves)
