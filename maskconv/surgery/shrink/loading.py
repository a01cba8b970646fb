"""Loading a shrunk model's tensors into a stock model of the full size."""

import logging
import os
from collections.abc import Container, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.masks.channels.attention import join_attention, split_attention
from maskconv.masks.channels.cutting import WeightLayer, add_bias, replace_tensor
from maskconv.masks.channels.sizes import resizing
from maskconv.masks.layers import listing
from maskconv.surgery.shrink.features import measure_features, update_features
from maskconv.utils.calling import Model


def load_shrunk(model: Model, state_dict: Mapping[str, Tensor]) -> Model:
    """Load the `state_dict` of a shrunk model into a stock model of the full size, in place, and return the model."""
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"Expected a state_dict, not {type(state_dict).__name__}. Read it with torch.load first.")
    split_attention(model, lambda name: f"{name}.q_proj.weight".lstrip(".") in state_dict)
    try:
        _refuse_other_networks(model, state_dict)
    except ValueError:
        join_attention(model)
        raise
    full_widths = measure_features(model)
    _resize(model, {key: x.shape for key, x in state_dict.items() if isinstance(x, Tensor)}, state_dict)
    model.load_state_dict(state_dict)
    update_features(model, full_widths)
    return model


def load_shrunk_pretrained(cls: Any, path: str | os.PathLike[str], **options: Any) -> Any:
    """`cls.from_pretrained(path, **options)` for a shrunk Hugging Face model that `save_pretrained` stored.

    Its config still describes the full model. So Transformers reads the files twice, first for their shapes alone.
    """
    with _quiet("transformers"):  # it would report each narrow tensor as lost
        full, report = cls.from_pretrained(path, ignore_mismatched_sizes=True, output_loading_info=True, **options)
    shapes = {key: shape for key, shape, _ in report["mismatched_keys"]}
    stock, added, full_widths = type(full), report["unexpected_keys"], measure_features(full)

    def build(self: Any, *args: Any, **kwargs: Any) -> None:
        stock.__init__(self, *args, **kwargs)
        _resize(self, shapes, added)

    # Transformers looks a model's renamed keys and attention functions up by the name and module of its class.
    narrow: Any = type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})
    model, report = narrow.from_pretrained(path, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise ValueError(
            f"{os.fspath(path)!r} lacks {listing(sorted(report['missing_keys']))} for a {stock.__name__}. "
            "Name the class that was saved, or store the state_dict and use load_shrunk."
        )
    model.__class__ = stock
    update_features(model, full_widths)
    return model


@contextmanager
def _quiet(name: str) -> Iterator[None]:
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _resize(model: nn.Module, shapes: Mapping[str, torch.Size], keys: Container[str]) -> None:
    """Give the named tensors these shapes, without values. A layer gets a bias if `keys` has one for it."""
    with resizing(model):
        for name, module in model.named_modules():
            prefix = f"{name}." if name else ""
            for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if (shape := shapes.get(prefix + key, tensor.shape)) != tensor.shape:
                    replace_tensor(module, key, tensor.new_zeros(shape))
    for name, layer in model.named_modules():
        if isinstance(layer, WeightLayer) and f"{name}.bias".lstrip(".") in keys:
            add_bias(layer)


def _refuse_other_networks(model: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    own = model.state_dict()
    filters = {f"{name}.weight".lstrip(".") for name, layer in model.named_modules() if isinstance(layer, WeightLayer)}
    problems = [f"it lacks {key}" for key in own if key not in state_dict]
    for key, value in state_dict.items():
        if key not in own:
            if not (key.endswith("bias") and key.removesuffix("bias") + "weight" in own):
                problems.append(f"the model lacks {key}")
        elif isinstance(value, Tensor) and not _is_cut_from(value.shape, own[key].shape, key in filters):
            problems.append(f"{key} has shape {tuple(value.shape)}, and {tuple(own[key].shape)} in the model")
    if problems:
        listed = "; ".join(problems[:5]) + (f"; and {len(problems) - 5} more" if len(problems) > 5 else "")
        raise ValueError(
            f"The state_dict is not a shrunk form of this model: {listed}. Build the model as for training."
        )


def _is_cut_from(shape: torch.Size, full: torch.Size, has_taps: bool) -> bool:
    fits = len(shape) == len(full) and all(a <= b for a, b in zip(shape, full, strict=True))
    return fits and (not has_taps or shape[2:] == full[2:])
