"""What is done to each training image on its own: the random resized crop, RandAugment and `augment.transform`."""

import difflib
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torchvision.transforms import v2

from maskconv.config.data import AugmentConfig
from maskconv.config.names import check_call, is_own, reading_for, resolve_callable
from maskconv.data.decoding.images import Decoder, Picture, square
from maskconv.data.sources.scales import normalisation
from maskconv.data.user_code import as_picture, running
from maskconv.utils.errors import UserError, first_line

_DONE_ELSEWHERE = {
    "CutMix": "Use augment.cutmix=1.",
    "MixUp": "Use augment.mixup=1.",
    "Normalize": "The run normalises the images itself.",
}


class Transforms:
    """`crops` asks for the random resized crop. `is_pixels` is false where the values are not known to be pixels."""

    def __init__(self, config: AugmentConfig, side: int, crops: bool, is_pixels: bool) -> None:
        self._config, self._side, self._is_pixels = config, side, is_pixels
        self._what = f"augment.transform={config.transform}"
        self._is_own = is_own(config.transform)
        if config.randaugment and not is_pixels:
            raise UserError(
                "augment.randaugment needs pixels, and the Dataset's values are normalised or on another scale. "
                "Let it give pixels in 0..1, or put RandAugment into its own transform."
            )
        self._randaugment = v2.RandAugment(magnitude=config.randaugment) if config.randaugment else None
        self._crop = v2.RandomResizedCrop(side) if crops else None
        self._named = self._build()
        self._arguments = config, side, crops, is_pixels
        if crops and isinstance(self._named, v2.RandomResizedCrop):  # the same step, with the user's settings
            self._crop, self._named = self._named, None

    def __bool__(self) -> bool:
        return any(step is not None for step in (self._crop, self._randaugment, self._named))

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker that is not forked finds the user's transform by its name, as it need not survive pickling."""
        return Transforms, self._arguments

    def __call__(self, picture: Picture) -> Tensor:
        pixels = square(picture if self._crop is None else self._crop(picture), self._side)
        if self._randaugment is not None:
            is_float = pixels.is_floating_point()
            pixels = 255 * self._randaugment((pixels / 255).clamp(0, 1)) if is_float else self._randaugment(pixels)
        return pixels if self._named is None else self._apply(self._named, pixels)

    def _apply(self, transform: Callable[[Tensor], Any], pixels: Tensor) -> Tensor:
        # Always a copy, since a transform may work in place.
        given = pixels / 255 if self._is_own or pixels.is_floating_point() else pixels.clone()
        with running(self._what):
            result = transform(given)
        picture = as_picture(result, self._what, Decoder(background=None))
        size = tuple(picture.shape[1:]) if isinstance(picture, Tensor) else picture.size[::-1]
        if size != (self._side, self._side):
            raise UserError(
                f"{self._what} turns {self._side}×{self._side} pixels into {size[0]}×{size[1]}. Let it keep the size, "
                "and set that with data.image_size or data.resize."
            )
        pixels = square(picture, self._side)
        if not pixels.is_floating_point():
            return pixels
        if self._is_pixels and pixels.max() > 16:
            raise UserError(f"{self._what} gives floats up to {pixels.max():.0f}. Give floats in 0..1, or uint8.")
        return 255 * pixels

    def _build(self) -> Callable[[Tensor], Any] | None:
        name, arguments = self._config.transform, self._config.arguments
        if name is None:
            return None
        transform = self._own(name, arguments) if self._is_own else self._torchvisions(name, dict(arguments))
        if not callable(transform):
            raise UserError(f"{self._what} gives a {type(transform).__name__}. Name a transform, or what makes one.")
        if normalisation(transform):
            raise UserError(f"{self._what} holds a Normalize. Remove it. {_DONE_ELSEWHERE['Normalize']}")
        return transform

    def _own(self, target: str, arguments: dict[str, Any]) -> Any:
        """A class, or a function that needs no image, makes the transform. Anything else is the transform."""
        named: Any = resolve_callable("augment.transform", target)
        if inspect.isclass(named) or (inspect.isfunction(named) and _needs_no_image(named, arguments)):
            check_call(self._what, named, **arguments)
            with running(self._what), reading_for(target):
                named, arguments = named(**arguments), {}
        if callable(named):
            check_call(self._what, getattr(named, "forward", named), "image", **arguments)
        return functools.partial(named, **arguments) if arguments else named

    def _torchvisions(self, name: str, arguments: dict[str, Any]) -> Any:
        known = {key: value for key, value in vars(v2).items() if inspect.isclass(value) and hasattr(value, "forward")}
        key = next((key for key in known if key.lower() == name.rpartition(".")[2].lower()), None)
        if key is None:
            near = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(name, known, 1))
            raise UserError(f"{self._what} is not in torchvision.transforms.v2.{near} Your own is my_file.py:name.")
        if key in _DONE_ELSEWHERE:
            raise UserError(f"{self._what} is not for one image's pixels. {_DONE_ELSEWHERE[key]}")
        parameters = inspect.signature(known[key]).parameters
        if "size" in parameters:
            arguments.setdefault("size", self._side)
        check_call(self._what, known[key], **arguments)
        try:
            for parameter, value in arguments.items():
                if isinstance(default := parameters[parameter].default, enum.Enum) and isinstance(value, str):
                    arguments[parameter] = type(default)(value.lower())
            return known[key](**arguments)
        except (TypeError, ValueError) as error:
            raise UserError(f"{self._what} refuses augment.arguments={arguments}: {first_line(error)}") from error


def _needs_no_image(function: Callable[..., Any], arguments: dict[str, Any]) -> bool:
    try:
        check_call("", function, **arguments)
    except UserError:
        return False
    return True
