"""Getting the model back from a checkpoint, without its configuration or its data."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from maskconv.config.names import is_own, resolve_callable, source_hash
from maskconv.models import build_model
from maskconv.models.widths import fit_widths
from maskconv.training.arms import convert_layers
from maskconv.utils.errors import UserError
from maskconv.utils.stored_names import our_key


def own_code(checkpoint: dict[str, Any]) -> list[str]:
    """The user's code that `rebuild_model` would run for this checkpoint."""
    names = checkpoint["network"]["model_name"], checkpoint.get("parts", {}).get("conv")
    return [name for name in names if is_own(name)]


def import_own(names: list[str], sources: Mapping[str, str], run_code: bool) -> None:
    """Import the code that a stored file names, but only with `run_code`. `sources` has its hashes from training."""
    if names and not run_code:
        raise UserError(
            f"This model is built by running {' and '.join(names)}. If you trust that code, add --run-code."
        )
    for name in names:
        try:
            digest = source_hash(name)
        except UserError as error:
            raise UserError(f"This model needs {name}. Work in the folder in which it was trained.\n{error}") from error
        if digest != sources.get(name):
            warnings.warn(f"The code of {name} has changed since this model was trained.", stacklevel=3)


def rebuild_model(checkpoint: dict[str, Any], *, run_code: bool = False) -> nn.Module:
    """The model of what `read_checkpoint` gave, with its weights and masks, on the CPU in eval mode.

    A file can name any code, so a network or a convolution of the user's own is imported only with `run_code`.
    """
    network, parts, names = checkpoint["network"], checkpoint.get("parts", {}), own_code(checkpoint)
    import_own(names, parts.get("sources", {}), run_code)
    # The reference arm was trained under torch.nn.utils.prune.
    state = {our_key(key): tensor for key, tensor in checkpoint["model"].items()}
    name, classes, stem = network["model_name"], len(network["classes"]), network["stem"]
    side = network["input_size"][-1]
    model = build_model(name, classes, stem, arguments=parts.get("arguments"), run_code=run_code, side=side)
    fit_widths(model, state)
    if network["layers"] is not None:
        conv = resolve_callable("mask.conv", parts["conv"]) if parts.get("conv") in names else None
        convert_layers(model, **network["layers"], kernel="auto", conv=conv)
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise UserError(f"The stored weights do not fit {name} as it is now. Put back its code.\n{error}") from error
    return model.eval()
