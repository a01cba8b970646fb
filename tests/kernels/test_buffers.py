"""Memory for the outputs of packed layers, and for large gradients."""

import pytest
import torch

from maskconv.kernels.buffers import Buffers, transient


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_buffer_is_lent_again_only_when_its_last_view_is_gone(dtype):
    like = torch.empty(2, 32, 64, 64, dtype=dtype, device="meta", memory_format=torch.channels_last)
    allocate = Buffers().allocator(like, lends=True)
    first = allocate()
    assert (first.shape, first.stride(), first.dtype) == (like.shape, like.stride(), dtype)
    address, view = first.data_ptr(), first[1]
    del first
    second = allocate()
    assert second.data_ptr() != address
    del view
    assert allocate().data_ptr() == address


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_large_gradient_is_aligned_and_has_a_storage_of_its_size(dtype):
    like = torch.randn(3, 33, 150, 151, dtype=dtype).contiguous(memory_format=torch.channels_last)
    found = transient(like.shape, like.stride(), dtype).copy_(like)
    assert (found.data_ptr() % 64, found.stride(), found.untyped_storage().nbytes()) == (0, like.stride(), like.nbytes)
    assert torch.equal(found, like)
