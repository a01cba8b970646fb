"""The `data` and `augment` groups. `schema.py` says what a default means."""

import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from PIL import ImageColor

from maskconv.config.bounds import at_least, one_of, require, share

# Far above real use. A slip of the keyboard past them would take all of the machine.
MAX_SIDE, MAX_WORKERS = 4096, 256
# How files become pixels and classes. The data's fingerprint covers what they do, so a run's hash leaves them out.
READING_KEYS = ("background", "pixel_range", "spelling", "fit")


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
    background: str | None = None
    pixel_range: Any = "full"
    spelling: str | None = "merge"
    fit: str | None = "crop"

    def __post_init__(self) -> None:
        at_least("data.train_limit", self.train_limit, 2)
        at_least("data.test_limit", self.test_limit, 1)
        at_least("data.image_size", self.image_size, 8)
        at_least("data.resize", self.resize, 8)
        for key, side in (("data.image_size", self.image_size), ("data.resize", self.resize)):
            require(side is None or side <= MAX_SIDE, key, side, f"at most {MAX_SIDE}")
        share("data.validation", self.validation)
        require(0 <= (self.workers or 0) <= MAX_WORKERS, "data.workers", self.workers, f"from 0 to {MAX_WORKERS}")
        check_reading(*(getattr(self, key) for key in READING_KEYS))


def check_reading(background: str | None, pixel_range: Any, spelling: str | None, fit: str | None) -> Any:
    """Gives `pixel_range` back, as a pair of floats if it is a range."""
    one_of("data.spelling", spelling, ("keep", "merge"))
    one_of("data.fit", fit, ("crop",))
    try:
        ImageColor.getrgb(background or "black")
    except ValueError:
        require(False, "data.background", background, "a colour such as white, or null to ignore transparency")
    if pixel_range is None or pixel_range == "full":
        return pixel_range
    is_pair = isinstance(pixel_range, list | tuple) and [isinstance(end, Real) for end in pixel_range] == [True, True]
    holds = is_pair and -math.inf < pixel_range[0] < pixel_range[1] < math.inf
    require(holds, "data.pixel_range", pixel_range, "black and a higher white, as in [0,4095], or full")
    return tuple(map(float, pixel_range))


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
