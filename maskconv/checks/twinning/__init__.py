"""Two models run side by side, to find the first place where they part."""

from maskconv.checks.twinning.run import twin

__all__ = ["twin"]
