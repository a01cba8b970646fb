"""`maskconv.fuse` on networks where little is to be gained, and nothing may be lost."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import timm
import torch
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation

import maskconv
from maskconv.models import build_model
from maskconv.utils.private import cpu_has_bfloat16
from scripts.speed.bench import FORMATS, Bench, Row, Step, speed_row
from scripts.speed.cases.fused import in_int8, inferring

NO_SLOWER = 0.97


class UNet(nn.Module):
    def __init__(self, width: int = 32, depth: int = 3, channels: int = 3) -> None:
        super().__init__()

        def pair(before: int) -> nn.Module:
            return nn.Sequential(Conv2dNormActivation(before, width), Conv2dNormActivation(width, width))

        self.down, self.up = pair(channels), pair(3 * width)
        self.inner = UNet(2 * width, depth - 1, width) if depth > 1 else Conv2dNormActivation(width, 2 * width)

    def forward(self, images: Tensor) -> Tensor:
        skip = self.down(images)
        inner = nn.functional.interpolate(self.inner(nn.functional.max_pool2d(skip, 2)), scale_factor=2)
        return self.up(torch.cat([skip, inner], 1))


class YoloBlock(nn.Module):
    """A strided layer, and YOLOv8's C2f with two bottlenecks."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        layer, half = partial(Conv2dNormActivation, activation_layer=nn.SiLU), width // 2
        self.stem, self.split, self.join = layer(3, width, 3, 2), layer(width, width, 1), layer(2 * width, width, 1)
        self.bottlenecks = nn.ModuleList(nn.Sequential(layer(half, half), layer(half, half)) for _ in range(2))

    def forward(self, images: Tensor) -> Tensor:
        parts = list(self.split(self.stem(images)).chunk(2, 1))
        for bottleneck in self.bottlenecks:
            parts.append(parts[-1] + bottleneck(parts[-1]))
        return self.join(torch.cat(parts, 1))


# With the side of an image, and the batch for training.
NETWORKS: dict[str, tuple[Callable[[], nn.Module], int, int]] = {
    "ResNet20": (partial(build_model, "resnet20", 100), 32, 128),
    "MobileNetV3": (partial(timm.create_model, "mobilenetv3_large_100"), 224, 8),
    "EfficientNet-B0": (partial(timm.create_model, "efficientnet_b0"), 224, 8),
    "YOLO block": (YoloBlock, 160, 4),
    "U-Net": (UNet, 128, 4),
}


def _step(bench: Bench, model: nn.Module, images: Tensor, layout: str = "channels_last") -> Step:
    model.to(memory_format=FORMATS[layout])  # type: ignore[call-overload]
    images = images.contiguous(memory_format=FORMATS[layout])

    def train() -> None:
        model.zero_grad()
        with bench.autocast():
            output = model(images)
        output.float().square().mean().backward()

    return train if model.training else inferring(model, images)


def _against_stock(
    bench: Bench, label: str, stock: nn.Module, images: Tensor, rivals: dict[str, Step]
) -> Iterator[Row]:
    layouts = {layout: _step(bench, copy.deepcopy(stock), images, layout) for layout in FORMATS}
    trial = bench.medians(layouts)
    reference = layouts[min(trial, key=trial.__getitem__)]
    model = maskconv.convert(copy.deepcopy(stock))
    fused = _step(bench, maskconv.fuse(model, images), images)  # a new mask needs no new capture
    for percent in 10, 50, 90:
        maskconv.prune(model, percent / 100, budget="uniform")
        arms = {f"{percent}%": fused, **(rivals if percent == 90 else {})}
        times = bench.medians({"stock": reference, **arms})
        for name in arms:
            yield speed_row(f"{label}, {name}", times[name], times["stock"], None if name in rivals else NO_SLOWER)


def training(bench: Bench) -> Iterator[Row]:
    for name, (build, side, batch) in NETWORKS.items():
        torch.manual_seed(0)
        stock, images = build(), torch.randn(batch, 3, side, side)
        rivals = {}
        if cpu_has_bfloat16() and not bench.bfloat16:
            rivals["stock in bfloat16"] = _step(replace(bench, bfloat16=True), copy.deepcopy(stock), images)
        yield from _against_stock(bench, f"{name}, training{' under autocast' * bench.bfloat16}", stock, images, rivals)


def under_autocast(bench: Bench) -> Iterator[Row]:
    """Against stock under autocast."""
    return training(replace(bench, bfloat16=True))


def inference(bench: Bench) -> Iterator[Row]:
    for name, (build, side, _) in NETWORKS.items():
        torch.manual_seed(0)
        stock, images = build().eval(), torch.randn(1, 3, side, side)
        rivals = {"dense int8": in_int8(stock, images)}
        yield from _against_stock(replace(bench, rounds=4 * bench.rounds), f"{name}, one image", stock, images, rivals)
