"""Capturing a model, and running its chains of convolution, batch norm, sum and activation as one."""

from maskconv.fusion.model import Fused, fuse

__all__ = ["Fused", "fuse"]
