"""xᵀQx for many vectors x and upper triangular matrices Q, with a hand-written backward.

Shapes: `vectors` is (groups, size, count), `triangles` is (groups, filters, pairs) with each Q's entries in the
order of `torch.triu_indices`, and the result is (groups, filters, count).

The form is linear in the products x[i]·x[j], so it is one matrix product with them. They are (size + 1) / 2 times as
large as the vectors, so they are made for a slice of the vectors at a time, and made again in backward.
"""

from typing import Any

import torch
from torch import Tensor

from maskconv.conv.capture import between_graphs

# Products in one slice. On a CPU they should stay in the cache; an accelerator wants few, large kernels.
_CPU_SLICE, _ACCELERATOR_SLICE = 2**17, 2**26
# Narrower matrix products spend their time reading the triangles.
_FEWEST_VECTORS = 256


@between_graphs
def quadratic_form(vectors: Tensor, triangles: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        # A graph would unroll the slices for one batch size. Autograd derives the same backward from the expression.
        return triangles @ _pair_products(vectors)
    return QuadraticForm.apply(vectors, triangles)


def upper_triangular(triangles: Tensor, size: int) -> Tensor:
    """The matrices themselves: (..., pairs) to (..., size, size)."""
    index = torch.arange(size, device=triangles.device)
    row_starts = index * size - index * (index + 1) // 2
    return triangles[..., row_starts[:, None] + index].triu()


class QuadraticForm(torch.autograd.Function):
    """The backward pass is made of differentiable operations, which gives the higher derivatives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(vectors: Tensor, triangles: Tensor) -> Tensor:
        slices = vectors.split(_slice_width(vectors, triangles), dim=2)
        return torch.cat([triangles @ _pair_products(x) for x in slices], dim=2)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        vectors, triangles = ctx.saved_tensors
        width, size = _slice_width(vectors, triangles), vectors.shape[1]
        slices = list(zip(vectors.split(width, dim=2), grad_output.split(width, dim=2), strict=True))
        grad_vectors = grad_triangles = None
        if ctx.needs_input_grad[0]:
            # Each vector's gradient is Σ g·(Q + Qᵀ) x. The sum over the filters comes first, as a matrix product.
            matrices = upper_triangular(triangles, size)
            symmetric = (matrices + matrices.mT).flatten(2).mT
            parts = [((symmetric @ g).unflatten(1, (size, size)) * x.unsqueeze(1)).sum(2) for x, g in slices]
            grad_vectors = torch.cat(parts, dim=2)
        if ctx.needs_input_grad[1]:
            # A running sum in half precision would lose the later slices.
            grad_triangles = torch.zeros_like(triangles, dtype=torch.promote_types(triangles.dtype, torch.float32))
            for x, g in slices:
                grad_triangles = grad_triangles + g @ _pair_products(x).mT
        return grad_vectors, grad_triangles

    @staticmethod
    def jvp(ctx: Any, d_vectors: Tensor, d_triangles: Tensor) -> Tensor:
        vectors, triangles = ctx.saved_tensors
        width = _slice_width(vectors, triangles)
        slices = zip(vectors.split(width, dim=2), d_vectors.split(width, dim=2), strict=True)
        parts = [triangles @ (_pair_products(x, dx) + _pair_products(dx, x)) for x, dx in slices]
        return torch.cat(parts, dim=2) + QuadraticForm.forward(vectors, d_triangles)


def _pair_products(left: Tensor, right: Tensor | None = None) -> Tensor:
    """left[i]·right[j] for i ≤ j: (groups, size, count) to (groups, pairs, count). `right` defaults to `left`."""
    rows, columns = torch.triu_indices(left.shape[1], left.shape[1], device=left.device)
    return left.index_select(1, rows) * (left if right is None else right).index_select(1, columns)


def _slice_width(vectors: Tensor, triangles: Tensor) -> int:
    groups, _, pairs = triangles.shape
    return max(_FEWEST_VECTORS, (_CPU_SLICE if vectors.is_cpu else _ACCELERATOR_SLICE) // (groups * pairs))
