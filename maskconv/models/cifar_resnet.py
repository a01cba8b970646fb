"""The narrow three-stage ResNets that He et al. (2016) made for CIFAR."""

from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, conv1x1, conv3x3

BLOCKS_PER_STAGE = {f"resnet{6 * blocks + 2}": blocks for blocks in (3, 5, 7, 9, 18)}


class CifarResNet(nn.Module):
    """Layer names and projection shortcuts are those of torchvision's ResNet."""

    def __init__(self, blocks: int, classes: int, imagenet_stem: bool = False) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, 7, stride=2, padding=3, bias=False) if imagenet_stem else conv3x3(3, 16)
        self.bn1 = nn.BatchNorm2d(16)
        self.relu = nn.ReLU(inplace=True)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1) if imagenet_stem else nn.Identity()
        self.layer1 = _stage(16, 16, blocks, stride=1)
        self.layer2 = _stage(16, 32, blocks, stride=2)
        self.layer3 = _stage(32, 64, blocks, stride=2)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(64, classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        features = self.maxpool(self.relu(self.bn1(self.conv1(images))))
        features = self.layer3(self.layer2(self.layer1(features)))
        return self.fc(self.avgpool(features).flatten(1))


def _stage(inputs: int, width: int, blocks: int, stride: int) -> nn.Sequential:
    shortcut = nn.Sequential(conv1x1(inputs, width, stride), nn.BatchNorm2d(width)) if stride > 1 else None
    first = BasicBlock(inputs, width, stride, shortcut)
    return nn.Sequential(first, *(BasicBlock(width, width) for _ in range(blocks - 1)))
