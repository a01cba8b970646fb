"""Loading a shrunk model's tensors into a stock model of the full size."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from maskconv.masks.channels.attention import join_attention, split_attention
from maskconv.masks.channels.cutting import WeightLayer, replace_tensor
from maskconv.masks.channels.sizes import resizing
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
    _resize(model, {key: x.shape for key, x in state_dict.items() if isinstance(x, Tensor)})
    model.load_state_dict(state_dict)
    return model


def _resize(model: nn.Module, shapes: Mapping[str, torch.Size]) -> None:
    """Give the named tensors these shapes and no values, and a layer a bias if one is named."""
    with resizing(model):
        for name, module in model.named_modules():
            prefix = f"{name}." if name else ""
            for key, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if (shape := shapes.get(prefix + key, tensor.shape)) != tensor.shape:
                    replace_tensor(module, key, tensor.new_zeros(shape))
            if isinstance(module, WeightLayer) and prefix + "bias" in shapes and module.bias is None:
                module.bias = nn.Parameter(
                    module.weight.new_zeros(shapes[prefix + "bias"]), module.weight.requires_grad
                )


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
