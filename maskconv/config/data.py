"""The `data` and `augment` groups. `schema.py` says what a default means."""

from dataclasses import dataclass, field
from typing import Any

from maskconv.config.bounds import at_least, require, share

# Far above real use. A slip of the keyboard past them would take all of the machine.
MAX_SIDE, MAX_WORKERS = 4096, 256


@dataclass(frozen=True)
class DataConfig:
    name: str
    root: str | None
    train_limit: int | None
    test_limit: int | None
    image_size: int
    resize: int | None
    validation: float = 0.0
    stream: bool | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        at_least("data.train_limit", self.train_limit, 2)
        at_least("data.test_limit", self.test_limit, 1)
        at_least("data.image_size", self.image_size, 8)
        at_least("data.resize", self.resize, 8)
        for key, side in (("data.image_size", self.image_size), ("data.resize", self.resize)):
            require(side is None or side <= MAX_SIDE, key, side, f"at most {MAX_SIDE}")
        share("data.validation", self.validation)
        require(0 <= (self.workers or 0) <= MAX_WORKERS, "data.workers", self.workers, f"from 0 to {MAX_WORKERS}")


@dataclass(frozen=True)
class AugmentConfig:
    crop: int
    flip: bool
    cutout: int
    mixup: float = 0.0
    cutmix: float = 0.0
    randaugment: int = 0
    transform: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        at_least("augment.crop", self.crop, 0)
        at_least("augment.cutout", self.cutout, 0)
        at_least("augment.mixup", self.mixup, 0)
        at_least("augment.cutmix", self.cutmix, 0)
        require(0 <= self.randaugment <= 30, "augment.randaugment", self.randaugment, "from 0 to 30")
        has_taker = self.transform is not None or not self.arguments
        require(has_taker, "augment.arguments", self.arguments, "empty without an augment.transform")
