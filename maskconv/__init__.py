"""Train convolutional networks under a binary mask, and check that they still learn as they should."""

from maskconv.checks import *  # noqa: F403
from maskconv.compression import *  # noqa: F403
from maskconv.conv import *  # noqa: F403
from maskconv.deploy import *  # noqa: F403
from maskconv.fusion import *  # noqa: F403
from maskconv.masks import *  # noqa: F403
from maskconv.surgery import *  # noqa: F403

__version__ = "0.2.0"
