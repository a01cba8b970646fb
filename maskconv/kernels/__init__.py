"""Ways to compute one masked convolution, and the choice between them."""

from maskconv.kernels.geometry import Geometry
from maskconv.kernels.interface import Call, Gradients, Kernel, Needed, Plan
from maskconv.kernels.planner import REGISTRY, check_kernel, last_kernel, plan
from maskconv.utils.private import has_tangents, is_eager

KERNELS = ("auto", *REGISTRY)
"""The built-in values of `kernel`."""

__all__ = [
    "KERNELS",
    "REGISTRY",
    "Call",
    "Geometry",
    "Gradients",
    "Kernel",
    "Needed",
    "Plan",
    "check_kernel",
    "has_tangents",
    "is_eager",
    "last_kernel",
    "plan",
]
