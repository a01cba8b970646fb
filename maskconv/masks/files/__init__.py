"""Saving masks, and loading them from our files and from other tools'."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maskconv.masks.files.extraction import FoundMasks, as_masks, find_masks
from maskconv.masks.files.matching import match_masks
from maskconv.utils.files import StrPath, atomic_path, save_tensors
from maskconv.utils.tensor_files import check_version, read_tensor_file

FORMAT = "maskconv-masks"
FORMAT_VERSION = 1
_SUFFIX = ".mask"


def save_masks(masks: Mapping[str, Tensor], path: StrPath) -> None:
    """Write `{layer name: mask}` as `.npz` or `.safetensors` if `path` ends so, and otherwise as `torch.save` does."""
    if not isinstance(masks, Mapping) or not all(isinstance(name, str) for name in masks):
        raise TypeError(f"Expected a dict of layer names to masks, not {type(masks).__name__}. See get_masks(model).")
    if not masks:
        raise ValueError("There are no masks to save. Prune the model first.")
    # A copy each: a view would bring its whole storage along, and safetensors refuses shared memory.
    tensors = {
        name + _SUFFIX: mask.cpu().clone(memory_format=torch.contiguous_format)
        for name, mask in as_masks(masks, "the dict").items()
    }
    path = Path(path).expanduser()
    header: dict[str, Any] = {"format": FORMAT, "format_version": FORMAT_VERSION}
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import save

        with atomic_path(path) as partial:
            partial.write_bytes(save(tensors, {key: str(value) for key, value in header.items()}))
    elif path.suffix.lower() == ".npz":
        import numpy as np

        arrays: dict[str, Any] = {key: mask.numpy() for key, mask in tensors.items()}
        with atomic_path(path) as partial, partial.open("wb") as file:
            np.savez_compressed(file, **header, **arrays)
    else:
        save_tensors(path, header | tensors)


def load_masks(path: StrPath, model: nn.Module | None = None) -> dict[str, Tensor]:
    """Read `{layer name: bool tensor}` from a PyTorch, `.npz` or `.safetensors` file.

    The file may come from `save_masks`, or hold a dict of masks, a checkpoint masked by maskconv or
    `torch.nn.utils.prune`, or pruned weights, whose zeros are then the masks.

    Args:
        model: A converted model. The result then has one mask for each of its masked layers, under their names.

    Raises:
        FileNotFoundError: There is no such file.
        ValueError: The file is unreadable, holds no masks, or does not fit `model`. Every mismatch is named.
    """
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module as the second argument, not {type(model).__name__}.")
    path = Path(path).expanduser()
    contents = read_tensor_file(path)
    kind = str(contents.get("format")) if isinstance(contents, Mapping) else None
    if kind == "maskconv-compact":
        raise ValueError(f"{path} is a compact model. Read it with load_compact(path, masks=True).")
    if kind == FORMAT:
        check_version(contents, FORMAT_VERSION, path)
        ours = {key.removesuffix(_SUFFIX): torch.as_tensor(contents[key]) for key in contents if key.endswith(_SUFFIX)}
        found = FoundMasks(as_masks(ours, str(path)))
    else:
        found = find_masks(contents, str(path))
    return found.masks if model is None else match_masks(found, model, str(path))
