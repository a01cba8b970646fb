"""torchvision's resizing and cropping as plain data, which a checkpoint can hold and `predict` can repeat."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torchvision import transforms

from maskconv.data.decoding.images import Picture

Step = dict[str, Any]
"""The `name` of a class in `torchvision.transforms`, and its arguments."""

_ARGUMENTS = {"Resize": ("size", "interpolation", "max_size", "antialias"), "CenterCrop": ("size",)}
GREY: Step = {"name": "Grayscale", "num_output_channels": 3}
TO_FLOATS: Step = {"name": "ToTensor"}
_FIXED = {"Grayscale": GREY, "ToTensor": TO_FLOATS, "PILToTensor": TO_FLOATS, "ToImage": TO_FLOATS}


def flattened(transform: Any) -> Iterator[Any]:
    yield transform
    for step in transform if isinstance(transform, torch.nn.Sequential) else getattr(transform, "transforms", ()):
        yield from flattened(step)


def describe(transform: Any) -> list[Step]:
    """The steps that are known here. Only running them tells whether the others matter."""
    steps = []
    for step in flattened(transform):
        if (name := type(step).__name__) in _FIXED:
            steps.append(_FIXED[name])
        elif name in _ARGUMENTS and type(step).__module__.startswith("torchvision."):
            values = {key: getattr(value := getattr(step, key), "value", value) for key in _ARGUMENTS[name]}
            steps.append({"name": name, **values})
    return steps


def run_steps(steps: Sequence[Step], picture: Picture) -> Picture:
    if not steps:
        return picture
    picture = picture / 255 if isinstance(picture, Tensor) else picture
    for step in steps:
        name, arguments = step["name"], {key: value for key, value in step.items() if key != "name"}
        if name not in _ARGUMENTS and step not in _FIXED.values():  # a stored file could name anything
            raise ValueError(f"{name} is no step of a preprocessing")
        if "interpolation" in arguments:
            arguments["interpolation"] = transforms.InterpolationMode(arguments["interpolation"])
        if step != TO_FLOATS or not isinstance(picture, Tensor):
            picture = getattr(transforms, name)(**arguments)(picture)
    return 255 * picture if isinstance(picture, Tensor) else picture
