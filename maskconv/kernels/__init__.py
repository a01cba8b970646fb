"""Ways to compute one masked convolution, and the choice between them."""

from maskconv.kernels.geometry import Geometry
from maskconv.kernels.interface import (
    KERNELS,
    Gradients,
    Needed,
    Plan,
    check_kernel,
    has_tangents,
    is_eager,
    is_transformed,
)
from maskconv.kernels.planner import last_kernel, plan

__all__ = [
    "KERNELS",
    "Geometry",
    "Gradients",
    "Needed",
    "Plan",
    "check_kernel",
    "has_tangents",
    "is_eager",
    "is_transformed",
    "last_kernel",
    "plan",
]
