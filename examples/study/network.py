"""The study's network. Any `nn.Module` that takes `num_classes` and gives logits will do."""

from torch import nn


class Net(nn.Sequential):
    def __init__(self, num_classes: int, width: int = 8) -> None:
        super().__init__(
            *block(3, width, stride=1),
            *block(width, 2 * width, stride=2),
            *block(2 * width, 4 * width, stride=2),
            nn.AdaptiveAvgPool2d(1),
            nn.Flatten(),
            nn.Linear(4 * width, num_classes),
        )


def block(inputs: int, outputs: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU()]
