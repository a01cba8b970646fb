"""The validated configuration. `conf/config.yaml` has each key's default and meaning.

A key that the first release lacked has a default here too: the value that does what that release did. At that value
the key is no part of a run's identity, so stored runs keep their folders. It must never change; the YAML's may.
"""

import math
from collections.abc import Iterator
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass
from typing import Any

from maskconv.config.bounds import at_least, between, one_of, require, share
from maskconv.config.data import AugmentConfig, DataConfig
from maskconv.config.names import is_own
from maskconv.kernels import REGISTRY
from maskconv.utils.errors import UserError

TRANSFORMS = ("binary", "binary_scaled", *(f"int{bits}" for bits in range(2, 9)))
# Mask keys that reach `make_schedule` only when set, as its defaults depend on the score and the schedule.
OPTIONAL_KEYS = ("iterations", "start", "end", "every", "drop", "rounds", "rewind", "rewind_to")
LR_SCHEDULES = ("cosine", "linear", "constant", "step", "one_cycle")
# Far above real use. More batches, steps, rounds, seeds or jobs than this are a slip that would run for days.
MOST_REPEATS = 10_000


@dataclass(frozen=True)
class MaskConfig:
    name: str
    sparsity: float
    score: str
    budget: str
    pattern: str
    schedule: str
    layers: dict[str, float]
    exclude: list[str]
    linear: bool
    path: str | None
    score_batches: int
    iterations: int | None
    tolerance: float
    start: float | None
    end: float | None
    every: int | None
    drop: float | None
    rounds: int | None
    rewind: str | None
    rewind_to: float | None
    transform: str | None
    quadratic: list[str]
    teacher: str | None = None
    teacher_weight: float = 0.9
    temperature: float = 4.0
    compress: bool = False
    conv: str | None = None
    feature_weight: float = 0.0

    def __post_init__(self) -> None:
        share("mask.sparsity", self.sparsity)
        for pattern, sparsity in self.layers.items():
            share(f"mask.layers.{pattern}", sparsity)
        between("mask.score_batches", self.score_batches, 1, MOST_REPEATS)
        between("mask.iterations", self.iterations, 1, MOST_REPEATS)
        between("mask.rounds", self.rounds, 1, MOST_REPEATS)
        require(0 <= self.tolerance <= 100, "mask.tolerance", self.tolerance, "from 0 to 100 points of top-1")
        one_of("mask.transform", self.transform, TRANSFORMS)
        require(0 < self.teacher_weight <= 1, "mask.teacher_weight", self.teacher_weight, "above 0 and at most 1")
        require(0 < self.temperature < math.inf, "mask.temperature", self.temperature, "above 0")
        require(0 <= self.feature_weight < math.inf, "mask.feature_weight", self.feature_weight, "0 or more")
        for key in ("teacher_weight", "temperature", "feature_weight"):
            if self.teacher is None and getattr(self, key) != getattr(MaskConfig, key):
                raise UserError(
                    f"mask.{key} has no effect without a teacher. Set mask.teacher, for example to baseline."
                )
        if self.compress:
            self._check_compression()
        if self.is_stock and (self.removes_weights or self.transform or self.quadratic or self.teacher or self.conv):
            raise UserError("mask=stock is the untouched baseline and takes no mask. Start from mask=none instead.")
        if self.name == "file" and self.path is None:
            raise UserError("mask=file needs the file: add mask.path=...")
        if self.path is not None and (self.sparsity or self.layers or self.schedule != "fixed" or self.start):
            raise UserError("mask.path gives fixed masks, so it takes no sparsity or schedule. Use it with mask=file.")

    def _check_compression(self) -> None:
        usual = {"schedule": "fixed", "score": "magnitude", "budget": "global", "layers": {}, "quadratic": []}
        for key, value in (usual | dict.fromkeys(("path", "transform", *OPTIONAL_KEYS))).items():
            if getattr(self, key) != value:
                raise UserError(
                    f"mask.compress chooses fixed masks in its own way, and would ignore mask.{key}="
                    f"{getattr(self, key)}. Start from mask=compress_50 without that key, or set mask.compress=false."
                )
        if not self.sparsity:
            raise UserError("mask.compress needs a mask.sparsity above 0. Give one, or use mask=compress_50.")

    @property
    def is_stock(self) -> bool:
        return self.name == "stock"

    @property
    def teacher_file(self) -> str | None:
        return None if self.teacher in ("baseline", "start") else self.teacher

    @property
    def removes_weights(self) -> bool:
        return bool(self.sparsity or self.layers or self.path)


@dataclass(frozen=True)
class ModelConfig:
    name: str
    stem: str
    weights: str | None
    residual_gain: float = 1.0
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        at_least("model.residual_gain", self.residual_gain, 0)
        if "num_classes" in self.arguments:
            raise UserError("model.arguments cannot set num_classes, which comes from the data. Leave it out.")


@dataclass(frozen=True)
class OptimizerConfig:
    name: str
    lr: float
    momentum: float
    weight_decay: float
    schedule: str
    warmup: float
    milestones: list[float] = field(default_factory=lambda: [0.5, 0.75])
    gamma: float = 0.1
    clip: float | None = None
    accumulate: int = 1
    average: float = 0.0
    arguments: dict[str, Any] = field(default_factory=dict)
    relative: bool = False

    def __post_init__(self) -> None:
        _known_or_own("optimizer.name", self.name, ("sgd", "adamw", "muon"))
        at_least("optimizer.lr", self.lr, 0)
        share("optimizer.momentum", self.momentum)
        at_least("optimizer.weight_decay", self.weight_decay, 0)
        _known_or_own("optimizer.schedule", self.schedule, LR_SCHEDULES)
        share("optimizer.warmup", self.warmup)
        inside = all(0 < milestone < 1 for milestone in self.milestones)
        require(inside, "optimizer.milestones", self.milestones, "shares of the training, such as [0.3,0.6,0.8]")
        require(0 < self.gamma <= 1, "optimizer.gamma", self.gamma, "above 0 and at most 1")
        for key in ("milestones", "gamma"):
            if self.schedule != "step" and getattr(self, key) != later_keys()[f"optimizer.{key}"]:
                raise UserError(f"optimizer.{key} has no effect on {self.schedule}. Add optimizer.schedule=step.")
        require(self.clip is None or 0 < self.clip < math.inf, "optimizer.clip", self.clip, "above 0, or null")
        at_least("optimizer.accumulate", self.accumulate, 1)
        share("optimizer.average", self.average)
        if self.relative and self.name != "adamw":
            raise UserError(f"optimizer.relative needs optimizer=adamw, not {self.name}. Or set it to false.")
        if twice := sorted({"lr", "weight_decay", "momentum"} & set(self.arguments)):
            raise UserError(f"optimizer.arguments cannot set {twice[0]}. Write optimizer.{twice[0]}=... instead.")


@dataclass(frozen=True)
class Config:
    mask: MaskConfig
    model: ModelConfig
    data: DataConfig
    augment: AugmentConfig
    optimizer: OptimizerConfig
    epochs: int
    batch_size: int
    label_smoothing: float
    seeds: list[int]
    device: str
    precision: str
    kernel: str
    compile: bool
    cuda_graphs: bool
    baseline: bool
    reference: bool
    twin_steps: int
    strict: bool
    output: str
    loss: str | None = None
    loss_arguments: dict[str, Any] = field(default_factory=dict)
    audit: bool = True

    def __post_init__(self) -> None:
        between("epochs", self.epochs, 0, 1_000_000)
        between("batch_size", self.batch_size, 2, 1_000_000)
        between("twin_steps", self.twin_steps, 0, MOST_REPEATS)
        between("The number of seeds", len(self.seeds), 0, MOST_REPEATS)
        if self.loss_arguments and self.loss is None:
            raise UserError("loss_arguments has no effect without a loss of your own. Add loss=my_file.py:name.")
        if self.cuda_graphs and self.optimizer.accumulate > 1:
            raise UserError("CUDA graphs overwrite the gradients that optimizer.accumulate adds up. Use compile=true.")
        share("label_smoothing", self.label_smoothing)
        distinct = len(set(self.seeds)) == len(self.seeds) > 0
        in_range = all(0 <= seed < 2**63 for seed in self.seeds)
        require(distinct and in_range, "seeds", self.seeds, "a list of different numbers from 0 up, such as [0,1,2]")
        one_of("precision", self.precision, ("auto", "float32", "bfloat16", "float16"))
        one_of("kernel", self.kernel, ("auto", *REGISTRY))
        side = self.data.image_size
        for key, pixels in (("augment.crop", self.augment.crop), ("augment.cutout", self.augment.cutout)):
            require(pixels < side, key, pixels, f"less than data.image_size ({side})")
        mask = self.mask
        if mask.compress and self.model.weights is None:
            raise UserError(
                f"mask={mask.name} compresses a trained model. Give model.weights, or train under mask=magnitude_50."
            )
        if mask.teacher == "start" and self.model.weights is None:
            raise UserError(
                "mask.teacher=start needs trained weights. Give model.weights, or use mask.teacher=baseline."
            )
        needs_steps = {"schedule": mask.schedule != "fixed", "start": mask.start, "teacher": mask.teacher}
        if self.epochs == 0 and (found := [key for key, needs in needs_steps.items() if needs]):
            raise UserError(
                f"epochs=0 takes no step, and mask.{found[0]}={getattr(mask, found[0])} needs some. "
                "Raise epochs, or choose a mask that is fixed from the start and has no teacher."
            )
        if mask.conv is not None and mask.quadratic:
            raise UserError("mask.conv and mask.quadratic both say how a layer computes. Give only one of them.")
        plain = mask.schedule == "fixed" and not (mask.start or mask.transform or mask.quadratic)
        if self.reference and not (plain and mask.removes_weights):
            raise UserError(
                "reference=true needs a mask that is fixed from the first step, on ordinary convolutions: "
                "torch.nn.utils.prune does no more. Choose such a mask, or drop reference=true."
            )


def _known_or_own(key: str, name: str, known: tuple[str, ...]) -> None:
    require(name in known or is_own(name), key, name, f"one of {', '.join(known)}, or your own as my_file.py:name")


def config_fields(schema: Any = Config, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Each dotted key with its field. A group comes before its members."""
    for item in fields(schema):
        yield prefix + item.name, item
        if is_dataclass(item.type):
            yield from config_fields(item.type, f"{prefix}{item.name}.")


def later_keys() -> dict[str, Any]:
    """The keys that the first release lacked, each with the value that does what it did."""
    defaults = {
        key: item.default if item.default_factory is MISSING else item.default_factory()
        for key, item in config_fields()
        if not is_dataclass(item.type)
    }
    return {key: value for key, value in defaults.items() if value is not MISSING}
