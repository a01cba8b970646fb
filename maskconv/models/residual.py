"""Starting a ResNet close to the identity."""

from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck

from maskconv.config.schema import ModelConfig


def scale_residual_branches(model: nn.Module, config: ModelConfig) -> None:
    """Set the scale of each residual block's last norm, unless the model starts from trained weights.

    A deep ResNet then bears a high learning rate from the first steps. Goyal et al. (2017) start it at zero, but that
    leaves the branch's convolutions without a gradient, and so the gradient scores and the twin without a signal.
    """
    if config.weights is None and config.residual_gain != 1:  # an own network may have chosen its scale
        for block in model.modules():
            if isinstance(block, BasicBlock | Bottleneck):
                last_norm = block.bn3 if isinstance(block, Bottleneck) else block.bn2
                nn.init.constant_(last_norm.weight, config.residual_gain)
