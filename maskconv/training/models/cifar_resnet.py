"""Where stored pickles of ResNet20, 32 and 56 look for their classes. Import them from `maskconv.models`."""

from maskconv.models.cifar_resnet import CifarResNet

__all__ = ["CifarResNet"]
