"""A file that holds only a model's live weights, with one bit for each weight to say where they go."""

from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.conv import MaskedLayer
from maskconv.surgery.convert import restore
from maskconv.utils.arguments import check_module
from maskconv.utils.calling import copy_model
from maskconv.utils.files import StrPath, save_tensors
from maskconv.utils.tensor_files import check_version, read_tensor_file

FORMAT = "maskconv-compact"
FORMAT_VERSION = 1


def save_compact(model: nn.Module, path: StrPath) -> None:
    """Write the `state_dict` that `restore(model)` would have, without its pruned weights. Nothing is rounded.

    In a layer without a mask, the zeros are left out if that saves space. `model` is not changed.
    """
    check_module(model)
    stock = copy_model(model)
    masks = {layer.weight: layer.mask for layer in stock.modules() if isinstance(layer, MaskedLayer)}
    state = restore(stock).state_dict(keep_vars=True)
    # By identity, so that torch.save writes a shared weight once.
    entries = {id(value): _pack(value, masks.get(value)) for value in state.values() if isinstance(value, Tensor)}
    tensors = {key: entries.get(id(value), {"values": value}) for key, value in state.items()}
    contents = {"format": FORMAT, "format_version": FORMAT_VERSION, "tensors": tensors, "metadata": state._metadata}  # type: ignore[attr-defined]
    save_tensors(Path(path).expanduser(), contents)


def load_compact(path: StrPath, *, masks: bool = False) -> dict[str, Tensor]:
    """Read a compact file as a `state_dict` for the stock model, on the CPU.

    Args:
        masks: Add each `<layer>.mask`, for a converted model that is to keep training under its masks.
    """
    path = Path(path).expanduser()
    contents = read_tensor_file(path)
    if not isinstance(contents, Mapping) or str(contents.get("format")) != FORMAT:
        raise ValueError(f"{path} is not a compact file. Write one with save_compact or `maskconv export`.")
    check_version(contents, FORMAT_VERSION, path)
    state: Any = OrderedDict()
    try:
        state._metadata = contents["metadata"]  # the layers' own versions, which load_state_dict reads
        for key, entry in contents["tensors"].items():
            if "bits" not in entry:
                state[key] = entry["values"]
                continue
            live = _unpack_bits(entry["bits"], entry["shape"])
            state[key] = entry["values"].new_zeros(live.shape).index_put_((live,), entry["values"])
            if masks and entry["is_mask"]:
                state[key.removesuffix("weight") + "mask"] = live
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged. Save or copy it again.") from error
    return state


def _pack(tensor: Tensor, mask: Tensor | None) -> dict[str, Any]:
    import numpy as np

    tensor = tensor.detach().cpu()
    if mask is None and (tensor.dim() < 2 or tensor.is_sparse or not tensor.is_floating_point()):
        return {"values": tensor.clone()}
    live = tensor != 0 if mask is None else mask.cpu()
    if mask is None and int((~live).count_nonzero()) * tensor.element_size() * 8 <= tensor.numel():
        return {"values": tensor.clone()}
    bits = torch.from_numpy(np.packbits(live.numpy()))
    return {"values": tensor[live], "bits": bits, "shape": tuple(tensor.shape), "is_mask": mask is not None}


def _unpack_bits(bits: Tensor, shape: tuple[int, ...]) -> Tensor:
    import numpy as np

    return torch.from_numpy(np.unpackbits(bits.numpy()))[: torch.Size(shape).numel()].view(shape).bool()
