"""Getting a run's model back from its folder, with all that it takes to use it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor, nn

from maskconv.config.data import DataConfig
from maskconv.config.names import is_own
from maskconv.data import Preprocessing, load_data
from maskconv.data.dataset import Roster
from maskconv.data.preprocessing import Channels
from maskconv.data.sources.cifar import CIFARS, IMAGE_SIZE
from maskconv.models import build_model
from maskconv.runs.checkpoints import CHECKPOINT_FILE, read_checkpoint
from maskconv.runs.identity import CONFIG_FILE
from maskconv.runs.results import RESULT_FILE, load_result
from maskconv.surgery import load_shrunk
from maskconv.training.rebuilding import rebuild_model
from maskconv.utils.errors import UserError

PARTS = ("arguments", "conv", "sources")
_TRIED = 64  # of a Dataset's items, which are enough to load it


@dataclass(frozen=True)
class TrainedRun:
    """`model` is on the CPU in eval mode, and takes what `preprocessing` gives. `data` is None if it is not known.

    `arguments`, `conv` and `sources` are those of `describe_parts`. `steps` has the fields of `preprocessing`, which
    version 0.1 did not store. Runs without a `roster` of their images may have their data's `fingerprint`. `run_code`
    allows asking the user's Dataset for what its run did not store.
    """

    model: nn.Module
    model_name: str
    stem: str
    input_size: tuple[int, int, int]
    mean: Channels
    std: Channels
    classes: tuple[str, ...]
    arguments: dict[str, Any] = field(default_factory=dict)
    conv: str | None = None
    sources: dict[str, str] = field(default_factory=dict)
    steps: dict[str, Any] | None = None
    data: DataConfig | None = None
    roster: Roster | None = None
    fingerprint: str | None = None
    run_code: bool = False

    @cached_property
    def preprocessing(self) -> Preprocessing:
        """As in training. What an earlier release did not store is never guessed: files are then refused."""
        side, data = self.input_size[-1], self.data
        if self.steps is None:
            if data is None or (data.resize or data.image_size) != side:
                # Any side but the default may have come from data.image_size or from data.resize.
                return Preprocessing(side, self.mean, self.std, from_files=side == IMAGE_SIZE, background=None)
            stored_size = IMAGE_SIZE if data.name in CIFARS and data.image_size != IMAGE_SIZE else None
            return Preprocessing(data.image_size, self.mean, self.std, data.resize, stored_size, background=None)
        earlier: dict[str, Any] = {"background": None, "from_pixels": self.steps.get("from_files", True)}
        stored = Preprocessing(**earlier | self.steps)
        if "steps" in self.steps or not (stored.from_files and data and is_own(data.name)):
            return stored
        if self.run_code:
            with suppress(UserError):
                steps = load_data(replace(data, train_limit=_TRIED, test_limit=_TRIED, validation=0.0)).steps
                return replace(stored, from_files=steps is not None, steps=steps or ())
        return replace(stored, from_files=False)

    def with_steps(self, **fields: Any) -> "TrainedRun":
        return replace(self, steps=asdict(self.preprocessing) | fields)

    def require_files(self) -> None:
        """`Preprocessing.require_files`, with the ways out that a command has."""
        if self.preprocessing.from_files or not self.preprocessing.from_pixels:
            return self.preprocessing.require_files()
        if self.steps is None:
            raise UserError(
                f"This file is from maskconv 0.1 and is away from its run, so it is not known whether its "
                f"{self.input_size[-1]} pixels came from data.resize. Give the run's data.image_size as --image-size."
            )
        ask = "" if self.run_code or "steps" in self.steps else "Add --run-code to ask that Dataset. "
        raise UserError(
            "This model was trained on images that its own Dataset prepared, and it is not known how that resizes a "
            f"file. {ask}If it takes the central square, say so with --image-size {self.preprocessing.image_size}."
        )

    def build(self) -> nn.Module:
        """The untrained stock network at its full width. One of the user's own runs their code."""
        name, classes, side = self.model_name, len(self.classes), self.input_size[-1]
        return build_model(name, classes, self.stem, arguments=self.arguments, run_code=True, side=side).eval()

    def stock_with(self, state: Mapping[str, Tensor]) -> nn.Module:
        """The stock network with these weights, and with their widths if they are a shrunk model's."""
        model = self.build()
        if is_narrower(state, model):
            return load_shrunk(model, state)
        model.load_state_dict(state)
        return model


def is_narrower(state: Mapping[str, Tensor], full: nn.Module) -> bool:
    tensors = {key: value for key, value in full.state_dict().items() if isinstance(value, Tensor)}
    return any(state.get(key, tensor).shape != tensor.shape for key, tensor in tensors.items())


def load_trained(folder: Path, *, run_code: bool = False) -> TrainedRun:
    """A finished run. A network or convolution of the user's own is imported only with `run_code`."""
    path = find_checkpoint(folder)
    if not (folder / RESULT_FILE).is_file():
        raise UserError(f"The run in {folder} is not finished. Repeat its command to finish it.")
    return load_checkpointed(path, run_code=run_code)


def find_checkpoint(folder: Path) -> Path:
    if not (folder / CHECKPOINT_FILE).is_file():
        runs = sorted(path.parent.name for path in folder.glob(f"*/{CHECKPOINT_FILE}"))
        hint = f"Choose one of its runs: {', '.join(runs)}." if runs else "Give the folder of one run."
        raise UserError(f"{folder} holds no {CHECKPOINT_FILE}. {hint}")
    return folder / CHECKPOINT_FILE


def load_checkpointed(path: Path, *, run_code: bool = False) -> TrainedRun:
    checkpoint = read_checkpoint(path)
    network = {key: value for key, value in checkpoint["network"].items() if key != "layers"}
    return TrainedRun(
        rebuild_model(checkpoint, run_code=run_code),
        **network,
        **{key: value for key, value in checkpoint.get("parts", {}).items() if key in PARTS},
        steps=checkpoint.get("preprocessing"),
        data=data_of_run(path.parent),
        roster=Roster(**checkpoint["roster"]) if "roster" in checkpoint else None,
        fingerprint=fingerprint_of_run(path.parent),
        run_code=run_code,
    )


def fingerprint_of_run(folder: Path) -> str | None:
    with suppress(UserError):  # it is not finished
        return load_result(folder / RESULT_FILE).recipe.get("data.fingerprint")
    return None


def data_of_run(folder: Path) -> DataConfig | None:
    """Read as plain YAML, since a config that Hydra composes can run code."""
    try:
        return DataConfig(**yaml.safe_load((folder / CONFIG_FILE).read_bytes())["data"])
    except (FileNotFoundError, yaml.YAMLError, LookupError, TypeError):  # none, or another program's
        return None
