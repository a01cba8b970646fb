"""`result.json`: what one finished run (one arm, one seed) measured."""

import json
import math
import re
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from maskconv.utils.errors import UserError
from maskconv.utils.files import write_text

FORMAT_VERSION = 1
RESULT_FILE = "result.json"
# What a recipe says about its test set: the number of images, and the top-1 of always naming the commonest class.
_TEST_SET = ("data.test_images", "data.chance")
_KINDS: dict[object, Any] = {str: str, int: int, float: (int, float), bool: bool}
_KINDS |= {int | None: int | float | None, float | None: int | float | None}

Arm = Literal["stock", "masked", "reference"]
"""The baseline, maskconv's layers, or the stock model masked by `torch.nn.utils.prune`."""


class WrongValue(ValueError):
    def __init__(self, name: str, value: object, wanted: str) -> None:
        super().__init__(f"{name}={value!r}, which should be {wanted}")


@dataclass(frozen=True)
class EpochRecord:
    """Accuracies are in percent. `seconds` is training time, without evaluation. What was not measured is NaN."""

    epoch: int
    train_loss: float
    train_top1: float
    test_loss: float
    top1: float
    top5: float
    seconds: float
    validation_top1: float | None = None


@dataclass(frozen=True)
class LayerRecord:
    """`live` counts the weights that are not zero at the end."""

    name: str
    weights: int
    live: int


@dataclass(frozen=True)
class RunResult:
    mask: str
    seed: int
    dataset: str
    top1: float
    top5: float | None
    sparsity: float
    epochs: int
    images_per_second: float
    device: str
    versions: dict[str, str] = field(default_factory=dict)
    arm: Arm = "masked"
    generated_data: bool = False
    seconds: float = 0.0
    # Points of top-1 that this mask may lose against the baseline.
    tolerance: float = 1.0
    # Everything but the seed that affects the baseline, by dotted config key. Only equal recipes can be paired.
    recipe: dict[str, Any] = field(default_factory=dict)
    # Everything else that affects this arm, by dotted config key. Empty for the baseline.
    treatment: dict[str, Any] = field(default_factory=dict)
    history: list[EpochRecord] = field(default_factory=list)
    layers: list[LayerRecord] = field(default_factory=list)
    # Top-1 at the last epoch on the images held out of training, if any were.
    validation_top1: float | None = None
    # Multiply-accumulates of one image with weights that are not zero, if they were counted.
    macs: int | None = None
    # For each test image in order, 1 if the final model got it right and 0 if not.
    correct: str | None = field(default=None, repr=False)

    def save(self, folder: Path) -> None:
        contents = {"format_version": FORMAT_VERSION, **asdict(self)}
        write_text(folder / RESULT_FILE, json.dumps(contents, indent=2) + "\n")


def settings_in(recipe: dict[str, Any]) -> dict[str, Any]:
    """What identifies a recipe. Its test set's figures follow from the data, and the first release stored none."""
    return {key: value for key, value in recipe.items() if key not in _TEST_SET}


def load_result(path: Path) -> RunResult:
    """Read a `result.json`, and check its values."""
    try:
        contents = json.loads(path.read_bytes())
        if int(contents["format_version"]) > FORMAT_VERSION:
            raise UserError(f"{path} has format version {contents['format_version']}. Upgrade maskconv to read it.")
        return as_result(contents)
    except WrongValue as error:
        raise UserError(f"{path} has {error}. Correct it, or move the file away.") from error
    except (OSError, ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UserError(
            f"{path} is not a readable result ({reason}). "
            "Correct it, or move it away and repeat the run's command to write it again."
        ) from error


def as_result(contents: dict[str, Any]) -> RunResult:
    """The result that the parsed JSON describes."""
    known = {item.name: contents[item.name] for item in fields(RunResult) if item.name in contents}
    known.setdefault("arm", "stock" if contents["mask"] == "stock" else "masked")
    unmeasured = {item.name: math.nan for item in fields(EpochRecord) if item.type is float}
    known["history"] = [EpochRecord(**unmeasured | record) for record in known.get("history", [])]
    known["layers"] = [LayerRecord(**record) for record in known.get("layers", [])]
    return _checked(RunResult(**known))


def _checked(result: RunResult) -> RunResult:
    """People edit these files, and other programs write them."""

    for name in ("recipe", "treatment"):
        if not isinstance(getattr(result, name), dict):
            raise WrongValue(name, getattr(result, name), "an object")
    for record in (result, *result.history, *result.layers):
        for item in fields(record):  # type: ignore[arg-type]
            if not isinstance(value := getattr(record, item.name), _KINDS.get(item.type, object)):
                raise WrongValue(item.name, value, f"of type {getattr(item.type, '__name__', item.type)}")
    for name, most in (("top1", 100), ("top5", 100), ("sparsity", 1), ("tolerance", 100), ("validation_top1", 100)):
        if not 0 <= (getattr(result, name) or 0) <= most:
            raise WrongValue(name, getattr(result, name), f"from 0 to {most}")
    for name, least, most in (("data.test_images", 1, 2**63), ("data.chance", 0, 100)):
        if not (isinstance(value := result.recipe.get(name, least), int | float) and least <= value <= most):
            raise WrongValue(name, value, "a percentage" if most == 100 else "a count of images")
    if not 0 <= (result.macs or 0) < 2**63:
        raise WrongValue("macs", result.macs, "a count")
    if result.correct is not None and not (isinstance(result.correct, str) and re.fullmatch("[01]+", result.correct)):
        raise WrongValue("correct", str(result.correct)[:20], "a string with a 0 or a 1 for each test image")
    if not math.isfinite(result.seconds):
        raise WrongValue("seconds", result.seconds, "finite")
    if result.arm not in ("stock", "masked", "reference"):
        raise WrongValue("arm", result.arm, "stock, masked or reference")
    return result
