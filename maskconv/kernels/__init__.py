"""Ways to compute one masked convolution, and the choice between them."""

from maskconv.kernels.geometry import Geometry
from maskconv.kernels.interface import Call, Gradients, Kernel, Needed, Plan
from maskconv.kernels.planner import REGISTRY, check_kernel, last_kernel, plan

__all__ = [
    "REGISTRY",
    "Call",
    "Geometry",
    "Gradients",
    "Kernel",
    "Needed",
    "Plan",
    "check_kernel",
    "last_kernel",
    "plan",
]
