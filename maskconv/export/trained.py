"""Getting a finished run's model back from its folder."""

from dataclasses import dataclass
from pathlib import Path

from torch import nn

from maskconv.models import build_model
from maskconv.runs.checkpoints import CHECKPOINT_FILE, read_checkpoint
from maskconv.runs.results import RESULT_FILE
from maskconv.training.arms import convert_layers
from maskconv.utils.errors import UserError
from maskconv.utils.stored_names import our_key


@dataclass(frozen=True)
class TrainedRun:
    """`model` is on the CPU in eval mode. It takes images of `input_size`, in 0..1, less `mean`, over `std`."""

    model: nn.Module
    model_name: str
    stem: str
    input_size: tuple[int, int, int]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    classes: tuple[str, ...]


def load_trained(folder: Path) -> TrainedRun:
    if not (folder / CHECKPOINT_FILE).is_file():
        runs = sorted(path.parent.name for path in folder.glob(f"*/{CHECKPOINT_FILE}"))
        hint = f"Choose one of its runs: {', '.join(runs)}." if runs else "Give the folder of one run."
        raise UserError(f"{folder} holds no {CHECKPOINT_FILE}. {hint}")
    if not (folder / RESULT_FILE).is_file():
        raise UserError(f"The run in {folder} is not finished. Repeat its command to finish it.")
    checkpoint = read_checkpoint(folder / CHECKPOINT_FILE)
    network = checkpoint["network"]
    model = build_model(network["model_name"], len(network["classes"]), network["stem"])
    if (layers := network.pop("layers")) is not None:
        convert_layers(model, **layers, kernel="auto")
    # The reference arm was trained under torch.nn.utils.prune.
    model.load_state_dict({our_key(key): tensor for key, tensor in checkpoint["model"].items()})
    return TrainedRun(model.eval(), **network)
