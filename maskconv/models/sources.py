"""From a `model.weights` setting to a file and its tensors."""

import functools
import hashlib
import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torchvision import models

from maskconv.data.cache import sole_writer
from maskconv.masks.files.extraction import MODEL_KEYS, flatten, innermost
from maskconv.utils.errors import UserError, first_line
from maskconv.utils.stored_names import unwrapped
from maskconv.utils.tensor_files import read_tensor_file

FILE_SUFFIXES = (".safetensors", ".pth", ".pt", ".bin", ".ckpt", ".tar")
HUB_FILES = ("model.safetensors", "pytorch_model.bin")


def resolve_weights(name: str, weights: str) -> str:
    """A hash of the tensors that `weights` names for the model `name`, downloaded if need be."""
    digest = hashlib.sha256()
    for key, tensor in sorted(read_weights(name, weights).items()):
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def read_weights(name: str, weights: str) -> dict[str, Tensor]:
    """The state dict that `weights` names, without the prefixes of DistributedDataParallel and `torch.compile`."""
    path = locate(name, weights)
    try:
        contents = innermost(read_tensor_file(path), MODEL_KEYS, str(path))
    except (OSError, ValueError) as error:
        raise UserError(f"model.weights: {error}") from error
    entries = contents if isinstance(contents, Mapping) else {}
    # Dicts and arrays beside a plain state dict are no part of it. Without one, they are where the weights are.
    plain = {str(key): value for key, value in entries.items() if isinstance(value, Tensor)}
    found = flatten(plain if any(tensor.dim() > 1 for tensor in plain.values()) else entries)
    tensors = {unwrapped(key): tensor for key, tensor in found}
    if not tensors:
        raise UserError(
            f"{path} holds no state dict, either plain or under {', '.join(MODEL_KEYS)}. "
            "Save the weights with torch.save(model.state_dict(), path)."
        )
    return tensors


def locate(name: str, weights: str) -> Path:
    """The file that `weights` names for the model `name`, downloaded if need be."""
    path = Path(weights).expanduser()
    if path.is_file():
        return path
    if path.is_dir():
        files = sorted(file for file in path.glob("[!.]*") if file.suffix.lower() in FILE_SUFFIXES)
        if len(files) != 1:
            raise UserError(f"model.weights is the folder {path}, with {len(files)} weight files. Name one file.")
        return files[0]
    if path.suffix.lower() not in FILE_SUFFIXES:
        if re.fullmatch(r"[\w.]+", weights):
            return _download(torchvision_weights(name, weights).url)
        if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", weights):
            return _from_hub(weights)
    raise UserError(f"model.weights is {path.absolute()}, which does not exist. Check the path.")


def torchvision_weights(name: str, weights: str) -> models.WeightsEnum:
    known = {}
    if name in models.list_models(models):
        family = models.get_model_weights(name)
        known = dict(family.__members__)
        weights = re.sub(rf"^{family.__name__}\.", "", weights, flags=re.IGNORECASE)
    if weights.upper() not in known:
        raise UserError(
            f"torchvision has no weights {weights!r} for {name} (it has {', '.join(known) or 'none'}). "
            "model.weights also takes a .pth or .safetensors file, or a Hugging Face repository (owner/name)."
        )
    return known[weights.upper()]


def _download(url: str) -> Path:
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    checksum = torch.hub.HASH_REGEX.search(path.name)
    with sole_writer(path):
        try:
            if not path.exists():
                torch.hub.download_url_to_file(url, str(path), checksum.group(1) if checksum else None, progress=False)
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"Could not download {url} ({error}). Fetch it elsewhere and set model.weights to the file."
            ) from error
    return path


@functools.cache  # Every run of one command then starts from the same revision.
def _from_hub(repository: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    for file in HUB_FILES:
        try:
            return Path(hf_hub_download(repository, file))
        except Exception as error:  # The client's errors have no common base.
            failure = error
            if not isinstance(error, EntryNotFoundError):  # which is also its word for a file that is not cached
                break
    raise UserError(
        f"{repository} is not a local file, and Hugging Face gave no {' or '.join(HUB_FILES)} for it "
        f"({first_line(failure)}). Check the name and the network, or set model.weights to a file."
    ) from failure
